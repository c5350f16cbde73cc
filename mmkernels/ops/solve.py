"""The Poisson solve, and the div-curl solve that turns (μ, γ) into a velocity."""

from typing import Any

import torch
from torch import Tensor

from mmkernels.ops import linear
from mmkernels.ops.validation import (
    BOUNDARIES,
    Spacing,
    promote_tensors,
    validate_choice,
    validate_field,
    validate_spacing,
)
from mmkernels.runtime.dispatch import apply_operator
from mmkernels.runtime.operator import Operator


def solve_poisson(f: Tensor, *, spacing: Spacing = None) -> Tensor:
    """Solve Δu = f in every channel, with u = 0 one node outside the grid.

    Δ is the sum of the second differences along the axes, and the solve is exact up to rounding.

    Args:
        f: The right-hand side, `(B, C, *grid)`.
        spacing: The distance between nodes: one number, or one per axis. None means 1.

    Returns:
        u, with the shape of `f`.

    Raises:
        ValueError: `f` has a wrong shape, or `spacing` is not positive.
    """
    return apply_operator(linear.InvertLaplacian, *_prepare_poisson(f, spacing))


def solve_div_curl(mu: Tensor, gamma: Tensor, *, spacing: Spacing = None, boundary: str = "slide") -> Tensor:
    """Solve div V = μ − 1 and curl V = γ for the velocity V.

    Args:
        mu: The monitor function μ, `(B, 1, *grid)`, whose mean should be 1.
        gamma: The curl γ, `(B, 1, *grid)` in 2D and `(B, 3, *grid)` in 3D. It is dimensionless.
        spacing: The distance between nodes: one number, or one per axis. None means 1.
        boundary: With `"slide"`, the free-slip condition, the normal component of V vanishes on the outermost
            nodes. With `"dirichlet"` all of V does.

    Returns:
        V in voxels, `(B, D, *grid)`.

    Raises:
        ValueError: The shapes or devices disagree, `spacing` is not positive, or `boundary` is unknown.
    """
    return apply_operator(linear.InvertDivCurl, *_prepare_div_curl(mu, gamma, spacing, boundary))


class SolvePoisson(Operator):
    """`solve_poisson` as a `torch.autograd.Function`, with derivatives of every order.

    `SolvePoisson.apply(f, spacing)` takes the arguments of that function by position, and returns u.
    """

    @staticmethod
    def forward(f: Tensor, spacing: Spacing = None) -> Tensor:
        return linear.solve_poisson(*_prepare_poisson(f, spacing))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        f, spacing = inputs
        ctx.spacing = validate_spacing(spacing, f.ndim - 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return linear.InvertLaplacian.apply(grad, ctx.spacing), None


class SolveDivCurl(Operator):
    """`solve_div_curl` as a `torch.autograd.Function`, with derivatives of every order.

    `SolveDivCurl.apply(mu, gamma, spacing, boundary)` takes the arguments of that function by position, and
    returns V.
    """

    @staticmethod
    def forward(mu: Tensor, gamma: Tensor, spacing: Spacing = None, boundary: str = "slide") -> Tensor:
        return linear.solve_div_curl(*_prepare_div_curl(mu, gamma, spacing, boundary))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        mu, _, spacing, ctx.boundary = inputs
        ctx.spacing = validate_spacing(spacing, mu.ndim - 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        grad_sources = linear.InvertDivCurlAdjoint.apply(grad, ctx.spacing, ctx.boundary)
        return grad_sources[:, :1], grad_sources[:, 1:], None, None


def _prepare_poisson(f: Tensor, spacing: Spacing) -> tuple[Tensor, tuple[float, ...]]:
    """Validate the public arguments, and return those of the kernel."""
    dimension = validate_field("f", f)
    (f,) = promote_tensors(f)
    return f, validate_spacing(spacing, dimension)


def _prepare_div_curl(
    mu: Tensor, gamma: Tensor, spacing: Spacing, boundary: str
) -> tuple[Tensor, tuple[float, ...], str]:
    """Validate the public arguments, and return those of the kernel."""
    dimension = validate_field("mu", mu, 1)
    validate_field("gamma", gamma, 1 if dimension == 2 else 3, like=mu)
    validate_choice("boundary", boundary, BOUNDARIES)
    mu, gamma = promote_tensors(mu, gamma)
    return torch.cat([mu - 1, gamma], 1), validate_spacing(spacing, dimension), boundary
