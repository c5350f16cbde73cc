"""Quantiles, and the correlation of blocks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mmkernels.reference.sampling import make_node_coordinates, sample_voxels


def find_quantiles(
    values: Tensor, numerators: Tensor, denominator: int, min_spike_numerator: int, min_spike_ratio: int
) -> Tensor:
    """Compute `lowlevel.find_quantiles` by `searchsorted`.

    Args:
        values: `(B, C, N)` in ascending order. Only the finite ones count, and the others are +∞.
        numerators: `(B, K)`: the fractions of the quantiles, times `denominator`.
        denominator: Of all fractions.
        min_spike_numerator: Of the fraction of the values that a spike's count exceeds.
        min_spike_ratio: The factor by which it exceeds the counts of the next lower and higher values.

    Returns:
        `(B, C, 3, K)`: the quantile rounded away from the median, the quantile rounded down, and the spikes.
    """
    count = values.isfinite().sum(2, keepdim=True)
    fractions = numerators[:, None].double() / denominator
    positions = (count - 1).clamp(min=0) * fractions

    def find_runs(indices: Tensor) -> tuple[Tensor, Tensor]:
        found = values.gather(2, indices.clamp(0, values.shape[2] - 1))
        stop = torch.searchsorted(values, found, right=True).minimum(count)
        return torch.searchsorted(values, found), stop

    start, stop = find_runs(positions.long())
    neighbor_count = torch.maximum(start - find_runs(start - 1)[0], find_runs(stop)[1] - stop)
    is_spike = stop - start > min_spike_ratio * neighbor_count
    is_spike &= (stop - start) * denominator > min_spike_numerator * count
    quantiles = values.gather(2, torch.where(fractions < 0.5, positions, positions.ceil()).long())
    return torch.stack([quantiles, values.gather(2, positions.long()), is_spike.to(values.dtype)], 2)


def correlate_blocks(
    pairs: Tensor, warped: Tensor, weights: Tensor, slice_axis: int, bin_size: int, block_size: int
) -> Tensor:
    """Compute `lowlevel.correlate_blocks` by average pooling.

    Args:
        pairs: `(B, 2, *grid)`: fixed, then moving.
        warped: The warped moving image, `(B, 1, *grid)`.
        weights: The weight of each voxel, `(B, 1, *grid)`.
        slice_axis: The axis of `grid` across the slices in 3D, and 0 in 2D.
        bin_size: Pixels along each axis of a bin.
        block_size: Bins along each axis of a block.

    Returns:
        `(B, 2, 8, blocks)`: the terms of the moving and of the warped image.
    """

    def pool_tiles(images: Tensor, size: int) -> Tensor:
        return F.avg_pool2d(images, [min(size, n) for n in images.shape[2:]], ceil_mode=True)

    channels = torch.cat([weights, pairs, warped], 1)
    if channels.ndim == 5:
        channels = channels.movedim(2 + slice_axis, 1).flatten(0, 1)
    bin_weights, values = pool_tiles(channels, bin_size).split([1, 3], 1)
    weighted = bin_weights * values
    products = [bin_weights, weighted, weighted * values, weighted[:, :1] * values[:, 1:]]
    counts, sums, squares, cross = pool_tiles(torch.cat(products, 1), block_size).split([1, 3, 3, 2], 1)
    means = sums / counts.clamp(min=1e-6)
    deviations = (squares - sums * means).clamp(min=0).sqrt()
    terms = [(cross - sums[:, :1] * means[:, 1:]).abs(), deviations[:, :1] * deviations[:, 1:]]
    distances = pool_tiles(bin_weights * (values[:, 1:] - values[:, :1]).abs(), block_size)
    terms += [counts, distances, (sums[:, 1:] - sums[:, :1]).abs()]
    terms += [squares[:, :1] + squares[:, 1:], sums[:, :1], sums[:, 1:]]
    return (
        torch.stack(torch.broadcast_tensors(*terms), 2)
        .unflatten(0, (len(pairs), -1))
        .movedim(1, 3)
        .flatten(3)
    )


def match_blocks(
    fixed: Tensor, moving: Tensor, matrices: Tensor, block_size: int, block_counts: Sequence[int]
) -> Tensor:
    """Compute `mmkernels.lowlevel.match_blocks`.

    Args:
        fixed: `(B, 1, *grid)`.
        moving: `(B, 1, *other_grid)`.
        matrices: `(B, D, D + 1)`.
        block_size: In cells.
        block_counts: Along each axis.

    Returns:
        `(B, 2 + D + D², *block_counts)`.
    """
    dimension = len(block_counts)
    pool = F.avg_pool2d if dimension == 2 else F.avg_pool3d
    target = pool(fixed, 2, 1)
    derivatives = [
        pool(fixed.diff(dim=2 + k), [1 + (j != k) for j in range(dimension)], 1) for k in range(dimension)
    ]
    centers = make_node_coordinates(target).expand(*target[:, 0].shape, dimension) + 0.5
    points = torch.einsum("bjk,b...k->b...j", matrices, F.pad(centers, (0, 1), value=1))
    last_node = points.new_tensor(moving.shape[2:]) - 1
    weights = (2 * points.minimum(last_node - points)).clamp(0, 1).prod(-1)[:, None]
    values = torch.cat([sample_voxels(moving, points), target, *derivatives], 1)
    samples = torch.cat([weights.where(~values.sum(1, keepdim=True).isnan(), 0), values.nan_to_num()], 1)
    for axis, count in enumerate(block_counts, 2):
        samples = samples.unfold(axis, min(block_size, samples.shape[axis]), 1)
        starts = torch.arange(count, device=fixed.device) * (samples.shape[axis] - 1) // max(count - 1, 1)
        samples = samples.index_select(axis, starts)
    weights, values = samples.flatten(2 + dimension).tensor_split([1], 1)

    shares = weights / (weights.sum(-1, keepdim=True) + 1e-6)
    deviations = values - 0.5 * (torch.arange(2 + dimension, device=fixed.device) < 2).view(
        -1, *[1] * (dimension + 1)
    )
    means = (shares * deviations).sum(-1)
    products = torch.einsum("bi...n,bj...n->ijb...", shares * deviations, deviations)
    c = products - torch.einsum(
        "bi...,bj...->ijb...", means, means
    )  # of the warped, the fixed, the derivatives
    gain = c[0, 1] / (c[1, 1] + 1e-6)
    scale = weights.mean(-1)[:, 0] / ((c[0, 0] + 1e-4) * (c[1, 1] + 1e-4))
    gradient = scale * c[0, 1] * (c[2:, 0] - gain * c[2:, 1])
    hessian = scale * c[0, 1] * gain * (c[2:, 2:] - c[2:, 1:2] * c[1:2, 2:] / (c[1, 1] + 1e-6))
    terms = [scale * c[0, 0] * c[1, 1], gain * c[0, 1] / (c[0, 0] + 1e-6), *gradient, *hessian.flatten(0, 1)]
    return torch.stack(terms, 1)
