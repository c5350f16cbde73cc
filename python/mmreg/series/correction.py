"""Corrects the motion of a series: the entry point `correct_motion`."""

import itertools
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from mmreg.core.device import choose_device
from mmreg.core.errors import InputError, prefix_errors
from mmreg.core.grid import Grid
from mmreg.core.image import Cine
from mmreg.core.lattice import find_slice_axis
from mmreg.core.slices import drop_stack_axis, find_stack_axis, join_transforms
from mmreg.core.validators import validate_choice, validate_flag, validate_positive
from mmreg.io.foreign import convert_foreign_image
from mmreg.io.frame_stream import FrameStream, SeriesHeader
from mmreg.io.layouts import MAX_GROUP_SIZE
from mmreg.io.readers import stream_series
from mmreg.io.sources import Spacing, TensorImage, apply_spacing, convert_to_tensor
from mmreg.registration.deformation import INTERPOLATORS, Interpolation
from mmreg.registration.groups import Progress
from mmreg.registration.inputs import Pair
from mmreg.registration.result import Result
from mmreg.series.corrected_series import ComputedCorrection, MotionCorrection
from mmreg.series.group import GroupSolver
from mmreg.series.rounds import FrameGroup, count_rounds
from mmreg.series.spool import Spool

MIN_SLICES_FOR_3D = 8  # fewer are taken for separate acquisitions, whatever their distance

SeriesSource = str | os.PathLike | Cine | np.ndarray | Tensor | Sequence[np.ndarray] | FrameStream


def correct_motion(
    series: SeriesSource,
    *,
    reference_frame: int | None = None,
    spacing: Spacing = None,
    dicom_series: str | int | None = None,
    slices: bool | None = None,
    deformable: bool = True,
    smoothness: float | None = None,
    interpolation: Interpolation = "linear",
    device: str | torch.device = "auto",
    progress: Progress | None = None,
) -> MotionCorrection:
    """Align the frames of a series whose contrast changes, such as T1 mapping or first-pass perfusion.

    The registration is groupwise: each frame is fitted to an image with its own contrast, which is
    synthesised from the other frames. It needs no inversion times, and the frames may be in any order.

    Args:
        series: 2 to 1000 frames: a DICOM directory or archive, a 4D NIfTI, NRRD, MetaImage or TIFF file, a
            cine from `read_cine`, a 4D SimpleITK, nibabel, ANTsPy or MONAI image, or an array
            `(frames, y, x)` or `(frames, z, y, x)`.
        reference_frame: The index of the frame whose position the output takes. That frame is not changed.
            None selects the mean position of all frames.
        spacing: The voxel size in millimetres of an array or a file that states none: one number, or one
            for each array axis. The default is 1.
        dicom_series: The stack of a DICOM study, as `mmreg correct-motion --list` names it. The default is
            the only T1-mapping or perfusion stack.
        slices: Whether each slice of a volume moves by itself, in its plane. By default it does if the slices
            are over twice as far apart as the pixels, or fewer than 8.
        deformable: False fits only a translation to each frame.
        smoothness: The length in millimetres below which detail in the deformation is damped. The default is
            20 for a human.
        interpolation: "linear" or "cubic", for the corrected frames.
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
        progress: Called with the fraction done, up to 1.

    Returns:
        The corrected frames and the result of each, on the CPU.

    Raises:
        InputError: An argument or a file's content is invalid.
        OSError: A file cannot be opened, or the temporary directory is full.
        MemoryError: One frame does not fit the GPU.

    Warns:
        UserWarning: A frame matches its reference poorly, or the reader has a note.
    """
    validate_choice("interpolation", interpolation, tuple(INTERPOLATORS))
    deformable = validate_flag("deformable", deformable)
    slices = None if slices is None else validate_flag("slices", slices)
    smoothness = None if smoothness is None else validate_positive("smoothness", smoothness)
    compute_device = choose_device(device)
    header, frames = _open_series(series, dicom_series)
    header = replace(header, grid=apply_spacing(header.grid, spacing))
    reference_frame = _validate_frame_counts(header.frame_count, reference_frame)
    grid = header.grid
    if slices is None:
        slices = find_slice_axis(grid.spacing) is not None or grid.shape[0] < MIN_SLICES_FOR_3D
    stack_axis = find_stack_axis(grid, slices)
    slice_count = 1 if stack_axis is None else grid.shape[stack_axis]
    images = Spool(_split_frames(frames, stack_axis))

    start_time = time.perf_counter()
    solver = GroupSolver.from_progress(
        compute_device, progress, len(images) * count_rounds(deformable=deformable)
    )

    def align_slice(index: int) -> Iterator[Result]:
        slice_frames = map(images.read_item, range(index, len(images), slice_count))
        group = FrameGroup(slice_frames, _get_slice_grid(grid, stack_axis), reference_frame, solver)
        return group.align_frames(deformable=deformable, smoothness=smoothness)

    results = Spool(itertools.chain.from_iterable(map(align_slice, range(slice_count))))
    if stack_axis is not None:
        frame_count = header.frame_count
        results = Spool(
            _join_slice_results(results[i::frame_count], grid, stack_axis) for i in range(frame_count)
        )
    correction = ComputedCorrection(
        header, results, reference_frame, interpolation, time.perf_counter() - start_time
    )
    if correction.flagged_frames:
        message = f"Frames {list(correction.flagged_frames)} match the others poorly, and may not be aligned."
        warnings.warn(message, stacklevel=2)
    return correction


