"""The client's side of a run: submits the cases to a Dask cluster, and retries those whose workers die."""

import logging
import uuid
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from distributed import Client, KilledWorker, as_completed
from distributed.comm import resolve_address
from distributed.scheduler import NoWorkerError

from mmreg.cohort.job import BatchFailure, Job, Outcome
from mmreg.cohort.local_cluster import choose_worker_count, start_local_cluster
from mmreg.cohort.output_directory import CohortOutputDirectory
from mmreg.cohort.ssl_workaround import install_ssl_workaround
from mmreg.cohort.tasks import partition_cases, run_inspection_task, run_processing_task
from mmreg.core.errors import InputError
from mmreg.io.manifest import Case

CPU_TASK_CAPACITY = 16  # small cases
GPU_TASK_CAPACITY = 64
WORKER_START_TIMEOUT = 10  # seconds
WORKER_DEATH_ERROR = (
    "the worker process died on every attempt, even with this case alone: "
    "out of memory, or a crash in a library"
)
DASK_LOGGERS = "dask", "distributed", "tornado", "asyncio"  # The last two are those of its event loop.

logger = logging.getLogger(__name__)


def run_cases(
    cases: list[Case],
    job: Job,
    output_directory: CohortOutputDirectory,
    *,
    scheduler_address: str | None,
    worker_count: int | None,
    report_outcome: Callable[[Outcome], None],
) -> None:
    """Process `cases` on a Dask cluster.

    Args:
        cases: At least one case.
        job: The configuration of every case.
        output_directory: Where the workers publish the results.
        scheduler_address: That of an existing cluster, or None to start a local one.
        worker_count: The size of the local cluster, or None for the default.
        report_outcome: Called once for each case, in the order of completion.

    Raises:
        InputError: `scheduler_address` is malformed, or a worker cannot run `job`.
        ConnectionError: The cluster failed.
        OSError: The scheduler is unreachable, or the disk is full.
    """
    verbose = logging.getLogger("mmreg").isEnabledFor(logging.DEBUG)
    with _convert_cluster_errors(), ExitStack() as stack:
        if not verbose:
            stack.enter_context(_silence_dask_loggers())
        client = stack.enter_context(_connect_client(scheduler_address, verbose=verbose))
        stack.callback(output_directory.end_run)
        inspection = client.submit(
            run_inspection_task, job=job, output_directory=output_directory, pure=False
        )
        gpu_count, warning_messages = inspection.result()
        for message in warning_messages:
            warnings.warn(message, stacklevel=1)
        if scheduler_address is None:
            if gpu_count == 0:
                job = replace(job, device="cpu")  # Otherwise each worker would repeat a fallback warning.
            worker_count = min(worker_count or choose_worker_count(gpu_count), len(cases))
            client.cluster.scale(worker_count)
            _wait_for_workers(client, worker_count)

        connected_count = len(client.nthreads())
        task_capacity = GPU_TASK_CAPACITY if gpu_count else CPU_TASK_CAPACITY
        tasks = partition_cases(cases, task_capacity, max(connected_count, 1))
        logger.debug("%d task(s) for %d worker(s) with %d GPU(s)", len(tasks), connected_count, gpu_count)
        _TaskRunner(client, job, output_directory, report_outcome).run_with_retries(tasks)
        if scheduler_address is None:  # Dask fails to close a worker that it is restarting.
            _wait_for_workers(client, len(client.cluster.workers))


@dataclass
class _TaskRunner:
    """Runs tasks on a cluster, and reports their results."""

    client: Client
    job: Job
    output_directory: CohortOutputDirectory
    report_outcome: Callable[[Outcome], None]
    reported_batch_errors: set[str] = field(default_factory=set)

    def run_with_retries(self, tasks: list[list[Case]]) -> None:
        """Run `tasks`, and isolate each case that kills its worker.

        Dask fails every task that a dying worker held. Their cases are retried as one task each, and those
        that fail again are retried with nothing else running.
        """
        lost_cases = self._run_tasks(tasks)
        lost_cases = self._run_tasks([[case] for case in lost_cases])
        for case in lost_cases:
            if self._run_tasks([[case]]):
                self.report_outcome(Outcome(case.id, WORKER_DEATH_ERROR))

    def _run_tasks(self, tasks: list[list[Case]]) -> list[Case]:
        """Run `tasks` concurrently, and return the cases of those whose workers died."""
        key_prefix = f"mmreg-{uuid.uuid4().hex}"
        cases_by_key = {(key_prefix, index): cases for index, cases in enumerate(tasks)}
        function = partial(run_processing_task, job=self.job, output_directory=self.output_directory)
        # No list of futures is kept, so that Dask frees each result once it is reported.
        completed = as_completed(
            self.client.map(function, tasks, key=list(cases_by_key)), loop=self.client.loop
        )
        lost_cases = []
        for future in completed:
            try:
                result = future.result()
            except KilledWorker:
                logger.debug("a worker died with a task of %d case(s)", len(cases_by_key[future.key]))
                lost_cases += cases_by_key[future.key]
                continue
            for failure in result.batch_failures:
                self._report_batch_failure(failure)
            for outcome in result.outcomes:
                self.report_outcome(outcome)
        return lost_cases

    def _report_batch_failure(self, failure: BatchFailure) -> None:
        if failure.error in self.reported_batch_errors:
            return
        self.reported_batch_errors.add(failure.error)
        warnings.warn(
            f"a batched fit failed ({failure.error}), so its cases were fitted separately, which is slower. "
            "None of them raises this error alone, so it is a bug in mmreg; --verbose shows the traceback",
            stacklevel=1,
        )
        logger.debug("traceback of the batched fit on the worker:\n%s", failure.traceback)


def _connect_client(scheduler_address: str | None, *, verbose: bool) -> AbstractContextManager[Client]:
    if scheduler_address is None:
        return start_local_cluster(verbose=verbose)
    try:
        resolve_address(scheduler_address)  # A `Client` with a malformed address takes a minute to close.
    except (ValueError, OSError) as error:
        raise InputError(
            f"--scheduler must look like tcp://HOST:8786, not {scheduler_address!r}: {error}"
        ) from error
    install_ssl_workaround()
    return Client(scheduler_address, set_as_default=False)


def _wait_for_workers(client: Client, worker_count: int) -> None:
    with suppress(TimeoutError):  # Continue without a worker that died at start-up.
        client.wait_for_workers(worker_count, timeout=WORKER_START_TIMEOUT)


@contextmanager
def _convert_cluster_errors() -> Iterator[None]:
    """Raise Dask's failures as `ConnectionError`, which the command line prints as one line."""
    try:
        yield
    except CancelledError as error:
        raise ConnectionError("the connection to the scheduler was lost") from error
    except (KilledWorker, NoWorkerError, RuntimeError) as error:
        raise ConnectionError(f"the cluster failed: {error}") from error


@contextmanager
def _silence_dask_loggers() -> Iterator[None]:
    """Silence `DASK_LOGGERS`, and their descendants, some of which Dask gives levels of their own."""
    names = [name for name in list(logging.root.manager.loggerDict) if name.split(".")[0] in DASK_LOGGERS]
    with ExitStack() as stack:
        for dask_logger in map(logging.getLogger, names):
            stack.callback(dask_logger.setLevel, dask_logger.level)
            dask_logger.setLevel(logging.CRITICAL + 1)
        yield
