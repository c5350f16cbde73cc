"""The benchmark harness: it times our code and a baseline alternately, and prints a table of speed-ups."""

import math
from dataclasses import asdict, dataclass

import numpy as np
import pytest
import torch

from mmreg.core.text_table import format_table
from mmreg.diagnostics.timing import describe_environment, measure_seconds

# `Harness.repeat` runs as many rounds as fit into the target duration, within these bounds.
TARGET_SECONDS = 0.5
MIN_ROUND_COUNT = 3
MAX_ROUND_COUNT = 15
# A side's calls in one round last at least this long. Shorter samples would often miss the scheduler's
# preemptions, which favours the faster side.
MIN_SAMPLE_SECONDS = 0.025


@dataclass
class Row:
    """One line of the table. The field names are keys of `extra_info` in pytest-benchmark's JSON.

    Attributes:
        name: What was measured.
        device: "cpu" or "cuda".
        threads: The number of torch's CPU threads.
        unit: The unit of both costs.
        ours: The cost of our code.
        baseline: The cost of the baseline, if there is one.
        ratio: The baseline's cost over ours.
        note: Further figures, as text.
    """

    name: str
    device: str
    threads: int
    unit: str
    ours: float
    baseline: float | None = None
    ratio: float | None = None
    note: str = ""

    def format_cells(self):
        costs = [f"{cost:.4g} {self.unit}" if cost else "" for cost in (self.ours, self.baseline)]
        ratio = f"{self.ratio:.2f}×" if self.ratio else ""
        return [self.name, self.device, str(self.threads), *costs, ratio, self.note]


class Harness:
    """Runs one comparison through pytest-benchmark, whose statistics cover our side only."""

    def __init__(self, benchmark, device, rows):
        self.benchmark = benchmark
        self.device = device
        self.rows = rows

    def time_repeatedly(self, name, function, baseline=None):
        """Time `function` and `baseline` repeatedly. The row's ratio is the median of the rounds' ratios."""
        call_count, round_seconds = self._calibrate(function)
        baseline_call_count = 0
        if baseline is not None:
            baseline_call_count, baseline_seconds = self._calibrate(baseline)
            round_seconds += baseline_seconds
        round_count = int(np.clip(TARGET_SECONDS / round_seconds, MIN_ROUND_COUNT, MAX_ROUND_COUNT))
        our_ms, baseline_ms = self._time_rounds(
            [function] * round_count, [baseline] * round_count, call_count, baseline_call_count
        )
        if baseline is None:
            return self.record_row(name, "ms", np.median(our_ms))
        lower_quartile, median, upper_quartile = np.percentile(baseline_ms / our_ms, [25, 50, 75])
        note = f"quartiles {lower_quartile:.2f}–{upper_quartile:.2f}×"
        return self.record_row(name, "ms", np.median(our_ms), np.median(baseline_ms), median, note)

    def time_each(self, name, functions, baselines):
        """Time each function once. The row's ratio is that of the totals, so that a rare slow case counts."""
        our_ms, baseline_ms = self._time_rounds(functions, baselines)
        return self.record_row(
            name, "ms", our_ms.mean(), baseline_ms.mean(), baseline_ms.sum() / our_ms.sum()
        )

    def record_row(self, name, unit, ours, baseline=None, ratio=None, note=""):
        """Add a row to the table and to pytest-benchmark's JSON, and return it."""
        row = Row(name, self.device, torch.get_num_threads(), unit, ours, baseline, ratio, note)
        self.rows.append(row)
        self.benchmark.extra_info.update(asdict(row))
        return row

    def _calibrate(self, function):
        """Warm up `function`. Return the number of its calls in a round, and their duration in seconds."""
        seconds = measure_seconds(function, self.device)
        if seconds < 1 or self.device == "cuda":  # in a longer CPU call, the warm-up is negligible
            seconds = measure_seconds(function, self.device)
        call_count = math.ceil(MIN_SAMPLE_SECONDS / seconds)
        return call_count, call_count * seconds

    def _time_rounds(self, functions, baselines, call_count=1, baseline_call_count=1):
        """Return the mean milliseconds of a call in each round, for our side and for the baseline.

        Round k calls `functions[k]` and then `baselines[k]`, so that both see the same load on the machine.
        If `baseline_call_count` is 0, the baseline's result is None.
        """
        round_count = len(functions)
        our_seconds = []  # one entry for each call
        baseline_seconds = []  # one list for each finished round

        def get_round_index():
            # If `call_count` > 1, pytest-benchmark makes an extra call after the last round. It is discarded.
            return len(baseline_seconds) % round_count

        def time_our_call():
            our_seconds.append(measure_seconds(functions[get_round_index()], self.device))

        def time_baseline_calls():
            baseline = baselines[get_round_index()]
            baseline_seconds.append(
                [measure_seconds(baseline, self.device) for _ in range(baseline_call_count)]
            )

        self.benchmark.pedantic(
            time_our_call, teardown=time_baseline_calls, rounds=round_count, iterations=call_count
        )
        our_ms = 1e3 * np.reshape(our_seconds[: round_count * call_count], (round_count, -1)).mean(axis=1)
        baseline_ms = 1e3 * np.mean(baseline_seconds[:round_count], axis=1) if baseline_call_count else None
        return our_ms, baseline_ms


ROWS_KEY = pytest.StashKey[list[Row]]()


@pytest.fixture
def harness(benchmark, device, pytestconfig):
    if benchmark.disabled:
        pytest.skip("pytest-benchmark is disabled, as it is under xdist")
    return Harness(benchmark, device, pytestconfig.stash.setdefault(ROWS_KEY, []))


@pytest.fixture
def register_with_demons():
    """The demons baseline. SimpleITK and torch each use one thread during the test."""
    sitk = pytest.importorskip("SimpleITK", reason="the demons baseline needs SimpleITK")
    from .demons import register_with_demons

    torch_thread_count = torch.get_num_threads()
    sitk_thread_count = sitk.ProcessObject.GetGlobalDefaultNumberOfThreads()
    torch.set_num_threads(1)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    yield register_with_demons
    torch.set_num_threads(torch_thread_count)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(sitk_thread_count)


def pytest_addoption(parser):
    group = parser.getgroup("mmreg")
    group.addoption(
        "--split", default="validation", choices=["validation", "train"], help="the split of the real scans"
    )
    group.addoption("--pairs", type=int, help="register at most this many pairs of a data set, evenly spaced")
    group.addoption("--weights", help="a U-Net from mmreg train, instead of the shipped one")


def pytest_configure(config):
    max_pair_count = config.getoption("--pairs", None)
    if max_pair_count is not None and max_pair_count < 1:
        raise pytest.UsageError(f"--pairs must be at least 1, not {max_pair_count}")


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    rows = config.stash.get(ROWS_KEY, [])
    if not rows:
        return
    header = ["benchmark", "device", "threads", "ours", "baseline", "ratio", ""]
    table = format_table([header, *(row.format_cells() for row in rows)], "<<>>>><")
    terminalreporter.section("mmreg against its baselines")
    for line in [*describe_environment(), "", *table]:
        terminalreporter.line(line)
