"""Partitions parallel slices of one protocol into stacks, by time, contrast, heart rate and spacing.

A round is one pass over the heart, such as that at rest or that under stress. Its slices are never combined
with those of another round, but a round can contain repeats of single slices.
"""

import statistics
from collections.abc import Iterator
from itertools import compress, pairwise, product
from operator import attrgetter

import numpy as np

from mmreg.io.dicom.sequences import REPEAT_TOLERANCE
from mmreg.io.dicom.slices import (
    HEARTBEAT_GETTERS,
    Slice,
    compute_heart_rate_ratio,
    is_evenly_spaced,
    list_positions,
)
from mmreg.io.dicom.sweeps import MAX_BREATH_HOLD_RATIO, Sweep, find_sweeps, flatten_sweeps

MIN_ROUND_SLICES = 3  # fewer are taken for repeats of single slices
MIN_GAP_FRACTION = 0.75  # of the thickness; closer slices of different sweeps image the same tissue
NODE_TOLERANCE = 0.1  # in gaps, between a slice and a position in an evenly spaced stack
# Ratios of heart rates.
MAX_REPEAT_RATIO = 1.25  # between a stack and slices that are repeated or added later
MAX_STACK_RATIO = 1.4  # between slices at different positions of one stack

type Split = tuple[list[Sweep], list[Sweep]]


def partition_slices(slices: list[Slice]) -> Iterator[list[Slice]]:
    """Yield the members of each stack among `slices`, including its repeats."""
    pending_groups = [find_sweeps(slices)]
    while pending_groups:
        sweeps = pending_groups.pop()  # in chronological order, which each split preserves
        split = (
            _split_rounds(sweeps)
            or _split_by_contrast(sweeps)
            or _split_by_heart_rate(sweeps)
            or _split_by_spacing(sweeps)
        )
        if split:
            pending_groups.extend(split)
        else:
            yield flatten_sweeps(sweeps)


def _split_rounds(sweeps: list[Sweep]) -> Split | None:
    """Split at the most distinct time after which the same volume was acquired again, if there is one."""
    scores = []
    for index in range(1, len(sweeps)):
        earlier = flatten_sweeps(sweeps[:index])
        later = flatten_sweeps(sweeps[index:])
        repeated_indices = _find_repeated_indices(earlier, later)
        if _is_another_round(earlier, later, repeated_indices):
            heart_rate_ratio = compute_heart_rate_ratio(sweeps[index - 1], sweeps[index])
            score = (
                heart_rate_ratio > MAX_REPEAT_RATIO,
                len(sweeps[index]) > 1,  # a repeat of a single slice follows its round
                len(repeated_indices),
                abs(later[0].series_number - earlier[-1].series_number),
            )
            scores.append((score, index))
    if not scores:
        return None
    _, index = max(scores)
    return sweeps[:index], sweeps[index:]


def _find_repeated_indices(earlier: list[Slice], later: list[Slice]) -> np.ndarray:
    """Return the index of a distinct position of `earlier` for each of `later` that covers it again."""
    earlier_positions = list_positions(earlier)
    half_gap = np.diff(earlier_positions).min(initial=np.inf) / 2
    max_distance = min(MIN_GAP_FRACTION * earlier[0].thickness, half_gap) + earlier[0].position_tolerance
    is_covered = np.abs(np.subtract.outer(list_positions(later), earlier_positions)) <= max_distance
    return np.unique(is_covered.argmax(1)[is_covered.any(1)])


def _is_another_round(earlier: list[Slice], later: list[Slice], repeated_indices: np.ndarray) -> bool:
    """Return whether `later` is a round of its own, rather than repeats of some slices of `earlier`."""
    repeated_count = len(repeated_indices)
    earlier_count = len(list_positions(earlier))
    if repeated_count < MIN_ROUND_SLICES:
        # Two slices are a round only if the stack has no others.
        return repeated_count == earlier_count == len(earlier) > 1
    is_one_series = len({slice_.series_key for slice_ in later}) == 1
    return bool(
        repeated_count > earlier_count / 2
        or np.ptp(repeated_indices) == repeated_count - 1
        or (is_one_series and is_evenly_spaced(list_positions(later)))
        or compute_heart_rate_ratio(earlier, later) > MAX_BREATH_HOLD_RATIO
    )


