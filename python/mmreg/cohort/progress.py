"""Shows a run's progress on standard error: a bar on a terminal, or periodic lines in a log."""

import logging
import math
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TimeRemainingColumn
from rich.text import Text

from mmreg.cohort.job import Outcome

LOG_INTERVAL = 30  # seconds

logger = logging.getLogger(__name__)


class CohortProgress:
    """A context manager that displays the counts, the rate and the remaining time, and each failure."""

    def __init__(self, case_count: int) -> None:
        console = Console(stderr=True)
        self._progress = Progress(
            *([BarColumn(20)] if console.is_terminal else []),
            "{task.completed:,}/{task.total:,} cases, {task.fields[failed_count]:,} failed,",
            _RateColumn(),
            TimeRemainingColumn(),
            "left",
            console=console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=math.inf,  # Outcomes arrive in bursts, which may be minutes apart.
        )
        task_id = self._progress.add_task("", total=case_count, failed_count=0)
        self._progress.advance(task_id, 0)  # Measure the rate from now, not from the first outcome.
        (self._task,) = self._progress.tasks
        self._next_log_time = 0.0

    def __enter__(self) -> Self:
        if self._progress.console.is_terminal:
            self._progress.start()
        self._log_status()
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._progress.console.is_terminal:
            self._progress.stop()

    def report_outcome(self, outcome: Outcome) -> None:
        """Count one case. A failure is printed, and its traceback is logged at the DEBUG level."""
        if outcome.error:
            self._progress.update(self._task.id, failed_count=self._task.fields["failed_count"] + 1)
            self._progress.console.out(f"mmreg: {outcome.case_id} failed: {outcome.error}", highlight=False)
        if outcome.traceback:
            logger.debug("traceback of the failed case on the worker:\n%s", outcome.traceback)
        self._progress.advance(self._task.id)
        self._log_status()

    def _log_status(self) -> None:
        """Without a terminal, print the status at the start, after each `LOG_INTERVAL` and at the end."""
        is_due = time.monotonic() >= self._next_log_time or self._task.finished
        if is_due and not self._progress.console.is_terminal:
            self._next_log_time = time.monotonic() + LOG_INTERVAL
            self._progress.console.print(self._progress)


class _RateColumn(ProgressColumn):
    """Cases per second or per minute. rich has columns only for bytes per second."""

    def render(self, task: Task) -> Text:
        if not task.speed:
            return Text("waiting for the workers,")
        return Text(f"{task.speed:.1f} a second," if task.speed >= 1 else f"{60 * task.speed:.1f} a minute,")
