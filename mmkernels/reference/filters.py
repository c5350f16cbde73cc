"""Blurs, local correlation and convolution."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mmkernels.ops.filters import VARIANCE_EPSILON
from mmkernels.ops.validation import (
    promote_tensors,
    validate_per_axis,
)


def convolve_features(
    x: Tensor, filters: Tensor, coarse: Tensor | None, out_channel_count: int, stride: int
) -> Tensor:
    """Compute `lowlevel.convolve_features` by `interpolate`, `conv2d` and `prelu`.

    Args:
        x: `(B, height, width, C)`, with the channels last.
        filters: From `pack_filters`.
        coarse: `(B, ⌈height / 2⌉, ⌈width / 2⌉, C')` or None. It is upsampled by nearest neighbour, and its
            channels precede those of `x`.
        out_channel_count: As in the weight of `filters`.
        stride: Along both axes.

    Returns:
        `(B, ⌈height / stride⌉, ⌈width / stride⌉, out_channel_count)`.
    """
    x = x.movedim(3, 1)
    if coarse is not None:
        x = torch.cat([F.interpolate(coarse.movedim(3, 1), x.shape[2:]), x], 1)
    columns = filters[0].mT.flatten(0, 1)[:out_channel_count]
    weight_count = 9 * x.shape[1]
    weight = columns[:, :weight_count].unflatten(1, (3, 3, -1)).movedim(3, 1)
    bias, slope = columns[:, weight_count : weight_count + 2].T
    return F.prelu(F.conv2d(x, weight, bias, stride, 1), slope).movedim(1, 3)


def blur(image: Tensor, sigma: float | Sequence[float]) -> Tensor:
    """Compute `mmkernels.blur` by one convolution along each axis.

    Args:
        image: `(B, C, *grid)`.
        sigma: σ in voxels: one number, or one per axis.

    Returns:
        `(B, C, *grid)`.
    """
    (image,) = promote_tensors(image)
    dimension = image.ndim - 2
    channel_count = image.shape[1]
    convolve = F.conv2d if dimension == 2 else F.conv3d
    for axis, axis_sigma in enumerate(validate_per_axis("sigma", sigma, dimension)):
        if radius := int(4 * axis_sigma + 0.5):
            offsets = torch.arange(-radius, radius + 1, dtype=image.dtype, device=image.device)
            taps = torch.softmax(-0.5 * (offsets / axis_sigma) ** 2, 0)
            taps = taps.view([-1 if k == axis else 1 for k in range(dimension)])
            padding = [radius * (k == axis) for k in reversed(range(dimension)) for _ in range(2)]
            padded = F.pad(image, padding, "replicate")
            with torch.autocast(image.device.type, enabled=False):
                image = convolve(padded, taps.expand(channel_count, 1, *taps.shape), groups=channel_count)
    return image


def lncc(a: Tensor, b: Tensor, sigma: float | Sequence[float]) -> Tensor:
    """Compute `mmkernels.lncc` by this module's blur.

    Args:
        a: `(B, C, *grid)`.
        b: Another image of that shape.
        sigma: σ of the window in voxels: one number, or one per axis.

    Returns:
        The correlation in the window around each voxel, `(B, C, *grid)`.
    """
    a, b = promote_tensors(a, b)
    mean_a, mean_b, mean_aa, mean_bb, mean_ab = blur(torch.cat([a, b, a * a, b * b, a * b], 1), sigma).chunk(
        5, 1
    )
    variance_a = (mean_aa - mean_a**2).relu() + VARIANCE_EPSILON
    variance_b = (mean_bb - mean_b**2).relu() + VARIANCE_EPSILON
    return (mean_ab - mean_a * mean_b) * (variance_a * variance_b).rsqrt()
