"""A preload script for Dask workers. A test triggers each fault with the name of a file."""

import errno
import os
import signal
from contextlib import suppress
from pathlib import Path

from mmreg.cohort import handlers
from mmreg.cohort.output_directory import STATE_DIRECTORY
from mmreg.io import result_store

original_read_pair = handlers.read_guided_pair
original_register_pairs = handlers.register_pairs
original_add_field = result_store.StagedDirectory.add_field


def read_pair(path, *arguments):
    """Kill the worker on a fixed image named crash*, and raise an exception on one named bug*."""
    if Path(path).name.startswith("crash"):
        os.kill(os.getpid(), signal.SIGKILL)
    if Path(path).name.startswith("bug"):
        raise KeyError("injected")
    return original_read_pair(path, *arguments)


def register_pairs(pairs, **options):
    """Raise an exception on several pairs, if a local worker's directory has the file fail-batches."""
    if len(pairs) > 1 and Path("fail-batches").exists():
        raise IndexError("injected")
    return original_register_pairs(pairs, **options)


def add_field(staged_directory, name, *arguments):
    """Fail between a case's two fields, once another case has been published."""
    state_directory = next(
        path for path in staged_directory.staging_directory.parents if path.name == STATE_DIRECTORY
    )
    output_directory = state_directory.parent
    if name == "inverse" and any(output_directory.glob("*/batch.json")):
        if (output_directory.parent / "disk-is-full").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with suppress(FileNotFoundError):  # Only the worker that deletes the file dies.
            (output_directory.parent / "kill-a-worker").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
    original_add_field(staged_directory, name, *arguments)


def dask_setup(worker):
    handlers.read_guided_pair = read_pair
    handlers.register_pairs = register_pairs
    result_store.StagedDirectory.add_field = add_field
