"""Decides where an image lies in relation to a reference image: by world coordinates, or voxel for voxel."""

import warnings

import numpy as np

from mmreg.core.errors import InputError, prefix_errors
from mmreg.core.grid import Grid, compute_voxel_map
from mmreg.core.interpolation import map_grid_points
from mmreg.io.sources import TensorImage

SPACING_TOLERANCE = 0.01  # relative; a calibration is often typed with few digits


def have_same_shape(grid: Grid, other: Grid) -> bool:
    """Return whether the shapes are equal apart from axes of one voxel."""
    return [size for size in grid.shape if size > 1] == [size for size in other.shape if size > 1]


def has_lost_header(grid: Grid, other: Grid) -> bool:
    """Return whether `grid` has a blank header that `other`, of the same shape, contradicts.

    It does if it has another voxel size, or the blank header of a library with other world axes.
    """
    if not grid.has_blank_header or other.affine is None or not have_same_shape(grid, other):
        return False
    return grid.affine != other.affine if other.has_blank_header else not np.allclose(other.spacing, 1)


def describe_blank_header(name: str, other_name: str) -> str:
    """Return the note for an image whose header was ignored."""
    return (
        f"The header of {name} is blank (unit spacing, zero origin), "
        f"so it is matched to {other_name} voxel for voxel."
    )


def match_voxels(image: TensorImage, grid: Grid, name: str, reference_name: str) -> TensorImage:
    """Return `image`, which may have leading channel axes, on `grid`, whose shape it must have."""
    if not have_same_shape(image.grid, grid):
        raise InputError(
            f"the shape of {name}, {image.grid.shape}, is not that of {reference_name}, {grid.shape}; "
            "images without world coordinates must match voxel for voxel, as (y, x) or (z, y, x)"
        )
    if image.grid.affine is None and image.grid.has_voxel_size and grid.has_voxel_size:
        _check_same_spacing(image.grid, grid, name, reference_name)
    channel_shape = image.data.shape[: -len(image.grid.shape)]
    return TensorImage(image.data.reshape(*channel_shape, *grid.shape), grid)


def replace_lost_header(image: TensorImage, grid: Grid, name: str, reference_name: str) -> TensorImage:
    """Return `image` on `grid`, with a warning, if `has_lost_header`. Otherwise return it unchanged."""
    if not has_lost_header(image.grid, grid):
        return image
    warnings.warn(describe_blank_header(name, reference_name), stacklevel=2)
    return match_voxels(image, grid, name, reference_name)


def assign_geometry(
    image: TensorImage, grid: Grid, name: str, reference_name: str, *, must_overlap: bool = True
) -> TensorImage:
    """Return `image` on `grid` if either has no world coordinates. Otherwise validate their grids."""
    if image.grid.affine is None or grid.affine is None:
        return match_voxels(image, grid, name, reference_name)
    with prefix_errors(f"{name} and {reference_name} do not match"):
        compute_voxel_map(image.grid, grid)  # a 2D image can be incompatible in one direction only
        compute_voxel_map(grid, image.grid)
    if must_overlap:
        check_overlap(image, grid, name, reference_name)
    return image


def check_overlap(image: TensorImage, grid: Grid, name: str, reference_name: str) -> None:
    """Raise `InputError` if no voxel of `grid` lies inside `image`."""
    if compute_voxel_map(grid, image.grid) is None:
        return
    _, has_data = map_grid_points(grid, image.grid, image.data.device)
    if not has_data.any():
        raise InputError(
            f"{name} and {reference_name} do not overlap in world coordinates; check their headers"
        )


def _check_same_spacing(grid: Grid, other: Grid, name: str, other_name: str) -> None:
    spacing, other_spacing = (
        [h for n, h in zip(x.shape, x.spacing, strict=True) if n > 1] for x in (grid, other)
    )
    if not np.allclose(spacing, other_spacing, rtol=SPACING_TOLERANCE):
        raise InputError(
            f"the spacing of {name}, {grid.spacing}, is not that of {other_name}, {other.spacing}; "
            "images without world coordinates must match voxel for voxel"
        )
