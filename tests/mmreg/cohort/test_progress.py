import time

import pytest

from mmreg.cohort.job import Outcome
from mmreg.cohort.progress import CohortProgress


@pytest.fixture
def set_time(monkeypatch):
    """A function that sets the monotonic clock of rich and of mmreg, in seconds from 1000."""
    clock = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr("rich.console.monotonic", lambda: clock[0])

    def set_seconds(seconds):
        clock[0] = 1000.0 + seconds

    return set_seconds


def test_log_has_failures_and_periodic_status_lines(set_time, capsys):
    with CohortProgress(4) as progress:
        for seconds, error in (10, ""), (40, "[bold] is not markup"), (50, ""), (60, ""):
            set_time(seconds)
            progress.report_outcome(Outcome("case", error))
    assert capsys.readouterr().err.splitlines() == [
        "0/4 cases, 0 failed, waiting for the workers, -:--:-- left",
        "mmreg: case failed: [bold] is not markup",
        "2/4 cases, 1 failed, 3.0 a minute, 0:00:40 left",
        "4/4 cases, 1 failed, 4.0 a minute, 0:00:00 left",
    ]


def test_terminal_has_a_bar(set_time, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with CohortProgress(2) as progress:
        set_time(0.5)
        progress.report_outcome(Outcome("case"))
    stderr = capsys.readouterr().err
    assert "━" in stderr
    assert "1/2 cases, 0 failed, 2.0 a second" in stderr
