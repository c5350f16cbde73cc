"""Resolves the `device` argument, and turns a GPU's allocation failures into one error type."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch

from mmkernels.lowlevel import check_gpu_supported, find_supported_gpus
from mmreg.core.errors import InputError

# Only torch's allocator has an exception type for this. The driver, CuPy and Triton report the first
# pattern, and cuBLAS, cuDNN and cuFFT the second.
OUT_OF_MEMORY_PATTERN = re.compile("out of memory|ALLOC(ATION)?_FAILED")
# Keywords for a tensor that must not depend on torch's default device and type.
CPU_FLOAT32: dict[str, Any] = {"device": "cpu", "dtype": torch.float32}


class GpuMemoryError(MemoryError):
    """A GPU has too little free memory. The message gives the remedy."""


def choose_device(device: str | torch.device, *, cpu_fallback: bool = True) -> torch.device:
    """Return the device to compute on, after checking that the kernels can run there.

    Args:
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if torch finds one.
        cpu_fallback: Whether "auto" selects the CPU, with one warning for each process, if the kernels
            can run on none of the GPUs.

    Raises:
        InputError: `device` is malformed, does not exist, or is an unsupported GPU.
        ImportError: A package that the GPU kernels need is missing.
    """
    if device == "auto":
        if not torch.cuda.is_available() or (cpu_fallback and not _probe_gpus()):
            return torch.device("cpu")
        with _convert_unsupported_error():
            supported = find_supported_gpus()
        return torch.device("cuda" if len(supported) == torch.cuda.device_count() else f"cuda:{supported[0]}")
    match = re.fullmatch(r"(cpu|cuda)(?::(0|[1-9][0-9]{0,2}))?", str(device))
    if match is None:
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}")
    device_type, index = match.groups()
    if device_type == "cuda":
        if int(index or 0) >= torch.cuda.device_count():
            raise InputError(
                f"device {device} is not available: torch finds {torch.cuda.device_count()} GPUs"
            )
        with _convert_unsupported_error():
            check_gpu_supported(int(index) if index else torch.cuda.current_device())
    return torch.device(device)


def list_gpus(device: str) -> list[torch.device]:
    """Return the GPUs that worker processes may use for this `device` argument; none for the CPU."""
    selected_device = choose_device(device)
    if selected_device.type == "cpu":
        return []
    if ":" in device:
        return [selected_device]
    return [torch.device("cuda", index) for index in find_supported_gpus()]


def has_fused_kernels(device: torch.device) -> bool:
    """Return whether `mmkernels` can compute on tensors of `device`."""
    return device.type == "cpu" or (device.type == "cuda" and device.index in _probe_gpus())


@contextmanager
def convert_out_of_memory(task: str, device: torch.device, remedy: str) -> Iterator[None]:
    """Raise `GpuMemoryError`, with `task` and `remedy` in its message, if an allocation on a GPU fails.

    A failed allocation of a CPU tensor raises `MemoryError`.
    """
    try:
        yield
    except RuntimeError as error:
        is_out_of_memory = isinstance(error, torch.OutOfMemoryError) or OUT_OF_MEMORY_PATTERN.search(
            str(error)
        )
        if is_out_of_memory and _is_gpu(device):  # on a CPU, such an error comes from a user's callable
            raise GpuMemoryError(f"{device} is out of memory for {task}: {remedy}") from error
        if "DefaultCPUAllocator" in str(error):
            raise MemoryError(f"the host is out of memory for {task} with these settings") from error
        raise


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def _probe_gpus() -> tuple[int, ...]:
    """Return the indices of the supported GPUs, or warn and return none."""
    try:
        return find_supported_gpus()
    except (ImportError, NotImplementedError) as error:
        warnings.warn(f"running on the CPU, because {error}", stacklevel=1)
        return ()


@contextmanager
def _convert_unsupported_error() -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise InputError(f"{error}; use --device cpu") from error


@contextmanager
def use_standard_defaults() -> Iterator[None]:
    """Make the CPU and float32 torch's defaults during the block, if the caller has changed them."""
    with ExitStack() as stack:
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        yield
