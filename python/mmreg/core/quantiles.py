"""The order statistics of each image in a batch, over a subset of its voxels."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from mmkernels.lowlevel import find_quantiles
from mmreg.core.arrays import Array, get_namespace, may_be_true, sort_rows, view_as_array, view_as_tensor

LOW_QUANTILE = 0.005
ANCHOR_QUANTILE = 0.7  # it lies outside the blood pool in both images, so it gives their relative gain
BULK_QUANTILE = 0.9
HIGH_QUANTILE = 0.98
TAIL_QUANTILE = 0.995  # rarer outliers are only clipped
QUANTILES = 0, LOW_QUANTILE, ANCHOR_QUANTILE, BULK_QUANTILE, HIGH_QUANTILE, TAIL_QUANTILE, 1
SPIKE_CANDIDATE_COUNT = 10  # quantiles, evenly spaced from LOW_QUANTILE to BULK_QUANTILE
MIN_SPIKE_FRACTION = LOW_QUANTILE  # of the valid voxels
MIN_SPIKE_RATIO = 5  # to the counts of the next lower and the next higher value
DENOMINATOR = 9000  # of all these fractions


class SortedVoxels:
    """The `QUANTILES` and the histogram's spikes of the valid voxels of `(B, C, *grid)` images.

    Attributes:
        spikes: `(B, C, SPIKE_CANDIDATE_COUNT)`: the candidates that are spikes, and NaN for the others.
    """

    def __init__(self, images: Array, is_valid: Array) -> None:
        xp = get_namespace(images)
        values = xp.where(is_valid, images, xp.inf) if may_be_true(~is_valid) else images
        values = view_as_tensor(sort_rows(values.reshape(*images.shape[:2], -1)))
        numerators = _make_numerators(values.dtype, values.device).expand(len(values), -1)
        min_spike_numerator = round(MIN_SPIKE_FRACTION * DENOMINATOR)
        table = view_as_array(
            find_quantiles(values, numerators, DENOMINATOR, min_spike_numerator, MIN_SPIKE_RATIO)
        )
        self._quantiles = table[:, :, 0].reshape(*images.shape[:2], *[1] * (images.ndim - 2), -1)
        candidates = table[..., len(QUANTILES) :]
        self.spikes = xp.where(candidates[:, :, 2] > 0, candidates[:, :, 1], xp.nan)

    def get_quantile(self, fraction: float) -> Array:
        """Return the quantile of each image, `(B, C, 1, ...)`. Its index is rounded away from the median."""
        return self._quantiles[..., QUANTILES.index(fraction)]


@cache
def _make_numerators(dtype: torch.dtype, device: torch.device) -> Tensor:
    fractions = *QUANTILES, *np.linspace(LOW_QUANTILE, BULK_QUANTILE, SPIKE_CANDIDATE_COUNT)
    return torch.tensor([round(x * DENOMINATOR) for x in fractions], dtype=dtype, device=device)
