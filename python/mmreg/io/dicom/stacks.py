"""Assembles DICOM planes into stacks, by geometry, pulse sequence and time. Every plane is in one stack.

DICOM's series do not delimit stacks: GE and Philips write one series for a stack, and Siemens one for each
slice. A study also has repeated slices, localisers and other views at the same orientation.
"""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

import numpy as np

from mmreg.io.dicom.grouping import (
    group_by_key,
    group_by_position,
    merge_similar_groups,
)
from mmreg.io.dicom.headers import Plane
from mmreg.io.dicom.partition import MAX_REPEAT_RATIO, MIN_ROUND_SLICES, partition_slices
from mmreg.io.dicom.sequences import compute_ratio
from mmreg.io.dicom.slices import Slice, assemble_slices, compute_heart_rate_ratio
from mmreg.io.dicom.sweeps import group_by_series

MAX_PARALLEL_DEGREES = 1  # between planes that count as parallel
MAX_TILT_DEGREES = 3  # between a stack and a single slice that completes it
MAX_FRAME_COUNT_RATIO = 1.15  # between slices of one stack that also differ in another respect


@dataclass(frozen=True, eq=False)
class Stack:
    """One or more parallel slices.

    Attributes:
        acquisitions: All its slices, including those that a repeat has superseded.
        normal: The unit vector along which the positions increase, `(3,)`.
        name_suffix: Distinguishes stacks of the same series numbers, such as ".2".
    """

    acquisitions: tuple[Slice, ...]
    normal: np.ndarray
    name_suffix: str = ""

    @cached_property
    def acquisitions_by_position(self) -> list[list[Slice]]:
        """The acquisitions at each position, from earliest to latest."""
        groups = group_by_position(self.acquisitions, attrgetter("position"))
        return [sorted(group, key=attrgetter("acquisition_key")) for group in groups]

    @cached_property
    def slices(self) -> tuple[Slice, ...]:
        """The latest acquisition at each position, in order of position."""
        return tuple(group[-1] for group in self.acquisitions_by_position)

    @cached_property
    def name(self) -> str:
        """Its series numbers, such as "10-14", which `--series` accepts."""
        numbers = (plane.series_number for slice_ in self.slices for plane in slice_.frames)
        return _format_ranges(numbers) + self.name_suffix

    @cached_property
    def reference(self) -> Slice:
        """The first slice with the most common sequence and thickness."""
        groups = group_by_key(self.slices, attrgetter("first_frame.sequence", "thickness"))
        return max(groups, key=len)[0]

    @property
    def reference_plane(self) -> Plane:
        return self.reference.first_frame

    @property
    def positions(self) -> list[float]:
        return [slice_.position for slice_ in self.slices]

    @property
    def gap(self) -> float:
        """The median distance between slices, or for one slice its thickness."""
        gaps = np.diff(self.positions).tolist()
        return statistics.median_low(gaps) if gaps else self.reference.thickness

    @property
    def frame_count(self) -> int:
        """The median number of frames in a slice."""
        return statistics.median_high(slice_.frame_count for slice_ in self.slices)

    def __str__(self) -> str:
        return f"{self.name} ({len(self.slices)} slices of {self.frame_count} frames)"


def find_stacks(planes: Sequence[Plane]) -> list[Stack]:
    """Return the stacks of `planes`, with unique names, by series number. A view is a stack of one slice."""
    stacks: list[Stack] = []
    for related_planes in group_by_key(
        planes, attrgetter("study_key", "is_derived", "is_magnitude", "is_mosaic")
    ):
        stacks += _attach_irregular_slices(list(_assemble_uniform_stacks(related_planes)))
    stacks.sort(key=lambda stack: (stack.slices[0].series_number, stack.slices[0].acquisition_key))
    return number_duplicate_names(stacks)


def _assemble_uniform_stacks(planes: list[Plane]) -> Iterator[Stack]:
    """Yield stacks whose series agree in orientation, pulse sequence and thickness."""
    for parallel_planes, normal in group_by_orientation(planes):
        for slices in _separate_cine_and_static_slices(assemble_slices(parallel_planes, normal)):
            for same_protocol in _group_by_protocol(slices):
                yield from (Stack(tuple(members), normal) for members in partition_slices(same_protocol))


def group_by_orientation(planes: list[Plane]) -> Iterator[tuple[list[Plane], np.ndarray]]:
    """Yield each group of parallel planes, with its normal."""
    orientation_groups = sorted(
        group_by_key(planes, lambda plane: plane.steps.tobytes()), key=len, reverse=True
    )
    for parallel_planes in merge_similar_groups(
        orientation_groups, lambda first, second: second.compute_tilt(first.normal) < MAX_PARALLEL_DEGREES
    ):
        yield parallel_planes, _select_normal(parallel_planes)


def _select_normal(parallel_planes: list[Plane]) -> np.ndarray:
    """Return the most common normal, which is the first, in the direction of the lowest series number's."""
    normal = parallel_planes[0].normal
    return normal * np.sign(normal @ min(parallel_planes, key=attrgetter("series_number")).normal)


