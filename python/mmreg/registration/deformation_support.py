"""Decides where the images support a deformation that was fitted after a global map.

On a rigid rescan a deformation fits only the noise and the error of interpolation. The margins were set on
moved copies of training patients, with and without a local motion.
"""

import torch
from torch import Tensor

from mmkernels import blur
from mmkernels.lowlevel import sample_image
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice
from mmreg.core.normalization import normalize_pairs
from mmreg.core.similarity import measure_similarity
from mmreg.core.slices import drop_stack_axis, find_stack_axis, split_field, split_images
from mmreg.registration.guides import resample_guides
from mmreg.registration.quality import MIN_SIMILARITY
from mmreg.registration.result import Result

MIN_OVERALL_GAIN = 0.2  # the fraction of the remaining dissimilarity that a deformation must remove
MIN_STACK_OVERALL_GAIN = 0.4  # in a thick stack, where rescans reach 0.31 and heartbeats at least 0.47
NEGLIGIBLE_GAIN = 3e-4  # of the similarity
MIN_TRIMMED_SIZE = 5  # voxels of an axis whose two ends do not count in that fraction
MIN_LOCAL_GAIN = 2.4  # in one region, which also suffices
MIN_STACK_LOCAL_GAIN = 1.7  # the same in a thick stack, where rigid rescans reach 1.64
SUPPORT_GAINS = 1.1, 1.3  # in a thick stack, the weight of the deformation rises from 0 to 1 between these

# Each σ is in pixels of the finest axis, except the one across slices.
NOISE_SIGMA = 1.0  # without this blur, interpolation alone would gain by averaging the noise
NOISE_SIGMA_SLICES = 0.7
WINDOW_SIGMA = 4.0  # of a local regression
REGION_SIGMA = 8.0
MIN_VALID_FRACTION = 0.98  # of a voxel's neighbourhood, which excludes the edge of missing data
RESIDUAL_OFFSET = 0.5  # of the mean residual, so that a flat region has a ratio near 1
MIN_REGION_WEIGHT = 0.5  # a region with a smaller valid fraction needs a larger ratio
NEGLIGIBLE_RESIDUAL = 1e-3  # of the mean local variance
VARIANCE_EPSILON = 1e-5
MIN_WEIGHT_SUM = 1e-6


def measure_support(aligned: Result) -> Tensor:
    """Return the weight of the deformation, from 0 to 1: a scalar, or in a thick stack one for each voxel.

    It is the largest that the pair's images, or any of their channels, support.
    """
    pair = aligned.pair
    assert pair is not None
    assert aligned.similarity_before is not None
    assert aligned.similarity_after is not None
    # The global map does not explain the pair, or the fit failed, which says nothing about the motion.
    is_unexplained = min(aligned.similarity_before, aligned.similarity_after) < MIN_SIMILARITY
    if is_unexplained or (pair.guides and pair.guides.labels):  # the similarity ignores labels
        return pair.fixed.data.new_ones(())
    support = _measure_channel_support(aligned, pair.fixed.data, pair.moving_on_fixed_grid)
    channels = resample_guides(pair).channels if pair.guides and support.min() < 1 else None
    for fixed, moving in () if channels is None else zip(*channels.chunk(2), strict=True):
        if (fixed - fixed.nanmedian()).abs().nansum() > 0:  # a constant channel has no similarity
            support = support.maximum(_measure_channel_support(aligned, fixed, moving))
    return support


def _measure_channel_support(aligned: Result, fixed: Tensor, moving: Tensor) -> Tensor:
    """Return `measure_support` of one channel. A rescan's border is ignored."""
    pair = aligned.pair
    assert pair is not None
    grid = pair.fixed.grid
    mask = torch.zeros_like(pair.fixed.data, dtype=torch.bool)
    mask[tuple(slice(1, -1) if n >= MIN_TRIMMED_SIZE else slice(None) for n in grid.shape)] = True
    if pair.mask is not None:
        mask &= pair.mask.to(mask.device)
    images = [x.to(mask.device)[None] for x in (fixed, moving, mask)]
    forward = aligned.forward[None]
    spacing = grid.spacing
    lattice = Lattice.from_image(grid.shape, grid.spacing, 1.0)
    if (stack_axis := find_stack_axis(grid, aligned.settings.slices)) is not None:
        images = [split_images(x, stack_axis) for x in images]
        forward = split_field(aligned.forward, stack_axis)
        spacing = drop_stack_axis(grid.spacing, stack_axis)
        lattice = Lattice(tuple(forward.shape[2:]), (1.0, 1.0))
    normalized, weights = normalize_pairs(*images)
    terms = measure_similarity(ImagePairs(normalized, weights, lattice), forward).sum(0)
    before, after = (terms[:, 0] / terms[:, 1]).tolist()
    min_gain = MIN_OVERALL_GAIN if lattice.slice_axis is None else MIN_STACK_OVERALL_GAIN
    if not after - before <= min_gain * (1 - before) + NEGLIGIBLE_GAIN:  # also if they are NaN
        return weights.new_ones(())
    gains = _measure_local_gains(normalized, weights, forward, spacing, lattice.slice_axis)
    if lattice.slice_axis is None:
        return (gains.max() > MIN_LOCAL_GAIN).to(gains.dtype)
    if gains.max() <= MIN_STACK_LOCAL_GAIN:
        return weights.new_zeros(())
    # Elsewhere, the deformation of a thick stack follows the error of interpolation by about a millimetre.
    low, high = SUPPORT_GAINS
    support = ((gains - low) / (high - low)).clamp(0, 1)
    return (2 * blur(support, [WINDOW_SIGMA * min(spacing) / h for h in spacing])).clamp(max=1)[0, 0]


