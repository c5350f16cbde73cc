"""From scanner units to the input of a segmentation network. Training and inference share these steps."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

RANGE_QUANTILES = 0.005, 0.99  # of a slice's intensities, which map to 0 and 1
MAX_INTENSITY = 2.0  # after that mapping
GAIN_SIGMA_MM = 25.0  # of the window whose root mean square estimates the coil's gain
MIN_GAIN = 0.03  # keeps the noise in air dark
CONTRAST_SIGMA_MM = 9.0  # of the window in which the second channel is standardised
MIN_CONTRAST = 0.12  # relative to the gain


def normalize_slices(slices: Tensor, spacing: Sequence[float], voxel: float) -> Tensor:
    """Return `slices`, `(Z, Y, X)`, each scaled by its own range and blurred for sampling every `voxel` mm.

    A value that is not finite becomes 0, and so does a constant slice.
    """
    normalized = torch.zeros_like(slices)
    for target, values in zip(normalized, slices, strict=True):
        is_finite = values.isfinite()
        finite = values[is_finite]
        if not len(finite):
            continue
        low, high = (finite.kthvalue(1 + round(q * (len(finite) - 1))).values for q in RANGE_QUANTILES)
        if high > low:
            target.copy_(torch.where(is_finite, (values - low) / (high - low), 0).clamp_(0, MAX_INTENSITY))
    sigmas = [0.5 * math.sqrt(max((voxel / length) ** 2 - 1, 0)) for length in spacing]
    return blur_slices(normalized, sigmas)


def blur_slices(slices: Tensor, sigmas: Sequence[float]) -> Tensor:
    """Return the Gaussian-weighted mean about each pixel of `(..., Y, X)`. `sigmas` is (y, x) in pixels."""
    if sigmas[0]:
        slices = _make_blur_matrix(slices.shape[-2], sigmas[0]).to(slices.device) @ slices
    if sigmas[1]:
        slices = slices @ _make_blur_matrix(slices.shape[-1], sigmas[1]).to(slices.device).T
    return slices


def make_patch_points(shape: Sequence[int], voxel: float) -> Tensor:
    """Return `(Y, X, 2)`: the (x, y) of each pixel of a patch, in millimetres from its centre."""
    y, x = (voxel * (torch.arange(size) - (size - 1) / 2) for size in shape)
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)


def sample_slices(slices: Tensor, spacing: Sequence[float], points: Tensor) -> Tensor:
    """Interpolate `(B, C, Y, X)` at `points`, `(B, H, W, 2)`: (x, y) in millimetres from the first pixel.

    The result is 0 beyond the slices.
    """
    pixel_size = points.new_tensor([spacing[1], spacing[0]])
    pixel_counts = points.new_tensor([slices.shape[-1], slices.shape[-2]])
    return grid_sample(slices, (2 * points / pixel_size + 1) / pixel_counts - 1, align_corners=False)


def compute_features(patches: Tensor, voxel: float) -> Tensor:
    """Return the network's input `(B, 2, Y, X)` for non-negative `patches`, `(B, Y, X)` of `voxel` mm.

    Both channels are relative to local statistics, so they depend little on the coil or the field of view.
    """
    squares = patches.square()
    gain = blur_slices(squares, [GAIN_SIGMA_MM / voxel] * 2).add_(MIN_GAIN**2).sqrt_()
    mean, mean_square = blur_slices(torch.stack([patches, squares]), [CONTRAST_SIGMA_MM / voxel] * 2)
    variance = (mean_square - mean.square()).clamp_(min=0) + (MIN_CONTRAST * gain).square()
    standardized = (patches - mean) * variance.rsqrt()
    return torch.stack([torch.tanh(0.5 * patches / gain), 0.375 + 0.2 * standardized], 1)


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _make_blur_matrix(size: int, sigma: float) -> Tensor:
    positions = torch.arange(size, dtype=torch.float32, device="cpu")
    distances = (positions[:, None] - positions).abs() / sigma
    weights = torch.where(distances < 4, torch.exp(-0.5 * distances.square()), 0)  # no subnormal numbers
    return weights / weights.sum(1, keepdim=True)