def _split_by_contrast(sweeps: list[Sweep]) -> Split | None:
    """Split off the sweeps that only repeat positions, with another repetition time or flip angle."""
    sequences = [sweep[0].first_frame.sequence for sweep in sweeps]
    typical_sequence = statistics.mode(sweep[0].first_frame.sequence for sweep in sweeps for _ in sweep)
    is_typical = [sequence.is_compatible_with(typical_sequence, REPEAT_TOLERANCE) for sequence in sequences]
    typical_slices = flatten_sweeps(compress(sweeps, is_typical))
    is_member = [
        is_match or len(_find_repeated_indices(typical_slices, sweep)) < len(list_positions(sweep))
        for sweep, is_match in zip(sweeps, is_typical, strict=True)
    ]
    return None if all(is_member) else _split_by_mask(sweeps, is_member)


def _split_by_heart_rate(sweeps: list[Sweep]) -> Split | None:
    """Split into a faster and a slower group, if they differ by more than the drift within a stack."""
    for get_heartbeat in HEARTBEAT_GETTERS:
        heartbeats = [statistics.median(map(get_heartbeat, sweep)) for sweep in sweeps]
        for shorter, longer in sorted(pairwise(sorted(set(heartbeats) - {0})), key=lambda x: x[0] / x[1]):
            if longer / shorter <= MAX_BREATH_HOLD_RATIO:
                break
            faster, slower = _split_by_mask(sweeps, [0 < heartbeat <= shorter for heartbeat in heartbeats])
            if _are_separate_states(flatten_sweeps(faster), flatten_sweeps(slower)):
                return faster, slower
    return None


def _are_separate_states(faster: list[Slice], slower: list[Slice]) -> bool:
    """Return whether two groups are rest and stress, and not one stack with irregular beats."""
    repeated_count = len(_find_repeated_indices(slower, faster))
    has_other_rate = compute_heart_rate_ratio(faster, slower) > MAX_REPEAT_RATIO
    if repeated_count == 0:
        boundary_step, typical_step = _compute_number_steps(faster, slower)
        is_interrupted = boundary_step > typical_step
        min_ratio = min(
            compute_heart_rate_ratio([first], [second]) for first, second in product(faster, slower)
        )
        is_distinct = min_ratio > MAX_STACK_RATIO or (has_other_rate and is_interrupted)
        return is_distinct and _are_consecutive(faster, slower)
    is_mostly_repeated = repeated_count > min(len(list_positions(faster)), len(list_positions(slower))) / 2
    return has_other_rate and (is_mostly_repeated or _are_consecutive(faster, slower))


def _split_by_spacing(sweeps: list[Sweep]) -> Split | None:
    """Split off another stack or view. One with a missing or displaced slice is left for validation."""
    slices = flatten_sweeps(sweeps)
    if len(sweeps) == 1 or is_evenly_spaced(list_positions(slices)) or _is_one_pass(slices):
        return None
    gap, is_member = _find_lattice(sweeps)
    members, others = _split_by_mask(sweeps, is_member)
    if not members or _have_common_series(flatten_sweeps(members), flatten_sweeps(others)):
        return None
    if others:
        return members, others
    for lower_position, upper_position in pairwise(list_positions(slices)):
        gap_count = round((upper_position - lower_position) / gap)
        lower, upper = _split_by_mask(sweeps, [sweep[0].position < upper_position for sweep in sweeps])
        if gap_count > 1 and _are_separate_stacks(flatten_sweeps(lower), flatten_sweeps(upper), gap_count):
            return lower, upper
    return None


def _is_one_pass(slices: list[Slice]) -> bool:
    """Return whether evenly numbered `slices` advance in one direction, by roughly equal steps."""
    steps = np.diff([slice_.position for slice_ in slices])
    number_steps = np.diff([slice_.series_number for slice_ in slices])
    median_step = statistics.median_low(steps)
    return bool(np.ptp(number_steps) == 0 and np.abs(steps - median_step).max() < abs(median_step) / 4)


