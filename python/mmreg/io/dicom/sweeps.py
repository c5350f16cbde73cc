"""Groups slices into sweeps: runs that were evidently acquired as part of one stack, and are never split."""

from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter

from mmreg.io.dicom.grouping import group_by_key
from mmreg.io.dicom.slices import Slice, compute_heart_rate_ratio, list_positions

MIN_SWEEP_SLICES = 3  # any two slices are evenly spaced
MAX_BREATH_HOLD_RATIO = 1.15  # between the heart rates of consecutive breath-holds, typically

type Sweep = list[Slice]


def find_sweeps(slices: list[Slice]) -> list[Sweep]:
    """Return each series of several slices, each evenly spaced run and each other slice, chronologically."""
    all_series = group_by_series(slices)
    single_slices = [series[0] for series in all_series if len(series) == 1]
    sweeps = [*(series for series in all_series if len(series) > 1), *_find_runs(single_slices)]
    return sorted(sweeps, key=lambda sweep: sweep[0].acquisition_key)


def group_by_series(slices: list[Slice]) -> list[list[Slice]]:
    """Return each series chronologically, or its single slices if it has a position more than once."""
    groups = []
    for series in group_by_key(sorted(slices, key=attrgetter("acquisition_key")), attrgetter("series_key")):
        groups += [series] if len(list_positions(series)) == len(series) else [[slice_] for slice_ in series]
    return sorted(groups, key=lambda group: group[0].acquisition_key)


def flatten_sweeps(sweeps: Iterable[Sweep]) -> list[Slice]:
    """Return the slices of `sweeps` in one list."""
    return list(chain.from_iterable(sweeps))


def _find_runs(slices: list[Slice]) -> Iterator[Sweep]:
    """Split the chronological `slices` into runs of at least `MIN_SWEEP_SLICES` positions, and singles."""
    while slices:
        run = slices[: _count_run_slices(slices)]
        if len(list_positions(run)) < MIN_SWEEP_SLICES:
            run = slices[:1]
        yield run
        slices = slices[len(run) :]


def _count_run_slices(slices: list[Slice]) -> int:
    """Count the first `slices` that advance by one step at a steady heart rate, with repeats in between."""
    slice_count = 1
    run_step = None
    for index in range(1, len(slices)):
        if compute_heart_rate_ratio([slices[index - 1]], [slices[index]]) > MAX_BREATH_HOLD_RATIO:
            break
        step = slices[index].position - slices[index - 1].position
        if abs(step) <= slices[index].position_tolerance:
            continue
        run_step = run_step or step
        if abs(step - run_step) > slices[index].position_tolerance:
            break
        slice_count = index + 1
    return slice_count
