"""The fold check, and the repair of pairs that fail it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import max_pool3d, pad

from mmkernels.lowlevel import mark_folds, resample
from mmreg.config.resolved import DeformationConfig
from mmreg.core.lattice import Lattice, map_geometries
from mmreg.core.padding import make_item_tensor

STEP_COUNT_FACTOR = 2  # most folds are errors of the integration, which this many times the steps remove
# Each attempt adds as much variance to the blur. Later ones also scale the fields down, the last to zero.
ATTEMPT_SCALES = 1.0, 1.0, 1.0, 1.0, 0.9, 0.75, 0.5, 0.25, 0.0
SMOOTHNESS_TO_SIGMA_RATIO = 3  # of the setting `smoothness` to σ of the first blur
PATCH_SIGMA_RATIO = 1.5  # of σ of a local repair's patch to σ of the first blur


@dataclass(frozen=True)
class Repair:
    """What was done to (μ − 1, γ) of a pair that folded: a Gaussian blur in plane, then a scaling.

    Attributes:
        blur_mm: σ of the blur, in millimetres.
        scale: The factor on the fields. 0 gives the identity.
        local: Whether only the neighbourhood of the folds was blurred.
    """

    blur_mm: float
    scale: float
    local: bool = False


def repair_folds(
    fields: Tensor,
    integrate: Callable[[Tensor, Lattice, int], Tensor],
    lattice: Lattice,
    config: DeformationConfig,
) -> tuple[Tensor, list[Repair | None]]:
    """Return the displacement of `fields` without folds, and each pair's repair or None.

    A pair that folds is first integrated again with more steps, which is no repair: its fields stay the same.
    The host waits for the device once for each attempt, whatever the batch size.

    Args:
        fields: (μ − 1, γ) on `lattice`.
        integrate: From fields, their lattice and a number of steps to the displacement `(B, 2D, *grid)`:
            forward, then inverse.
        lattice: The lattice of the fields.
        config: Sets the number of steps and the width of the blur.

    Raises:
        FloatingPointError: The fields are not finite.
    """
    displacement = integrate(fields, lattice, config.step_count)
    fold_counts = _mark_folds_in_either_direction(displacement, lattice, config)
    indices = _find_folded_pairs(fold_counts)
    if not len(indices):
        return displacement, [None] * len(fields)

    sigma = config.smoothness / SMOOTHNESS_TO_SIGMA_RATIO
    attempts = [None, *_list_attempts(lattice, sigma, config.thick_slices.local_repair_attempts)]
    attempt_indices = indices.new_zeros(len(fields))  # of each pair's last attempt
    for attempt_index, repair in enumerate(attempts):
        attempt_fields = fields[indices]
        attempt_lattice = lattice.select_items(indices)
        if repair is not None:
            attempt_fields = _apply_repair(repair, attempt_fields, fold_counts, attempt_lattice, sigma)
        attempt_displacement = integrate(
            attempt_fields, attempt_lattice, STEP_COUNT_FACTOR * config.step_count
        )
        displacement.index_copy_(0, indices, attempt_displacement)
        attempt_indices.index_fill_(0, indices, attempt_index)
        folds = _mark_folds_in_either_direction(attempt_displacement, attempt_lattice, config)
        remaining = _find_folded_pairs(folds)
        if not len(remaining):
            repairs = [x and replace(x, blur_mm=x.blur_mm * config.length_scale) for x in attempts]
            return displacement, list(map(repairs.__getitem__, attempt_indices.tolist()))
        indices = indices[remaining]
        fold_counts = (folds if repair is None else folds + fold_counts)[remaining]
    raise FloatingPointError("the registration diverged: its fields are not finite")


def _find_folded_pairs(folds: Tensor) -> Tensor:
    """Return the indices of the pairs with a fold. This waits for the device."""
    return folds.flatten(1).amax(1).nonzero()[:, 0]


def _apply_repair(
    repair: Repair, fields: Tensor, fold_counts: Tensor, lattice: Lattice, sigma: float
) -> Tensor:
    """Return the repaired `fields`. `fold_counts` is the sum of the fold masks of the attempts so far."""
    smoothed = _blur_in_plane(fields, lattice, repair.blur_mm) * repair.scale
    if not repair.local:
        return smoothed
    return fields.lerp(smoothed, _make_patch_weights(fold_counts, lattice, PATCH_SIGMA_RATIO * sigma))


def _list_attempts(lattice: Lattice, sigma: float, local_attempt_count: int) -> list[Repair]:
    """A thick stack starts with local attempts, so that one fold does not blur every slice."""
    attempts = [Repair(sigma * number**0.5, scale) for number, scale in enumerate(ATTEMPT_SCALES, 1)]
    if lattice.slice_axis is None:
        return attempts
    return [replace(repair, local=True) for repair in attempts[:local_attempt_count]] + attempts


def _mark_folds_in_either_direction(
    displacement: Tensor, lattice: Lattice, config: DeformationConfig
) -> Tensor:
    """Return `(B, 1, *grid)`: 1 at the folded cells, and 0 elsewhere."""
    grid = displacement.shape[2:]
    grids = lattice.with_slice_margin(-config.thick_slices.margin).repeat_items(2).grids
    return (
        mark_folds(displacement.reshape(-1, len(grid), *grid), grids=grids)
        .view(-1, 2, *grid)
        .amax(1, keepdim=True)
    )


def _make_patch_weights(folds: Tensor, lattice: Lattice, sigma_mm: float) -> Tensor:
    """Return weights on a thick stack's `lattice`: 1 at `folds` and in adjacent slices, fading in plane."""
    margins = [(outer - inner) // 2 for outer, inner in zip(lattice.shape, folds.shape[2:], strict=True)]
    folds = pad(folds, [margin for margin in reversed(margins) for _ in range(2)], "replicate")
    window = [3 if axis == lattice.slice_axis else 1 for axis in range(3)]
    folds = max_pool3d(folds, window, 1, [size // 2 for size in window])

    def compute_inverse_peak(lattice: Lattice) -> Tensor:  # of a normalised 2D Gaussian
        area = 2 * math.pi * math.prod(filter(None, lattice.to_in_plane_voxels(sigma_mm)))
        return torch.full((1, 1, 1, 1), area, device="cpu")

    inverse_peaks = make_item_tensor(map_geometries(compute_inverse_peak, lattice), folds)
    return (inverse_peaks * _blur_in_plane(folds, lattice, sigma_mm)).clamp(max=1)


def _blur_in_plane(x: Tensor, lattice: Lattice, sigma_mm: float) -> Tensor:
    sigma = map_geometries(Lattice.to_in_plane_voxels, lattice, sigma_mm)
    return resample(x, lattice.grids, sigma, grids=lattice.grids)
