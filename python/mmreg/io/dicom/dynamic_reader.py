"""Reads one dynamic stack of a DICOM study, a few frames at a time."""

import math
import re
import warnings
from collections.abc import Callable, Iterator
from itertools import batched
from operator import attrgetter
from pathlib import Path

import numpy as np

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.io.dicom.dynamic_stacks import has_inversion_times, select_dynamic_stack
from mmreg.io.dicom.geometry import compute_grid, compute_pixel_map, needs_resampling, resample_pixels
from mmreg.io.dicom.headers import Plane
from mmreg.io.dicom.inventory import read_inventory
from mmreg.io.dicom.notes import describe_resampling
from mmreg.io.dicom.pixels import read_pixels
from mmreg.io.dicom.reader import check_not_mosaic
from mmreg.io.dicom.sources import open_source
from mmreg.io.dicom.stacks import Stack
from mmreg.io.frame_stream import FrameStream, SeriesHeader

CHUNK_VOXELS = 2**23  # are decoded together, since a file of several frames is decoded whole each time
# The end of a time, or of a date and time, which may have an offset from UTC.
TIME_PATTERN = re.compile(r"(\d\d):?(\d\d):?(\d\d(?:\.\d*)?)(?:[+-]\d{4})?$")
DAY_MS = 86_400_000


def stream_dicom(path: Path, series: str | int | None) -> FrameStream:
    """Return the frames of a dynamic stack, by inversion time if that varies, or else chronologically."""
    inventory = read_inventory(path)
    stack = select_dynamic_stack(inventory.planes, series)
    check_not_mosaic(stack)
    _validate_frame_counts(stack, inventory.file_errors)
    grid = compute_grid(stack)
    resampled_indices = [
        index
        for index, slice_ in enumerate(stack.slices)
        if any(needs_resampling(plane, compute_pixel_map(plane, grid), grid) for plane in slice_.frames)
    ]
    notes = list(describe_resampling(resampled_indices))
    if error_count := len(inventory.file_errors):
        notes.append(
            f"{error_count} DICOM files are empty or have damaged headers, and were skipped; "
            "the series may lack a frame or a slice."
        )
    for note in notes:
        warnings.warn(note, stacklevel=2)
    attributes = _tabulate_attributes(stack)
    is_chronological = "acquisition_times_ms" in attributes and "inversion_times_ms" not in attributes
    header = SeriesHeader(
        grid=grid,
        frame_count=stack.frame_count,
        times=tuple(map(min, attributes["acquisition_times_ms"])) if is_chronological else None,
        dicom_series=stack.name,
        frame_attributes=attributes,
        notes=tuple(notes),
    )
    return FrameStream(header, _read_frames(path, stack, grid))


def _validate_frame_counts(stack: Stack, file_errors: list[InputError]) -> None:
    for index, slice_ in enumerate(stack.slices):
        if slice_.frame_count != stack.frame_count:
            message = (
                f"slice {index} (series {slice_.series_number}, at {slice_.position:.1f} mm) has "
                f"{slice_.frame_count} frames where the others have {stack.frame_count}"
            )
            raise InputError("; ".join(map(str, [message, *file_errors[:1]])))


def _tabulate_attributes(stack: Stack) -> dict[str, list[list[float]]]:
    """Return those attributes that vary within a slice. Acquisition times count from the earliest image."""

    def tabulate(get_value: Callable[[Plane], float]) -> np.ndarray:
        return np.array([list(map(get_value, slice_.frames)) for slice_ in stack.slices]).T

    times_of_day = tabulate(_parse_time_of_day)
    elapsed = (times_of_day - times_of_day[0, 0] + DAY_MS / 2) % DAY_MS  # continuous across midnight
    tables = {
        "acquisition_times_ms": (elapsed - elapsed.min()).round(3),
        "trigger_times_ms": tabulate(attrgetter("frame_key.trigger_time")),
        "instance_numbers": tabulate(attrgetter("frame_key.instance_number")),
    }
    if has_inversion_times(stack.reference.frames):
        tables["inversion_times_ms"] = tabulate(attrgetter("inversion_time"))
    return {name: table.tolist() for name, table in tables.items() if np.ptp(table, axis=0).max() > 0}


def _parse_time_of_day(plane: Plane) -> float:
    """Return milliseconds since midnight, or NaN."""
    match = TIME_PATTERN.search(plane.frame_key.acquisition_datetime)
    if match is None:
        return math.nan
    hours, minutes, seconds = map(float, match.groups())
    return 1000 * (3600 * hours + 60 * minutes + seconds)


def _read_frames(path: Path, stack: Stack, grid: Grid) -> Iterator[np.ndarray]:
    chunk_size = max(CHUNK_VOXELS // math.prod(grid.shape), 1)
    with open_source(path) as source:
        for frame_indices in batched(range(stack.frame_count), chunk_size):
            data = np.empty((len(frame_indices), *grid.shape), np.float32)
            indices = {
                slice_.frames[frame_index]: (chunk_index, slice_index)
                for chunk_index, frame_index in enumerate(frame_indices)
                for slice_index, slice_ in enumerate(stack.slices)
            }
            for plane, pixels in read_pixels(source, indices):
                pixel_map = compute_pixel_map(plane, grid)
                is_resampled = needs_resampling(plane, pixel_map, grid)
                data[indices[plane]] = resample_pixels(pixels, pixel_map, grid) if is_resampled else pixels
            yield from data
