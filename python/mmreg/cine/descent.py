"""Finds how far the base of the heart descends through the slices of a short-axis stack.

Thick slices hide that motion, since a ventricle that moves toward its apex looks like one that narrows less.
Long-axis views measure it. Without them it is inferred from the left ventricle's middle, tracked in plane.
Each function returns stretches, `(frames, 2)`: the length of the left and of the right ventricle, divided by
that in the reference frame.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mmreg.cine.cycle import compute_blend_weights
from mmreg.cine.shortening import LongAxis

STRETCH_LIMITS = 0.6, 1 / 0.6
# A ventricle that narrows also shortens. And a wall that keeps its volume gains cross-section as it shortens.
CAVITY_EXPONENT = 0.1
WALL_EXPONENT = 0.33
CAVITY_ONLY_EXPONENT = 0.18  # without a myocardium
# The right ventricle's shortening is this ratio times the left one's, plus an offset once that is beating.
RV_RATIO = 0.6
RV_OFFSET = 0.22
MIN_BEATING_SHORTENING = 0.015
LABEL_TOLERANCE_SLICES = 0.45  # under half a slice, so that the tracked base rounds to the labelled one


class BaseDescent(NamedTuple):
    """How far the base of each ventricle is toward the apex, `(frames,)` in mm from the reference frame."""

    lv: np.ndarray
    rv: np.ndarray | None


def convert_descent(descent: BaseDescent, length_mm: float, reference_frame: int) -> np.ndarray:
    """Return the stretches of ventricles whose length is `length_mm` in the reference frame."""
    lv = np.clip(1 - descent.lv / length_mm, *STRETCH_LIMITS)
    if descent.rv is None:
        return _add_rv_stretches(lv, reference_frame)
    return np.stack([lv, np.clip(1 - descent.rv / length_mm, *STRETCH_LIMITS)], 1)


def select_middle_slices(cavity: np.ndarray) -> list[int]:
    """Return the indices of a few slices across the middle half of a mask, (slices, rows, columns)."""
    indices = np.flatnonzero(cavity.any((1, 2)))
    middle = indices[len(indices) // 4 : len(indices) - len(indices) // 4]
    center = (len(middle) - 1) / 2
    # Both neighbours of a fractional centre are taken, so that the storage order has no effect.
    return np.unique(middle[[0, math.floor(center), math.ceil(center), -1]]).tolist()


def infer_stretches(areas: Mapping[str, np.ndarray], reference_frame: int) -> np.ndarray:
    """Return the stretches from the areas of "lv" and of any "myocardium", `(frames, slices)`."""
    ratios = {name: x.sum(1) / x[reference_frame].sum() for name, x in areas.items() if x.any()}
    if "myocardium" in ratios:
        lv = ratios["lv"] ** CAVITY_EXPONENT / ratios["myocardium"] ** WALL_EXPONENT
    else:
        lv = ratios["lv"] ** CAVITY_ONLY_EXPONENT
    return _add_rv_stretches(lv.clip(*STRETCH_LIMITS), reference_frame)


def limit_stretches(
    stretches: np.ndarray,
    long_axis: LongAxis,
    masks: Mapping[int, Mapping[str, np.ndarray]],
    reference_frame: int,
) -> np.ndarray:
    """Return `stretches`, corrected so that each base is in the slice where a frame's labels put it."""
    limited = stretches.copy()
    for column, name in enumerate(("lv", "rv")):
        bases = {frame: long_axis.find_base_height(x[name]) for frame, x in masks.items() if name in x}
        if reference_frame not in bases:
            continue
        for frame, weights in compute_blend_weights(stretches[:, column], list(bases)).items():
            descent_limits = (
                bases[frame] - bases[reference_frame] + np.array([-1, 1]) * LABEL_TOLERANCE_SLICES
            )
            stretch = stretches[frame, column]
            limited[:, column] += weights * (
                np.clip(stretch, *(1 + descent_limits / long_axis.length)) - stretch
            )
    return limited.clip(*STRETCH_LIMITS)


def _add_rv_stretches(lv: np.ndarray, reference_frame: int) -> np.ndarray:
    shortening = 1 - lv / lv.max()
    rv = 1 - shortening * (RV_RATIO + RV_OFFSET / np.hypot(shortening.max(), MIN_BEATING_SHORTENING))
    rv = rv.clip(STRETCH_LIMITS[0])
    return np.stack([lv, rv / rv[reference_frame]], 1)
