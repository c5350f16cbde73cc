"""Times a call on a CPU or a GPU, and describes the hardware and the versions that a timing belongs to."""

import platform
import re
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

REPORTED_PACKAGES = ["mmreg", "torch", "numpy", "SimpleITK", "triton", "cupy-cuda12x", "cupy-cuda13x"]


def measure_seconds(function: Callable[[], object], device: torch.device | str) -> float:
    """Return the elapsed seconds of one call of `function`, with `device` synchronised before and after."""
    device = torch.device(device)
    synchronize = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    synchronize(device)
    start_time = time.perf_counter()
    function()
    synchronize(device)
    return time.perf_counter() - start_time


def describe_environment() -> list[str]:
    """Return two lines: the CPU and the GPUs, then the system and the versions of installed packages."""
    hardware = [f"{_read_processor_name()}, {torch.backends.cpu.get_cpu_capability()}"]
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        hardware.append(
            f"cuda:{index} {gpu.name}, capability {gpu.major}.{gpu.minor}, CUDA {torch.version.cuda}"
        )
    software = [platform.system(), f"Python {platform.python_version()}"]
    for package in REPORTED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            software.append(f"{package} {metadata.version(package)}")
    return ["; ".join(hardware), ", ".join(software)]


def _read_processor_name() -> str:
    """Return the CPU's model name on Linux, or else its architecture."""
    path = Path("/proc/cpuinfo")
    cpu_info = path.read_text() if path.exists() else ""
    match = re.search(r"^model name\s*: (.+)", cpu_info, re.MULTILINE)
    return match[1] if match else platform.machine()