def _measure_local_gains(
    images: Tensor, weights: Tensor, forward: Tensor, spacing: tuple[float, ...], thick_axis: int | None
) -> Tensor:
    """Return `(B, 1, *grid)`: about each voxel, the ratio of the residual without `forward` to that with it.

    The residual is the variance of one image in a window that a linear function of the other leaves, so it
    ignores shading and the sign of the contrast. In a thick stack that function also takes the two adjacent
    slices, which explains the error of interpolating between them.

    Args:
        images: The fixed and the moving image of one pair, or of its slices, `(B, 2, *grid)` in [0, 1].
        weights: The weight of each voxel, `(B, 1, *grid)`.
        forward: `(B, D, *grid)`.
        spacing: The voxel size along each axis of `grid`.
        thick_axis: The axis across thick slices, if any. Motion along it does not count, since it can also
            undo the interpolation of a rigid rescan.
    """
    pixel = [min(spacing) / size for size in spacing]  # in voxels of each axis

    def blur_slices(values: Tensor, sigma: float, sigma_slices: float = 0.0) -> Tensor:
        return blur(values, [sigma_slices if i == thick_axis else sigma * x for i, x in enumerate(pixel)])

    def average_valid(values: Tensor, weights: Tensor, *sigmas: float) -> Tensor:
        return blur_slices(weights * values, *sigmas) / (blur_slices(weights, *sigmas) + MIN_WEIGHT_SUM)

    weights = weights * (blur_slices(weights, 2 * NOISE_SIGMA) > MIN_VALID_FRACTION)
    if thick_axis is not None:
        forward = forward.clone()
        forward[:, thick_axis] = 0
    images = torch.cat([images, sample_image(images[:, 1:], forward)], 1)
    fixed, moving, warped = average_valid(images, weights, NOISE_SIGMA, NOISE_SIGMA_SLICES).chunk(3, 1)
    weights = _stack_adjacent_slices(weights, thick_axis).prod(1, keepdim=True)

    def compute_residual(target: Tensor, source: Tensor) -> Tensor:
        values = torch.cat([_stack_adjacent_slices(source, thick_axis), target], 1)
        count = values.shape[1]
        indices = [(row, column) for row in range(count) for column in range(row, count)]
        means = average_valid(values, weights, WINDOW_SIGMA)
        products = torch.stack([values[:, row] * values[:, column] for row, column in indices], 1)
        moments = zip(indices, average_valid(products, weights, WINDOW_SIGMA).unbind(1), strict=True)
        covariances = {(row, column): x - means[:, row] * means[:, column] for (row, column), x in moments}
        residual = covariances[count - 1, count - 1]
        negligible_residual = NEGLIGIBLE_RESIDUAL * residual
        for pivot in range(count - 1):  # Gaussian elimination, in place
            variance = covariances[pivot, pivot].clamp(min=0) + VARIANCE_EPSILON
            for row, column in indices:
                if row > pivot:
                    covariances[row, column] -= (
                        covariances[pivot, row] * covariances[pivot, column] / variance
                    )
        return weights * (residual.clamp(min=0) + negligible_residual.clamp(min=0))[:, None]

    # Only the image that was interpolated across slices is a linear function of the other.
    residual = compute_residual(moving, fixed)
    if thick_axis is not None and (reverse := compute_residual(fixed, moving)).sum() < residual.sum():
        residuals = torch.cat([reverse, compute_residual(fixed, warped)], 1)
    else:
        residuals = torch.cat([residual, compute_residual(warped, fixed)], 1)
    offset = RESIDUAL_OFFSET * residuals[:, 1].sum() / weights.sum()
    sums = blur(torch.cat([residuals, weights], 1), [REGION_SIGMA * x for x in pixel])
    before, after = (sums[:, :2] + offset * sums[:, 2:].clamp(min=MIN_REGION_WEIGHT)).chunk(2, 1)
    return (before / after).nan_to_num_(1)


def _stack_adjacent_slices(images: Tensor, axis: int | None) -> Tensor:
    """Return `(B, 1, *grid)` with the two adjacent slices along `axis`, if any, as further channels."""
    if axis is None:
        return images
    indices = torch.arange(images.shape[2 + axis], device=images.device)
    return torch.cat(
        [images.index_select(2 + axis, (indices + x).clamp(0, len(indices) - 1)) for x in (0, -1, 1)], 1
    )
