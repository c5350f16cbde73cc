"""Converts what callers pass (paths, images, arrays and tensors) to tensors on a grid."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmreg.core.errors import InputError, prefix_errors
from mmreg.core.grid import Grid, compute_voxel_map
from mmreg.core.image import Cine, Image
from mmreg.core.interpolation import map_grid_points
from mmreg.io.foreign import convert_foreign_image
from mmreg.io.readers import read_image, read_image_or_cine

MIN_SPACING_MM = 1e-6
MAX_SPACING_MM = 1e6

Spacing = float | Sequence[float] | np.ndarray | Tensor | None


class TensorImage(NamedTuple):
    """An `Image` as a tensor, which may alias the caller's memory and have leading channel axes."""

    data: Tensor
    grid: Grid

    def list_channels(self) -> Tensor:
        """Return `data` as `(C, *grid.shape)`."""
        return self.data.reshape(-1, *self.grid.shape)

    def resample_to_grid(
        self, grid: Grid, interpolate: Callable[[Tensor, Tensor], Tensor], fill_value: float
    ) -> Tensor:
        """Return the values at the voxels of `grid`, and `fill_value` where the image has no data."""
        if compute_voxel_map(grid, self.grid) is None:
            return self.data
        points, has_data = map_grid_points(grid, self.grid, self.data.device)
        values = interpolate(self.data, points)
        return values.where(has_data, values.new_full((), fill_value))


# Also an image of SimpleITK, nibabel or ANTsPy, which are not dependencies.
Source = str | os.PathLike | Image | np.ndarray | Tensor | TensorImage
LoadedSource = Image | Cine | np.ndarray | Tensor | TensorImage


def resolve_source(source: Source | Cine, name: str, *, labels: bool) -> LoadedSource:
    """Return a file or another library's image as an `Image` or a `Cine`, and anything else as it is."""
    if isinstance(source, str | os.PathLike):
        return read_image_or_cine(source, labels=labels)
    with prefix_errors(name):
        cine = convert_foreign_image(source, labels=labels)
    return source if cine is None else cine.unwrap_single_frame()


def read_source(source: Source | Cine, name: str, *, labels: bool = False) -> TensorImage:
    """Read one 2D or 3D image. `name` is what error messages call it, and `labels` is as for `read_image`."""
    if isinstance(source, str | os.PathLike):
        source = read_image(source, labels=labels)
    source = resolve_source(source, name, labels=labels)
    if isinstance(source, TensorImage):
        return source
    if isinstance(source, Cine):
        raise InputError(f"{name} has {len(source.data)} frames or channels; select one")
    if isinstance(source, Image):
        return TensorImage(convert_to_tensor(source.data, name), source.grid)
    with prefix_errors(name, ValueError):  # NumPy rejects a ragged sequence
        shape = tuple(np.shape(source))
        grid = Grid(shape, (1.0,) * len(shape))  # checks the size before the data is copied
    return TensorImage(convert_to_tensor(source, name), grid)


def read_channels(source: LoadedSource, grid: Grid, name: str, channel_axis: int | None) -> TensorImage:
    """Return an image that may have several frames or channels, with those as its leading axes.

    Args:
        source: A cine has its frames as channels.
        grid: Its shape identifies the spatial axes of an array: the last ones, or else the first.
        name: What error messages call `source`.
        channel_axis: The axis of an array's channels, or None to infer it.
    """
    if isinstance(source, Cine):
        return TensorImage(convert_to_tensor(source.data, name), source.grid)
    if not isinstance(source, np.ndarray | Tensor):
        return read_source(source, name)
    channel_axis = find_channel_axis(source.shape, grid, channel_axis)
    if channel_axis is None:
        return read_source(source, name)
    if 0 in source.shape:
        raise InputError(f"{name} is empty: its shape is {tuple(source.shape)}")
    data = convert_to_tensor(source, name).movedim(channel_axis, 0)
    shape = tuple(data.shape[-len(grid.shape) :])
    return TensorImage(data, Grid(shape, (1.0,) * len(shape)))


def find_channel_axis(shape: Sequence[int], grid: Grid, channel_axis: int | None) -> int | None:
    """Return the valid `channel_axis` of an array on `grid`, or infer it: 0, −1, or None without channels."""
    dimension = len(grid.shape)
    if channel_axis is not None:
        is_axis = isinstance(channel_axis, Integral) and -len(shape) <= channel_axis < len(shape)
        if len(shape) <= dimension or not is_axis:
            raise InputError(
                f"channel_axis={channel_axis!r} is not a further axis of an array of shape {tuple(shape)} "
                f"on a grid of {grid.shape}"
            )
        return channel_axis
    if len(shape) <= 3 and math.prod(shape) == math.prod(grid.shape):  # one image, perhaps of one slice
        return None
    if tuple(shape[-dimension:]) == grid.shape:
        return 0
    return -1 if tuple(shape[:-1]) == grid.shape else None


def convert_to_tensor(values: np.ndarray | Tensor | Sequence | float, name: str) -> Tensor:
    """Return a tensor without its subclass, or copy real numbers of any layout and byte order into one."""
    if isinstance(values, Tensor):
        if values.is_complex():
            raise InputError(f"{name} must hold real numbers, not {values.dtype}")
        return values if type(values) is Tensor else values.as_subclass(Tensor)
    with prefix_errors(name, ValueError):  # NumPy rejects a ragged sequence
        array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    native_dtype = np.dtype(f"{array.dtype.kind}{min(array.itemsize, 8)}")
    return torch.from_numpy(np.array(array, dtype=native_dtype, order="C"))


def apply_spacing(grid: Grid, spacing: Spacing) -> Grid:
    """Return `grid` with the argument `spacing`, which must equal a voxel size that `grid` states."""
    if spacing is None:
        return grid
    lengths = tuple(convert_to_tensor(spacing, "spacing").flatten().tolist())
    requested_grid = replace(grid, spacing=lengths * len(grid.shape) if len(lengths) == 1 else lengths)
    if not all(MIN_SPACING_MM <= length <= MAX_SPACING_MM for length in lengths):
        raise InputError(f"spacing must be from {MIN_SPACING_MM:g} to {MAX_SPACING_MM:g} mm, not {lengths}")
    if grid.affine is None and not grid.has_voxel_size:
        return requested_grid
    if grid.has_blank_header:
        affine = grid.get_world_affine()
        affine[:, : len(grid.shape)] *= requested_grid.spacing[::-1]
        return replace(requested_grid, affine=tuple(affine))
    if not np.allclose(requested_grid.spacing, grid.spacing, rtol=1e-3):
        raise InputError(
            f"spacing is for images that have none; got {requested_grid.spacing}, "
            f"but the header has {grid.spacing}"
        )
    return grid
