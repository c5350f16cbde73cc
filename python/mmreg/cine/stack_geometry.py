"""Maps the grid of a cine, in any dimension and axis order, to (slices, rows, columns) and back."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from mmreg.core.grid import Grid
from mmreg.core.slices import find_stack_axis, get_plane_axes

IN_PLANE_NEIGHBORS = ndimage.generate_binary_structure(2, 1)[None]  # 4-connectivity within a slice


class Crop(NamedTuple):
    """A rectangle in the plane of the slices."""

    rows: slice
    columns: slice


class StackGeometry:
    """A grid as a stack of slices. A 2D grid is a stack of one.

    Attributes:
        source_grid: The grid of the cine, in its own axis order.
        slice_axis: The axis of `source_grid` across the slices, or None in 2D.
        grid: The same voxels as (slices, rows, columns).
    """

    def __init__(self, source_grid: Grid) -> None:
        self.source_grid = source_grid
        self.slice_axis = find_stack_axis(source_grid, slices=True)
        self.grid = _make_stack_grid(source_grid, self.slice_axis)

    def view_as_stack(self, array: np.ndarray) -> np.ndarray:
        """Return a view of (..., *source_grid.shape) as (..., slices, rows, columns)."""
        if self.slice_axis is None:
            return np.expand_dims(array, -3)
        return np.moveaxis(array, self.slice_axis - 3, -3)

    def crop_grid(self, crop: Crop) -> Grid:
        """Return the part of `grid` within `crop`, at its position in the world."""
        affine = self.grid.get_world_affine()
        affine[:, 3] = affine @ [crop.columns.start, crop.rows.start, 0, 1]
        shape = self.grid.shape[0], *(bounds.stop - bounds.start for bounds in crop)
        return Grid(shape, self.grid.spacing, tuple(affine))

    def find_crop(self, cropped_grid: Grid) -> Crop:
        """Return the argument for which `crop_grid` returns `cropped_grid`."""
        _, origin = cropped_grid.get_world_axes()
        _, row, column = self.grid.to_voxels(origin).round().astype(int).tolist()
        _, row_count, column_count = cropped_grid.shape
        return Crop(slice(row, row + row_count), slice(column, column + column_count))

    def expand_displacement(self, displacement: np.ndarray, crop: Crop) -> np.ndarray:
        """Convert (3, slices, rows, columns) within `crop` to (D, *source_grid.shape), which is 0 outside."""
        if self.slice_axis is None:
            components = displacement[1:]
        else:
            components = np.insert(displacement[1:], self.slice_axis, displacement[0], axis=0)
        expanded = np.zeros((len(components), *self.source_grid.shape), displacement.dtype)
        self.view_as_stack(expanded)[..., *crop] = components
        return expanded


def _make_stack_grid(grid: Grid, slice_axis: int | None) -> Grid:
    if slice_axis is None:
        return Grid((1, *grid.shape), (1.0, *grid.spacing), grid.affine)
    axes = [slice_axis, *get_plane_axes(slice_axis)]
    affine_columns = [2 - axis for axis in reversed(axes)]  # an affine's columns are in (x, y, z) order
    return Grid(
        tuple(grid.shape[axis] for axis in axes),
        tuple(grid.spacing[axis] for axis in axes),
        tuple(grid.get_world_affine()[:, [*affine_columns, 3]]),
    )
