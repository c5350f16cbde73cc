"""Which files may be replaced: those that a record lists, and that still have the recorded digest.

Results, cohorts, training and the demo keep their digests in different records, and all apply these rules.
"""

import errno
import hashlib
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

# By file name, the SHA-256 digests that mmreg wrote. A file has two while it is being replaced.
type OwnedFiles = Mapping[str, Collection[str]]

DIGEST_PLACEHOLDER = "0" * 64
MAX_COPY_SECONDS = 60  # A copy that resets modification times writes a directory within this time.


def compute_digest(content: bytes) -> str:
    """Return the SHA-256 digest of `content`."""
    return hashlib.sha256(content).hexdigest()


def compute_file_digest(path: str | os.PathLike) -> str:
    """Return the SHA-256 digest of a file."""
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def compute_directory_digests(directory: Path) -> dict[str, str]:
    """Return the digest of each file of a staging directory, by name in sorted order."""
    return {path.name: compute_file_digest(path) for path in sorted(directory.iterdir())}


def embed_digest(content: bytes) -> bytes:
    """Replace the first `DIGEST_PLACEHOLDER` in `content` with the digest of `content`."""
    return content.replace(DIGEST_PLACEHOLDER.encode(), compute_digest(content).encode(), 1)


def matches_embedded_digest(content: bytes, digest: object) -> bool:
    """Return whether `content`, which states its own `digest`, is as `embed_digest` returned it."""
    return compute_digest(content.replace(str(digest).encode(), DIGEST_PLACEHOLDER.encode(), 1)) == digest


def has_content(path: Path) -> bool:
    """Return whether replacing `path` would lose data. A power failure can leave an output empty."""
    return os.path.lexists(path) and not (path.is_file() and path.stat().st_size == 0)


def check_replaceable(directory: Path, owned_files: OwnedFiles, new_names: Iterable[str] = ()) -> None:
    """Check that `owned_files` can be deleted from `directory`, and `new_names` written, without a loss.

    Raises:
        FileExistsError: One of `owned_files` was modified, or one of `new_names` exists and is not owned.
    """
    for name, digests in owned_files.items():
        path = directory / name
        if has_content(path) and not (path.is_file() and compute_file_digest(path) in digests):
            raise make_modified_error(path)
    for name in new_names:
        if name not in owned_files and has_content(directory / name):
            raise make_unlisted_error(directory / name)


def adopt_files(record_path: Path, names: Iterable[str]) -> OwnedFiles:
    """Return the present digests of the files that a record lists without digests.

    The record was written last, so a file that is newer than it was modified, and gets no digest.
    """
    deadline = record_path.stat().st_mtime + MAX_COPY_SECONDS
    paths = [record_path.parent / name for name in names]
    return {
        path.name: [compute_file_digest(path)] if path.is_file() and path.stat().st_mtime <= deadline else []
        for path in paths
    }


def make_modified_error(path: Path) -> FileExistsError:
    """Return the error for an output that differs from what was written."""
    message = "was modified after mmreg wrote it, and is kept; move or delete it, or choose another output"
    return FileExistsError(errno.EEXIST, message, str(path))


def make_unlisted_error(path: Path) -> FileExistsError:
    """Return the error for a file that has the name of an output, but that no record of its type lists."""
    message = "is not what an earlier run of this type wrote, and is kept; move it, or choose another output"
    return FileExistsError(errno.EEXIST, message, str(path))
