"""Estimates the size of the imaged heart from an image's geometry, and scales the lengths of settings."""

import math
from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import Any

HUMAN_PIXEL_MM = 1.5  # of the scans on which the defaults were tuned
MOUSE_SCALE = 1 / 15  # the size of the smallest hearts that are scanned, relative to a human's
FIELD_OF_VIEW_MM = 270.0  # of a typical human scan
# An image shows a small animal if it is below both of these ranges, and a human if it is above either.
PIXEL_TRANSITION_MM = 0.35, 0.5
EXTENT_TRANSITION_MM = 100.0, 130.0
ADULT_RADIUS_MM = 35.0  # of a typical epicardium in its widest short-axis slice
RADIUS_TRANSITION_MM = 20.0, 26.0  # every adult's is above this range at end diastole
LENGTH_FIELDS = "window", "smoothness", "wavelength", "smoothing"


def estimate_length_scale(spacing: Sequence[float], extent: float) -> float:
    """Return the size of the imaged heart relative to a human's, in (0, 1].

    Scanners resolve the heart of any species with a similar number of pixels, so a small animal's scale
    follows from the pixel size. The result is continuous in both arguments.

    Args:
        spacing: The voxel size along each axis, in millimetres.
        extent: The length of the image's longest side, in millimetres.
    """
    pixel_size = geometric_mean(sorted(spacing)[:2])
    human_weight = max(
        _compute_log_fraction(pixel_size, *PIXEL_TRANSITION_MM),
        _compute_log_fraction(extent, *EXTENT_TRANSITION_MM),
    )
    # Pixels finer than a mouse needs indicate oversampling, and there the extent is the better estimate.
    animal_scale = max(pixel_size / HUMAN_PIXEL_MM, min(extent / FIELD_OF_VIEW_MM, MOUSE_SCALE))
    return animal_scale ** (1 - human_weight)


def refine_length_scale(scale: float, radius: float) -> float:
    """Lower `scale`, from `estimate_length_scale`, if the epicardium's `radius` in mm is small for it.

    An infant's heart has no sign of its size in the image's geometry, nor has a mouse's in coarse pixels.
    """
    scaled_radius = radius / scale
    adult_weight = _compute_log_fraction(scaled_radius, *RADIUS_TRANSITION_MM)
    return scale * (scaled_radius / ADULT_RADIUS_MM) ** (1 - adult_weight)


def scale_lengths(values: Mapping[str, Any], scale: float) -> dict[str, Any]:
    """Return a copy of `values` in which every length, those of the levels too, is multiplied by `scale`."""
    scaled = {name: scale * values[name] for name in LENGTH_FIELDS if values.get(name) is not None}
    if levels := values.get("levels"):
        scaled["levels"] = tuple(x._replace(voxel=x.voxel * scale, detail=x.detail * scale) for x in levels)
    return {**values, **scaled}


def _compute_log_fraction(value: float, start: float, stop: float) -> float:
    """Return 0 up to `start`, 1 from `stop`, and a function linear in log(`value`) between them."""
    return min(max(math.log(value / start) / math.log(stop / start), 0), 1)
