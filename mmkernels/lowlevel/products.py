"""Changes of grid, series and solves, with their adjoints."""

from torch import Tensor

from mmkernels.ops import (
    linear,
    per_item,
)
from mmkernels.ops.per_item import apply_products
from mmkernels.runtime.dispatch import apply_operator
from mmkernels.runtime.padding import Grids, Lengths, PerItem


def resample(x: Tensor, grid: Grids, sigma: Lengths | None = None, *, grids: Grids | None = None) -> Tensor:
    """Blur `x`, then interpolate it linearly onto a grid with the same corners.

    Args:
        x: `(B, C, *source_grid)`.
        grid: The grid of the result.
        sigma: σ of the Gaussian along each axis, in voxels of `x`. It is truncated at 4σ, and beyond the grid
            the edge repeats. `math.inf` takes the mean along an axis, and None means no blur.
        grids: Those of the items of `x`, in a batch of several geometries.

    Returns:
        A new tensor, `(B, C, *grid)`.
    """
    sigma = sigma or (0.0,) * (x.ndim - 2)
    if isinstance(grid, PerItem) or isinstance(sigma, PerItem):
        return apply_products(per_item.make_resampling_products, x, grids, grid, sigma, False)
    arguments = x, tuple(grid), tuple(sigma)
    return apply_operator(linear.Resample, *arguments) if x.requires_grad else linear.resample(*arguments)


def resample_adjoint(
    grad: Tensor, grid: Grids, sigma: Lengths | None = None, *, grids: Grids | None = None
) -> Tensor:
    """Apply the transpose of `resample`.

    Args:
        grad: The gradient of the result of `resample`, `(B, C, *target_grid)`.
        grid: The grid of its input `x`.
        sigma: As in that call, in voxels of `grid`.
        grids: Those of the items of `grad`, in a batch of several geometries.

    Returns:
        The gradient of `x`, `(B, C, *grid)`.
    """
    sigma = sigma or (0.0,) * (grad.ndim - 2)
    if isinstance(grid, PerItem) or isinstance(sigma, PerItem):
        return apply_products(per_item.make_resampling_products, grad, grid, grids, sigma, True)
    arguments = grad, tuple(grid), tuple(sigma)
    if grad.requires_grad:
        return apply_operator(linear.ResampleAdjoint, *arguments)
    return linear.resample_adjoint(*arguments)


def evaluate_series(coefficients: Tensor, grid: Grids, *, grids: Grids | None = None) -> Tensor:
    """Evaluate the cosine and sine series of (μ, γ) that suit the free-slip boundary.

    Along an axis of n nodes, mode k at node i is cos(πki / (n − 1)) or sin(πki / (n − 1)). μ has cosines
    along every axis. γ has sines, except that in 3D its component j has cosines along axis j.

    Args:
        coefficients: `(B, C, *mode_counts)`, lowest mode first: μ, then γ. C is 2 in 2D and 4 in 3D.
        grid: The grid of the result.
        grids: The mode counts of the items, in a batch of several geometries.

    Returns:
        `(B, C, *grid)`.
    """
    if isinstance(grid, PerItem):
        return apply_products(per_item.make_series_products, coefficients, grids, grid, False)
    if coefficients.requires_grad:
        return apply_operator(linear.EvaluateSeries, coefficients, tuple(grid))
    return linear.evaluate_series(coefficients, grid)


def evaluate_series_adjoint(grad: Tensor, mode_counts: Grids, *, grids: Grids | None = None) -> Tensor:
    """Apply the transpose of `evaluate_series`.

    Args:
        grad: The gradient of its result, `(B, C, *grid)`.
        mode_counts: The number of coefficients along each axis.
        grids: Those of the items of `grad`, in a batch of several geometries.

    Returns:
        The gradient of the coefficients, `(B, C, *mode_counts)`.
    """
    if isinstance(mode_counts, PerItem):
        return apply_products(per_item.make_series_products, grad, mode_counts, grids, True)
    if grad.requires_grad:
        return apply_operator(linear.EvaluateSeriesAdjoint, grad, tuple(mode_counts))
    return linear.evaluate_series_adjoint(grad, mode_counts)


def solve_div_curl(sources: Tensor, spacing: Lengths, boundary: str, *, grids: Grids | None = None) -> Tensor:
    """Solve div V = μ − 1 and curl V = γ, as `mmkernels.solve_div_curl` does.

    Args:
        sources: `(B, C, *grid)`: μ − 1, then γ. C is 2 in 2D and 4 in 3D.
        spacing: The distance between nodes along each axis.
        boundary: `"slide"`, or `"dirichlet"` for a batch of one geometry.
        grids: Those of the items of `sources`, in a batch of several geometries.

    Returns:
        V in voxels, `(B, D, *grid)`.
    """
    if isinstance(spacing, PerItem):
        return apply_products(per_item.make_div_curl_products, sources, grids, spacing, boundary, False)
    return linear.solve_div_curl(sources, spacing, boundary)


def solve_div_curl_adjoint(
    grad_v: Tensor, spacing: Lengths, boundary: str, *, grids: Grids | None = None
) -> Tensor:
    """Apply the transpose of `solve_div_curl`.

    Args:
        grad_v: The gradient of V, `(B, D, *grid)`.
        spacing: As in that call.
        boundary: As in that call.
        grids: As in that call.

    Returns:
        The gradient of `sources`: `(B, 2, *grid)` in 2D and `(B, 4, *grid)` in 3D.
    """
    if isinstance(spacing, PerItem):
        return apply_products(per_item.make_div_curl_products, grad_v, grids, spacing, boundary, True)
    return linear.solve_div_curl_adjoint(grad_v, spacing, boundary)
