"""The error type for users' mistakes, and its presentation as one line."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


class InputError(ValueError):
    """An argument, option or file is invalid. The message names it and the cause."""


# The command line prints these as one line. Any other exception is a bug, and shows its traceback.
USER_ERRORS = InputError, OSError, ImportError, MemoryError, FloatingPointError


def format_error(error: BaseException) -> str:
    """Return `error` as one line, which starts with its type unless it is one of `USER_ERRORS`."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    text = " ".join(str(error).splitlines())
    if isinstance(error, USER_ERRORS):
        return text or "out of memory"
    return f"{type(error).__name__}: {text}"


@contextmanager
def prefix_errors(prefix: str, error_type: type[Exception] = InputError) -> Iterator[None]:
    """Raise any `error_type` of this block as an `InputError` whose message starts with `prefix`."""
    try:
        yield
    except error_type as error:
        raise InputError(f"{prefix}: {error}") from error


def prefix_read_errors(path: str | os.PathLike) -> AbstractContextManager[None]:
    """Name `path` in any `ValueError` of this block, which is how parsers report malformed content."""
    return prefix_errors(f"cannot read {path}", ValueError)
