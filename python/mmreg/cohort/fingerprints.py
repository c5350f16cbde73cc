"""Detects changed files: cheaply from their file status, or exactly from their bytes.

Both digests are stored in batch.json, so a change to their computation invalidates finished cases.
"""

import json
import os
import re
import stat
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from mmreg.core.errors import InputError
from mmreg.io.ownership import compute_digest, compute_file_digest

HEADER_SUFFIXES = ".mhd", ".mha", ".nhdr", ".nrrd"  # These formats may keep their voxels in other files.
MAX_HEADER_BYTES = 2**16
DATA_FILE_FIELD = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:)[ \t]*(.*?)\s*$", re.MULTILINE)


def compute_stat_signature(inputs: Mapping[str, str]) -> str:
    """Hash the path, inode, size and timestamps of each file of `inputs`. Only detached headers are read."""
    return hash_json(
        {name: [(file, _stat_file(file)) for file in _list_files(path)] for name, path in inputs.items()}
    )


def compute_output_signature(directory: Path, names: Iterable[str]) -> str:
    """Hash the inode, size and timestamps of each file. Any write changes its status change time."""
    return hash_json({name: _stat_file(os.path.join(directory, name)) for name in names})


def compute_content_hash(inputs: Mapping[str, str]) -> str:
    """Hash the bytes of each file of `inputs`, and its relative path if the input is a directory."""
    return hash_json({name: _hash_input_files(path) for name, path in inputs.items()})


def hash_json(value: Any) -> str:
    """Return the SHA-256 digest of `value` as JSON with sorted keys."""
    return compute_digest(json.dumps(value, sort_keys=True).encode())


def _hash_input_files(path: str) -> list[tuple[str, str]]:
    is_directory = os.path.isdir(path)
    return [
        (file.removeprefix(path) if is_directory else "", _hash_file(file, _stat_file(file)))
        for file in _list_files(path)
    ]


def _list_files(path: str) -> list[str]:
    """Return every file that a reader of `path` may open."""
    mode = os.stat(path).st_mode
    parent, name = os.path.split(path)
    if stat.S_ISDIR(mode):
        return _list_files_recursively(path)
    if name.upper() == "DICOMDIR":
        return _list_files_recursively(parent)
    if not stat.S_ISREG(mode):  # Reading a pipe could block indefinitely.
        raise InputError(f"{path} is neither a regular file nor a directory")
    if not name.lower().endswith(HEADER_SUFFIXES):
        return [path]
    with open(path, "rb") as stream:
        match = DATA_FILE_FIELD.search(stream.read(MAX_HEADER_BYTES))
    if match is None or match[1].upper() == b"LOCAL":
        return [path]
    data_file = os.path.join(parent, os.fsdecode(match[1]))
    if os.path.isfile(data_file):
        return [path, data_file]
    return _list_files_recursively(parent)  # The field is a list or a pattern of file names.


def _list_files_recursively(root: str) -> list[str]:
    tree = os.walk(root, followlinks=True)
    paths = (os.path.join(directory, name) for directory, _, names in tree for name in names)
    return sorted(filter(os.path.isfile, paths))


def _stat_file(file: str) -> tuple[int, ...]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=64)  # An atlas or a weights file is an input of every case.
def _hash_file(file: str, file_status: tuple[int, ...]) -> str:
    """Return the SHA-256 digest of `file`. `file_status` is in the cache key, to invalidate stale entries."""
    return compute_file_digest(file)
