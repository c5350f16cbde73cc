"""The pyramid of the global stage. Its levels depend on the images' proportions, and not on their scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmkernels.lowlevel import resample
from mmreg.core.arrays import get_namespace, sort_rows, view_as_array, view_as_tensor

Shape = tuple[int, ...]

COARSEST_VOXEL_COUNT = {2: 32**2, 3: 20**3}  # of the smaller image, by dimension
MAX_SIZE_RATIO = 2.5  # of the larger image to the smaller; beyond it the smaller has fewer voxels
MIN_AXIS_SIZE = 5  # nodes of a level, unless the image has fewer
MIN_COARSENING = 0.75  # an axis keeps its nodes if a level would have more than this fraction of them
BLUR_SIGMA = 0.6  # in a level's voxels
INTENSITY_QUANTILES = 0.0, 0.02, 0.98, 1.0


class LevelShapes(NamedTuple):
    """The grids of the two images on one level."""

    fixed: Shape
    moving: Shape


@lru_cache(maxsize=256)
def plan_levels(
    fixed_shape: Shape, fixed_spacing: Sequence[float], moving_shape: Shape, moving_spacing: Sequence[float]
) -> tuple[LevelShapes, ...]:
    """Return levels whose voxel size halves, down to that of the image with the larger pixels."""
    # Rounded ratios give scans of one shape and similar spacings the same levels, and so one batch.
    unit = min(fixed_spacing)
    fixed_spacing, moving_spacing = (
        [2 ** (round(2 * math.log2(h / unit)) / 2) for h in spacing]
        for spacing in (fixed_spacing, moving_spacing)
    )
    grids = (fixed_shape, fixed_spacing), (moving_shape, moving_spacing)
    larger, smaller = sorted((_compute_coarsest_voxel_size(*grid) for grid in grids), reverse=True)
    voxel_size = max(smaller, larger / MAX_SIZE_RATIO)
    pixel_size = max(min(fixed_spacing), min(moving_spacing))
    levels = []
    while True:
        levels.append(LevelShapes(*(_coarsen_shape(*grid, max(voxel_size, pixel_size)) for grid in grids)))
        if MIN_COARSENING * voxel_size < pixel_size:
            return tuple(dict.fromkeys(levels))
        voxel_size /= 2


def _compute_coarsest_voxel_size(shape: Shape, spacing: Sequence[float]) -> float:
    """A thin volume is limited by the voxel count of its largest face."""
    lengths = sorted((n * h for n, h in zip(shape, spacing, strict=True)), reverse=True)
    return max(
        (math.prod(lengths[:d]) / COARSEST_VOXEL_COUNT[d]) ** (1 / d) for d in range(2, len(shape) + 1)
    )


def _coarsen_shape(shape: Shape, spacing: Sequence[float], voxel_size: float) -> Shape:
    sizes = (max(round(n * h / voxel_size), MIN_AXIS_SIZE) for n, h in zip(shape, spacing, strict=True))
    return tuple(n if m > MIN_COARSENING * n else m for n, m in zip(shape, sizes, strict=True))


@dataclass(frozen=True, eq=False)
class ImageBatch:
    """Images of one shape, from which the levels are computed.

    Attributes:
        values: `(B, 1, *grid)` in raw units.
        has_missing_voxels: Whether any value may be NaN or infinite.
    """

    values: Tensor
    has_missing_voxels: bool

    @np.errstate(all="ignore")  # a constant image becomes NaN
    def compute_levels(self, shapes: Sequence[Shape]) -> list[Tensor]:
        """Return the images on each of `shapes`, in about [0, 1] and with NaN where they have no data."""
        levels = [view_as_array(self._downsample(shape)) for shape in shapes]
        xp = get_namespace(levels[0])
        values = sort_rows(levels[0].reshape(len(self.values), -1))
        if self.has_missing_voxels:
            rows = view_as_tensor(values)
            last_indices = (~rows.isnan()).sum(1, keepdim=True).sub_(1).clamp_(min=0)
            indices = (last_indices * rows.new_tensor(INTENSITY_QUANTILES)).round_().long()
            quantiles = view_as_array(rows.gather(1, indices)).T
        else:
            quantiles = [values[:, round((values.shape[1] - 1) * x)] for x in INTENSITY_QUANTILES]
        lowest, low, high, highest = (x.reshape(-1, *[1] * (self.values.ndim - 1)) for x in quantiles)
        extent = xp.where(high > low, high - low, highest - lowest)
        for level in levels:
            level -= low
            level /= extent
        return [view_as_tensor(xp.clip(level, -1, 2, out=level)) for level in levels]

    def _downsample(self, shape: Shape) -> Tensor:
        sizes = zip(self.values.shape[2:], shape, strict=True)
        sigma = [BLUR_SIGMA * (n - 1) / (m - 1) * (m < n) for n, m in sizes]
        if not self.has_missing_voxels:
            return resample(self.values, shape, sigma)
        has_data = self.values.isfinite()
        sums, weights = resample(
            torch.cat([self.values.where(has_data, 0), has_data], 1), shape, sigma
        ).chunk(2, 1)
        return (sums / weights).where(weights > 0.6, torch.nan)
