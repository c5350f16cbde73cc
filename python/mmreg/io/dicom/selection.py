"""Selects one stack of a DICOM study: the one that the user names, or else the short-axis cine."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mmreg.core.errors import InputError
from mmreg.core.orientation import TYPICAL_APEX_DIRECTION
from mmreg.io.dicom.headers import Plane
from mmreg.io.dicom.neighbors import is_adjacent, is_larger_cine, is_overlapping, is_sibling
from mmreg.io.dicom.partition import MAX_REPEAT_RATIO
from mmreg.io.dicom.slices import HEARTBEAT_GETTERS, compute_heart_rate_ratio
from mmreg.io.dicom.stacks import Stack, find_stacks

MIN_SHORT_AXIS_COSINE = np.cos(np.radians(40))  # to the typical long axis; wider would include sagittal
MIN_COMPLETE_STACK_SLICES = 5  # fewer are taken for separate views
# Fractions of the slices of the largest stack.
MIN_CONTRAST_SLICE_FRACTION = 0.45  # for a stack to be preferred for its contrast
MIN_CANDIDATE_SLICE_FRACTION = 0.75  # for a stack of the same contrast to tie
MAX_CINE_REPETITION_TIME_RATIO = 1.4  # to the shortest; the gradients of tagging and flow take longer
MIN_CROSSING_DEGREES = 45  # between a long-axis view and the slices of the stack
RANGE_PATTERN = re.compile(r"\s*(?P<start>\d+)(?:-(?P<end>\d+))?\s*")

logger = logging.getLogger(__name__)


class Selection(NamedTuple):
    """A stack, and the others near it that the user must be told are not used."""

    stack: Stack
    neighbors: list[Stack]


def select_stack(planes: Sequence[Plane], series: str | int | None) -> Selection:
    """Assemble `planes` into stacks, and return one.

    Args:
        planes: At least one plane.
        series: The name of a stack, the series numbers to assemble it from, such as "11-12,15", or None for
            the short-axis cine.

    Raises:
        InputError: `series` matches no plane, or several stacks are candidates.
    """
    stacks = find_stacks(planes)
    logger.debug("DICOM stacks: %s", format_stacks(stacks))
    if series is not None:
        for stack in stacks:
            if stack.name == str(series):
                return Selection(stack, [other for other in stacks if is_adjacent(stack, other)])
        selected_planes = filter_by_series_number(planes, str(series))
        if not selected_planes:
            raise InputError(f"it has no series {series}, only {format_stacks(stacks)}")
        stacks = find_stacks(selected_planes)
    stack = get_only_candidate(select_candidate_stacks(stacks))
    relations = is_adjacent, is_sibling, is_larger_cine
    neighbors = [other for other in stacks if any(is_related(stack, other) for is_related in relations)]
    return Selection(stack, neighbors)


def get_only_candidate(candidates: list[Stack]) -> Stack:
    """Return the only one of `candidates`, or raise an `InputError` that lists them."""
    if len(candidates) > 1:
        raise InputError(
            f"several series are candidates: {format_stacks(candidates)}; select one with --series"
        )
    return candidates[0]


def select_candidate_stacks(stacks: list[Stack]) -> list[Stack]:
    """Return the stacks that could be the short-axis cine: one, unless there is a tie or several studies."""
    candidates = filter_if_any(stacks, lambda stack: stack.frame_count > 1)
    if len({stack.reference_plane.study_key for stack in candidates}) > 1:
        return candidates
    candidates = filter_if_any(candidates, lambda stack: not stack.reference_plane.sequence.encodes_motion)
    candidates = filter_if_any(candidates, _is_short_axis)
    candidates = _filter_by_contrast(_filter_by_size(candidates, MIN_CONTRAST_SLICE_FRACTION))
    candidates = _filter_by_size(candidates, MIN_CANDIDATE_SLICE_FRACTION)
    return [
        stack
        for stack in stacks
        if stack in candidates or any(_is_competing_round(candidate, stack) for candidate in candidates)
    ]


def select_crossing_cines(stacks: list[Stack], stack: Stack) -> list[Stack]:
    """Return the anatomical cines of the study of `stack` that are steep enough to be long-axis views."""
    plane = stack.reference_plane
    crossing_stacks = [
        other
        for other in select_cines(stacks)
        if other.reference_plane.study_key == plane.study_key
        and other.reference_plane.compute_tilt(stack.normal) > MIN_CROSSING_DEGREES
        and bool(other.reference.measured_heartbeat) == bool(stack.reference.measured_heartbeat)
        and other.reference_plane.sequence.is_spoiled <= plane.sequence.is_spoiled
    ]
    return filter_if_any(crossing_stacks, lambda other: not other.reference_plane.is_derived)


def select_cines(stacks: list[Stack]) -> list[Stack]:
    """Return the stacks of several magnitude frames, without tagging, flow or mosaics."""
    return [
        stack
        for stack in stacks
        if stack.frame_count > 1
        and (plane := stack.reference_plane).is_magnitude
        and not (plane.is_mosaic or plane.sequence.encodes_motion)
    ]


def _filter_by_size(stacks: list[Stack], min_fraction: float) -> list[Stack]:
    slice_count_threshold = min_fraction * max(len(stack.slices) for stack in stacks)
    return [stack for stack in stacks if len(stack.slices) > slice_count_threshold]


def _filter_by_contrast(stacks: list[Stack]) -> list[Stack]:
    """Prefer an anatomical cine to perfusion, maps, derived images, and undeclared tagging or flow."""
    stacks = filter_if_any(stacks, lambda stack: stack.reference_plane.is_magnitude)
    # The frames of perfusion and of parameter maps do not span one heartbeat.
    stacks = filter_if_any(stacks, lambda stack: stack.reference.measured_heartbeat > 0)
    stacks = filter_if_any(stacks, lambda stack: not stack.reference_plane.is_derived)
    if stacks[0].frame_count == 1:
        return stacks
    stacks = filter_if_any(stacks, lambda stack: not stack.reference_plane.sequence.is_spoiled)
    stacks = filter_if_any(stacks, lambda stack: stack.reference_plane.sequence.is_balanced)
    repetition_times = [stack.reference_plane.sequence.repetition_time for stack in stacks]
    max_repetition_time = MAX_CINE_REPETITION_TIME_RATIO * min(repetition_times) or np.inf
    return [
        stack for stack, time in zip(stacks, repetition_times, strict=True) if time <= max_repetition_time
    ]


def _is_competing_round(stack: Stack, other: Stack) -> bool:
    """Return whether `other` is a complete round of the same volume, or the rest before `stack`'s stress."""
    # Perfusion and maps have no measured heartbeat, and neither has a cine without trigger times.
    is_comparable = bool(other.reference.measured_heartbeat) == bool(stack.reference.measured_heartbeat)
    if not (other.frame_count > 1 and is_comparable and is_sibling(stack, other)):
        return False
    if not is_overlapping(stack, other):
        return False
    is_rest = (
        other.reference.acquisition_key < stack.reference.acquisition_key
        and any(get(other.reference) > get(stack.reference) > 0 for get in HEARTBEAT_GETTERS)
        and compute_heart_rate_ratio(stack.slices, other.slices) > MAX_REPEAT_RATIO
    )
    return len(other.slices) >= MIN_COMPLETE_STACK_SLICES or (is_rest and len(other.slices) > 1)


def filter_if_any(stacks: list[Stack], predicate: Callable[[Stack], bool]) -> list[Stack]:
    """Return the stacks that satisfy `predicate`, or all of them if none does."""
    return [stack for stack in stacks if predicate(stack)] or stacks


def _is_short_axis(stack: Stack) -> bool:
    is_complete = len(stack.slices) >= MIN_COMPLETE_STACK_SLICES
    return is_complete and abs(stack.normal @ TYPICAL_APEX_DIRECTION) > MIN_SHORT_AXIS_COSINE


def filter_by_series_number(planes: Sequence[Plane], series: str) -> list[Plane]:
    """Return the planes with a series number in `series`, such as "11-12,15". Malformed text has none."""
    ranges = []
    for text in series.split(","):
        match = RANGE_PATTERN.fullmatch(text)
        if match is None:
            return []
        ranges.append(range(int(match["start"]), int(match["end"] or match["start"]) + 1))
    return [plane for plane in planes if any(plane.series_number in numbers for numbers in ranges)]


def format_stacks(stacks: list[Stack]) -> str:
    """Return the name and the size of each stack, for a message."""
    return "; ".join(map(str, stacks))
