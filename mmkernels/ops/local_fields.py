"""The steps of `MovingMesh(scaling="local")`, in which each output moves only the nodes near it.

V solves a Poisson equation, so a source whose local mean is not zero moves the whole grid, and a network
learns such a coupling slowly. These functions keep the local means of μ − 1 and γ near zero.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mmkernels.ops.monitor import Bounds, balance_about_one, compute_mean, make_mean_weights, monitor

Blur = Callable[[Tensor, Sequence[float]], Tensor]

# Lengths are in voxels of the finest axis. All values were tuned on ACDC's training patients.
SOURCE_GAIN = 2.0  # on channels of raw μ and γ, without a velocity
RAW_MU_WEIGHT = 0.5  # beside the divergence of a velocity
HIGH_PASS_SIGMA = 6.0
COMPENSATION_SIGMA = 3.0
TAPER_WIDTH = 3.0
MAX_SOURCE_RMS = 0.7
OFFSET_FRACTION = 1 / 8  # of an axis: a mean velocity well above this is a bias, not a translation


def convert_length(length: float, spacing: Sequence[float]) -> list[float]:
    """Return a `length` in voxels of the finest axis as voxels of each axis."""
    return [length * min(spacing) / h for h in spacing]


def make_boundary_taper(like: Tensor, widths: Sequence[float]) -> Tensor:
    """Return `(D, *grid)`. Channel k is 0 at both ends of axis k, and rises to 1 over `widths[k]` voxels."""
    grid = like.shape[2:]
    ramps = []
    for size, width in zip(grid, widths, strict=True):
        nodes = torch.arange(size, dtype=like.dtype, device=like.device)
        ramps.append((torch.minimum(nodes, size - 1 - nodes) / width).clamp(max=1))
    return torch.stack(torch.meshgrid(*ramps, indexing="ij"))


def remove_large_offset(velocity: Tensor) -> Tensor:
    """Replace each component's mean m by m exp(−(m / L)²), where L is `OFFSET_FRACTION` of its axis."""
    mean = compute_mean(velocity)
    ratios = [mean[:, k] / (OFFSET_FRACTION * size) for k, size in enumerate(velocity.shape[2:])]
    return velocity + mean * torch.expm1(-torch.stack(ratios, 1).square())


def taper_velocity(velocity: Tensor, spacing: Sequence[float]) -> Tensor:
    """Take the normal component to 0 at the boundary. Otherwise the solve subtracts a global flow."""
    return velocity * make_boundary_taper(velocity, convert_length(TAPER_WIDTH, spacing))


def apply_high_pass(sources: Tensor, spacing: Sequence[float], blur: Blur) -> Tensor:
    """Subtract the local mean."""
    return sources - blur(sources, convert_length(HIGH_PASS_SIGMA, spacing))


def limit_sources(sources: Tensor) -> Tensor:
    """Scale down each item whose rms, summed over the channels, exceeds `MAX_SOURCE_RMS`."""
    mean_square = compute_mean(sources.square().sum(1, keepdim=True))
    return sources * (mean_square / MAX_SOURCE_RMS**2).clamp(min=1).rsqrt()


def compute_local_mu(
    volume_change: Tensor, spacing: Sequence[float], bounds: Bounds, activation: str, blur: Blur
) -> Tensor:
    """Return μ ≈ 1 + `volume_change`, within `bounds` and of mean 1.

    The activation adds volume where the compression exceeds the lower bound. The neighbourhood is compressed
    by that amount, so that little is left for the global scaling.
    """
    low, high = bounds
    mu = monitor(volume_change, bounds=bounds, scaling="none", activation=activation)
    added_volume = blur((mu - 1 - volume_change).relu(), convert_length(COMPENSATION_SIGMA, spacing))
    mu = mu - (mu - low) * added_volume / (1 + added_volume)
    return balance_about_one(mu, make_mean_weights(mu.shape[2:], mu.dtype, mu.device)).clamp(low, high)
