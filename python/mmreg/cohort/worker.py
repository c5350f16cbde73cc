"""The worker's side of a task: read the cases, fit them in batches and write them. Each fails separately."""

import errno
import os
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch
from distributed import get_worker

from mmreg._version import __version__
from mmreg.cohort.fingerprints import compute_content_hash, compute_stat_signature
from mmreg.cohort.handlers import HANDLERS, CaseInputs, ResultWriter
from mmreg.cohort.job import BatchFailure, Job, Outcome, TaskResult
from mmreg.cohort.output_directory import CohortOutputDirectory, RunEndedError
from mmreg.cohort.warning_capture import capture_warnings
from mmreg.core.device import convert_out_of_memory, list_gpus
from mmreg.core.errors import InputError, format_error
from mmreg.io.manifest import Case
from mmreg.models.weights import load_weights

BATCH_VOXELS = 2**22  # A batch ends at this many voxels read, since compressed files understate their size.

# One thread of a worker fits at a time, while the other reads or writes files.
_fit_lock = threading.Lock()


def inspect_worker(job: Job, output_directory: CohortOutputDirectory) -> tuple[int, list[str]]:
    """Check that this worker can run `job`.

    Returns:
        The number of GPUs that the worker may use, and the warnings to show once for the command.

    Raises:
        InputError: The worker has another version of mmreg, cannot access `output_directory`, lacks the
            device or cannot load the weights.
    """
    if __version__ != job.version:
        raise InputError(f"a worker has mmreg {__version__}, but this command has {job.version}")
    if not output_directory.is_running:
        raise InputError(
            f"a worker cannot access {output_directory.path}; it must be on a shared file system"
        )
    warning_messages: list[str] = []
    with capture_warnings(warning_messages):
        gpus = list_gpus(job.device)
    if "weights" in job.shared_files:
        load_weights(job.shared_files["weights"])
    return len(gpus), warning_messages


def process_cases(cases: list[Case], job: Job, output_directory: CohortOutputDirectory) -> TaskResult:
    """Compute and publish `cases`. Finished ones are skipped, since Dask reruns a dead worker's tasks.

    Raises:
        OSError: The disk is full.
        RunEndedError: The command has ended.
    """
    attempts = [_Attempt(case, job, output_directory) for case in cases]
    unread_attempts = deque(attempts)
    batch_failures = []
    while unread_attempts:
        if failure := _process_batch(_read_batch(unread_attempts), job):
            batch_failures.append(failure)
    return TaskResult([attempt.outcome for attempt in attempts], batch_failures)


@dataclass(eq=False)
class _Attempt:
    """The state of one case within a task."""

    case: Case
    job: Job
    output_directory: CohortOutputDirectory
    outcome: Outcome = field(init=False)
    error_type: type[Exception] | None = None
    fingerprints: dict[str, str] = field(default_factory=dict)
    warning_messages: list[str] = field(default_factory=list)

    @contextmanager
    def record_diagnostics(self) -> Iterator[None]:
        """Attribute this block's warnings and exception to the case. A full disk ends the run instead."""
        try:
            with capture_warnings(self.warning_messages):
                yield
        except RunEndedError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(error.errno, error.strerror, str(self.output_directory.path)) from None
            self.outcome = Outcome(self.case.id, format_error(error), traceback=traceback.format_exc())
            self.error_type = type(error)

    def read_inputs(self) -> CaseInputs | None:
        """Read the case's images, or return None if its stored result is up to date."""
        input_paths = self.job.get_input_paths(self.case)
        metadata = self.job.get_cached_metadata(self.case, self.output_directory)
        # Computed before reading, so that a file which changes in between invalidates the result.
        self.fingerprints = {
            "signature": compute_stat_signature(input_paths),
            "contents": compute_content_hash(input_paths),
        }
        if metadata.get("contents") == self.fingerprints["contents"]:
            self.output_directory.update_case_metadata(self.case.id, metadata | self.fingerprints)
            self.outcome = Outcome(self.case.id, measures=metadata["measures"])
            return None
        self.output_directory.check_inputs_preserved(self.case.id, input_paths.values())
        return HANDLERS[self.job.case_type.name].read_case(self.case, self.job)

    def publish_result(self, write_result: ResultWriter) -> None:
        with self.output_directory.make_staging_directory(self.case.id) as staging_directory:
            result_directory = staging_directory / "result"
            measures = write_result(result_directory)
            measures["warnings"] = self._redact_paths("; ".join(dict.fromkeys(self.warning_messages)))
            config_hash = self.job.compute_config_hash(self.case)
            metadata = {"recipe": config_hash, **self.fingerprints, "measures": measures}
            self.output_directory.publish_case(result_directory, self.case.id, metadata)
        self.outcome = Outcome(self.case.id, measures=measures)

    def _redact_paths(self, text: str) -> str:
        """Replace each input path, which may contain a patient's name, with its manifest column."""
        # Longest first, because one path may be a prefix of another.
        for column, path in sorted(self.case.files.items(), key=lambda item: -len(item[1])):
            text = text.replace(path, column)
        return text


