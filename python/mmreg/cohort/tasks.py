"""Dask tasks: how the cases are partitioned into them, and the functions that they call.

The client pickles these functions and the scheduler unpickles them, so each imports `worker` only when
it runs.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

from mmreg.cohort.job import Job, TaskResult
from mmreg.cohort.output_directory import CohortOutputDirectory
from mmreg.io.manifest import Case

SMALL_CASE_BYTES = 2**16  # A case with larger input files counts as several towards a task's capacity.
IO_THREAD_COUNT = 16
MAX_PENDING_FUTURES = 256  # A future takes more memory than its case.


def run_inspection_task(job: Job, output_directory: CohortOutputDirectory) -> tuple[int, list[str]]:
    """Call `worker.inspect_worker`."""
    from mmreg.cohort import worker

    return worker.inspect_worker(job, output_directory)


def run_processing_task(cases: list[Case], job: Job, output_directory: CohortOutputDirectory) -> TaskResult:
    """Call `worker.process_cases`."""
    from distributed import get_worker

    from mmreg.cohort import ssl_workaround, worker

    if get_worker().address.startswith("tls://"):
        ssl_workaround.install_ssl_workaround()  # The workers of a user's cluster have not run `preload`.
    return worker.process_cases(cases, job, output_directory)


def partition_cases(cases: list[Case], task_capacity: int, worker_count: int) -> list[list[Case]]:
    """Split `cases` into tasks of consecutive cases, each worth at most `task_capacity` small ones.

    The tasks shrink towards the end, so that the workers finish at the same time.
    """
    tasks: list[list[Case]] = []
    remaining_capacity = 0.0
    max_length = 0
    for index, (case, cost) in enumerate(zip(cases, map_in_threads(_estimate_cost, cases), strict=True)):
        if cost > remaining_capacity or len(tasks[-1]) == max_length:
            tasks.append([])
            remaining_capacity = task_capacity
            max_length = math.ceil((len(cases) - index) / (2 * worker_count))
        tasks[-1].append(case)
        remaining_capacity -= cost
    return tasks


def map_in_threads[S, T](function: Callable[[S], T], items: Sequence[S]) -> Iterator[T]:
    """Yield `function(item)` in order. Threads hide the latency of a network file system."""
    with ThreadPoolExecutor(IO_THREAD_COUNT) as pool:
        for chunk in batched(items, MAX_PENDING_FUTURES):
            yield from pool.map(function, chunk)


def _estimate_cost(case: Case) -> float:
    """Return the cost of `case` in small cases. It is infinite for a DICOM study, which fills a task."""
    paths = case.files.values()
    if not all(os.path.isfile(path) and not path.lower().endswith(".zip") for path in paths):
        return math.inf
    return max(sum(map(os.path.getsize, paths)) / SMALL_CASE_BYTES, 1)
