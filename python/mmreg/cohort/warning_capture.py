"""Captures mmreg's warnings separately for each thread.

`warnings.catch_warnings` is process-wide, so it would mix the warnings of a worker's threads. Here all
capturing threads use one hook, which the last of them removes, since the worker may run other users' tasks.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

PACKAGE_DIRECTORY = str(Path(__file__).parents[1])

_lock = threading.Lock()
_messages_by_thread: dict[int, list[str]] = {}
_hook_stack = ExitStack()


@contextmanager
def capture_warnings(messages: list[str]) -> Iterator[None]:
    """Append to `messages`, rather than show, each `UserWarning` that mmreg issues in this thread.

    Other warnings are shown as usual. Those of a library may quote a header, and so a patient's name, and
    must not reach a result. Calls must not be nested.
    """
    thread_id = threading.get_ident()
    with _lock:
        if not _messages_by_thread:
            _hook_stack.enter_context(_install_hook())
        _messages_by_thread[thread_id] = messages
    try:
        yield
    finally:
        with _lock:
            del _messages_by_thread[thread_id]
            if not _messages_by_thread:
                _hook_stack.close()


@contextmanager
def _install_hook() -> Iterator[None]:
    """Replace `warnings.showwarning`. Unlike `catch_warnings`, this may always exit in another thread."""
    original_hook = warnings.showwarning
    original_filters = list(warnings.filters)

    def route_warning(message: Warning | str, category: type[Warning], filename: str, *args: Any) -> None:
        messages = _messages_by_thread.get(threading.get_ident())
        if messages is not None and category is UserWarning and filename.startswith(PACKAGE_DIRECTORY):
            messages.append(str(message))
        else:
            original_hook(message, category, filename, *args)

    warnings.showwarning = route_warning  # type: ignore[assignment]
    # By default a repeated warning is shown once, and the second case would lose it.
    warnings.filterwarnings("always", category=UserWarning, module=r"mmreg\.")
    try:
        yield
    finally:
        warnings.showwarning = original_hook
        warnings.filters = original_filters
