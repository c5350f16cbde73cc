"""The devices that kernels run on. A backend is a module with the functions of `Backend`."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from typing import Protocol

import torch
from torch import Tensor

from mmkernels.backends import meta
from mmkernels.backends.cuda_support import check_gpu_supported
from mmkernels.backends.kernel_arguments import Launch
from mmkernels.linalg.separable import SeparableProduct, Shape

__all__ = ["Backend", "get_backend", "meta"]


class Backend(Hashable, Protocol):
    def select_device(self, x: Tensor) -> AbstractContextManager:
        """Return a context in which the device of `x` is current. The other functions run within it."""

    def launch_kernel(self, launch: Launch) -> None:
        """Run one of the kernels of `csrc/kernels/registry.h`."""

    def apply_product(self, product: SeparableProduct, x: Tensor, out: Tensor) -> None:
        """Write a separable product of `x` to `out`. Both are contiguous and not empty."""

    def should_use_fft(self, cell_counts: Shape, dtype: torch.dtype) -> bool:
        """Return whether a solve with `cell_counts` along its axes takes the FFT rather than products."""

    def retain_plan(self, plan: Hashable, x: Tensor) -> None:
        """Keep alive a cached plan that was just applied to `x`, for as long as the device may read it."""


def get_backend(x: Tensor) -> Backend:
    return _load_backend(x.device)


@cache
def _load_backend(device: torch.device) -> Backend:
    if device.type not in ("cpu", "cuda"):
        raise NotImplementedError(f"mmkernels runs on CPU and CUDA tensors, not on {device.type}: use .cpu()")
    if device.type == "cuda":
        check_gpu_supported(device.index)
    return import_module(f"mmkernels.backends.{device.type}")
