"""The shortening of the heart's long axis, as a map across the slices of a short-axis stack.

Each ventricle shortens uniformly toward the apex, which stays in place. The atria move with the base, and the
map fades to the identity in the tissue around the heart.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from mmkernels.lowlevel import add_to_first_channel, sample_image

MIN_SLICE_COUNT = 4  # of the left ventricle; fewer do not show which end is the apex
HEIGHT_LIMITS = -0.1, 1.2  # of the part that shortens; a kink within the ventricle could fold
FADE_START_MM = 3.0  # from the heart's outline
FADE_WIDTH_MM = 40.0
SEPTAL_TRANSITION_MM = 20.0  # from the left ventricle's shortening at its epicardium to the right one's


@dataclass(frozen=True, eq=False, kw_only=True)
class LongAxis:
    """The extent of the ventricles in the reference frame.

    Attributes:
        base: The position of the mitral plane, as a fractional slice index.
        apex: Likewise.
        weights: `(2, rows, columns)`: how far a column of voxels follows the left and the right ventricle.
    """

    base: float
    apex: float
    weights: Tensor

    @property
    def length(self) -> float:
        """The distance from the base to the apex, in slices."""
        return abs(self.apex - self.base)

    def find_base_height(self, mask: np.ndarray) -> float:
        """Return the largest distance in slices from the apex to a non-empty mask."""
        return float(((np.flatnonzero(mask.any((1, 2))) - self.apex) * np.sign(self.base - self.apex)).max())

    def shorten_after(self, displacement: Tensor, stretches: np.ndarray, *, inverse: bool = False) -> Tensor:
        """Return `displacement`, `(1, 3, slices, rows, columns)`, followed by the shortening or its inverse.

        `stretches` has the length of the left and of the right ventricle, divided by that in the reference.
        """
        column_factors = 1 + torch.tensordot(self.weights.new_tensor(stretches - 1), self.weights, 1)
        factors = sample_image(column_factors.to(displacement).expand_as(displacement[:, :1]), displacement)
        indices = displacement.new_tensor(range(displacement.shape[2]))[:, None, None] + displacement[:, :1]
        heights = (indices - self.apex) / (self.base - self.apex)  # 0 at the apex, and 1 at the base
        if inverse:
            changes = (heights / factors).clamp(*HEIGHT_LIMITS) * (1 - factors)
        else:
            changes = heights.clamp(*HEIGHT_LIMITS) * (factors - 1)
        return add_to_first_channel(displacement, changes * (self.base - self.apex))


def find_ventricle_ends(slice_areas: np.ndarray) -> tuple[int, int]:
    """Return the index of a ventricle's basal and apical slice. The base ends its larger half."""
    indices = np.flatnonzero(slice_areas)
    half_count = len(indices) // 2
    is_base_first = slice_areas[indices[:half_count]].sum() >= slice_areas[indices[::-1][:half_count]].sum()
    base, apex = indices[[0, -1] if is_base_first else [-1, 0]].tolist()
    return base, apex


def find_long_axis(masks: dict[str, np.ndarray], spacing: tuple[float, ...]) -> LongAxis | None:
    """Return the long axis of binary masks by structure, or None if they do not show it.

    `spacing` is in millimetres at a human's scale.
    """
    if "lv" not in masks or masks["lv"].any((1, 2)).sum() < MIN_SLICE_COUNT:
        return None
    base, cavity_apex = find_ventricle_ends(masks["lv"].sum((1, 2)))
    direction = np.sign(cavity_apex - base)
    left = masks["lv"] | masks.get("myocardium", False)
    apex = np.flatnonzero(left.any((1, 2)))[-1 if direction > 0 else 0]

    def fade_from_outline(mask: np.ndarray, start: float, width: float) -> np.ndarray:
        distances = ndimage.distance_transform_edt(~mask.any(0), spacing[1:])
        fractions = np.clip((distances - start) / width, 0, 1)
        return 1 - fractions**2 * (3 - 2 * fractions)

    heart = fade_from_outline(left | masks.get("rv", False), FADE_START_MM, FADE_WIDTH_MM)
    rv_shares = np.zeros_like(heart)
    if "rv" in masks:
        rv_shares = fade_from_outline(masks["rv"], 0, FADE_WIDTH_MM)
        rv_shares *= 1 - fade_from_outline(left, 0, SEPTAL_TRANSITION_MM)
    weights = torch.from_numpy(heart * np.stack([1 - rv_shares, rv_shares])).float()
    return LongAxis(base=base - direction / 2, apex=apex + direction / 2, weights=weights)
