"""Sums, shifts and blurs of `(B, C, *grid)` images whose spacing is not known."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mmkernels.lowlevel import resample

# σ in voxels, within and across the slices, of the blurs that fill missing voxels, in order of precedence.
FILL_SIGMAS = (0.8, 0.0), (4.0, 0.0), (0.0, 1.0)
FILL_PRIOR_WEIGHT = 1e-3  # of each blur, relative to the one before it


def sum_voxels(images: Tensor) -> Tensor:
    """Return the sum of each image or mask, as float32 `(B, C, 1, ...)`."""
    return images.float().sum(tuple(range(2, images.ndim)), keepdim=True)


def shift_in_plane(images: Tensor, distances: Sequence[int]) -> Tensor:
    """Roll `images` by two `distances`, in voxels, within their slices."""
    return images.roll(distances, _find_plane_axes(images))


def blur_images(images: Tensor, in_plane_sigma: float, through_plane_sigma: float = 0.0) -> Tensor:
    """Return `images` under a Gaussian blur with these σ, in voxels."""
    plane_axes = _find_plane_axes(images)
    sigma = [in_plane_sigma if axis in plane_axes else through_plane_sigma for axis in range(2, images.ndim)]
    return resample(images, images.shape[2:], sigma) if any(sigma) else images


def fill_missing_voxels(images: Tensor, is_missing: Tensor) -> Tensor:
    """Extrapolate each image into its missing voxels by normalised convolution. Far ones get its mean."""
    weights = (~is_missing).float()
    weighted = torch.cat([images * weights, weights], 1)
    fill = torch.div(*sum_voxels(weighted).chunk(2, 1))
    for sigmas in reversed(FILL_SIGMAS):
        sums, weight_sums = blur_images(weighted, *sigmas).chunk(2, 1)
        fill = (sums + FILL_PRIOR_WEIGHT * fill) / (weight_sums + FILL_PRIOR_WEIGHT)
    return torch.where(is_missing, fill, images)


def _find_plane_axes(images: Tensor) -> list[int]:
    """Return the two longest grid axes, which are those within the slices of a stack."""
    return sorted(range(2, images.ndim), key=images.size)[-2:]