def _open_series(source: SeriesSource, dicom_series: str | int | None) -> FrameStream:
    if isinstance(source, str | os.PathLike):
        return stream_series(source, series=dicom_series)
    if dicom_series is not None:
        raise InputError(f"dicom_series={dicom_series!r} requires a DICOM study, not a series in memory")
    if isinstance(source, FrameStream):
        return source
    with prefix_errors("series", ValueError):  # NumPy rejects a ragged sequence
        if cine := source if isinstance(source, Cine) else convert_foreign_image(source):
            return FrameStream.from_cine(cine)
        data = source if isinstance(source, Tensor) else np.asarray(source)
    if data.ndim not in (3, 4):
        raise InputError(
            f"series must have the shape (frames, y, x) or (frames, z, y, x), not {tuple(data.shape)}"
        )
    with prefix_errors("series"):
        grid = Grid(tuple(data.shape[1:]), (1.0,) * (data.ndim - 1))
    return FrameStream(SeriesHeader(grid=grid, frame_count=len(data)), iter(data))


def _validate_frame_counts(frame_count: int, reference_frame: object) -> int | None:
    """Return `reference_frame` as an int or None."""
    if not 2 <= frame_count <= MAX_GROUP_SIZE:
        raise InputError(
            f"a series has 2 to {MAX_GROUP_SIZE} frames, not {frame_count}; "
            "in a file, time must be the fourth axis, even for one slice"
        )
    if reference_frame is None:
        return None
    if not isinstance(reference_frame, Integral) or not 0 <= int(reference_frame) < frame_count:
        raise InputError(f"reference_frame must be from 0 to {frame_count - 1}, not {reference_frame!r}")
    return int(reference_frame)


def _split_frames(frames: Iterator[np.ndarray | Tensor], stack_axis: int | None) -> Iterator[Tensor]:
    """Yield each frame in float32, or each of its slices."""
    for index, frame in enumerate(frames):
        data = convert_to_tensor(frame, "series").detach().float()
        if not data.isfinite().any():
            raise InputError(f"frame {index} of the series has no finite voxel")
        yield from [data] if stack_axis is None else data.unbind(stack_axis)


def _get_slice_grid(grid: Grid, stack_axis: int | None) -> Grid:
    if stack_axis is None:
        return grid
    return Grid(drop_stack_axis(grid.shape, stack_axis), drop_stack_axis(grid.spacing, stack_axis))


def _join_slice_results(results: Sequence[Result], grid: Grid, stack_axis: int) -> Result:
    """Return the result of one frame from those of its slices."""
    pairs = [result.pair for result in results if result.pair is not None]
    fixed = torch.stack([pair.fixed.data for pair in pairs], stack_axis)
    moving = torch.stack([pair.moving.data for pair in pairs], stack_axis)
    non_finite_voxels = sum(result.non_finite_voxels for result in results)
    names = "loss_before", "loss_after", "similarity_before", "similarity_after"
    return replace(
        results[0],
        transform=join_transforms([result.transform for result in results], stack_axis),
        fixed_grid=grid,
        moving_grid=grid,
        settings=replace(results[0].settings, slices=True),
        schedules=sum((result.schedules for result in results), ()),
        repairs=sum((result.repairs for result in results), ()),
        flags=tuple(dict.fromkeys(flag for result in results for flag in result.flags)),
        non_finite_voxels=non_finite_voxels,
        seconds=sum(result.seconds for result in results),
        pair=Pair(TensorImage(fixed, grid), TensorImage(moving, grid), moving, None, non_finite_voxels),
        **{name: fmean(getattr(result, name) for result in results) for name in names},  # type: ignore[arg-type]
    )