def _separate_cine_and_static_slices(slices: list[Slice]) -> list[list[Slice]]:
    """Group `slices` by whether their series has any slice of several frames."""
    cine_series = {slice_.series_key for slice_ in slices if slice_.frame_count > 1}
    # If each file has its own series UID, the key of a cine has none.
    return group_by_key(
        slices, lambda slice_: not cine_series.isdisjoint({slice_.series_key, (slice_.series_number, "")})
    )


def _group_by_protocol(slices: list[Slice]) -> list[list[Slice]]:
    """Group whole series by the protocol of their median slice, starting from the most common protocol."""
    series_by_slice = {series[len(series) // 2]: series for series in group_by_series(slices)}
    uniform_groups = group_by_key(
        series_by_slice, attrgetter("first_frame.sequence", "thickness", "first_frame.shape", "frame_count")
    )
    uniform_groups.sort(key=lambda group: sum(len(series_by_slice[slice_]) for slice_ in group), reverse=True)
    groups = merge_similar_groups(
        uniform_groups,
        lambda first, second: first.thickness == second.thickness and _is_compatible(first, second),
    )
    return [[member for slice_ in group for member in series_by_slice[slice_]] for group in groups]


def _is_compatible(first: Slice, second: Slice) -> bool:
    """Return whether two slices have one pulse sequence, and the same resolution or number of frames."""
    first_plane, second_plane = first.first_frame, second.first_frame
    has_same_resolution = first_plane.shape == second_plane.shape and np.allclose(
        first_plane.spacing, second_plane.spacing, atol=0.005
    )
    return first_plane.sequence.is_compatible_with(second_plane.sequence) and (
        has_same_resolution or compute_ratio(first.frame_count, second.frame_count) <= MAX_FRAME_COUNT_RATIO
    )


def _attach_irregular_slices(stacks: list[Stack]) -> list[Stack]:
    """Move each single slice that has another thickness or a small tilt into the stack that lacks it."""
    targets = [stack for stack in stacks if len(stack.slices) >= MIN_ROUND_SLICES]
    fragments = [stack for stack in stacks if len(stack.slices) < MIN_ROUND_SLICES]
    pending_slices = [slice_ for fragment in fragments for slice_ in fragment.acquisitions]
    while attachments := [
        (_compute_series_distance(target, slice_), target_index, slice_index, position)
        for target_index, target in enumerate(targets)
        for slice_index, slice_ in enumerate(pending_slices)
        if (position := _find_vacant_position(target, slice_)) is not None
    ]:
        _, target_index, slice_index, position = min(attachments)
        attached_slice = replace(pending_slices.pop(slice_index), position=position)
        target = targets[target_index]
        targets[target_index] = replace(target, acquisitions=(*target.acquisitions, attached_slice))
    return targets + [
        replace(fragment, acquisitions=remaining_slices)
        for fragment in fragments
        if (remaining_slices := tuple(slice_ for slice_ in fragment.acquisitions if slice_ in pending_slices))
    ]


def _find_vacant_position(stack: Stack, slice_: Slice) -> float | None:
    """Return the position at an end or in a hole of `stack` where the irregular `slice_` belongs, if any."""
    plane = slice_.first_frame
    tilt = plane.compute_tilt(stack.normal)
    is_irregular = tilt >= MAX_PARALLEL_DEGREES or slice_.thickness != stack.reference.thickness
    if not is_irregular or tilt > MAX_TILT_DEGREES or not _is_compatible(stack.reference, slice_):
        return None
    if compute_ratio(slice_.frame_count, stack.frame_count) > MAX_FRAME_COUNT_RATIO:
        return None
    if compute_heart_rate_ratio(stack.slices, [slice_]) > MAX_REPEAT_RATIO:
        return None
    positions = np.array(stack.positions)
    center = plane.center @ stack.normal
    neighbors = np.concatenate([positions - stack.gap, positions + stack.gap])
    position = neighbors[np.abs(neighbors - center).argmin()]
    # A tilted slice must intersect the plane at that position within its field of view.
    half_extent = np.abs(plane.steps @ stack.normal) @ plane.shape / 2
    is_vacant = np.abs(positions - position).min() > stack.gap / 2
    is_intersecting = abs(position - center) <= half_extent + plane.position_tolerance
    return float(position) if is_vacant and is_intersecting else None


def _compute_series_distance(stack: Stack, slice_: Slice) -> int:
    return min(abs(member.series_number - slice_.series_number) for member in stack.acquisitions)


def _format_ranges(series_numbers: Iterable[int]) -> str:
    """Format 3, 5, 6, 7 as "3,5-7"."""
    numbers = set(series_numbers)
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    ends = sorted(number for number in numbers if number + 1 not in numbers)
    ranges = zip(starts, ends, strict=True)
    return ",".join(str(start) if start == end else f"{start}-{end}" for start, end in ranges)


def number_duplicate_names(stacks: list[Stack]) -> list[Stack]:
    """Append ".1", ".2" and so on to the names that several stacks have."""
    name_counts = Counter(stack.name for stack in stacks)
    last_numbers: Counter[str] = Counter()
    renamed_stacks = []
    for stack in stacks:
        last_numbers[stack.name] += 1
        suffix = f".{last_numbers[stack.name]}" if name_counts[stack.name] > 1 else ""
        renamed_stacks.append(replace(stack, name_suffix=suffix))
    return renamed_stacks
