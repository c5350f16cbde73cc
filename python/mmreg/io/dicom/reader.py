"""Reads one stack of a DICOM study as a cine: validates it, and puts its slices on one grid."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Cine, DicomInstance, check_cine_size
from mmreg.io.base import DeferredCine, Reader
from mmreg.io.dicom.frames import find_nearest_frame, resample_frames, validate_frames
from mmreg.io.dicom.geometry import compute_grid, compute_pixel_map, needs_resampling, resample_pixels
from mmreg.io.dicom.headers import Plane
from mmreg.io.dicom.inventory import read_inventory
from mmreg.io.dicom.notes import (
    describe_blank_images,
    describe_omissions,
    describe_resampling,
    describe_slices,
)
from mmreg.io.dicom.pixels import read_pixels
from mmreg.io.dicom.selection import select_crossing_cines, select_stack
from mmreg.io.dicom.slices import is_evenly_spaced
from mmreg.io.dicom.sources import Source, open_source
from mmreg.io.dicom.stacks import Stack, find_stacks

logger = logging.getLogger(__name__)


class DicomReader(Reader):
    """Reads the stack `series` of a DICOM file, directory or archive. The constructor parses all headers."""

    def __init__(self, path: Path, *, series: str | int | None) -> None:
        self.path = path
        self.inventory = read_inventory(path)
        self.stack, self.neighbors = select_stack(self.inventory.planes, series)
        logger.debug("selected the DICOM stack %s", self.stack)

    def count_frames(self) -> int:
        return self.stack.frame_count

    def read_cine(self) -> Cine:
        cine = StackReader(self.path, self.stack, self.neighbors, self.inventory.file_errors).read_cine()
        for note in cine.notes:
            warnings.warn(note, stacklevel=3)  # the caller of mmreg.read_cine
        return cine

    def list_views(self, series: str | int | None = None) -> list[DeferredCine]:
        """Return each slice of the stack `series`, or of every anatomical cine that crosses `self.stack`."""
        planes = self.inventory.planes
        if series is None:
            stacks = select_crossing_cines(find_stacks(planes), self.stack)
        else:
            stacks = [select_stack(planes, series).stack]
        return defer_slices(self.path, stacks)


def defer_slices(path: Path, stacks: Sequence[Stack]) -> list[DeferredCine]:
    """Return each slice of `stacks` as a cine of its own."""
    views = []
    for stack in stacks:
        for index, slice_ in enumerate(stack.slices):
            name = f"series {stack.name}" + (f", slice {index}" if len(stack.slices) > 1 else "")
            view = replace(stack, acquisitions=(slice_,))
            views.append(DeferredCine(name, compute_grid(view), StackReader(path, view).read_cine))
    return views


@dataclass(frozen=True)
class StackReader:
    """Decodes one stack. `neighbors` and `file_errors` are what its notes and errors mention."""

    path: Path
    stack: Stack
    neighbors: Sequence[Stack] = ()
    file_errors: Sequence[InputError] = ()

    def read_cine(self) -> Cine:
        stack = self.stack
        self._validate_stack()
        grid = compute_grid(stack)
        check_cine_size(max(slice_.frame_count for slice_ in stack.slices), grid)
        instances = {
            plane: DicomInstance(frame_index, slice_index, compute_pixel_map(plane, grid))
            for slice_index, slice_ in enumerate(stack.slices)
            for frame_index, plane in enumerate(slice_.frames)
        }
        with open_source(self.path) as source:
            data, resampled_indices = _read_voxels(source, instances, stack, grid)
        notes = self._list_notes(data, grid, resampled_indices)
        times = np.mean([resample_frames(slice_.trigger_times, len(data)) for slice_ in stack.slices], axis=0)
        return Cine(
            _convert_to_int16_if_exact(data),
            grid,
            times=tuple(times.tolist()) if np.ptp(times) else None,
            series=stack.name,
            sparse=_is_sparse(stack, grid),
            notes=tuple(notes),
            instances=_group_by_instance_number(instances, stack),
        )

    def _validate_stack(self) -> None:
        """Raise `InputError` if the stack is not a complete volume, naming what may hold the missing part."""
        check_not_mosaic(self.stack)
        try:
            validate_frames(self.stack)
            _validate_gaps(self.stack)
        except InputError as error:
            causes = [
                *self.file_errors[:1],
                *(f"series {other} is not part of it" for other in self.neighbors),
            ]
            raise InputError("; ".join(map(str, [error, *causes]))) from None

    def _list_notes(self, data: np.ndarray, grid: Grid, resampled_indices: list[int]) -> list[str]:
        notes = [
            *describe_slices(self.stack),
            *describe_omissions(self.stack, list(self.neighbors), len(self.file_errors)),
            *describe_blank_images(data),
            *describe_resampling(resampled_indices),
        ]
        if _is_sparse(self.stack, grid):
            notes.append(
                f"The slices are {grid.spacing[0]:.3g} mm apart, over twice their thickness of "
                f"{self.stack.reference_plane.thickness:.3g} mm, so they do not fill a volume."
            )
        return notes


def check_not_mosaic(stack: Stack) -> None:
    """Raise `InputError` if the images of `stack` are mosaics."""
    if stack.reference_plane.is_mosaic:
        raise InputError(
            f"series {stack.name} is a Siemens mosaic, which tiles several slices in one image; "
            "convert it to NIfTI with dcm2niix"
        )


def tabulate_stacks(stacks: list[Stack], candidates: list[Stack]) -> list[list[str]]:
    """Return a header row, and a row for each of `stacks`. The only one of `candidates` is the default."""
    rows = [["series", "slices", "frames", "pixels", "description", ""]]
    for stack in stacks:
        row_count, column_count = stack.reference_plane.shape
        rows.append(
            [
                stack.name,
                str(len(stack.slices)),
                str(stack.frame_count),
                f"{column_count} × {row_count}",
                "".join(filter(str.isprintable, stack.reference_plane.description)),
                "default" if candidates == [stack] else "",
            ]
        )
    return rows


def _validate_gaps(stack: Stack) -> None:
    """Raise `InputError` if the slices are not evenly spaced."""
    if is_evenly_spaced(stack.positions):
        return
    gaps = np.diff(stack.positions)
    index = int(np.abs(gaps - stack.gap).argmax())
    raise InputError(
        f"in series {stack.name}, slices {index} and {index + 1} are {gaps[index]:.2f} mm apart where the "
        f"median gap is {stack.gap:.2f} mm: a slice is missing, or the gaps are uneven; --series can "
        "select fewer"
    )


def _read_voxels(
    source: Source, instances: dict[Plane, DicomInstance], stack: Stack, grid: Grid
) -> tuple[np.ndarray, list[int]]:
    """Return the voxels, `(frames, *grid.shape)`, and the indices of the slices resampled in space."""
    data = np.empty((max(slice_.frame_count for slice_ in stack.slices), *grid.shape), np.float32)
    resampled_indices = set()
    for plane, pixels in read_pixels(source, instances):
        frame_index, slice_index, pixel_map = instances[plane]
        if needs_resampling(plane, pixel_map, grid):
            pixels = resample_pixels(pixels, pixel_map, grid)
            resampled_indices.add(slice_index)
        data[frame_index, slice_index] = pixels
    for index, slice_ in enumerate(stack.slices):
        data[: stack.frame_count, index] = resample_frames(
            data[: slice_.frame_count, index], stack.frame_count
        )
    return data[: stack.frame_count], sorted(resampled_indices)


def _convert_to_int16_if_exact(data: np.ndarray) -> np.ndarray:
    """Halve the memory of float32 `data` if its values are 16-bit integers, as most scanners store."""
    integers = data.clip(-(2**15), 2**15 - 1).astype(np.int16)
    return integers if np.array_equal(integers, data) else data


def _is_sparse(stack: Stack, grid: Grid) -> bool:
    thickness = stack.reference_plane.thickness
    return thickness is not None and grid.spacing[0] > 2 * thickness


def _group_by_instance_number(
    instances: dict[Plane, DicomInstance], stack: Stack
) -> dict[int, list[DicomInstance]]:
    groups = defaultdict(list)
    for plane, instance in instances.items():
        if plane.instance_number is not None:
            source_count = stack.slices[instance.slice_index].frame_count
            frame_index = find_nearest_frame(instance.frame_index, source_count, stack.frame_count)
            groups[plane.instance_number].append(instance._replace(frame_index=frame_index))
    return dict(groups)
