"""Converts raw scanner units to the intensities and voxel weights that a loss takes."""

import numpy as np
import torch
from torch import Tensor

from mmreg.core.arrays import Array, get_namespace, may_be_true, view_as_array, view_as_tensor
from mmreg.core.artifacts import (
    MAX_BULK_RATIO,
    find_outliers,
    find_padding,
    find_padding_values,
    has_bright_tail,
    is_padding_missing,
)
from mmreg.core.neighborhoods import fill_missing_voxels
from mmreg.core.quantiles import ANCHOR_QUANTILE, BULK_QUANTILE, HIGH_QUANTILE, LOW_QUANTILE, SortedVoxels

MIN_VOXEL_COUNT = 1000  # in a smaller image, the tails that reveal an artefact hold under five voxels
# The ratios are not round, so that quantised intensities rarely tie with them.
MAX_RANGE_MISMATCH = 1.3013  # a heartbeat changes an image's range less, relative to its lower quantiles
MAX_GAIN_DISAGREEMENT = 1.7013  # between the two lower quantiles; a smooth object that grows has more
MAX_BACKGROUND_DISTANCE = 2.0  # from the foreground's range, in units of that range
MAX_ZERO_LEVEL_DISTANCE = 0.2513  # likewise


@np.errstate(all="ignore")  # a constant image divides by zero
def normalize_pairs(
    fixed: Tensor, moving: Tensor, mask: Tensor | None, *, detect_artifacts: bool = True
) -> tuple[Tensor, Tensor]:
    """Return the images, `(B, 2, *grid)` in [0, 1], and the voxel weights, `(B, 1, *grid)`.

    The arguments are `(B, *grid)`. The quantiles of each image, without padding and outliers, map to 0 and 1.
    The weight is 0 outside `mask`, where either image is not finite or an artefact hides its data, and
    throughout a pair with a constant image. Without `detect_artifacts`, no voxel is padding or an outlier.
    """
    raw = torch.stack([fixed, moving], 1)
    values = view_as_array(raw)
    xp = get_namespace(values)
    is_finite = xp.isfinite(values)
    is_valid = is_finite[:, :1] & is_finite[:, 1:]
    if mask is not None:
        is_valid &= view_as_array(mask)[:, None]

    can_find_artifacts = detect_artifacts and raw.shape[2:].numel() >= MIN_VOXEL_COUNT
    is_measured = view_as_tensor(is_valid)
    is_missing = is_padding = view_as_tensor(xp.zeros_like(is_finite))
    voxels = SortedVoxels(values, is_valid)
    padding_values = find_padding_values(values, voxels)
    if can_find_artifacts and may_be_true(~xp.isnan(padding_values)):
        is_padding = find_padding(raw, is_measured, view_as_tensor(padding_values))
        is_measured = is_measured & ~is_padding.any(1, keepdim=True)
        voxels = SortedVoxels(values, view_as_array(is_measured))
        is_missing = is_padding & is_padding_missing(raw, is_padding, is_measured, voxels)
    may_be_inflated = xp.full_like(is_valid[:, :, *[slice(1)] * (raw.ndim - 2)], can_find_artifacts)
    if can_find_artifacts and may_be_true(has_bright_tail(voxels)):
        outliers = find_outliers(raw, is_measured, voxels)
        is_measured = is_measured & ~outliers.is_excluded.any(1, keepdim=True)
        voxels = SortedVoxels(values, view_as_array(is_measured))
        is_missing = is_missing | outliers.is_missing
        may_be_inflated &= ~view_as_array(outliers.is_smooth_object)

    low, high = map(view_as_tensor, _choose_range(voxels, may_be_inflated))
    if may_be_true(view_as_array(is_padding)):
        low = _lower_to_zero_level(low, high, raw, is_padding)
        low, high = _extend_range(low, high, raw, is_padding & ~is_missing)
    ranges = high - low
    images = raw.sub_(low).div_(ranges).clamp_(0, 1).float()
    if may_be_true(~is_finite):
        # Replace non-finite voxels with the other image's, so that the edge of a NaN region adds no gradient.
        images = torch.where(view_as_tensor(is_finite), images, images.flip(1))
    images.nan_to_num_(0)
    if may_be_true(view_as_array(is_missing)):
        images = fill_missing_voxels(images, is_missing).clamp_(0, 1)
        is_valid &= ~view_as_array(is_missing).any(1)[:, None]
    has_range = (view_as_array(ranges) > 0).all(1)[:, None]
    if may_be_true(~has_range):
        is_valid &= has_range
    return images, view_as_tensor(xp.asarray(is_valid, dtype=xp.float32))


