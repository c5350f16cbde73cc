"""Assembles and selects dynamic stacks, whose frames differ in contrast: T1 mapping and perfusion.

Unlike a cine's, the frames of a slice have about the same trigger time, which therefore cannot order them.
"""

import math
import re
from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter

import numpy as np

from mmreg.core.errors import InputError
from mmreg.io.dicom.grouping import group_by_key, group_by_position, group_increasing_runs
from mmreg.io.dicom.headers import Plane
from mmreg.io.dicom.selection import (
    filter_by_series_number,
    filter_if_any,
    format_stacks,
    get_only_candidate,
)
from mmreg.io.dicom.slices import Slice, is_evenly_spaced, list_positions, unwrap_midnight
from mmreg.io.dicom.stacks import Stack, group_by_orientation, number_duplicate_names

MAP_TYPE_PATTERN = re.compile(r"MAP|^[TR][12]")  # in ImageType: a fitted parameter, and not a frame
CORRECTED_TYPE_PATTERN = re.compile(r"MOCO")  # in ImageType: Siemens's own motion correction
MIN_INVERSION_SERIES_COUNT = 3  # fewer series of one image each are taken for repeats of a static image
MAX_TRIGGER_JITTER_RATIO = 0.5  # of a cine's intervals between frames to their median
MAX_INPUT_FUNCTION_PIXEL_RATIO = 0.5  # of the low-resolution slice that measures the arterial input

_get_acquisition_order = attrgetter(
    "frame_key.temporal_position",
    "frame_key.acquisition_datetime",
    "frame_key.acquisition_number",
    "frame_key.instance_number",
    "frame_key.index_in_file",
    "frame_key.trigger_time",
)


def select_dynamic_stack(planes: Sequence[Plane], series: str | int | None) -> Stack:
    """Return the stack that `series` names, as for `select_stack`, or else the only dynamic one.

    Raises:
        InputError: `series` matches no plane, or several stacks are candidates.
    """
    stacks = find_dynamic_stacks(planes)
    if series is not None:
        named_stacks = [stack for stack in stacks if stack.name == str(series)]
        selected_stacks = named_stacks or find_dynamic_stacks(filter_by_series_number(planes, str(series)))
        if not selected_stacks:
            raise InputError(f"it has no series {series}, only {format_stacks(stacks)}")
        stacks = selected_stacks
    return get_only_candidate(select_dynamic_candidates(stacks))


def select_dynamic_candidates(stacks: list[Stack]) -> list[Stack]:
    """Return the stacks that could be the series to correct: the acquired frames, in full resolution."""
    stacks = filter_if_any(stacks, lambda stack: stack.frame_count > 1)
    if len({stack.reference_plane.study_key for stack in stacks}) > 1:
        return stacks
    stacks = filter_if_any(stacks, lambda stack: not _has_type(stack.reference_plane, MAP_TYPE_PATTERN))
    stacks = filter_if_any(stacks, lambda stack: not _is_cine(stack.reference))
    stacks = filter_if_any(stacks, lambda stack: not _has_type(stack.reference_plane, CORRECTED_TYPE_PATTERN))
    stacks = filter_if_any(stacks, lambda stack: stack.reference_plane.is_magnitude)
    stacks = filter_if_any(stacks, lambda stack: not stack.reference_plane.is_derived)
    return [stack for stack in stacks if not any(_is_input_function(stack, other) for other in stacks)]


def find_dynamic_stacks(planes: Sequence[Plane]) -> list[Stack]:
    """Return stacks of evenly spaced slices, with unique names, by series number. Every plane is in one."""
    stacks = []
    for related_planes in group_by_key(planes, _get_protocol_key):
        for parallel_planes, normal in group_by_orientation(related_planes):
            for slices in _partition_slices(list(_assemble_slices(parallel_planes, normal))):
                groups = [slices] if is_evenly_spaced(list_positions(slices)) else [[x] for x in slices]
                stacks += [Stack(tuple(group), normal) for group in groups]
    stacks.sort(key=lambda stack: (stack.slices[0].series_number, stack.slices[0].acquisition_key))
    return number_duplicate_names(stacks)


