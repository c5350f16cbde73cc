"""Reads and validates the inputs of one registration."""

import math
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmreg.core.errors import InputError, prefix_errors
from mmreg.core.image import Cine, Image
from mmreg.core.interpolation import interpolate_labels, interpolate_linear
from mmreg.core.transforms import DisplacementTransform, Transform
from mmreg.io.foreign import is_foreign_image
from mmreg.io.labels import MASK_LIMITS, attach_labels
from mmreg.io.placement import assign_geometry, check_overlap, match_voxels, replace_lost_header
from mmreg.io.sources import Source, Spacing, TensorImage, apply_spacing, read_source


class InitialTransform(NamedTuple):
    """A deformation, if any, and then a homogeneous matrix. Both are in voxels of the fixed grid."""

    matrix: np.ndarray
    deformation: DisplacementTransform | None


class PairGuides(NamedTuple):
    """The inputs from which `resample_guides` makes a pair's `Guides`.

    Attributes:
        channels: Those of the fixed and of the moving image, each on its own grid.
        labels: The codes of their label maps, likewise.
        incompressible: Boolean, on the fixed grid.
        transform: The global alignment of the moving image, with any initial transform.
    """

    channels: tuple[TensorImage, TensorImage] | None
    labels: tuple[TensorImage, TensorImage] | None
    incompressible: Tensor | None
    transform: Transform | None = None

    def count_channels(self) -> tuple[int, int, int]:
        """Return the sizes of the first three fields, which the pairs of a batch share. 0 means None."""
        channel_count, code_length = (len(x[0].data) if x else 0 for x in (self.channels, self.labels))
        return channel_count, code_length, int(self.incompressible is not None)


@dataclass(frozen=True, eq=False)
class Pair:
    """The inputs of one registration.

    Attributes:
        fixed: A float32 copy of the fixed image.
        moving: A float32 copy of the moving image, on its original grid.
        moving_on_fixed_grid: The moving image resampled to the fixed grid, with NaN where it has no data.
        mask: Boolean, on the fixed grid, or None if every voxel counts in the loss.
        non_finite_voxels: The number of NaN and infinite voxels in `fixed` and `moving`.
        initial: The transform from which the registration continues, or None.
        guides: Its channels, label maps and incompressible region, or None if it has none of them.
    """

    fixed: TensorImage
    moving: TensorImage
    moving_on_fixed_grid: Tensor
    mask: Tensor | None
    non_finite_voxels: int
    initial: InitialTransform | None = None
    guides: PairGuides | None = None

    def check_overlap(self) -> None:
        """Raise `InputError` if the images do not overlap, as their headers place them."""
        check_overlap(self.moving, self.fixed.grid, "moving", "the fixed image")

    def attach_moving_labels(self, labels: Source) -> TensorImage:
        """Read labels of the moving image, so that invalid ones are rejected before the fit."""
        data, grid = self.moving
        attached = attach_labels(labels, grid, data, name="labels", reference_name="the moving image")
        return attached.issue_warning().image


def is_single_image(source: object) -> bool:
    """Return whether `source` is a path or an image object, which cannot be a batch as an array can."""
    return isinstance(source, str | os.PathLike | Image) or is_foreign_image(source)


def prefix_pair_errors(index: int, pair_count: int) -> AbstractContextManager[None]:
    """Start any `InputError` of this block with the pair's `index`, unless `pair_count` is 1."""
    return prefix_errors(f"pair {index}") if pair_count > 1 else nullcontext()


def read_pair(fixed: Source | Cine, moving: Source | Cine, mask: Source | None, spacing: Spacing) -> Pair:
    """Read and validate a pair. An image without world coordinates takes those of the other."""
    fixed_image = _read_intensities(fixed, "fixed")
    moving_image = _read_intensities(moving, "moving")
    if fixed_image.grid.affine is None and (
        moving_image.grid.affine is not None or moving_image.grid.has_voxel_size
    ):
        fixed_image = match_voxels(fixed_image, moving_image.grid, "fixed", "the moving image")
    fixed_image = replace_lost_header(fixed_image, moving_image.grid, "fixed", "the moving image")
    fixed_image = TensorImage(fixed_image.data, apply_spacing(fixed_image.grid, spacing))
    if moving_image.grid.has_blank_header:
        moving_image = TensorImage(moving_image.data, apply_spacing(moving_image.grid, spacing))
    moving_image = replace_lost_header(moving_image, fixed_image.grid, "moving", "the fixed image")
    # No global stage joins a 2D image and a volume.
    must_overlap = len(moving_image.grid.shape) != len(fixed_image.grid.shape)
    moving_image = assign_geometry(
        moving_image, fixed_image.grid, "moving", "the fixed image", must_overlap=must_overlap
    )
    return Pair(
        fixed=fixed_image,
        moving=moving_image,
        moving_on_fixed_grid=moving_image.resample_to_grid(fixed_image.grid, interpolate_linear, torch.nan),
        mask=None if mask is None else read_mask(mask, fixed_image, "mask"),
        non_finite_voxels=(
            _validate_finite(fixed_image.data, "fixed") + _validate_finite(moving_image.data, "moving")
        ),
    )


def _read_intensities(source: Source | Cine, name: str) -> TensorImage:
    """Return a float32 image that does not alias `source`."""
    data, grid = read_source(source, name)
    return TensorImage(data.detach().to(torch.float32, copy=isinstance(source, Tensor)), grid)


def read_mask(source: Source, fixed: TensorImage, name: str) -> Tensor:
    """Return where `source`, which messages call `name`, is not 0 on the grid of `fixed`."""
    attached = attach_labels(
        source,
        fixed.grid,
        fixed.data,
        name=name,
        reference_name="the fixed image",
        limits=MASK_LIMITS,
    )
    data, grid = attached.issue_warning().image
    mask = TensorImage(data != 0, grid).resample_to_grid(fixed.grid, interpolate_labels, False)
    if not mask.any():
        raise InputError(f"{name} is empty over the fixed image")
    return mask


def count_non_finite(images: Tensor) -> list[int]:
    """Return the number of NaN and infinite voxels in each of `(B, *grid)` images."""
    if math.isfinite(images.sum().item()):  # the usual case, at a tenth of the cost
        return [0] * len(images)
    return (~images.isfinite()).flatten(1).sum(1).tolist()


def _validate_finite(image: Tensor, name: str) -> int:
    """Return the number of voxels that are not finite."""
    (count,) = count_non_finite(image[None])
    if count == image.numel():
        raise InputError(f"{name} has no finite voxel")
    return count
