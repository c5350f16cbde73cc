"""Determines which GPUs the CUDA backend can run on, without creating a CUDA context."""

import threading
from functools import cache

import torch

MIN_CAPABILITY = 8, 0  # the first with TF32 tensor cores

capture_lock = threading.Lock()  # torch supports one capture of a CUDA graph at a time in a process


@cache
def find_supported_gpus() -> tuple[int, ...]:
    """Find the GPUs that the kernels can run on, without creating a CUDA context.

    Returns:
        Their indices, of which there is at least one.

    Raises:
        ImportError: CuPy or Triton is missing or cannot load. The message says what to install.
        NotImplementedError: torch is a ROCm build, or no GPU has the minimum compute capability.
    """
    if torch.version.hip:
        raise NotImplementedError("the GPU kernels need an NVIDIA GPU and a CUDA build of torch, not ROCm")
    _check_packages()
    indices = range(torch.cuda.device_count())
    supported = tuple(i for i in indices if torch.cuda.get_device_capability(i) >= MIN_CAPABILITY)
    if not supported:
        raise _make_capability_error(0)
    _check_compilers()
    return supported


def check_gpu_supported(index: int) -> None:
    """Raise an error unless the kernels can run on one GPU.

    Args:
        index: The CUDA device index.

    Raises:
        ImportError: CuPy or Triton is missing or cannot load. The message says what to install.
        NotImplementedError: torch is a ROCm build, or the GPU's compute capability is under 8.0.
    """
    if index not in find_supported_gpus():
        raise _make_capability_error(index)


def _make_capability_error(index: int) -> NotImplementedError:
    required = "{}.{}".format(*MIN_CAPABILITY)
    actual = "{}.{}".format(*torch.cuda.get_device_capability(index))
    return NotImplementedError(
        f"the GPU kernels need compute capability {required} or later, "
        f"but cuda:{index} ({torch.cuda.get_device_name(index)}) has {actual}"
    )


def _get_cupy_package() -> str:
    """Return the name of the CuPy distribution that matches torch's CUDA version."""
    return f"cupy-cuda{(torch.version.cuda or '13').partition('.')[0]}x"


def _check_packages() -> None:
    try:
        import cupy  # noqa: F401
        import triton  # noqa: F401
    except ImportError as error:
        raise ImportError(
            f"the GPU kernels need CuPy and Triton ({error}): pip install {_get_cupy_package()} triton"
        ) from error


def _check_compilers() -> None:
    """Both packages import without their compilers, and would otherwise fail at the first launch."""
    import cupy
    import triton

    try:
        cupy.cuda.nvrtc.getVersion()
    except Exception as error:  # its type depends on CuPy's version and on the library that is missing
        raise ImportError(
            f"CuPy cannot load NVRTC ({error}): uninstall it, then pip install {_get_cupy_package()}"
        ) from error
    try:
        triton.runtime.driver.active  # noqa: B018  # the first access compiles Triton's driver module
    except Exception as error:
        raise ImportError(
            f"Triton cannot build its driver module ({error}): "
            "install a C compiler and Python's headers, such as the packages gcc and python3-dev"
        ) from error
