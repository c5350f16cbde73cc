"""The lock that gives one command an output file or directory.

It is an `flock` on a hidden file, so the kernel releases it when its process dies.
"""

import errno
import fcntl
import hashlib
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from mmreg.core.errors import InputError

HIDDEN_PREFIX = ".mmreg-"  # of every file and directory that exists only while an output is written
STAGING_PREFIX = f"{HIDDEN_PREFIX}partial-"
UNSUPPORTED_ERRNOS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP

_holders: list[tuple[int, int, Path, bool]] = []  # process, thread, resolved output path and `is_run`


@contextmanager
def lock_output(path: str | os.PathLike, *, is_run: bool = False) -> Iterator[None]:
    """Refuse the output file or directory `path` to other processes and threads during the block.

    A command holds this from its start. Every writer takes it too, so the holding thread may nest it.
    Missing parent directories are created, and removed afterwards if they are still empty.

    Args:
        path: The output, which need not exist.
        is_run: Whether the block keeps state in `path`, as a training does. A second such block is then
            refused in the holding thread too, where a callback may start it.

    Raises:
        InputError: Another process or thread holds the lock.
        OSError: `path` cannot be written.
    """
    path = Path(path)
    resolved_path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    key = os.getpid(), threading.get_ident(), resolved_path
    is_in_run = (*key, True) in _holders
    if is_run and is_in_run:
        raise _make_locked_error(path)
    with ExitStack() as stack:
        if not is_in_run and (*key, False) not in _holders:
            check_directory_writable(path if path.is_dir() else path.parent)
            with attribute_write_errors(path):
                for lock_path in _list_lock_paths(resolved_path):
                    stack.enter_context(_lock_file(lock_path, path))
        _holders.append((*key, is_run))
        stack.callback(_holders.remove, (*key, is_run))
        yield


def check_directory_writable(directory: Path) -> None:
    """Raise `OSError` unless `directory`, or its nearest existing ancestor, is a writable directory."""
    existing_path = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not existing_path.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "is not a directory", str(existing_path))
    if not os.access(existing_path, os.W_OK | os.X_OK):
        raise PermissionError(errno.EACCES, "is not writable", str(existing_path))


@contextmanager
def attribute_write_errors(output_path: Path) -> Iterator[None]:
    """Name `output_path` in any `OSError` of this block that names no file, or a hidden one."""
    try:
        yield
    except OSError as error:
        if error.errno is None or (error.filename and HIDDEN_PREFIX not in str(error.filename)):
            raise
        raise OSError(error.errno, error.strerror, str(output_path)) from error


def remove_empty_directory(directory: Path) -> None:
    """Remove `directory` if it exists and is empty."""
    with suppress(OSError):
        directory.rmdir()


def _list_lock_paths(path: Path) -> Iterator[Path]:
    """Yield the lock files of `path`, each after the previous one has been locked.

    A directory is locked from inside, since its parent may be read-only. Any other output is locked from
    its parent, and that lock still counts after the output has become a directory.
    """
    name_digest = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]
    outer_lock_path = path.parent / f"{STAGING_PREFIX}{name_digest}.lock"
    if not path.is_dir() or outer_lock_path.exists():
        yield outer_lock_path
    if path.is_dir():
        yield path / f"{STAGING_PREFIX}lock"


@contextmanager
def _lock_file(lock_path: Path, output_path: Path) -> Iterator[None]:
    """Create and lock `lock_path`. Delete it afterwards, with the directories that were created for it."""
    with ExitStack() as stack:
        for directory in reversed(list(takewhile(lambda parent: not parent.exists(), lock_path.parents))):
            directory.mkdir(exist_ok=True)
            stack.callback(remove_empty_directory, directory)
        while True:
            stream = stack.enter_context(open(lock_path, "ab"))
            _acquire_lock(stream.fileno(), output_path)
            with suppress(FileNotFoundError):  # The previous holder may have deleted the opened file.
                if os.path.samestat(os.fstat(stream.fileno()), lock_path.stat()):
                    break
        stack.callback(lock_path.unlink, missing_ok=True)
        yield


def _acquire_lock(descriptor: int, output_path: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _make_locked_error(output_path) from None
    except OSError as error:
        if error.errno not in UNSUPPORTED_ERRNOS:
            raise
        message = "the output's file system has no locks, so a second command on it would not be refused"
        warnings.warn(message, stacklevel=1)


def _make_locked_error(path: Path) -> InputError:
    return InputError(f"another mmreg command is writing to {path}; wait for it, or choose another output")
