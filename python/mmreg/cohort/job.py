"""The data that the client and the workers exchange: the job, and the outcome of each case."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mmreg._version import __version__
from mmreg.cohort.fingerprints import hash_json
from mmreg.cohort.output_directory import CohortOutputDirectory
from mmreg.io.manifest import Case, CaseType


@dataclass(frozen=True, kw_only=True)
class Job:
    """The configuration that applies to every case of a run.

    Attributes:
        case_type: Pairs or cines.
        options: Keywords of `register` or `track`.
        outputs: The sorted names of the outputs to write.
        compress: Whether to write .nii.gz rather than .nii.
        device: The `device` argument, which each worker resolves.
        shared_files: Keywords whose values are input files, as absolute paths.
        version: The client's version of mmreg.
    """

    case_type: CaseType
    options: dict[str, Any]
    outputs: list[str]
    compress: bool
    device: str = "auto"
    shared_files: dict[str, str] = field(default_factory=dict)
    version: str = __version__

    def compute_config_hash(self, case: Case) -> str:
        """Hash everything but the input files that changes the result of `case` by more than rounding."""
        options = self.options | case.options
        return hash_json([self.case_type.name, options, self.outputs, self.compress, self.version])

    def get_input_paths(self, case: Case) -> dict[str, str]:
        """Return the absolute paths of all inputs of `case`, by column or keyword."""
        return self.shared_files | case.files

    def get_cached_metadata(self, case: Case, output_directory: CohortOutputDirectory) -> dict[str, Any]:
        """Return the batch.json of `case` if its result is complete and of this configuration, or `{}`."""
        metadata = output_directory.read_case_metadata(case.id)
        return metadata if metadata.get("recipe") == self.compute_config_hash(case) else {}


@dataclass(frozen=True, slots=True)
class Outcome:
    """The result of one case.

    Attributes:
        case_id: The manifest's `id`.
        error: The cause of the failure in one line, or "" on success.
        measures: The case's cells of summary.csv, by column.
        traceback: The worker's formatted traceback, if `error` came from an exception.
    """

    case_id: str
    error: str = ""
    measures: Mapping[str, Any] = field(default_factory=dict)
    traceback: str = ""


@dataclass(frozen=True)
class BatchFailure:
    """An exception of a batched fit, as text. It is a bug if none of the cases raises it alone."""

    error: str
    traceback: str


@dataclass(frozen=True)
class TaskResult:
    """What a worker returns for one Dask task: an outcome for each case, and any bugs in batching."""

    outcomes: list[Outcome]
    batch_failures: list[BatchFailure]
