"""Plans of the linear operators: the tables for one shape, type and device, and the steps to apply them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from mmkernels import backends
from mmkernels.backends import Backend, cpu
from mmkernels.backends.replay import allocate_tensor, run_and_record, suspend_recording
from mmkernels.linalg import interpolation, spectral_systems
from mmkernels.linalg.fft_solver import FftSolver
from mmkernels.linalg.separable import SeparableProduct, Shape
from mmkernels.linalg.spectral_systems import SpectralSystem

Plan = Callable[[Tensor, Tensor], None]  # reads `x` and writes `out`, which are contiguous and not empty


class _PlanContext(NamedTuple):
    backend: Backend
    dtype: torch.dtype
    device: torch.device


def run_plan(
    backend: Backend, x: Tensor, out: Tensor, make_plan: Callable[..., Plan], *parameters: Hashable
) -> Tensor:
    """Apply the cached plan of `make_plan` and its `parameters` to `x`, and return `out` with the result."""
    if backend is not backends.meta and x.numel():
        plan = get_plan(make_plan, backend, x.dtype, x.device, *parameters)
        plan(x, out)
        backend.retain_plan(plan, x)
    return out


@lru_cache(maxsize=256)
def get_plan(
    make_plan: Callable[..., Plan],
    backend: Backend,
    dtype: torch.dtype,
    device: torch.device,
    *parameters: Hashable,
) -> Plan:
    with suspend_recording():
        return make_plan(_PlanContext(backend, dtype, device), *parameters)


def make_resampling_plan(
    context: _PlanContext,
    source_shape: Shape,
    target_shape: Shape,
    sigma: tuple[float, ...],
    is_adjoint: bool,
) -> Plan:
    product = interpolation.make_resampling_product(
        source_shape, target_shape, sigma, context.dtype, context.device
    )
    if not any(product.matrices[0]):
        return partial(run_and_record, _copy_tensor)
    return partial(context.backend.apply_product, product.transposed if is_adjoint else product)


def make_series_plan(context: _PlanContext, mode_counts: Shape, grid: Shape, is_adjoint: bool) -> Plan:
    product = interpolation.make_series_product(mode_counts, grid, context.dtype, context.device)
    return partial(context.backend.apply_product, product.transposed if is_adjoint else product)


def make_poisson_plan(context: _PlanContext, grid: Shape, spacing: tuple[float, ...]) -> Plan:
    return _make_solve_plan(context, spectral_systems.make_poisson_system(grid, spacing), is_adjoint=False)


def make_div_curl_plan(
    context: _PlanContext, grid: Shape, spacing: tuple[float, ...], boundary: str, is_adjoint: bool
) -> Plan:
    system = spectral_systems.make_div_curl_system(grid, spacing, boundary)
    solve = _make_solve_plan(context, system, is_adjoint)
    channels = system.source_channels
    if len(set(channels)) == len(channels):
        return solve
    # The Dirichlet condition transforms each channel with several parities.
    return partial(_solve_then_sum if is_adjoint else _gather_then_solve, solve, channels)


def _make_solve_plan(context: _PlanContext, system: SpectralSystem, is_adjoint: bool) -> Plan:
    backend, dtype, device = context
    fft_axes = [axis for axis, n in enumerate(system.cell_counts) if backend.should_use_fft((n,), dtype)]
    if fft_axes and not _has_fast_transforms(backend):
        return partial(run_and_record, FftSolver(system, is_adjoint, dtype, device))
    products = spectral_systems.make_products(system, is_adjoint, dtype, device, fft_axes)
    return _ProductSolver(backend, *products)


def _has_fast_transforms(backend: Backend) -> bool:
    """Return whether the products of `backend` implement `FastTransform`."""
    return backend is cpu


@dataclass(frozen=True, eq=False)
class _ProductSolver:
    backend: Backend
    to_modes: SeparableProduct
    to_nodes: SeparableProduct

    def __call__(self, x: Tensor, out: Tensor) -> None:
        modes = allocate_tensor(x, x.shape)
        self.backend.apply_product(self.to_modes, x, modes)
        self.backend.apply_product(self.to_nodes, modes, out)


def _gather_then_solve(solve: Plan, channels: list[int], x: Tensor, out: Tensor) -> None:
    sources = allocate_tensor(x, (x.shape[0], len(channels), *x.shape[2:]))
    run_and_record(_gather_channels, channels, x, sources)
    solve(sources, out)


def _solve_then_sum(solve: Plan, channels: list[int], x: Tensor, out: Tensor) -> None:
    grad_sources = allocate_tensor(x, (x.shape[0], len(channels), *x.shape[2:]))
    solve(x, grad_sources)
    run_and_record(_sum_channels, channels, grad_sources, out)


def _gather_channels(channels: list[int], x: Tensor, out: Tensor) -> None:
    torch.stack([x[:, channel] for channel in channels], 1, out=out)


def _sum_channels(channels: list[int], x: Tensor, out: Tensor) -> None:
    """The transpose of `_gather_channels`, for sorted `channels`."""
    repeats = x.split([channels.count(channel) for channel in range(out.shape[1])], 1)
    torch.stack([repeat.sum(1) for repeat in repeats], 1, out=out)


def _copy_tensor(x: Tensor, out: Tensor) -> None:
    out.copy_(x)
