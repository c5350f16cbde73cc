"""Result directories: the files of a `Layout`, with a JSON record that lists them and their digests."""

import errno
import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmreg._version import __version__
from mmreg.core.errors import InputError, prefix_read_errors
from mmreg.core.grid import Grid
from mmreg.core.image import Image
from mmreg.io import ownership
from mmreg.io.atomic import check_output_file, make_staging_directory
from mmreg.io.layouts import PAIR_LAYOUT, Layout
from mmreg.io.output_lock import HIDDEN_PREFIX, check_directory_writable, lock_output
from mmreg.io.writers import write_image

FORMAT_VERSION = 1
# With the record's name, the file that lists the old and new digests while a result is being replaced.
JOURNAL_PREFIX = f"{HIDDEN_PREFIX}journal-"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StagedDirectory:
    """A result directory that is being written.

    Attributes:
        staging_directory: The hidden directory that receives the files.
        layout: The type of result.
        compress: Whether to write .nii.gz instead of .nii.
    """

    staging_directory: Path
    layout: Layout
    compress: bool

    def get_path(self, name: str) -> Path:
        """Return the path at which to write the layout's file `name`."""
        return self.staging_directory / (name + ".gz" if self.compress and name.endswith(".nii") else name)

    def add_image(self, name: str, image: Image) -> None:
        """Write `image` as NIfTI. `name` has no suffix."""
        write_image(self.get_path(name + ".nii"), image)

    def add_field(self, name: str, displacement: np.ndarray, grid: Grid) -> None:
        """Write `displacement`, `(D, *grid.shape)` in voxels, as NIfTI. `name` has no suffix."""
        from mmreg.io import nifti

        nifti.write_field(self.get_path(name + ".nii"), displacement, grid)

    def add_record(self, record: dict[str, Any]) -> None:
        """Write `record` with the versions, and the names and digests of the files so far. Call this last."""
        digests = ownership.compute_directory_digests(self.staging_directory)
        record = {"format": FORMAT_VERSION, "version": __version__, **record, "files": list(digests)}
        record["digests"] = digests | {self.layout.record_name: ownership.DIGEST_PLACEHOLDER}
        self.get_path(self.layout.record_name).write_bytes(ownership.embed_digest(_encode_record(record)))


def check_output_directory(
    directory: str | os.PathLike,
    layout: Layout = PAIR_LAYOUT,
    *,
    overwrite: bool,
    outputs: Iterable[str] = (),
    moved_name: str | None = None,
) -> None:
    """Check, before a result is computed, that `write_result_directory` will accept it.

    Args:
        directory: The output directory.
        layout: The type of result.
        overwrite: Whether to replace an existing result.
        outputs: The outputs of `layout` that will be written.
        moved_name: A file of the earlier result that will be renamed first, and so may have been modified.

    Raises:
        FileExistsError: `directory` has a file of `layout` without `overwrite`, a modified file of an earlier
            result, or a file of `outputs` that is not part of an earlier result.
        OSError: `directory` cannot be written.
    """
    new_names = [name for name in layout.list_output_files(outputs) if name != moved_name]
    _find_replaced_files(Path(directory), layout, new_names, overwrite=overwrite, moved_name=moved_name)


