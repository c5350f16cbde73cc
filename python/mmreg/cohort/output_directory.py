"""A cohort's output directory: which cases are finished, and how a case's directory is replaced atomically.

A case is written under the run's scratch directory and then renamed. Its batch.json records its inputs and
configuration, so the case directories are the only state: there is no index that could disagree with them.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmreg.cohort.fingerprints import compute_output_signature
from mmreg.core.errors import InputError
from mmreg.io import ownership, result_store
from mmreg.io.atomic import check_inputs_not_overwritten, make_staging_directory
from mmreg.io.layouts import Layout
from mmreg.io.output_lock import (
    attribute_write_errors,
    check_directory_writable,
    lock_output,
    remove_empty_directory,
)

METADATA_FORMAT = 1
METADATA_FILE = "batch.json"
STATE_DIRECTORY = ".mmreg-batch"  # In the output directory.
BACKUP_DIRECTORY = "replaced"  # In the state directory.
RUNNING_MARKER = "running"  # In the scratch directory.


class RunEndedError(Exception):
    """The command that submitted this task has ended, and another may be writing its output directory."""


@dataclass(frozen=True)
class CohortOutputDirectory:
    """The output directory during one run. The client sends this object to the workers.

    Attributes:
        path: The absolute path of the directory.
        layout: The files of each case.
        scratch_directory: This run's temporary files, on the same file system.
    """

    path: Path
    layout: Layout
    scratch_directory: Path

    @property
    def is_running(self) -> bool:
        """Whether the run still accepts results."""
        return (self.scratch_directory / RUNNING_MARKER).exists()

    def end_run(self) -> None:
        """Make the workers discard the results that they have not yet published."""
        (self.scratch_directory / RUNNING_MARKER).unlink(missing_ok=True)

    def read_case_metadata(self, case_id: str) -> dict[str, Any]:
        """Return the batch.json of a case whose files are all present and unmodified, or `{}`.

        The files are hashed only if their status has changed, and batch.json then gets the new status.

        Raises:
            InputError: The case's directory is the user's, or holds another type of result.
            FileExistsError: One of the case's files was modified.
        """
        case_directory = self.path / case_id
        metadata = self._read_own_metadata(case_directory)
        signature = None
        if metadata.get("format") == METADATA_FORMAT:
            with suppress(FileNotFoundError):
                signature = compute_output_signature(case_directory, metadata["sizes"])
        if signature and signature == metadata.get("output_signature"):
            return metadata
        owned_files = self._read_owned_files(case_directory, metadata)
        ownership.check_replaceable(case_directory, owned_files)
        if not signature or not all(ownership.has_content(case_directory / name) for name in owned_files):
            return {}
        metadata["digests"] = {name: digest for name, (digest,) in owned_files.items()}
        metadata["output_signature"] = signature
        with suppress(OSError, RunEndedError):  # The case is finished even without the new status.
            self.update_case_metadata(case_id, metadata)
        return metadata

    def check_inputs_preserved(self, case_id: str, input_paths: Iterable[str]) -> None:
        """Raise `InputError` if recomputing the case would remove one of `input_paths`."""
        case_directory = self.path / case_id
        if generated_files := _list_generated_files(case_directory, self.layout):
            outputs = [case_directory / name for name in generated_files]
            check_inputs_not_overwritten([Path(path) for path in input_paths], outputs)

    def make_staging_directory(self, case_id: str) -> AbstractContextManager[Path]:
        """Return a temporary directory under the scratch directory, which is cleaned even after a kill."""
        self._check_running()
        return make_staging_directory(self.scratch_directory, self.path / case_id)

    def publish_case(self, staged_directory: Path, case_id: str, metadata: dict[str, Any]) -> None:
        """Add batch.json to `staged_directory`, and rename it to the case's directory.

        An earlier result is replaced, and the files that the user added to it are kept.

        Raises:
            InputError: As in `read_case_metadata`.
            FileExistsError: An earlier output was modified, or one of the user's files has an output's name.
            RunEndedError: The run has ended.
        """
        digests = ownership.compute_directory_digests(staged_directory)
        sizes: dict[str, int | None] = {name: (staged_directory / name).stat().st_size for name in digests}
        sizes[self.layout.record_name] = None  # The record holds a duration, so its size varies between runs.
        metadata = {
            "format": METADATA_FORMAT,
            **metadata,
            "sizes": sizes,
            "digests": digests,
            "output_signature": compute_output_signature(staged_directory, digests),
        }
        result_store.write_record(staged_directory / METADATA_FILE, metadata)
        self._check_running()
        case_directory = self.path / case_id
        if not case_directory.is_dir():
            staged_directory.rename(case_directory)
            return
        owned_files = self._read_owned_files(case_directory, self._read_own_metadata(case_directory))
        ownership.check_replaceable(case_directory, owned_files, digests)
        backup_path = self.path / STATE_DIRECTORY / BACKUP_DIRECTORY / case_id
        case_directory.rename(backup_path)
        staged_directory.rename(case_directory)
        _finish_replace(backup_path, self.path, self.layout)

    def update_case_metadata(self, case_id: str, metadata: dict[str, Any]) -> None:
        """Replace the batch.json of a finished case atomically."""
        # Not staged in the case's directory, where a killed worker's leftover would count as a user's file.
        with self.make_staging_directory(case_id) as staging_directory:
            result_store.write_record(staging_directory / METADATA_FILE, metadata)
            (staging_directory / METADATA_FILE).replace(self.path / case_id / METADATA_FILE)

    def _read_own_metadata(self, case_directory: Path) -> dict[str, Any]:
        """Return batch.json, or `{}` if it or `case_directory` is empty, or the directory is missing."""
        is_empty = case_directory.is_dir() and not os.listdir(case_directory)
        if is_empty or not os.path.lexists(case_directory):
            return {}
        metadata = None if case_directory.is_symlink() else read_metadata(case_directory)
        if metadata is None:
            raise InputError(
                f"{case_directory} exists and was not written by mmreg batch; "
                "move it, or choose another --out"
            )
        if metadata and self.layout.record_name not in metadata["sizes"]:
            raise InputError(
                f"{case_directory} holds another type of result; move it, or choose another --out"
            )
        return metadata

    def _read_owned_files(self, case_directory: Path, metadata: dict[str, Any]) -> ownership.OwnedFiles:
        if "digests" in metadata:
            return {name: [digest] for name, digest in metadata["digests"].items()}
        if not metadata:
            return result_store.read_owned_files(case_directory, self.layout)
        # Without digests, compare the sizes too. batch.json is rewritten when inputs are touched, so its
        # modification time is used only if the record is missing.
        record_path = case_directory / self.layout.record_name
        reference_path = record_path if record_path.exists() else case_directory / METADATA_FILE
        owned_files = dict(ownership.adopt_files(reference_path, metadata["sizes"]))
        for name, size in metadata["sizes"].items():
            if owned_files[name] and size not in (None, (case_directory / name).stat().st_size):
                owned_files[name] = []
        return owned_files

    def _check_running(self) -> None:
        if not self.is_running:
            raise RunEndedError


@contextmanager
def lock_output_directory(path: Path, layout: Layout) -> Iterator[CohortOutputDirectory]:
    """Lock `path` for one run, and clean up after this run and any killed one.

    Raises:
        InputError: Another command is writing to `path`.
        OSError: `path` cannot be written.
    """
    state_directory = path.absolute() / STATE_DIRECTORY
    scratch_directory = state_directory / f"run-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        stack.enter_context(lock_output(path, is_run=True))
        with attribute_write_errors(path):
            if not path.is_dir():
                check_directory_writable(path)
                path.mkdir()
                stack.callback(remove_empty_directory, path)
            stack.callback(_delete_state, state_directory, layout)
            (state_directory / BACKUP_DIRECTORY).mkdir(parents=True, exist_ok=True)
            _clean_staging(state_directory, layout)
            scratch_directory.mkdir()
            (scratch_directory / RUNNING_MARKER).touch()
        yield CohortOutputDirectory(path.absolute(), layout, scratch_directory)


def _delete_state(state_directory: Path, layout: Layout) -> None:
    _clean_staging(state_directory, layout)
    shutil.rmtree(state_directory, ignore_errors=True)


def _clean_staging(state_directory: Path, layout: Layout) -> None:
    """Delete the scratch directories of all runs, and resolve interrupted replacements."""
    for directory in [*state_directory.glob("run-*"), *state_directory.glob("trash-*")]:
        _delete_directory(directory, state_directory)
    for backup_path in list(state_directory.glob(f"{BACKUP_DIRECTORY}/*")):
        _finish_replace(backup_path, state_directory.parent, layout)


def _finish_replace(backup_path: Path, output_path: Path, layout: Layout) -> None:
    """Move the user's files from a backup to the new case directory, or restore it if there is none."""
    case_directory = output_path / backup_path.name
    if not case_directory.exists():
        backup_path.rename(case_directory)
        return
    for name in set(os.listdir(backup_path)) - _list_generated_files(backup_path, layout):
        if ownership.has_content(backup_path / name) or not (case_directory / name).exists():
            (backup_path / name).rename(case_directory / name)
    _delete_directory(backup_path, output_path / STATE_DIRECTORY)


def _delete_directory(directory: Path, state_directory: Path) -> None:
    """Rename `directory` before deleting it, so that no process can publish it partly deleted."""
    trash_directory = directory.rename(state_directory / f"trash-{uuid.uuid4().hex}")
    shutil.rmtree(trash_directory, ignore_errors=True)


def _list_generated_files(case_directory: Path, layout: Layout) -> set[str]:
    """Return the names of the files that `mmreg batch` wrote to `case_directory`."""
    metadata = read_metadata(case_directory)
    if metadata is None:
        return set()
    if metadata:
        return {METADATA_FILE, *metadata["sizes"]}
    return {METADATA_FILE, *result_store.read_owned_files(case_directory, layout)}


def read_metadata(case_directory: Path) -> dict[str, Any] | None:
    """Return batch.json; `{}` if a power failure emptied it; None if `mmreg batch` did not write one."""
    try:
        content = (case_directory / METADATA_FILE).read_bytes()
        if not content:
            return {}
        metadata = json.loads(content)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return metadata if isinstance(metadata, dict) and {"recipe", "sizes"} <= metadata.keys() else None
