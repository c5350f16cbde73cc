"""Convolutions and statistics of images."""

from collections.abc import Sequence

from torch import Tensor

from mmkernels.ops import (
    block_match,
    convolution,
    statistics,
)


def match_blocks(
    fixed: Tensor, moving: Tensor, matrices: Tensor, block_size: int, block_counts: Sequence[int]
) -> Tensor:
    """Compare two images in small blocks under an affine map, and linearise a shift of each block.

    Both are sampled at the centres of the cells of `fixed`. A sample counts if neither is NaN, with a weight
    that falls to 0 at the edge of `moving`. In a block, the warped values are regressed on the fixed ones.

    Args:
        fixed: `(B, 1, *grid)` in about [0, 1], with NaN where it has no data. Each axis has 2 nodes or more.
        moving: Likewise, on any grid.
        matrices: `(B, D, D + 1)`: from voxels of `fixed` to those of `moving`.
        block_size: The number of cells of a block along each axis that has as many.
        block_counts: The number of blocks along each axis. They are spread evenly from end to end.

    Returns:
        `(B, 2 + D + D², *block_counts)`. First the weight w, which is 0 for a flat or empty block and near 1
            otherwise, and the squared correlation ρ². Then g and H, such that w ρ² grows by about
            2 g·δ − δᵀHδ if the block of `fixed` is sampled δ voxels further.
    """
    return block_match.match_blocks(fixed, moving, matrices, block_size, block_counts)


def convolve_features(
    x: Tensor, filters: Tensor, coarse: Tensor | None, out_channel_count: int, stride: int
) -> Tensor:
    """Apply a layer of a U-Net: a 3×3 convolution with zero padding, a bias and a leaky ReLU.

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
    return convolution.convolve_features(x, filters, coarse, out_channel_count, stride)


def find_quantiles(
    values: Tensor, numerators: Tensor, denominator: int, min_spike_numerator: int, min_spike_ratio: int
) -> Tensor:
    """Find quantiles of sorted values, and test whether each is a spike of the histogram.

    Args:
        values: `(B, C, N)` in ascending order. Only the finite ones count, and the others are +∞.
        numerators: `(B, K)`: the fractions of the quantiles, times `denominator`.
        denominator: Of all fractions. It makes them exact in float32.
        min_spike_numerator: Of the fraction of the values that a spike's count exceeds.
        min_spike_ratio: The factor by which it exceeds the counts of the next lower and higher values.

    Returns:
        `(B, C, 3, K)`: the quantile with its index rounded away from the median, the quantile with its index
            rounded down, and 1 where the latter is a spike and 0 elsewhere.
    """
    return statistics.find_quantiles(values, numerators, denominator, min_spike_numerator, min_spike_ratio)


def correlate_blocks(
    pairs: Tensor, warped: Tensor, weights: Tensor, slice_axis: int, bin_size: int, block_size: int
) -> Tensor:
    """Average each slice over square bins, and compute the terms of the bins' correlation in square blocks.

    Bins and blocks at the far edges may be smaller. Each moment is the mean, over a block, of weighted terms.

    Args:
        pairs: `(B, 2, *grid)`: fixed, then moving.
        warped: The warped moving image, `(B, 1, *grid)`.
        weights: The weight of each voxel, `(B, 1, *grid)`.
        slice_axis: The axis of `grid` across the slices in 3D, and 0 in 2D.
        bin_size: Pixels along each axis of a bin.
        block_size: Bins along each axis of a block.

    Returns:
        `(B, 2, 8, blocks)`: for m, the moving and then the warped image, against the fixed image f:
            |covariance|, √(variance × variance), the moments of 1 and of |f − m|, the absolute moment of
            f − m, and the moments of f² + m², f and m. The blocks are in the order of slices, rows
            and columns.
    """
    return statistics.correlate_blocks(pairs, warped, weights, slice_axis, bin_size, block_size)
