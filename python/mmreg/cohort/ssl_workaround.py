"""Keeps one broken TLS connection from breaking all the others of its thread.

From Python 3.13, a broken pipe stays in OpenSSL's per-thread error queue, and the next read or write on any
connection raises it again: https://github.com/python/cpython/issues/148594. Dask runs all connections of
a process in one thread, so one dead worker would disconnect the rest.
"""

import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from tornado.iostream import SSLIOStream


@cache
def install_ssl_workaround() -> None:
    """Make tornado clear the error queue before each TLS read and write, if this Python needs it.

    The patch lasts for the process, so call this only in one that uses TLS or belongs to mmreg.
    """
    if sys.version_info < (3, 13):
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
        def call_with_empty_queue(*arguments: Any) -> Any:
            with suppress(ssl.SSLError):
                context.set_ciphers("")  # `ssl` does not expose ERR_clear_error, but this failure calls it.
            return method(*arguments)

        return call_with_empty_queue

    for name in "read_from_fd", "write_to_fd":
        setattr(SSLIOStream, name, wrap_method(getattr(SSLIOStream, name)))
