"""The linear kernels and their adjoints, and autograd functions that give them derivatives of every order.

`mmkernels.lowlevel` documents the arguments. The Poisson solve is its own adjoint.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmkernels.backends import Backend
from mmkernels.backends.replay import allocate_tensor
from mmkernels.runtime import plans
from mmkernels.runtime.dispatch import register_kernel
from mmkernels.runtime.operator import Operator
from mmkernels.runtime.plans import run_plan


@register_kernel("(Tensor x, SymInt[] grid, float[] sigma) -> Tensor")
def resample(backend: Backend, x: Tensor, grid: Sequence[int], sigma: Sequence[float]) -> Tensor:
    out = allocate_tensor(x, (*x.shape[:2], *grid))
    return run_plan(
        backend, x, out, plans.make_resampling_plan, x.shape[2:], tuple(grid), tuple(sigma), False
    )


@register_kernel("(Tensor grad, SymInt[] grid, float[] sigma) -> Tensor")
def resample_adjoint(backend: Backend, grad: Tensor, grid: Sequence[int], sigma: Sequence[float]) -> Tensor:
    out = allocate_tensor(grad, (*grad.shape[:2], *grid))
    return run_plan(
        backend, grad, out, plans.make_resampling_plan, tuple(grid), grad.shape[2:], tuple(sigma), True
    )


@register_kernel("(Tensor coefficients, SymInt[] grid) -> Tensor")
def evaluate_series(backend: Backend, coefficients: Tensor, grid: Sequence[int]) -> Tensor:
    out = allocate_tensor(coefficients, (*coefficients.shape[:2], *grid))
    return run_plan(
        backend, coefficients, out, plans.make_series_plan, coefficients.shape[2:], tuple(grid), False
    )


@register_kernel("(Tensor grad, SymInt[] mode_counts) -> Tensor")
def evaluate_series_adjoint(backend: Backend, grad: Tensor, mode_counts: Sequence[int]) -> Tensor:
    out = allocate_tensor(grad, (*grad.shape[:2], *mode_counts))
    return run_plan(backend, grad, out, plans.make_series_plan, tuple(mode_counts), grad.shape[2:], True)


@register_kernel("(Tensor f, float[] spacing) -> Tensor")
def solve_poisson(backend: Backend, f: Tensor, spacing: Sequence[float]) -> Tensor:
    u = allocate_tensor(f, f.shape)
    return run_plan(backend, f, u, plans.make_poisson_plan, f.shape[2:], tuple(spacing))


@register_kernel("(Tensor sources, float[] spacing, str boundary) -> Tensor")
def solve_div_curl(backend: Backend, sources: Tensor, spacing: Sequence[float], boundary: str) -> Tensor:
    grid = sources.shape[2:]
    v = allocate_tensor(sources, (sources.shape[0], len(grid), *grid))
    return run_plan(backend, sources, v, plans.make_div_curl_plan, grid, tuple(spacing), boundary, False)


@register_kernel("(Tensor grad_v, float[] spacing, str boundary) -> Tensor")
def solve_div_curl_adjoint(
    backend: Backend, grad_v: Tensor, spacing: Sequence[float], boundary: str
) -> Tensor:
    grid = grad_v.shape[2:]
    out = allocate_tensor(grad_v, (grad_v.shape[0], 2 if len(grid) == 2 else 4, *grid))
    return run_plan(backend, grad_v, out, plans.make_div_curl_plan, grid, tuple(spacing), boundary, True)


def _save_options(ctx: Any, inputs: Any, output: Tensor) -> None:
    """The adjoint of a solve takes the same options."""
    ctx.adjoint_options = inputs[1:]


def _save_grid_and_options(ctx: Any, inputs: Any, output: Tensor) -> None:
    """The adjoint of a change of grid maps back to the input's grid."""
    x, _, *options = inputs
    ctx.adjoint_options = tuple(x.shape[2:]), *options


class Resample(Operator):
    setup_context = staticmethod(_save_grid_and_options)

    @staticmethod
    def forward(x: Tensor, grid: Sequence[int], sigma: Sequence[float]) -> Tensor:
        return resample(x, grid, sigma)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ResampleAdjoint.apply(grad, *ctx.adjoint_options), None, None


class ResampleAdjoint(Operator):
    setup_context = staticmethod(_save_grid_and_options)

    @staticmethod
    def forward(grad: Tensor, grid: Sequence[int], sigma: Sequence[float]) -> Tensor:
        return resample_adjoint(grad, grid, sigma)

    @staticmethod
    def backward(ctx: Any, x: Tensor) -> tuple[Tensor, None, None]:
        return Resample.apply(x, *ctx.adjoint_options), None, None


class EvaluateSeries(Operator):
    setup_context = staticmethod(_save_grid_and_options)

    @staticmethod
    def forward(coefficients: Tensor, grid: Sequence[int]) -> Tensor:
        return evaluate_series(coefficients, grid)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return EvaluateSeriesAdjoint.apply(grad, *ctx.adjoint_options), None


class EvaluateSeriesAdjoint(Operator):
    setup_context = staticmethod(_save_grid_and_options)

    @staticmethod
    def forward(grad: Tensor, mode_counts: Sequence[int]) -> Tensor:
        return evaluate_series_adjoint(grad, mode_counts)

    @staticmethod
    def backward(ctx: Any, coefficients: Tensor) -> tuple[Tensor, None]:
        return EvaluateSeries.apply(coefficients, *ctx.adjoint_options), None


class InvertLaplacian(Operator):
    setup_context = staticmethod(_save_options)

    @staticmethod
    def forward(f: Tensor, spacing: Sequence[float]) -> Tensor:
        return solve_poisson(f, spacing)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return InvertLaplacian.apply(grad, *ctx.adjoint_options), None


class InvertDivCurl(Operator):
    setup_context = staticmethod(_save_options)

    @staticmethod
    def forward(sources: Tensor, spacing: Sequence[float], boundary: str) -> Tensor:
        return solve_div_curl(sources, spacing, boundary)

    @staticmethod
    def backward(ctx: Any, grad_v: Tensor) -> tuple[Tensor, None, None]:
        return InvertDivCurlAdjoint.apply(grad_v, *ctx.adjoint_options), None, None


class InvertDivCurlAdjoint(Operator):
    setup_context = staticmethod(_save_options)

    @staticmethod
    def forward(grad_v: Tensor, spacing: Sequence[float], boundary: str) -> Tensor:
        return solve_div_curl_adjoint(grad_v, spacing, boundary)

    @staticmethod
    def backward(ctx: Any, sources: Tensor) -> tuple[Tensor, None, None]:
        return InvertDivCurl.apply(sources, *ctx.adjoint_options), None, None
