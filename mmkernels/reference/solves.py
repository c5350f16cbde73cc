"""The Poisson and div-curl solves."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mmkernels.ops.validation import (
    BOUNDARIES,
    Spacing,
    promote_tensors,
    validate_choice,
    validate_spacing,
)


def solve_poisson(f: Tensor, *, spacing: Spacing = None) -> Tensor:
    """Compute `mmkernels.solve_poisson` by FFT.

    Args:
        f: The right-hand side, `(B, C, *grid)`.
        spacing: The distance between nodes: one number, or one per axis. None means 1.

    Returns:
        u with Δu = f, `(B, C, *grid)`.
    """
    (f,) = promote_tensors(f)
    dimension = f.ndim - 2
    return _invert_laplacian(f, [True] * dimension, validate_spacing(spacing, dimension))


def solve_div_curl(mu: Tensor, gamma: Tensor, *, spacing: Spacing = None, boundary: str = "slide") -> Tensor:
    """Compute `mmkernels.solve_div_curl` by central differences and one FFT solve for each component.

    Args:
        mu: The monitor function μ, `(B, 1, *grid)`.
        gamma: The curl γ, `(B, 1, *grid)` in 2D and `(B, 3, *grid)` in 3D.
        spacing: The distance between nodes: one number, or one per axis. None means 1.
        boundary: `"slide"` or `"dirichlet"`.

    Returns:
        V in voxels, `(B, D, *grid)`.
    """
    validate_choice("boundary", boundary, BOUNDARIES)
    mu, gamma = promote_tensors(mu, gamma)
    axes = range(mu.ndim - 2)
    h = validate_spacing(spacing, len(axes))
    is_free_slip = boundary == "slide"

    def differentiate_gamma(component: int, axis: int) -> Tensor:
        return _differentiate_mirrored(
            gamma[:, component : component + 1], axis, h[axis], is_odd=is_free_slip
        )

    if len(axes) == 2:
        curl = [differentiate_gamma(0, 1), -differentiate_gamma(0, 0)]
    else:
        curl = [differentiate_gamma(k, j) - differentiate_gamma(j, k) for j, k in [(1, 2), (2, 0), (0, 1)]]
    components = []
    for k in axes:
        is_odd = [axis == k or not is_free_slip for axis in axes]
        f = _differentiate_mirrored(mu, k, h[k], is_odd=False) - curl[k]
        # An odd component is 0 on the outermost nodes, so only the others are unknown.
        unknowns = [slice(1, -1) if odd else slice(None) for odd in is_odd]
        padding = [int(odd) for odd in reversed(is_odd) for _ in range(2)]
        components.append(F.pad(_invert_laplacian(f[..., *unknowns], is_odd, h) / h[k], padding))
    return torch.cat(components, 1)


def _differentiate_mirrored(x: Tensor, axis: int, h: float, *, is_odd: bool) -> Tensor:
    """Return the central difference of a field that is odd, or even, about the outermost nodes of `axis`."""
    dim = 2 + axis
    size = x.shape[dim]
    inner = x.narrow(dim, 1, size - 2)
    first = inner.narrow(dim, 0, 1)
    last = inner.narrow(dim, -1, 1)
    zero = torch.zeros_like(first)
    mirrored = torch.cat([-first, zero, inner, zero, -last] if is_odd else [first, x, last], dim)
    return (mirrored.narrow(dim, 2, size) - mirrored.narrow(dim, 0, size)) / (2 * h)


def _invert_laplacian(f: Tensor, is_odd: list[bool], h: Sequence[float]) -> Tensor:
    """Solve Δu = f by a DST-I along the odd axes, which hold only inner nodes, and a DCT-I elsewhere."""
    if not f.numel():
        return f.clone()
    eigenvalues = f.new_zeros(())
    scale = 1
    for axis, size in enumerate(f.shape[2:]):
        cell_count = size + 1 if is_odd[axis] else size - 1
        theta = (torch.arange(size, dtype=f.dtype, device=f.device) + is_odd[axis]) * (math.pi / cell_count)
        eigenvalues = eigenvalues[..., None] - (2 * torch.sin(theta / 2) / h[axis]) ** 2
        scale *= 2 * cell_count
    return _transform_grid(_transform_grid(f, is_odd) / (eigenvalues * scale), is_odd)


def _transform_grid(x: Tensor, is_odd: list[bool]) -> Tensor:
    for is_sine in reversed(is_odd):
        if is_sine:
            x = torch.fft.rfft(F.pad(x, (1, x.shape[-1] + 1))).imag[..., 1:-1] * -2
        else:
            x = torch.fft.rfft(torch.cat([x, x[..., 1:-1].flip(-1)], -1)).real
        x = x.movedim(-1, 2)
    return x
