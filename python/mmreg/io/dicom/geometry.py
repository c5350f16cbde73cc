"""Puts the slices of a stack on one grid."""

import statistics
from collections.abc import Hashable

import numpy as np
from scipy import ndimage

from mmreg.core.grid import Grid, compute_nearest_orthogonal
from mmreg.io.dicom.headers import Plane
from mmreg.io.dicom.stacks import Stack

PIXEL_TOLERANCE = 0.1  # pixels of misalignment that need no resampling; headers round their positions


def compute_grid(stack: Stack) -> Grid:
    """Return the grid with the field of view of most slices, and the mean gap between the slices."""
    fields_of_view = [_get_field_of_view_key(slice_.first_frame, stack.normal) for slice_ in stack.slices]
    reference_index = fields_of_view.index(statistics.mode(fields_of_view))
    reference = stack.slices[reference_index].first_frame
    gaps = np.diff(stack.positions)
    slice_spacing = gaps.mean() if len(gaps) else (reference.thickness or 1.0)
    spacing = np.array([slice_spacing, *reference.spacing])
    normal = reference.normal * np.sign(reference.normal @ stack.normal)
    directions = np.array([normal, *reference.steps / reference.spacing[:, None]])  # one row per array axis
    steps = compute_nearest_orthogonal(directions) * spacing[:, None]
    origin = reference.origin - reference_index * steps[0]
    affine = np.column_stack([*steps[::-1], origin])
    return Grid((len(stack.slices), *reference.shape), tuple(spacing), tuple(affine))


def _get_field_of_view_key(plane: Plane, normal: np.ndarray) -> Hashable:
    """Return a key that is equal for planes that differ only in their position along `normal`."""
    in_plane_origin = plane.origin - normal * (plane.origin @ normal)
    return plane.shape, *plane.steps.round(2).flat, *in_plane_origin.round()


def compute_pixel_map(plane: Plane, grid: Grid) -> np.ndarray:
    """Return the 3 × 3 matrix from the `(row, column, 1)` of `plane` to that of its slice of `grid`."""
    steps, origin = grid.get_world_axes()
    pixel_map = np.eye(3)
    pixel_map[:2] = np.linalg.solve(steps, np.column_stack([*plane.steps, plane.origin - origin]))[1:]
    max_shift = (np.abs(pixel_map - np.eye(3)) @ [*plane.shape, 1]).max()
    return np.eye(3) if max_shift < PIXEL_TOLERANCE else pixel_map


def needs_resampling(plane: Plane, pixel_map: np.ndarray, grid: Grid) -> bool:
    """Return whether `plane` has another field of view than the slices of `grid`."""
    return plane.shape != grid.shape[1:] or not np.array_equal(pixel_map, np.eye(3))


def resample_pixels(pixels: np.ndarray, pixel_map: np.ndarray, grid: Grid) -> np.ndarray:
    """Interpolate the `pixels` of a plane linearly onto a slice of `grid`."""
    inverse_map = np.linalg.inv(pixel_map)
    return ndimage.affine_transform(pixels, inverse_map, output_shape=grid.shape[1:], order=1, mode="nearest")
