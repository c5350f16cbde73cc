"""Replays an iteration on a GPU as one CUDA graph, which saves launching its kernels one by one."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mmkernels.backends.cuda_support import capture_lock


@dataclass
class _DeviceState:
    """The capture stream and the latest graph of one GPU, which belong to the thread that holds `lock`.

    Each graph reuses the memory pool of the one before, which is never replayed again. A separate pool would
    stay reserved after its graph had been freed.
    """

    lock: AbstractContextManager = field(default_factory=threading.RLock)
    stream: torch.cuda.Stream | None = None
    latest_graph: torch.cuda.CUDAGraph | None = None


_states: dict[int, _DeviceState] = {}


def lock_device(device: torch.device) -> AbstractContextManager:
    """Return the lock to hold while using a `wrap_in_cuda_graph` function, until its results are read.

    Threads would gain nothing from overlapping on one GPU, where they are bound by the interpreter lock. They
    would compete for its memory, and evict the cached tables that another is about to capture.

    Args:
        device: The device of the iteration's tensors.

    Returns:
        The re-entrant lock of that GPU, or for any other device a context that does nothing.
    """
    return _get_state(device).lock if device.type == "cuda" else nullcontext()


def wrap_in_cuda_graph(iteration: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """Return a function that runs `iteration` as one CUDA graph. Other devices call `iteration` itself.

    The first call runs eagerly, which compiles the kernels and uploads their tables. The second captures
    the graph, and from then on each call replays it. A GPU's graphs share one memory pool, so a function must
    not be called again once a later one has been captured: hold `lock_device` while using it.

    Args:
        iteration: A function that changes only tensors, in place, and never waits for the device. Whatever
            else varies between calls goes into its argument, a tensor of fixed shape.

    Returns:
        The function to call in its place.
    """
    argument: Tensor | None = None
    graph: torch.cuda.CUDAGraph | None = None

    def run_iteration(x: Tensor) -> None:
        nonlocal argument, graph
        if not x.is_cuda:
            iteration(x)
        elif argument is None:
            argument = x.clone()
            iteration(argument)
        else:
            with torch.cuda.device(x.device):
                graph = graph or _capture_graph(iteration, argument)
                argument.copy_(x)
                graph.replay()

    return run_iteration


def release_graph_memory(device: torch.device) -> None:
    """Return the graphs' memory pool on `device`, and the allocator's cache, to the driver.

    Args:
        device: A GPU. For any other device this does nothing.
    """
    if device.type == "cuda":
        with capture_lock:
            _get_state(device).latest_graph = None
            torch.cuda.empty_cache()


def _get_state(device: torch.device) -> _DeviceState:
    index = torch.cuda.current_device() if device.index is None else device.index
    return _states.setdefault(index, _DeviceState())


def _capture_graph(iteration: Callable[[Tensor], None], argument: Tensor) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, this neither synchronises the device nor empties the allocator's cache."""
    from mmkernels.backends.cuda import kept_by

    state = _get_state(argument.device)
    state.stream = state.stream or torch.cuda.Stream(argument.device)
    pool = state.latest_graph.pool() if state.latest_graph else None
    graph = torch.cuda.CUDAGraph()
    # The previous graph must have finished with the pool.
    torch.cuda.current_stream(argument.device).synchronize()
    with capture_lock, torch.cuda.stream(state.stream), kept_by(graph):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            iteration(argument)
        finally:
            graph.capture_end()
    state.latest_graph = graph
    return graph
