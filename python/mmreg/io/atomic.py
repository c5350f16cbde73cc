"""Atomic writes of files, and the checks that precede them.

Output is written in a hidden staging directory on the same file system, and then renamed.
"""

import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mmreg.core.errors import InputError
from mmreg.io.output_lock import STAGING_PREFIX, attribute_write_errors, check_directory_writable, lock_output


@contextmanager
def write_file_atomically(
    path: str | os.PathLike, *, overwrite: bool, durable: bool = False
) -> Iterator[Path]:
    """Yield a temporary path with the same file name, and rename it to `path` if the block succeeds.

    Args:
        path: The output file. Missing parent directories are created.
        overwrite: Whether `path` may exist.
        durable: Whether to flush the file to disk before the rename.

    Raises:
        InputError: Another command is writing `path`.
        OSError: As in `check_output_file`, or the write failed. It names `path`.
    """
    path = Path(path)
    with lock_output(path):
        check_output_file(path, overwrite=overwrite)
        with make_staging_directory(path.parent, path) as staging_directory:
            staged_path = staging_directory / path.name
            yield staged_path
            if durable:
                with open(staged_path, "rb") as stream:
                    os.fsync(stream.fileno())
            staged_path.replace(path)


@contextmanager
def make_staging_directory(parent: Path, output_path: Path) -> Iterator[Path]:
    """Yield a new hidden directory in `parent`, and delete it afterwards unless it has been renamed.

    An `OSError` from writing into it names `output_path`.
    """
    # tempfile.mkdtemp would set the mode 0o700, which a rename would pass on to the output.
    staging_directory = parent / f"{STAGING_PREFIX}{uuid.uuid4().hex[:12]}"
    with attribute_write_errors(output_path):
        staging_directory.mkdir(parents=True)
        try:
            yield staging_directory
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def check_output_file(path: str | os.PathLike, *, overwrite: bool) -> None:
    """Raise `OSError` if `path` cannot be written, is a directory, or exists without `overwrite`."""
    check_directory_writable(Path(path).parent)
    if Path(path).is_dir():
        raise IsADirectoryError(errno.EISDIR, "is a directory", str(path))
    if os.path.lexists(path) and not overwrite:
        message = "already exists; choose another output, or use --overwrite (overwrite=True in Python)"
        raise FileExistsError(errno.EEXIST, message, str(path))


def check_inputs_not_overwritten(inputs: Iterable[Path | None], outputs: Iterable[Path]) -> None:
    """Raise `InputError` if one of `outputs` resolves to one of `inputs`, even with --overwrite."""
    resolved_outputs = {path.resolve() for path in outputs}
    for path in inputs:
        if path is not None and path.resolve() in resolved_outputs:
            raise InputError(f"{path} is an input, and would be replaced; choose another --out")
