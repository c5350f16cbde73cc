"""Presents a cine as (frames, slices, rows, columns), whatever its dimension and axis order."""

import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from mmreg.cine.stack_geometry import Crop, StackGeometry
from mmreg.core.errors import InputError, prefix_errors
from mmreg.core.grid import Grid
from mmreg.core.image import Cine, check_cine_size
from mmreg.core.lattice import find_slice_axis
from mmreg.io.foreign import convert_foreign_image
from mmreg.io.layouts import MAX_FRAMES
from mmreg.io.readers import read_cine
from mmreg.io.sources import Spacing, apply_spacing, convert_to_tensor

AXIS_ALIGNED_COSINE = 0.9999  # between a slice normal and a world axis
MAX_SLICES_PER_ROW = 2  # a stack with more is implausible

StudySource = str | os.PathLike | Cine | np.ndarray | Tensor | Sequence[np.ndarray]


class Study(StackGeometry):
    """A cine as a stack of slices.

    Attributes:
        cine: The images and their geometry, in their own axis order.
        header_grid: The grid of `cine` before `spacing` rescaled it. A label file's header refers to it.
    """

    def __init__(self, cine: Cine, spacing: Spacing = None) -> None:
        self.cine = replace(cine, grid=apply_spacing(cine.grid, spacing))
        self.header_grid = cine.grid if cine.grid.has_blank_header else self.cine.grid
        super().__init__(self.cine.grid)

    @property
    def frames(self) -> np.ndarray:
        """A view of the images as (frames, slices, rows, columns)."""
        return self.view_as_stack(self.cine.data)

    @property
    def has_orientation(self) -> bool:
        """Whether the header orients the slices in the patient. Real cardiac views are always oblique."""
        axes, _ = self.grid.get_world_axes()
        normal = axes[:, 0] / self.grid.spacing[0]
        return bool(np.abs(normal).max() < AXIS_ALIGNED_COSINE)

    def crop_frames(self, crop: Crop) -> Tensor:
        """Return a float32 copy of `frames` within `crop`."""
        return torch.from_numpy(self.frames[..., *crop].astype(np.float32))


def validate_frame(frame: object, frame_count: int) -> int:
    """Return `frame` as an int, or raise `InputError` if it is not the index of a frame."""
    if not isinstance(frame, Integral) or not 0 <= int(frame) < frame_count:
        raise InputError(f"the study has no frame {frame!r}, only 0 to {frame_count - 1}")
    return int(frame)


def compute_frame_distance(first: int, second: int, frame_count: int) -> int:
    """Return the number of steps between two frames, the shorter way around the cycle."""
    return min((first - second) % frame_count, (second - first) % frame_count)


def read_study(source: StudySource, series: str | int | None, spacing: Spacing) -> Study:
    """Read and validate the `study`, `series` and `spacing` arguments of `track`."""
    if isinstance(source, str | os.PathLike):
        cine = read_cine(source, series=series)
    elif series is not None:
        raise InputError(f"series={series!r} requires a DICOM directory, not a study in memory")
    elif isinstance(source, Cine):
        cine = source
    else:
        with prefix_errors("study"):
            foreign_cine = convert_foreign_image(source)
        cine = foreign_cine or _make_cine(source)
    if not 2 <= len(cine.data) <= MAX_FRAMES:
        raise InputError(
            f"a cine has 2 to {MAX_FRAMES} frames, but the study has {len(cine.data)}; "
            "in a file, time must be the fourth axis, even for one slice"
        )
    if spacing is None and not cine.grid.has_voxel_size:
        raise InputError(
            "spacing, the voxel size in millimetres, is required if the study is an array, a raster image "
            "or has a blank header (unit spacing, zero origin); specify --spacing (spacing= in Python) as "
            f"{','.join('zyx'[-len(cine.grid.shape) :])} for its shape {cine.grid.shape}"
        )
    study = Study(cine, spacing)
    if study.cine.grid != cine.grid:
        _check_spacing_order(study.cine.grid)
    return study


def _check_spacing_order(grid: Grid) -> None:
    """Reject a spacing in NIfTI's order (x, y, z), which would make the columns of a stack its slices."""
    axis = find_slice_axis(grid.spacing)
    if axis is not None and grid.shape[axis] > MAX_SLICES_PER_ROW * grid.shape[-1 - axis]:
        raise InputError(
            f"spacing is {grid.spacing} for the shape {grid.shape}, which would be {grid.shape[axis]} "
            "slices; give it in the order (z, y, x)"
        )


def _make_cine(frames: np.ndarray | Tensor | Sequence[np.ndarray]) -> Cine:
    """Return a float32 copy of `frames` on a grid of unit spacing."""
    data = convert_to_tensor(frames, "study").detach().float().numpy(force=True)
    if data.ndim not in (3, 4):
        raise InputError(f"study must have the shape (frames, y, x) or (frames, z, y, x), not {data.shape}")
    grid = Grid(data.shape[1:], (1.0,) * (data.ndim - 1))
    check_cine_size(len(data), grid)
    return Cine(data.copy(), grid)
