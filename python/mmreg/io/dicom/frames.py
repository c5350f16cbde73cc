"""Detects missing frames, and resamples slices with other numbers of frames in time."""

import statistics

import numpy as np

from mmreg.core.errors import InputError
from mmreg.io.dicom.sequences import compute_ratio
from mmreg.io.dicom.slices import PHASE_FORMATS, Slice, find_phase_field
from mmreg.io.dicom.stacks import MAX_FRAME_COUNT_RATIO, Stack

MAX_INTERVAL_RATIO = 1.75  # to the median interval between frames; a longer interval lacks a frame
MAX_PROSPECTIVE_INTERVAL_RATIO = 1.02  # between slices; prospective gating has one fixed interval


def validate_frames(stack: Stack) -> None:
    """Raise `InputError` if a slice has a missing or extra frame, or frames that cannot be ordered."""
    for index, slice_ in enumerate(stack.slices):
        name = f"slice {index} (series {slice_.series_number}, at {slice_.position:.1f} mm)"
        phase_error = _find_phase_error(slice_, name)
        if slice_.frame_count != stack.frame_count:
            prefix = f"{name} has {slice_.frame_count} frames where the others have {stack.frame_count}"
            if phase_error:
                raise InputError(f"{prefix}: {_find_phase_error(slice_, 'that slice')}")
            if _lacks_end_frame(stack, slice_):
                raise InputError(f"{prefix}: a frame is missing")
            if _has_extra_frames(stack, slice_):
                raise InputError(f"{prefix}: they lack frames, or it has frames of another scan")
        elif phase_error:
            raise InputError(phase_error)
        elif _lacks_end_frame(stack, slice_):
            raise InputError(f"the first or last frame of {name} is missing")


def resample_frames(frames: np.ndarray, frame_count: int) -> np.ndarray:
    """Interpolate `frames`, which evenly divide one heartbeat along axis 0, linearly to `frame_count`."""
    if len(frames) == frame_count:
        return frames
    coordinates = np.arange(frame_count) * len(frames) / frame_count
    lower_indices = coordinates.astype(int)
    upper_indices = np.minimum(lower_indices + 1, len(frames) - 1)
    weights = (coordinates - lower_indices).astype(frames.dtype).reshape(-1, *[1] * (frames.ndim - 1))
    return frames[lower_indices] + weights * (frames[upper_indices] - frames[lower_indices])


def find_nearest_frame(index: int, source_count: int, frame_count: int) -> int:
    """Return the frame of `resample_frames`'s result that is nearest to frame `index` of `source_count`."""
    return min(round(index * frame_count / source_count), frame_count - 1)


def _get_phases(slice_: Slice) -> np.ndarray:
    """Return the cardiac phase of each frame in the header's unit, or zeros if the header has none."""
    field = find_phase_field(slice_.frames) or "trigger_time"
    return np.array([getattr(plane.frame_key, field) for plane in slice_.frames], dtype=float)


def _compute_interval(slice_: Slice) -> float:
    return float(np.ptp(_get_phases(slice_))) / max(slice_.frame_count - 1, 1)


def _compute_duration(slice_: Slice) -> float:
    return _compute_interval(slice_) * slice_.frame_count


def _find_phase_error(slice_: Slice, name: str) -> str | None:
    """Describe a duplicate or a hole among the phases of one slice, if there is one."""
    field = find_phase_field(slice_.frames)
    if field is None:
        is_ordered = len({plane.frame_key for plane in slice_.frames}) == slice_.frame_count
        return None if is_ordered else f"the frames of {name} have no trigger times or numbers to order them"
    phases = _get_phases(slice_)
    intervals = np.diff(phases)
    if not intervals.all():
        return f"{name} has two images at " + PHASE_FORMATS[field].format(f"{phases[intervals.argmin()]:g}")
    if intervals.max() > MAX_INTERVAL_RATIO * np.median(intervals):
        start, end = phases[intervals.argmax() :][:2]
        return f"a frame of {name} is missing between " + PHASE_FORMATS[field].format(
            f"{start:g} and {end:g}"
        )
    return None


def _lacks_end_frame(stack: Stack, slice_: Slice) -> bool:
    """Return whether a slice with regular phases is incomplete, and not merely from a shorter heartbeat."""
    max_count = max(member.frame_count for member in stack.slices)
    if slice_.frame_count == max_count:
        return False
    declared_count = slice_.first_frame.declared_frame_count
    if declared_count > 1 and not _is_nominal_count(stack, declared_count):
        return slice_.frame_count < declared_count
    interval = _compute_interval(slice_)
    delay = _get_phases(slice_)[0] - np.median([_get_phases(member)[0] for member in stack.slices])
    if delay > (MAX_INTERVAL_RATIO - 1) * interval:
        return True
    if slice_.frame_count >= stack.frame_count:
        return False
    is_much_shorter = _compute_length_ratio(stack, slice_) < 1 / MAX_FRAME_COUNT_RATIO
    return is_much_shorter or (stack.frame_count == max_count and _has_fixed_frame_count(stack))


def _is_nominal_count(stack: Stack, declared_count: int) -> bool:
    """Return whether the slices that declare this number of frames evidently need not have it."""
    members = [slice_ for slice_ in stack.slices if slice_.first_frame.declared_frame_count == declared_count]
    counts = {slice_.frame_count for slice_ in members}
    return max(counts) > declared_count or (len(counts) > 2 and _has_fixed_interval(members))


def _has_fixed_interval(slices: list[Slice]) -> bool:
    """Return whether `slices` have one known interval between frames, as prospective gating gives."""
    intervals = list(map(_compute_interval, slices))
    return any(intervals) and compute_ratio(min(intervals), max(intervals)) <= MAX_PROSPECTIVE_INTERVAL_RATIO


def _compute_length_ratio(stack: Stack, slice_: Slice) -> float:
    """Return a slice's number of frames or its duration relative to the stack's, whichever is nearer to 1."""
    count_ratio = slice_.frame_count / stack.frame_count
    median_duration = statistics.median(map(_compute_duration, stack.slices))
    if not median_duration:
        return count_ratio
    return statistics.median([1, count_ratio, _compute_duration(slice_) / median_duration])


def _has_fixed_frame_count(stack: Stack) -> bool:
    """Return whether every slice should have `stack.frame_count` frames, as retrospective gating gives."""
    if len({slice_.frame_count for slice_ in stack.slices}) > 2:
        return False
    if not _has_fixed_interval(
        [slice_ for slice_ in stack.slices if slice_.frame_count == stack.frame_count]
    ):
        return True
    numbers = [plane.frame_key.instance_number for slice_ in stack.slices for plane in slice_.frames]
    # The instance numbers of missing files are unused.
    return max(numbers) - min(numbers) + 1 == stack.frame_count * len(stack.slices)


def _has_extra_frames(stack: Stack, slice_: Slice) -> bool:
    """Return whether a slice is much longer than the others, and its header does not declare that."""
    is_declared = slice_.frame_count == slice_.first_frame.declared_frame_count and stack.frame_count > 1
    is_longer = slice_.frame_count > stack.frame_count and not is_declared
    return is_longer and _compute_length_ratio(stack, slice_) > MAX_FRAME_COUNT_RATIO