def normalize_channels(channels: Tensor, mask: Tensor | None) -> Tensor:
    """Normalise each channel of `Guides.channels` as a pair. One that is constant in either image is 0."""
    fixed, moving = (x.flatten(0, 1) for x in channels.chunk(2, 1))
    masks = None if mask is None else mask.repeat_interleave(channels.shape[1] // 2, 0)
    images, weights = normalize_pairs(fixed, moving, masks)
    images *= weights.amax(tuple(range(1, weights.ndim)), keepdim=True)
    return images.unflatten(0, (len(channels), -1)).transpose(1, 2).flatten(1, 2)


def _choose_range(voxels: SortedVoxels, may_be_inflated: Array) -> tuple[Array, Array]:
    """Return the intensities that map to 0 and 1: two quantiles, or the extremes where those are equal."""
    low = voxels.get_quantile(LOW_QUANTILE)
    high = voxels.get_quantile(HIGH_QUANTILE)
    xp = get_namespace(low)
    high = xp.where(may_be_inflated, _match_proportions(low, high, voxels), high)
    are_distinct = low < high
    return (
        xp.where(are_distinct, low, voxels.get_quantile(0)),
        xp.where(are_distinct, high, voxels.get_quantile(1)),
    )


def _match_proportions(low: Array, high: Array, voxels: SortedVoxels) -> Array:
    """Return `high`, lowered to the other image's proportions where a bright region raises it in one only."""
    xp = get_namespace(low)
    references = xp.stack([voxels.get_quantile(ANCHOR_QUANTILE), voxels.get_quantile(BULK_QUANTILE)])
    ratios = (high - low) / (references - low)
    mismatches = ratios / xp.flip(ratios, (2,))
    is_inflated = ((mismatches > MAX_RANGE_MISMATCH) & (ratios < MAX_BULK_RATIO)).all(0)
    is_inflated &= xp.maximum(*mismatches) < MAX_GAIN_DISAGREEMENT * xp.minimum(*mismatches)
    return xp.where(is_inflated, low + (high - low) / xp.minimum(*mismatches), high)


def _lower_to_zero_level(low: Tensor, high: Tensor, images: Tensor, is_padding: Tensor) -> Tensor:
    """Return the padding's value if it is just below `low` in both images, and otherwise `low`.

    That value is then the scanner's zero, which aligns the two ranges better than a quantile of noise does.
    """
    level = torch.where(is_padding, images, torch.inf).flatten(2).amin(2).view_as(low)
    is_near = (level <= low) & (low - level < MAX_ZERO_LEVEL_DISTANCE * (high - low))
    return torch.where(is_near.all(1, keepdim=True), level, low)


def _extend_range(low: Tensor, high: Tensor, images: Tensor, is_background: Tensor) -> tuple[Tensor, Tensor]:
    """Extend the range towards the background's values, so that an object's outline keeps its contrast."""
    values = torch.where(is_background, images, low).flatten(2)
    margin = MAX_BACKGROUND_DISTANCE * (high - low)
    return (
        values.amin(2).view_as(low).clamp(low - margin, low),
        values.amax(2).view_as(high).clamp(high, high + margin),
    )
