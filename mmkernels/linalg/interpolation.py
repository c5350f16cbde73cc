"""The separable products that blur a field, change its grid, or evaluate a series."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch

from mmkernels.linalg import spectral
from mmkernels.linalg.separable import Matrix, SeparableProduct, Shape

MAX_SIGMA = 1e6  # voxels; a wider Gaussian also gives nearly all of its weight to the two edges


def make_resampling_product(
    source_shape: Shape, target_shape: Shape, sigma: Sequence[float], dtype: torch.dtype, device: torch.device
) -> SeparableProduct:
    """Return a Gaussian blur by `sigma` source voxels, followed by linear interpolation between the grids."""
    axes = zip(source_shape, target_shape, sigma, strict=True)
    matrices = tuple(_make_resampling_matrix(*axis, dtype, device) for axis in axes)
    return SeparableProduct(source_shape, target_shape, (matrices,))


def make_series_product(
    mode_counts: Shape, grid: Shape, dtype: torch.dtype, device: torch.device
) -> SeparableProduct:
    """Return the map from the lowest cosine and sine coefficients of (μ, γ) to their values on `grid`."""
    matrices = tuple(
        tuple(
            _make_series_matrix(*axis, dtype, device) for axis in zip(field, mode_counts, grid, strict=True)
        )
        for field in spectral.get_field_parities(len(grid))
    )
    return SeparableProduct(mode_counts, grid, matrices)


@lru_cache(maxsize=128)
def _make_series_matrix(
    parity: spectral.Parity, mode_count: int, size: int, dtype: torch.dtype, device: torch.device
) -> Matrix:
    return Matrix.from_values(spectral.make_basis(parity, size, mode_count).T, dtype, device)


@lru_cache(maxsize=128)
def _make_resampling_matrix(
    source_size: int, target_size: int, sigma: float, dtype: torch.dtype, device: torch.device
) -> Matrix | None:
    """Return None for the identity. The Gaussian is truncated at 4σ, and beyond the grid the edge repeats."""
    values = torch.zeros(target_size, source_size, dtype=torch.float64, device="cpu")
    if sigma == math.inf:  # the mean
        return Matrix.from_values(values.fill_(1 / source_size), dtype, device)
    sigma = min(sigma, MAX_SIGMA)
    radius = int(4 * sigma + 0.5)
    if source_size == target_size and not radius:
        return None
    # One more tap than the Gaussian has, for the next node of the linear interpolation.
    offsets = torch.arange(-radius, radius + 2, device="cpu")
    gaussian = (offsets <= radius).double()
    if radius:
        gaussian *= torch.exp(-0.5 * (offsets.double() / sigma) ** 2)
    gaussian /= gaussian.sum()
    if radius > source_size:  # the taps beyond that distance all read an edge
        indices = offsets.clamp(-source_size, source_size) + source_size
        offsets = torch.arange(-source_size, source_size + 2, device="cpu")
        gaussian = gaussian.new_zeros(len(offsets)).index_add_(0, indices, gaussian)
    positions = torch.linspace(0, source_size - 1, target_size, dtype=torch.float64, device="cpu")[:, None]
    taps = torch.lerp(gaussian, gaussian.roll(1), positions.frac())
    nodes = (positions.long() + offsets).clamp(0, source_size - 1)
    return Matrix.from_values(values.scatter_add_(1, nodes, taps), dtype, device)
