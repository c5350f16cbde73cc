"""Finds the voxels of a pair that hold no measurement: padding, and outliers far above the other voxels.

Images and masks are `(B, 2, *grid)`, and `is_valid` is `(B, 1, *grid)`. The bulk of an image is its range
from `LOW_QUANTILE` to `BULK_QUANTILE`. Every test is relative to it, so none depends on the intensity unit.
"""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from mmreg.core.arrays import Array, get_namespace, may_be_true, view_as_tensor
from mmreg.core.neighborhoods import blur_images, shift_in_plane, sum_voxels
from mmreg.core.quantiles import ANCHOR_QUANTILE, BULK_QUANTILE, LOW_QUANTILE, TAIL_QUANTILE, SortedVoxels

MAX_BULK_RATIO = 100.0  # to the anchor's range; the tails of a noiseless blob have more, and a scan has less

MIN_TEXTURED_FRACTION = 0.5  # of the voxels, which differ from their neighbour; a label map has far fewer
MIN_EDGE_CONTRAST = 0.15  # in bulk ranges
MAX_STATIC_MISMATCH = 0.02  # of the foreground, for padding that is the same in both images
MIN_EDGE_VARIATION = 0.3  # the coefficient of variation of the contrast along a cut through tissue
MIN_RIM_CORRELATION = 0.45  # between the two images, along such a cut
STATIC_RIM_CORRELATION = 0.85  # this identifies a cut at any variation

# Quantised intensities are rarely in exactly these ratios, so rounding errors do not decide a comparison.
MAX_TAIL_RATIO = 5.013  # in bulk ranges
MAX_TAIL_MISMATCH = 2.013  # between the two images
OUTLIER_RATIO = 2.513  # in bulk ranges
MIN_PEAK_HEIGHT = 0.2513  # above all four neighbours, in bulk ranges
MIN_CLUSTERED_RATIO = 1.013  # in bulk ranges
CLUSTER_SIGMA = 4.0  # voxels
MIN_CLUSTER_DENSITY = 0.12  # above that of scattered outliers
MIN_OBJECT_DENSITY = 0.02  # within about two σ of an object
MAX_SMOOTH_EDGE_CONTRAST = 1.2513  # in bulk ranges; a step from the bulk to an outlier is larger
NOISE_LAG = 2, 2  # voxels; noise is uncorrelated over this distance, even after interpolation
MIN_AUTOCORRELATION = 0.3  # of anatomy at that lag


class Outliers(NamedTuple):
    """The voxels that the quantiles exclude, and the subset of them that the loss excludes too."""

    is_excluded: Tensor
    is_missing: Tensor
    is_smooth_object: Tensor  # (B, 1, ...): whether the bright voxels are an object of both images


def find_padding_values(images: Array, voxels: SortedVoxels) -> Array:
    """Return `(B, 2, candidates)`: the spikes of each image's histogram, and NaN for the other candidates.

    Padding reaches a corner, so all are NaN unless a corner of the image is a spike or NaN.
    """
    xp = get_namespace(images)
    spikes = voxels.spikes
    if not may_be_true(~xp.isnan(spikes)):
        return spikes
    corner_index = tuple(slice(None, None, max(size - 1, 1)) for size in images.shape[2:])
    corners = images[:, :, *corner_index].reshape(*images.shape[:2], -1, 1)
    is_padded = ((corners == spikes[:, :, None]) | xp.isnan(corners)).any((2, 3))
    return xp.where(is_padded[..., None], spikes, xp.nan)


def find_padding(images: Tensor, is_valid: Tensor, padding_values: Tensor) -> Tensor:
    """Return the voxels at the lowest or the highest spike, or none if the other voxels have no texture."""
    shape = *images.shape[:2], *[1] * (images.ndim - 2)
    lowest = padding_values.nan_to_num(torch.inf).amin(2).view(shape)
    highest = padding_values.nan_to_num(-torch.inf).amax(2).view(shape)
    is_padding = ((images == lowest) | (images == highest)) & is_valid
    is_foreground = is_valid & ~is_padding
    is_textured = is_foreground & shift_in_plane(is_foreground, (1, 1))
    is_textured &= images != shift_in_plane(images, (1, 1))
    return is_padding & (sum_voxels(is_textured) > MIN_TEXTURED_FRACTION * sum_voxels(is_foreground))


def is_padding_missing(images: Tensor, is_padding: Tensor, is_common: Tensor, voxels: SortedVoxels) -> Tensor:
    """Return `(B, 2, 1, ...)`: whether the padding hides data, instead of being an object's background.

    It is a background if the image fades into it. Where the two outlines differ, they show an object's
    motion, unless they cut through tissue: the images then agree along the rim of `is_common`, the
    intersection of the foregrounds. `voxels` are those of `is_common`.
    """
    axes = tuple(range(2, images.ndim))
    scaled = _scale_to_bulk(images, voxels)
    contrast, variation = _measure_edge_contrast(scaled, is_padding)
    is_interior = is_common.roll((1,) * len(axes), axes) & is_common.roll((-1,) * len(axes), axes)
    fixed, moving = scaled.clamp_(0, 1).chunk(2, 1)
    rim_correlation = _compute_correlation(fixed, moving, is_common & ~is_interior)
    is_cut = rim_correlation > torch.where(
        variation > MIN_EDGE_VARIATION, MIN_RIM_CORRELATION, STATIC_RIM_CORRELATION
    )
    mismatch = sum_voxels(is_padding[:, :1] ^ is_padding[:, 1:])
    is_static = mismatch <= MAX_STATIC_MISMATCH * sum_voxels(is_common)
    is_one_sided = sum_voxels(is_padding).amin(1, keepdim=True) == 0
    return (is_static | is_one_sided | is_cut.any(1, keepdim=True)) & (contrast > MIN_EDGE_CONTRAST)


