"""One run over a manifest: skips the finished cases, processes the rest, and writes the summary."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mmreg.cohort.fingerprints import compute_stat_signature
from mmreg.cohort.job import Job, Outcome
from mmreg.cohort.output_directory import CohortOutputDirectory, lock_output_directory
from mmreg.cohort.progress import CohortProgress
from mmreg.cohort.summary import check_summary_replaceable, write_summary
from mmreg.cohort.tasks import map_in_threads
from mmreg.core.errors import InputError, format_error
from mmreg.io.manifest import SUMMARY_FILE, Case

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunCounts:
    """The numbers of cases by outcome. `ok` includes `flagged`, and `skipped`, which were up to date."""

    ok: int
    skipped: int
    flagged: int
    failed: int


def run_cohort(
    cases: list[Case], job: Job, output_path: Path, *, scheduler_address: str | None, worker_count: int | None
) -> RunCounts:
    """Bring the results of `cases` up to date, and show the progress on standard error.

    If an exception ends the run, summary.csv is still written, and marks the remaining cases "not finished".
    A run that is refused, or cannot write that summary, keeps the earlier one if it has changed no case.

    Args:
        cases: The rows of the manifest.
        job: The configuration of every case.
        output_path: The directory for summary.csv and a subdirectory for each case.
        scheduler_address: That of an existing Dask cluster, or None to start a local one.
        worker_count: The size of the local cluster, or None for the default.

    Raises:
        InputError: `output_path` is locked or has a foreign summary.csv, or a worker cannot run `job`.
        OSError: `output_path` cannot be written, or the cluster failed.
    """
    summary_path = output_path / SUMMARY_FILE
    with lock_output_directory(output_path, job.case_type.layout) as output_directory:
        check_summary_replaceable(summary_path)
        backup_path = output_directory.scratch_directory / SUMMARY_FILE
        outcomes = _find_cached_outcomes(cases, job, output_directory)
        skipped_count = len(outcomes)
        pending_cases = [case for case in cases if case.id not in outcomes]
        logger.debug("%d case(s) are up to date, and %d pending", skipped_count, len(pending_cases))
        progress = CohortProgress(len(pending_cases))

        def record_outcome(outcome: Outcome) -> None:
            outcomes[outcome.case_id] = outcome
            progress.report_outcome(outcome)

        try:
            with suppress(FileNotFoundError):  # It would be stale if this run were killed.
                summary_path.rename(backup_path)
            if pending_cases:
                with progress:
                    from mmreg.cohort.cluster import run_cases  # Dask is slow to import.

                    run_cases(
                        pending_cases,
                        job,
                        output_directory,
                        scheduler_address=scheduler_address,
                        worker_count=worker_count,
                        report_outcome=record_outcome,
                    )
            write_summary(summary_path, [outcomes[case.id] for case in cases])
        except BaseException as error:
            # A worker may have published cases that it has not reported.
            new_outcomes = _find_cached_outcomes(pending_cases, job, output_directory)
            if new_outcomes or not isinstance(error, InputError):
                with suppress(OSError):  # The disk may be full, and `error` is the one to report.
                    write_summary(summary_path, _complete_outcomes(cases, outcomes | new_outcomes, error))
            if not new_outcomes and not summary_path.exists():
                with suppress(OSError):
                    backup_path.rename(summary_path)
            raise
    failed_count = sum(bool(outcome.error) for outcome in outcomes.values())
    return RunCounts(
        ok=len(cases) - failed_count,
        skipped=skipped_count,
        flagged=sum(bool(outcome.measures.get("flags")) for outcome in outcomes.values()),
        failed=failed_count,
    )


def _complete_outcomes(
    cases: list[Case], outcomes: dict[str, Outcome], error: BaseException
) -> list[Outcome]:
    """Return an outcome for each case of a run that `error` ended."""
    cause = "interrupted" if isinstance(error, KeyboardInterrupt) else format_error(error)
    return [outcomes.get(case.id, Outcome(case.id, f"not finished: {cause}")) for case in cases]


def _find_cached_outcomes(
    cases: list[Case], job: Job, output_directory: CohortOutputDirectory
) -> dict[str, Outcome]:
    """Return, by id, the outcomes of the finished cases whose input files have an unchanged status."""

    def read_outcome(case: Case) -> Outcome | None:
        with suppress(OSError, ValueError):  # A worker will raise it again, as the case's error.
            metadata = job.get_cached_metadata(case, output_directory)
            if metadata and metadata["signature"] == compute_stat_signature(job.get_input_paths(case)):
                return Outcome(case.id, measures=metadata["measures"])
        return None

    existing_names = set(os.listdir(output_directory.path))
    outcomes = map_in_threads(read_outcome, [case for case in cases if case.id in existing_names])
    return {outcome.case_id: outcome for outcome in outcomes if outcome is not None}
