"""Training batches: one patch of each example, resampled to the network's voxel size."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.nn.functional import grid_sample

from mmreg.core.lattice import Lattice
from mmreg.training.augmentation import (
    PatchSelection,
    augment_intensity,
    augment_points,
    draw_patch_selection,
)
from mmreg.training.data import Example

MIN_SLICE_SPACING_RATIO = 1.5  # slices are skipped only if the patch's spacing stays this much larger
MIN_SLICE_RANGE = 2  # slices over which a 3D patch moves, even if it covers the whole stack


@dataclass(frozen=True)
class Batch:
    """The patches of B pairs.

    Attributes:
        images: `(B, 2, *patch)` in [0, 1]: fixed, then moving.
        weights: `(B, 1, *patch)`: 1 inside the fixed image, and 0 outside it.
        masks: `(B, 2, structures, *patch)`: the interpolated mask of each structure in each image.
    """

    images: Tensor
    weights: Tensor
    masks: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.images.to(device), self.weights.to(device), self.masks.to(device))


def sample_patches(
    examples: Sequence[Example], lattice: Lattice, structure_count: int, generator: Generator | None
) -> Batch:
    """Return a patch of each example: augmented, or centred on its motion if `generator` is None."""
    pair_count = len(examples)
    points = _make_in_plane_points(lattice)
    if generator is None:
        points = points.expand(pair_count, 2, *points.shape)
        selections = [PatchSelection()] * pair_count
    else:
        points = augment_points(points, pair_count, generator)
        selections = [draw_patch_selection(generator) for _ in examples]

    channels = torch.zeros(pair_count, 2, 1 + structure_count, *lattice.shape)  # the image, then its masks
    weights = torch.empty(pair_count, 1, *lattice.shape)
    for index, (example, selection) in enumerate(zip(examples, selections, strict=True)):
        patch, is_inside = _sample_patch(example, selection, points[index], lattice, structure_count)
        channels[index, :, : patch.shape[1]] = patch
        weights[index, 0] = is_inside

    images = channels[:, :, 0]
    images = images.contiguous() if generator is None else augment_intensity(images, generator)
    return Batch(images, weights, channels[:, :, 1:].contiguous())


def _make_in_plane_points(lattice: Lattice) -> Tensor:
    """Return `(Y, X, 2)`: the (x, y) of each node of a slice, in millimetres from its centre."""
    y, x = (
        torch.linspace(-length / 2, length / 2, size)
        for length, size in zip(lattice.lengths[-2:], lattice.shape[-2:], strict=True)
    )
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)


def _sample_patch(
    example: Example, selection: PatchSelection, points: Tensor, lattice: Lattice, structure_count: int
) -> tuple[Tensor, Tensor]:
    """Sample both images and their masks at `points`, `(2, Y, X, 2)` in millimetres from the patch's centre.

    Returns:
        The patch, `(2, C, *lattice.shape)`, and which of its voxels lie inside the fixed image.
    """
    slice_indices = _select_slices(example, selection, lattice)
    clamped_indices = slice_indices.clamp(0, example.images.shape[1] - 1)
    source = example.images[:, None, clamped_indices]
    if structure_count and example.labels is not None:
        structures = torch.arange(1, structure_count + 1, dtype=torch.uint8).view(-1, 1, 1, 1)
        source = torch.cat([source, example.labels[:, None, clamped_indices] == structures], 1)
    if selection.swap_images:
        source = source.flip(0)

    half_lengths = [(example.images.shape[axis] - 1) * example.spacing[axis] / 2 for axis in (-1, -2)]
    center = example.motion_center if selection.center is None else selection.center
    grid = points / torch.tensor(half_lengths) + center
    patch = grid_sample(source.flatten(1, 2), grid, padding_mode="border", align_corners=True)
    is_in_range = grid[0].abs() <= 1.001
    is_inside = is_in_range[..., 0] & is_in_range[..., 1] & (slice_indices == clamped_indices).view(-1, 1, 1)
    return patch.view(2, -1, *lattice.shape), is_inside.view(lattice.shape)


def _select_slices(example: Example, selection: PatchSelection, lattice: Lattice) -> Tensor:
    """Return the index in `example` of each slice of the patch. An index may lie outside the stack."""
    if len(lattice.shape) == 2:
        return torch.tensor([0])
    slice_count = lattice.shape[0]
    spacing_ratio = lattice.with_physical_spacing().spacing[0] / example.spacing[0]
    stride = max(int(spacing_ratio / MIN_SLICE_SPACING_RATIO), 1)
    spare_count = example.images.shape[1] - 1 - stride * (slice_count - 1)  # negative for a shorter stack
    first_index = round(spare_count / 2 + selection.slice_offset * max(spare_count, MIN_SLICE_RANGE))
    indices = first_index + stride * torch.arange(slice_count)
    return indices.flip(0) if selection.reverse_slices else indices