type _Batch = dict[_Attempt, CaseInputs]
type _Writers = dict[_Attempt, ResultWriter]


def _read_batch(unread_attempts: deque[_Attempt]) -> _Batch:
    """Pop and read cases up to `BATCH_VOXELS`. Those that fail or are up to date are left out."""
    batch: _Batch = {}
    while unread_attempts and sum(inputs.voxel_count for inputs in batch.values()) < BATCH_VOXELS:
        attempt = unread_attempts.popleft()
        with attempt.record_diagnostics():
            if inputs := attempt.read_inputs():
                batch[attempt] = inputs
    return batch


def _process_batch(batch: _Batch, job: Job) -> BatchFailure | None:
    device = _choose_worker_device(job)
    with _fit_lock:
        writers, failure = _fit_batch(batch, job, device)
    for attempt, write_result in writers.items():
        with attempt.record_diagnostics(), _convert_out_of_memory(device):
            attempt.publish_result(write_result)
    return failure


def _fit_batch(batch: _Batch, job: Job, device: torch.device) -> tuple[_Writers, BatchFailure | None]:
    """Fit the cases together. After a warning or an exception, fit them separately to attribute it.

    Returns:
        The writers of the cases that succeeded, and the batch's exception if no case raises one of its type.
    """
    handler = HANDLERS[job.case_type.name]
    if not handler.supports_batching or len(batch) < 2:
        return _fit_separately(batch, job, device), None
    warning_messages: list[str] = []
    try:
        with capture_warnings(warning_messages), _convert_out_of_memory(device):
            writers = dict(zip(batch, handler.fit_cases(list(batch.values()), job, device), strict=True))
    except Exception as error:
        # Keep only text, because the exception's frames hold the batch's device memory.
        failure = BatchFailure(format_error(error), traceback.format_exc())
        error_type = type(error)
    else:
        return _fit_separately(batch, job, device) if warning_messages else writers, None
    writers = _fit_separately(batch, job, device)
    is_reproduced = any(attempt.error_type is error_type for attempt in batch)
    is_bug = not is_reproduced and not issubclass(error_type, MemoryError)  # A batch needs more memory.
    return writers, failure if is_bug else None


def _fit_separately(batch: _Batch, job: Job, device: torch.device) -> _Writers:
    writers: _Writers = {}
    for attempt, inputs in batch.items():
        with attempt.record_diagnostics(), _convert_out_of_memory(device):
            (writers[attempt],) = HANDLERS[job.case_type.name].fit_cases([inputs], job, device)
    if device.type == "cuda":
        try:
            torch.cuda.current_stream(device).synchronize()
        except RuntimeError:  # A kernel fault corrupts the CUDA context, so have Dask restart the process.
            os._exit(1)
    return writers


def _convert_out_of_memory(device: torch.device) -> AbstractContextManager[None]:
    return convert_out_of_memory("this case", device, "lower --workers, or use --device cpu")


def _choose_worker_device(job: Job) -> torch.device:
    """Assign GPUs round-robin to local workers, whose names are indices. Other workers use their first."""
    gpus = list_gpus(job.device)
    if not gpus:
        return torch.device("cpu")
    worker_name = get_worker().name
    return gpus[worker_name % len(gpus) if isinstance(worker_name, int) else 0]