@contextmanager
def write_result_directory(
    directory: str | os.PathLike, layout: Layout = PAIR_LAYOUT, *, overwrite: bool, compress: bool = True
) -> Iterator[StagedDirectory]:
    """Yield a staged result, and move it atomically to `directory` if the block succeeds.

    Args:
        directory: The output directory, which may exist and contain the user's files.
        layout: The type of result.
        overwrite: Whether to replace an existing result, if its files are unmodified.
        compress: Whether to write .nii.gz instead of .nii.

    Raises:
        InputError: Another command is writing `directory`.
        OSError: As in `check_output_directory`, or the write failed. An existing result is unchanged.
    """
    directory = Path(directory)
    with lock_output(directory):
        if not overwrite:  # With `overwrite`, the check needs the names of the new files.
            check_output_directory(directory, layout, overwrite=False)
        parent = directory if directory.is_dir() else directory.parent
        with make_staging_directory(parent, directory) as staging_directory:
            yield StagedDirectory(staging_directory, layout, compress)
            if directory.is_dir():
                _replace_files(staging_directory, directory, layout, overwrite=overwrite)
            else:
                check_directory_writable(directory)
                staging_directory.rename(directory)


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Write `record` as JSON. The write is not atomic, so `path` should be in a staging directory."""
    path.write_bytes(_encode_record(record))


def read_record(directory: str | os.PathLike, layout: Layout = PAIR_LAYOUT) -> dict[str, Any]:
    """Return the record of the result in `directory`.

    Raises:
        FileNotFoundError: There is no record.
        InputError: The record is not JSON, or has another format version.
    """
    path = Path(directory, layout.record_name)
    if not path.is_file():
        message = f"is not a finished result: it has no {path.name}"
        raise FileNotFoundError(errno.ENOENT, message, str(directory))
    with prefix_read_errors(path):
        record = json.loads(path.read_text(encoding="utf-8"))
        if not isinstance(record, dict) or record.get("format") != FORMAT_VERSION:
            raise InputError(f"it is not a result of format {FORMAT_VERSION}, which this version reads")
    return record


def read_field(
    directory: str | os.PathLike, name: str, grid: Grid, layout: Layout = PAIR_LAYOUT
) -> np.ndarray:
    """Return the displacement `name`, such as "forward" or "forward_003", `(D, *grid.shape)` in voxels.

    Raises:
        InputError: The record does not list that field, or its file is damaged or on another grid.
    """
    from mmreg.io import nifti

    for path in list_required_files(directory, layout):
        if path.name.startswith(name + ".nii"):
            with prefix_read_errors(path):
                return nifti.read_field(path, grid)
    raise InputError(f"{directory} was saved without its fields")


def list_required_files(directory: str | os.PathLike, layout: Layout = PAIR_LAYOUT) -> list[Path]:
    """Return the paths that `load` reads from a result: the record and the fields that it lists."""
    field_prefixes = layout.outputs["fields"]
    field_names = [name for name in list_recorded_files(directory, layout) if name.startswith(field_prefixes)]
    return [Path(directory, name) for name in (layout.record_name, *field_names)]


def list_recorded_files(directory: str | os.PathLike, layout: Layout = PAIR_LAYOUT) -> list[str]:
    """Return the file names of `layout` that the record in `directory` lists, if it has a valid record."""
    try:
        recorded_names = read_record(directory, layout).get("files", [])
    except (FileNotFoundError, InputError):
        return []
    return [name for name in layout.file_names if name in recorded_names]


def read_owned_files(directory: Path, layout: Layout) -> ownership.OwnedFiles:
    """Return the digests of the files that an earlier result of `layout` wrote to `directory`, if any."""
    with suppress(FileNotFoundError, ValueError):
        journal = json.loads((directory / f"{JOURNAL_PREFIX}{layout.record_name}").read_bytes())
        return {name: journal[name] for name in layout.file_names if name in journal}
    try:
        record = read_record(directory, layout)
    except (FileNotFoundError, InputError):
        return {}
    record_path = directory / layout.record_name
    if "digests" not in record:
        return ownership.adopt_files(record_path, [record_path.name, *list_recorded_files(directory, layout)])
    digests = record["digests"] if isinstance(record["digests"], dict) else {}
    content = record_path.read_bytes()
    if not ownership.matches_embedded_digest(content, digests.get(record_path.name)):
        return {record_path.name: []}
    digests[record_path.name] = ownership.compute_digest(content)
    return {name: [digests[name]] for name in layout.file_names if name in digests}


def _find_replaced_files(
    directory: Path,
    layout: Layout,
    new_names: Iterable[str],
    *,
    overwrite: bool,
    moved_name: str | None = None,
) -> ownership.OwnedFiles:
    """Return the files that a result with `new_names` replaces, or raise as `check_output_directory` does."""
    check_directory_writable(directory)
    if not directory.is_dir():
        return {}
    owned_files = {name: x for name, x in read_owned_files(directory, layout).items() if name != moved_name}
    ownership.check_replaceable(directory, owned_files, new_names)
    if not overwrite:
        for name in layout.file_names:
            check_output_file(directory / name, overwrite=False)
    return owned_files


def _replace_files(staging_directory: Path, directory: Path, layout: Layout, *, overwrite: bool) -> None:
    """Move a staged result into an existing directory, and delete the files of the earlier result.

    The old record is deleted first and the new one is moved last, so that a mixture of old and new files
    never looks finished. In between, the journal keeps that mixture replaceable.
    """
    new_digests = ownership.compute_directory_digests(staging_directory)
    old_files = _find_replaced_files(directory, layout, new_digests, overwrite=overwrite)
    logger.debug("the output directory exists; replacing %d files of an earlier result", len(old_files))
    journal = {name: list(digests) for name, digests in old_files.items()}
    for name, digest in new_digests.items():
        journal.setdefault(name, []).append(digest)
    journal_name = f"{JOURNAL_PREFIX}{layout.record_name}"
    write_record(staging_directory / journal_name, journal)
    (staging_directory / journal_name).replace(directory / journal_name)
    for name in [layout.record_name, *old_files]:
        (directory / name).unlink(missing_ok=True)
    for name in sorted(new_digests, key=lambda name: name == layout.record_name):
        (staging_directory / name).replace(directory / name)
    (directory / journal_name).unlink()


def _encode_record(record: dict[str, Any]) -> bytes:
    return (json.dumps(record, indent=2) + "\n").encode()
