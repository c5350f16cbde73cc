"""Assembles parallel DICOM planes into slices: the frames of one acquisition at one position."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from mmreg.io.dicom.grouping import (
    group_by_key,
    group_by_position,
    group_increasing_runs,
    merge_similar_groups,
)
from mmreg.io.dicom.headers import Plane
from mmreg.io.dicom.sequences import compute_ratio

# The fields of `FrameKey` that give the cardiac phase, by preference, and the format of their values.
PHASE_FORMATS = {
    "trigger_time": "{} ms",
    "phase_percentage": "{}%",
    "temporal_position": "temporal position {}",
}
# The attributes of `Plane` that can distinguish several acquisitions at one position of one series.
ACQUISITION_ATTRIBUTES = (
    "frame_key.acquisition_number",
    "frame_key.acquisition_datetime",
    "frame_key.temporal_position",
    "echo_number",
    "instance_uid",
    "sequence",
)
HOUR_PATTERN = re.compile(r"(?P<date>\d{8})?(?P<hour>\d\d)")
GAP_TOLERANCE = 0.01  # relative, between each gap of an evenly spaced stack and the median gap
MIN_HEARTBEAT_MS = 150
MAX_HEARTBEAT_MS = 2500
MIN_PHASE_SERIES_COUNT = 3  # fewer series of one image each are taken for repeats of a static image


class AcquisitionKey(NamedTuple):
    """Sorts slices from earliest to latest."""

    series_datetime: str
    series_number: int
    acquisition_number: int
    acquisition_datetime: str
    series_uid: str
    instance_number: int
    position: float


@dataclass(frozen=True, eq=False)
class Slice:
    """One acquisition at one position.

    Attributes:
        frames: Its planes, in order of time.
        position: Its offset along the stack's normal, in millimetres.
    """

    frames: tuple[Plane, ...]
    position: float

    @property
    def first_frame(self) -> Plane:
        return self.frames[0]

    @property
    def frame_count(self) -> int:
        return len(self.frames)

    @property
    def series_number(self) -> int:
        return self.first_frame.series_number

    @property
    def thickness(self) -> float:
        """Millimetres, or 0 if it is unknown."""
        return round(self.first_frame.thickness or 0, 1)

    @property
    def position_tolerance(self) -> float:
        return self.first_frame.position_tolerance

    @cached_property
    def trigger_times(self) -> np.ndarray:
        return np.array([plane.frame_key.trigger_time for plane in self.frames])

    @cached_property
    def series_key(self) -> tuple[int, str]:
        """The series number, and the series UID unless that differs between the frames."""
        uids = {plane.series_uid for plane in self.frames}
        return self.series_number, uids.pop() if len(uids) == 1 else ""

    @cached_property
    def acquisition_key(self) -> AcquisitionKey:
        plane = self.first_frame
        key = plane.frame_key
        return AcquisitionKey(
            series_datetime=plane.series_datetime,
            series_number=plane.series_number,
            acquisition_number=key.acquisition_number,
            acquisition_datetime=key.acquisition_datetime,
            series_uid=self.series_key[1],
            instance_number=key.instance_number,
            position=self.position,
        )

    @cached_property
    def measured_heartbeat(self) -> float:
        """The R-R interval in milliseconds from the trigger times, or 0 if they do not span one heartbeat."""
        if not MIN_HEARTBEAT_MS < np.ptp(self.trigger_times) < MAX_HEARTBEAT_MS:
            return 0.0
        interval = np.median(np.diff(self.trigger_times))
        return float(max(self.trigger_times[-1] + interval, interval * self.first_frame.declared_frame_count))

    @property
    def declared_heartbeat(self) -> float:
        """The R-R interval in milliseconds from the header, or 0. Some scanners store a nominal constant."""
        return self.first_frame.declared_heartbeat if self.frame_count > 1 else 0.0


HEARTBEAT_GETTERS = attrgetter("measured_heartbeat"), attrgetter("declared_heartbeat")


def assemble_slices(planes: list[Plane], normal: np.ndarray) -> list[Slice]:
    """Return a slice for each position and acquisition of the parallel `planes`."""
    acquisitions = []
    for same_shape in group_by_key(planes, attrgetter("shape")):
        for colocated_planes in group_by_position(same_shape, lambda plane: plane.origin @ normal):
            colocated_planes.sort(key=attrgetter("frame_key"))
            all_series = group_by_key(colocated_planes, attrgetter("series_number"))
            all_series = list(chain.from_iterable(map(_split_by_series_uid, all_series)))
            for frames in _merge_phase_series(all_series):
                acquisitions += _split_acquisitions(frames)
    # A slightly tilted slice was rotated about its centre or its origin, so only that point is in line.
    positions = min(
        (
            [float(getattr(frames[0], point) @ normal) for frames in acquisitions]
            for point in ("origin", "center")
        ),
        key=lambda positions: len(np.unique(np.diff(sorted(positions)).round(1))),
    )
    return [Slice(tuple(frames), position) for frames, position in zip(acquisitions, positions, strict=True)]


def find_phase_field(frames: Sequence[Plane]) -> str | None:
    """Return the first field in `PHASE_FORMATS` that varies among `frames`, if any."""
    for field in PHASE_FORMATS:
        if len({getattr(plane.frame_key, field) for plane in frames}) > 1:
            return field
    return None


def list_positions(slices: Sequence[Slice]) -> list[float]:
    """Return the distinct positions of `slices`, in increasing order."""
    return [group[0].position for group in group_by_position(slices, attrgetter("position"))]


def is_evenly_spaced(positions: Sequence[float]) -> bool:
    """Return whether the gaps between the sorted `positions` are equal within `GAP_TOLERANCE`."""
    gaps = np.diff(positions)
    return len(gaps) < 2 or bool(np.abs(gaps / np.median(gaps) - 1).max() <= GAP_TOLERANCE)


def compute_heart_rate_ratio(first: Sequence[Slice], second: Sequence[Slice]) -> float:
    """Return the ratio of the median heart rates of two groups of slices: at least 1, and 1 if unknown."""
    return max(
        compute_ratio(*(float(np.median(list(map(get_heartbeat, group)))) for group in (first, second)))
        for get_heartbeat in HEARTBEAT_GETTERS
    )


def _split_by_series_uid(frames: list[Plane]) -> list[list[Plane]]:
    """Split the sorted frames of one series number by UID, unless each file or phase has its own UID."""
    groups = group_by_key(frames, attrgetter("series_uid"))
    if find_phase_field(frames):
        are_separate_series = any(map(find_phase_field, groups))
    else:
        are_separate_series = len(groups) < len(frames) or frames[0].frame_key == frames[-1].frame_key
    return groups if are_separate_series else [frames]


def _merge_phase_series(all_series: list[list[Plane]]) -> Iterator[list[Plane]]:
    """Yield the frames of each series at one position, merging series that hold one cardiac phase each."""
    yield from (frames for frames in all_series if len(frames) > 1)
    single_planes = sorted(
        (frames[0] for frames in all_series if len(frames) == 1), key=attrgetter("series_number")
    )
    for planes in merge_similar_groups(
        ([plane] for plane in single_planes),
        lambda first, second: first.sequence.is_compatible_with(second.sequence),
    ):
        get_phase = attrgetter(f"frame_key.{find_phase_field(planes) or 'trigger_time'}")
        has_distinct_phases = len(set(map(get_phase, planes))) == len(planes)
        runs = group_increasing_runs(planes, get_phase)
        if has_distinct_phases and not _is_each_from_first_phase(runs, get_phase):
            runs = [sorted(planes, key=get_phase)]
        for run in runs:
            # Static images, such as late enhancement, are all triggered at about the same time.
            if (
                len(run) >= MIN_PHASE_SERIES_COUNT
                and get_phase(run[0]) <= get_phase(run[-1]) / MIN_PHASE_SERIES_COUNT
            ):
                yield run
            else:
                yield from ([plane] for plane in run)


def _split_acquisitions(frames: list[Plane]) -> list[list[Plane]]:
    """Split the sorted frames at one position of a series, if the slice was acquired several times."""
    field = find_phase_field(frames)
    if field is None:
        return [unwrap_midnight(frames)]
    get_phase = attrgetter(f"frame_key.{field}")
    partitions = [group_by_key(frames, attrgetter(attribute)) for attribute in ACQUISITION_ATTRIBUTES]
    storage_order = sorted(frames, key=attrgetter("frame_key.instance_number", "frame_key.index_in_file"))
    partitions.append(group_increasing_runs(storage_order, get_phase))
    for groups in partitions:
        if len(groups) > 1 and _is_each_from_first_phase(groups, get_phase):
            return [acquisition for group in groups for acquisition in _split_acquisitions(group)]
    return [frames]


def unwrap_midnight(frames: list[Plane]) -> list[Plane]:
    """Move the frames after midnight to the end. They sort first if the date is missing or anonymised."""
    prefixes = [HOUR_PATTERN.match(plane.frame_key.acquisition_datetime) for plane in frames]
    dates = {match["date"] for match in prefixes if match}
    hours = [match["hour"] for match in prefixes if match]
    start_index = hours.count("00") if len(dates) == 1 and set(hours) == {"00", "23"} else 0
    return frames[start_index:] + frames[:start_index]


def _is_each_from_first_phase(groups: list[list[Plane]], get_phase: Callable[[Plane], float]) -> bool:
    """Return whether the sorted `groups` all start at one phase, which parts of one heartbeat do not."""
    if any(get_phase(group[0]) == get_phase(group[-1]) for group in groups):
        return False
    phases = [np.unique(list(map(get_phase, group))) for group in groups]
    min_interval = min(np.diff(values).min() for values in phases)
    return bool(np.ptp([values[0] for values in phases]) < min_interval / 2)
