"""Starts a private Dask cluster on this machine. Only its workers get process-wide tuning."""

import ctypes
import logging
import os
import platform
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver
from typing import Any

import dask
import dask.system
from distributed import Client, LocalCluster, Worker, WorkerPlugin
from distributed.system import MEMORY_LIMIT
from distributed.utils import get_mp_context

from mmreg.cohort.ssl_workaround import install_ssl_workaround

MEMORY_PER_WORKER = 2**31  # bytes
WORKERS_PER_GPU = 4  # One process cannot read and write as fast as a GPU fits.
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONSAFEPATH": "1",  # Import no module from the working directory.
}
DASK_VARIABLES = "PYTHONHASHSEED", "__DASK_PARENT_PID"  # Dask sets these besides its configured ones.
DASK_CONFIG: dict[str, Any] = {
    "distributed.worker.multiprocessing-method": "forkserver" if sys.platform == "linux" else "spawn",
    "distributed.scheduler.allowed-failures": 1,
    "distributed.scheduler.no-workers-timeout": "2 minutes",
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
}
M_TRIM_THRESHOLD = -1  # Parameters of glibc's mallopt.
M_MMAP_THRESHOLD = -3
MALLOC_THRESHOLD_BYTES = 2**25


class LocalWorkerSetup(WorkerPlugin):
    """Configures the process of each local worker, including one that Dask restarts."""

    def setup(self, worker: Worker) -> None:
        install_ssl_workaround()
        if platform.libc_ver()[0] == "glibc":
            # Dask makes malloc return freed memory at once, so each new tensor would page-fault again.
            for parameter in M_TRIM_THRESHOLD, M_MMAP_THRESHOLD:
                ctypes.CDLL(None).mallopt(parameter, MALLOC_THRESHOLD_BYTES)


@contextmanager
def start_local_cluster(*, verbose: bool) -> Iterator[Client]:
    """Yield the client of a new cluster with one worker. Unless `verbose`, Dask's output is silenced."""
    install_ssl_workaround()  # The scheduler runs in this process.
    with _set_worker_environment(), dask.config.set(DASK_CONFIG):
        if sys.platform == "linux":
            _start_fork_server()
        with (
            LocalCluster(
                n_workers=1,
                threads_per_worker=2,
                memory_limit=0,
                security=True,  # TLS with a temporary key, because other users can reach loopback too.
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",  # Dask always starts an HTTP server. It has no routes.
                scheduler_kwargs={"dashboard": False},
                silence_logs=False if verbose else logging.CRITICAL,
            ) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            client.register_plugin(LocalWorkerSetup())
            yield client


def choose_worker_count(gpu_count: int) -> int:
    """Return the default number of workers for this machine's cores, memory and `gpu_count` GPUs."""
    max_count = max(min(dask.system.cpu_count(), MEMORY_LIMIT // MEMORY_PER_WORKER), 1)
    if gpu_count == 0:
        return max_count
    return max(min(max_count, WORKERS_PER_GPU * gpu_count), gpu_count)


def _start_fork_server() -> None:
    """Import torch once for all workers, in the background while the scheduler starts."""
    get_mp_context().set_forkserver_preload(["mmreg.cohort.preload"])
    # The workers inherit the ignored SIGINT, so only the client handles Ctrl-C.
    original_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, original_handler)


@contextmanager
def _set_worker_environment() -> Iterator[None]:
    """Set `WORKER_ENVIRONMENT`. On exit, restore it and the variables that Dask sets to spawn a worker."""
    names = [*WORKER_ENVIRONMENT, *DASK_VARIABLES, *dask.config.get("distributed.nanny.pre-spawn-environ")]
    original_values = {name: os.environ.get(name) for name in names}
    os.environ.update(WORKER_ENVIRONMENT)
    try:
        yield
    finally:
        for name, value in original_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