def _find_lattice(sweeps: list[Sweep]) -> tuple[float, list[bool]]:
    """Return the gap of the evenly spaced positions that hold the most slices, and which sweeps they hold."""
    slices = flatten_sweeps(sweeps)
    positions = np.array([slice_.position for slice_ in slices])
    sweep_lengths = [len(sweep) for sweep in sweeps]
    sweep_starts = np.cumsum([0, *sweep_lengths[:-1]])
    gaps = [statistics.median_low(np.diff(list_positions(sweep))) for sweep in sweeps if len(sweep) > 1]
    # Interleaved sweeps have a smaller gap together than each has alone.
    combined_gap = statistics.median_high(np.diff(list_positions(slices)))
    if not gaps or combined_gap >= MIN_GAP_FRACTION * slices[0].thickness:
        gaps.append(combined_gap)
    lattices = []
    for gap, origin in product(gaps, positions[sweep_starts]):
        nodes = ((positions - origin) / gap).round()
        distances = np.abs(positions - origin - nodes * gap)
        # Of the slices near one node, only the nearest and its repeats are members.
        min_distances = np.where(nodes == nodes[:, None], distances, np.inf).min(1)
        is_at_node = distances <= np.minimum(
            NODE_TOLERANCE * gap, min_distances + slices[0].position_tolerance
        )
        is_member = np.logical_and.reduceat(is_at_node, sweep_starts)
        score = is_member @ sweep_lengths, gap, -distances[is_at_node].sum()
        lattices.append((score, gap, is_member.tolist()))
    _, gap, is_member = max(lattices)
    return gap, is_member


def _are_separate_stacks(lower: list[Slice], upper: list[Slice], gap_count: int) -> bool:
    """Return whether groups that are `gap_count` gaps apart are two stacks, not one with missing slices."""
    if not (lower and upper and _are_consecutive(lower, upper)):
        return False
    earlier, later = sorted((lower, upper), key=lambda group: group[0].acquisition_key)
    boundary_step, typical_step = _compute_number_steps(earlier, later)
    # With a series for each slice, missing slices leave as many series numbers unused.
    expected_step = gap_count * typical_step
    if gap_count > 2:
        return boundary_step != expected_step
    distances = [abs(first.position - second.position) for first, second in product(earlier, later)]
    is_one_pass = (
        abs(earlier[-1].position - later[0].position) <= min(distances) + later[0].position_tolerance
    )
    are_stacks = min(len(lower), len(upper)) >= MIN_ROUND_SLICES
    return are_stacks and (boundary_step > expected_step or not is_one_pass)


def _compute_number_steps(first: list[Slice], second: list[Slice]) -> tuple[int, int]:
    """Return the step in series number between two consecutive groups, and the median step within them."""
    numbers = [sorted(slice_.series_number for slice_ in group) for group in (first, second)]
    lower, upper = sorted(numbers)
    inner_steps = [after - before for group in numbers for before, after in pairwise(group)]
    return abs(upper[0] - lower[-1]), statistics.median_low(inner_steps or [1])


def _are_consecutive(first: list[Slice], second: list[Slice]) -> bool:
    """Return whether one group was complete before the other started, in other series."""
    first_keys, second_keys = (sorted(map(attrgetter("acquisition_key"), group)) for group in (first, second))
    are_disjoint_in_time = first_keys[-1] < second_keys[0] or second_keys[-1] < first_keys[0]
    return are_disjoint_in_time and not _have_common_series(first, second)


def _have_common_series(first: list[Slice], second: list[Slice]) -> bool:
    return not {slice_.series_key for slice_ in first}.isdisjoint(slice_.series_key for slice_ in second)


def _split_by_mask(sweeps: list[Sweep], mask: list[bool]) -> Split:
    return list(compress(sweeps, mask)), list(compress(sweeps, (not value for value in mask)))
