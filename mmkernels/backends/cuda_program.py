"""Runs a recorded chain of kernels on a GPU, from a table of their arguments in device memory.

Small 2D items go through one launch, in which a block runs every step for one item. Otherwise each step is a
launch of its own in a CUDA graph. Such a graph reads only its table, so it is reused for any tensors, and
holds none of their memory.
"""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from mmkernels.backends import cuda_kernels, nvrtc
from mmkernels.backends.cuda_support import capture_lock
from mmkernels.backends.kernel_arguments import Extent, Launch

MAX_FUSED_ELEMENTS = 2**17  # of one item in one step, unless the batch has an item for each multiprocessor
MAX_GRAPH_COUNT = 64  # each holds a table of under 20 kB


class Program:
    """A function that runs `launches`, which are not empty, in order on the current stream."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches = launches  # their tensors own the memory that the table points to
        self.device = launches[0].like.device
        self.device_index = launches[0].like.get_device()
        structs = [launch.pack_struct() for launch in launches]
        by_symbol = dict(sorted({launch.symbol: launch for launch in launches}.items()))
        kernel_indices = [list(by_symbol).index(launch.symbol) for launch in launches]
        self.table = cuda_kernels.upload_table(kernel_indices, structs, self.device)
        with torch.cuda.device(self.device_index):
            self.is_fused = _should_fuse(launches, structs, self.device_index)
            if self.is_fused:
                self.kernel = cuda_kernels.get_program_kernel(list(by_symbol.values()))
            else:
                # With powers of two, few graphs serve all shapes and batch sizes.
                self.steps = tuple(
                    (
                        cuda_kernels.get_step_kernel(launch),
                        1 << (cuda_kernels.count_blocks(x) - 1).bit_length(),
                    )
                    for launch, x in zip(launches, structs, strict=True)
                )

    def __call__(self) -> None:
        with torch.cuda.device(self.device_index):
            if self.is_fused:
                cuda_kernels.enqueue_program(self.kernel, self.table, len(self.launches[0].like))
            elif torch.cuda.is_current_stream_capturing():
                _enqueue_steps(self.steps, self.table)
            else:
                stream = cuda_kernels.get_current_stream(self.device_index)
                _get_graph(self.steps, self.device, stream).replay_with_table(self.table)


def _should_fuse(launches: Sequence[Launch], structs: Sequence[Extent], device_index: int) -> bool:
    """The 3D kernels and those in float64 need more registers than a thread of such a block has."""
    batch_size = structs[0].batch_size
    if any(x.like.ndim != 4 or x.like.dtype != torch.float32 or len(x.like) != batch_size for x in launches):
        return False
    is_small = all(x.pass_count * x.element_count <= MAX_FUSED_ELEMENTS for x in structs)
    return is_small or batch_size >= torch.cuda.get_device_properties(device_index).multi_processor_count


def _enqueue_steps(steps: Sequence[tuple[Any, int]], table: Tensor) -> None:
    for index, (kernel, block_count) in enumerate(steps):
        cuda_kernels.enqueue_step(kernel, table, index, block_count)


class _Graph:
    """A CUDA graph of (kernel, block count) for each step, for use on one stream."""

    def __init__(self, steps: Sequence[tuple[Any, int]], device: torch.device) -> None:
        with torch.inference_mode(False):
            self.table = torch.empty(len(steps), nvrtc.STEP_BYTES, dtype=torch.uint8, device=device)
        self.source_table: Tensor | None = None
        self.lock = threading.Lock()
        self.graph = torch.cuda.CUDAGraph()
        with capture_lock, torch.cuda.stream(torch.cuda.Stream(device)):
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                _enqueue_steps(steps, self.table)
            finally:
                self.graph.capture_end()

    def replay_with_table(self, table: Tensor) -> None:
        with self.lock:
            if table is not self.source_table:
                self.table.copy_(table)
                self.source_table = table
            self.graph.replay()


@lru_cache(maxsize=MAX_GRAPH_COUNT)
def _get_graph(
    steps: tuple[tuple[Any, int], ...], device: torch.device, stream: cuda_kernels.Stream
) -> _Graph:
    return _Graph(steps, device)
