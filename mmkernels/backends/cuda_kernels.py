"""Compiles, verifies and launches the entry points of `csrc/cuda/launch.cu` on the current device."""

import ctypes
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np
import torch
from torch import Tensor

from mmkernels.backends import nvrtc, self_test
from mmkernels.backends.kernel_arguments import Extent, Launch


class Stream(NamedTuple):
    """The only attribute of a CuPy stream that a launch reads."""

    ptr: int


_verified_kernels: dict[tuple[str, int], Any] = {}  # by entry point and device index


def get_current_stream(device_index: int) -> Stream:
    # A private function, on which Triton and Inductor rely too. The public torch.cuda.current_stream builds a
    # Stream object at each call, which adds several microseconds to a launch.
    return Stream(torch._C._cuda_getCurrentRawStream(device_index))


def check_not_capturing(subject: str) -> None:
    """Raise an error during a capture, in which `subject` cannot be compiled or uploaded."""
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"The first use of {subject} cannot be captured in a CUDA graph: "
            "run the same call once beforehand"
        )


def count_blocks(packed: Extent) -> int:
    return packed.batch_size * packed.pass_count * math.ceil(packed.element_count / nvrtc.BLOCK_SIZE)


def get_kernel(launch: Launch) -> Any:
    """Return the entry point that takes the arguments of `launch` by value."""

    def run_case(kernel: Any, case: Launch) -> None:
        enqueue_kernel(kernel, case.like.get_device(), case.pack_struct())

    return _load_kernel(f"MM_ENTRY({launch.symbol})", launch.symbol, [launch], run_case)


def get_step_kernel(launch: Launch) -> Any:
    """Return the entry point that reads the arguments of `launch` from a table."""

    def run_case(kernel: Any, case: Launch) -> None:
        packed = case.pack_struct()
        enqueue_step(kernel, upload_table([0], [packed], case.like.device), 0, count_blocks(packed))

    return _load_kernel(f"MM_STEP_ENTRY({launch.symbol})", f"{launch.symbol}_step", [launch], run_case)


def get_program_kernel(launches: Sequence[Launch]) -> Any:
    """Return the entry point for whole tables, whose kernel indices refer to the kernels of `launches`."""
    symbols = [launch.symbol for launch in launches]

    def run_case(kernel: Any, case: Launch) -> None:
        table = upload_table([symbols.index(case.symbol)], [case.pack_struct()], case.like.device)
        enqueue_program(kernel, table, len(case.like))

    return _load_kernel(nvrtc.make_program_entry(symbols), "program", launches, run_case)


def upload_table(kernel_indices: Sequence[int], structs: Sequence[Extent], device: torch.device) -> Tensor:
    """Return `(steps, STEP_BYTES)`: an array of the C++ struct `Step`, for use on the current stream."""
    rows = (
        (bytes(ctypes.c_longlong(index)) + bytes(packed)).ljust(nvrtc.STEP_BYTES, b"\0")
        for index, packed in zip(kernel_indices, structs, strict=True)
    )
    table = torch.frombuffer(bytearray().join(rows), dtype=torch.uint8).view(-1, nvrtc.STEP_BYTES)
    return table.to(device, non_blocking=True)  # the driver stages pageable memory before it returns


def enqueue_kernel(kernel: Any, device_index: int, packed: Extent) -> None:
    by_value = np.frombuffer(bytes(packed), f"V{ctypes.sizeof(packed)}")
    kernel((count_blocks(packed),), (nvrtc.BLOCK_SIZE,), (by_value,), stream=get_current_stream(device_index))


def enqueue_step(kernel: Any, table: Tensor, index: int, block_count: int) -> None:
    address = np.uint64(table.data_ptr() + index * nvrtc.STEP_BYTES)
    kernel((block_count,), (nvrtc.BLOCK_SIZE,), (address,), stream=get_current_stream(table.get_device()))


def enqueue_program(kernel: Any, table: Tensor, batch_size: int) -> None:
    arguments = np.uint64(table.data_ptr()), np.int64(len(table))
    stream = get_current_stream(table.get_device())
    kernel((batch_size,), (nvrtc.PROGRAM_BLOCK_SIZE,), arguments, stream=stream)


def _load_kernel(
    entry: str, name: str, launches: Sequence[Launch], run_case: Callable[[Any, Launch], None]
) -> Any:
    """At its first use, compile an entry point or load it from CuPy's disk cache, and run its self-tests."""
    key = entry, launches[0].like.get_device()
    if key not in _verified_kernels:
        check_not_capturing(f"the kernel {name}")
        logging.getLogger(__name__).debug("loading %s on cuda:%d", *key)
        source = nvrtc.make_source(entry, {launch.symbol: launch.arguments.struct for launch in launches})
        kernel = cupy.RawKernel(source, name, nvrtc.OPTIONS).kernel
        for launch in launches:
            self_test.verify_cuda_kernel(partial(run_case, kernel), launch)
        _verified_kernels.setdefault(key, kernel)
    return _verified_kernels[key]