def has_bright_tail(voxels: SortedVoxels) -> Array:
    """Return `(B, 1, ...)`: whether either image's tail is far above its bulk, or above the other's tail."""
    low, bulk_range = _measure_bulk(voxels)
    xp = get_namespace(low)
    tail = (voxels.get_quantile(TAIL_QUANTILE) - low) / bulk_range
    tail = xp.where(xp.isfinite(tail), tail, 0)
    threshold = (MAX_TAIL_MISMATCH * xp.flip(tail, (1,))).clip(OUTLIER_RATIO, MAX_TAIL_RATIO)
    return (tail > threshold).any(1)[:, None]


def find_outliers(images: Tensor, is_valid: Tensor, voxels: SortedVoxels) -> Outliers:
    """Return the voxels far above the bulk, or none if the bulk is only noise or a bright object's flank.

    Those near a compact region that is bright in both images may be a moving object, so they are not missing.
    """
    scaled = _scale_to_bulk(images, voxels)
    is_outlier = (scaled > OUTLIER_RATIO) & is_valid
    is_shared = is_outlier.all(1, keepdim=True)
    is_shared &= shift_in_plane(is_shared, (0, 1)) & shift_in_plane(is_shared, (1, 0))
    is_object = blur_images(is_shared.float(), CLUSTER_SIGMA) > MIN_OBJECT_DENSITY

    # A dark voxel that is ten times too bright is within the range, but is a peak or lies among outliers.
    neighbors = (shift_in_plane(scaled, shift) for shift in ((0, 1), (0, -1), (1, 0), (-1, 0)))
    is_peak = scaled > reduce(torch.maximum, neighbors) + MIN_PEAK_HEIGHT
    is_clustered = blur_images(is_outlier.float(), CLUSTER_SIGMA) > MIN_CLUSTER_DENSITY
    is_clustered &= scaled > MIN_CLUSTERED_RATIO

    is_smooth_object = _is_smooth_object(images, scaled, is_outlier, voxels)
    has_tail = view_as_tensor(has_bright_tail(voxels))
    is_compared = is_valid & ~is_outlier
    is_compared &= shift_in_plane(is_compared, NOISE_LAG)
    bulk = scaled.clamp_(0, 1)
    autocorrelation = _compute_correlation(bulk, shift_in_plane(bulk, NOISE_LAG), is_compared)
    is_anatomy = (autocorrelation > MIN_AUTOCORRELATION).all(1, keepdim=True)
    has_outliers = has_tail & is_anatomy & ~is_smooth_object
    is_excluded = (is_outlier | is_peak | is_clustered) & is_valid & has_outliers
    return Outliers(is_excluded, is_excluded & ~is_object, has_tail & is_smooth_object)


def _is_smooth_object(images: Tensor, scaled: Tensor, is_outlier: Tensor, voxels: SortedVoxels) -> Tensor:
    """Return `(B, 1, ...)`: whether the outliers have no sharp edge, and cover the peak of both images."""
    is_peak = images >= view_as_tensor(voxels.get_quantile(TAIL_QUANTILE))
    covers_peak = 2 * sum_voxels(is_peak & is_outlier.any(1, keepdim=True)) > sum_voxels(is_peak)
    contrast, _ = _measure_edge_contrast(scaled, is_outlier)  # NaN without outliers
    return (covers_peak & ~(contrast > MAX_SMOOTH_EDGE_CONTRAST)).all(1, keepdim=True)


def _measure_edge_contrast(images: Tensor, region: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the coefficient of variation of the intensity jumps at the boundary of `region`."""
    moments = []
    for axis in range(2, images.ndim):
        is_edge = region.diff(dim=axis).float()
        jumps = images.diff(dim=axis).abs_().mul_(is_edge)
        moments.append(torch.stack([sum_voxels(x) for x in (is_edge, jumps, jumps * jumps)]))
    count, total, square_total = torch.stack(moments).sum(0)
    return total / count, (count * square_total / total.square() - 1).sqrt()


def _measure_bulk(voxels: SortedVoxels) -> tuple[Array, Array]:
    """Return the lower end and the range of each image's bulk. The range is NaN where it is undefined.

    Both images take the wider of their bulks, relative to `ANCHOR_QUANTILE`, because a blood pool can reach
    `BULK_QUANTILE` in one of them only.
    """
    low = voxels.get_quantile(LOW_QUANTILE)
    xp = get_namespace(low)
    anchor_range = voxels.get_quantile(ANCHOR_QUANTILE) - low
    ratios = (voxels.get_quantile(BULK_QUANTILE) - low) / anchor_range
    ratio = xp.maximum(ratios[:, :1], ratios[:, 1:])
    return low, xp.where(ratio < MAX_BULK_RATIO, ratio * anchor_range, xp.nan)


def _scale_to_bulk(images: Tensor, voxels: SortedVoxels) -> Tensor:
    """Map the bulk of `voxels` onto [0, 1], as float32. The result is 0 where that is undefined."""
    low, bulk_range = map(view_as_tensor, _measure_bulk(voxels))
    return ((images - low) / bulk_range).float().nan_to_num_(0, 0, 0)


def _compute_correlation(a: Tensor, b: Tensor, is_compared: Tensor) -> Tensor:
    """Return `(B, C, 1, ...)`: the magnitude of Pearson's correlation, or NaN where it is undefined."""
    weights = is_compared.float()
    count = sum_voxels(weights)
    a, b = ((x - sum_voxels(x * weights) / count) * weights for x in (a, b))
    return sum_voxels(a * b).abs() * (sum_voxels(a * a) * sum_voxels(b * b)).rsqrt()