def has_inversion_times(frames: Sequence[Plane]) -> bool:
    """Return whether `frames` differ in inversion time. One value may be 0, for a frame without the pulse."""
    return len({plane.inversion_time for plane in frames} - {0}) > 1


def _get_protocol_key(plane: Plane) -> Hashable:
    """The flip angle is not part of it, since perfusion starts with frames weighted by proton density."""
    return (
        plane.study_key,
        plane.is_derived,
        plane.is_magnitude,
        plane.is_mosaic,
        _has_type(plane, MAP_TYPE_PATTERN),
        _has_type(plane, CORRECTED_TYPE_PATTERN),
        plane.shape,
    )


def _has_type(plane: Plane, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.search, plane.vendor_types))


def _assemble_slices(planes: list[Plane], normal: np.ndarray) -> Iterator[Slice]:
    for colocated_planes in group_by_position(planes, lambda plane: plane.origin @ normal):
        all_series = group_by_key(colocated_planes, attrgetter("series_number"))
        all_series = [part for frames in all_series for part in _split_by_series_uid(frames)]
        single_planes = [frames[0] for frames in all_series if len(frames) == 1]
        acquisitions = [frames for frames in all_series if len(frames) > 1]
        for frames in (*acquisitions, *_merge_single_planes(single_planes)):
            frames = unwrap_midnight(sorted(frames, key=_get_acquisition_order))
            if has_inversion_times(frames):
                frames.sort(key=attrgetter("inversion_time"))
            yield Slice(tuple(frames), float(frames[0].origin @ normal))


def _split_by_series_uid(frames: list[Plane]) -> list[list[Plane]]:
    """Split the frames of one series number by UID, unless an anonymiser gave each file its own."""
    groups = group_by_key(frames, attrgetter("series_uid"))
    return groups if len(groups) < len(frames) else [frames]


def _merge_single_planes(planes: list[Plane]) -> Iterator[list[Plane]]:
    """Merge the series that hold one inversion time each. A time that recurs starts another acquisition."""
    planes = sorted(planes, key=attrgetter("series_number"))
    for same_sequence in group_by_key(planes, attrgetter("sequence.name")):
        runs = [same_sequence]
        if len({plane.inversion_time for plane in same_sequence}) < len(same_sequence):
            runs = group_increasing_runs(same_sequence, attrgetter("inversion_time"))
        for run in runs:
            yield from [run] if len(run) >= MIN_INVERSION_SERIES_COUNT else ([plane] for plane in run)


def _partition_slices(slices: list[Slice]) -> Iterator[list[Slice]]:
    """Group series of one protocol in chronological order. A position that recurs starts another stack."""
    all_series = group_by_key(sorted(slices, key=attrgetter("acquisition_key")), attrgetter("series_key"))
    for same_protocol in group_by_key(
        all_series, lambda series: (series[0].frame_count, series[0].frames[-1].sequence.name)
    ):
        members: list[Slice] = []
        for series in same_protocol:
            if len(list_positions(members + series)) < len(members + series):
                yield members
                members = []
            members += series
        yield members


def _is_cine(slice_: Slice) -> bool:
    """Return whether the frames divide one heartbeat evenly, at one contrast."""
    frames = sorted(slice_.frames, key=attrgetter("frame_key.trigger_time"))
    if has_inversion_times(frames) or not Slice(tuple(frames), slice_.position).measured_heartbeat:
        return False
    intervals = np.diff([plane.frame_key.trigger_time for plane in frames])
    return bool(np.ptp(intervals) < MAX_TRIGGER_JITTER_RATIO * np.median(intervals))


def _is_input_function(stack: Stack, other: Stack) -> bool:
    """Return whether `stack` is the low-resolution slice that a perfusion sequence acquires with `other`."""
    pixel_count, other_pixel_count = (math.prod(x.reference_plane.shape) for x in (stack, other))
    return (
        len(stack.slices) == 1
        and stack.frame_count % other.frame_count == 0  # it may have two echoes
        and pixel_count < MAX_INPUT_FUNCTION_PIXEL_RATIO * other_pixel_count
    )
