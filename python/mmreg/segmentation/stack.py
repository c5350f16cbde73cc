"""Segments a stack of slices: locates the heart, refines a patch about it, and judges the result."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mmreg.models.weights import Weights
from mmreg.segmentation.prediction import Point, predict_patch, predict_whole
from mmreg.segmentation.ventricle import Section, draw_labels, extract_sections, locate_ventricle

MAX_LOCATING_SLICES = 4
MIN_MOTION_WEIGHT = 0.2  # of a position that does not move, relative to the one that moves most
MOTION_SIGMA_MM = 20.0
# A short-axis heart has a section that meets all three. A long-axis cavity is elongated and open.
MIN_SECTION_CONFIDENCE = 0.8
MIN_SECTION_ENCLOSURE = 0.85
MAX_SECTION_ELONGATION = 1.5
MAX_APICAL_AREA_FRACTION = 0.65  # of the largest section
MIN_CONFIDENCE = 0.9  # under which a segmentation is doubtful

NO_HEART_NOTE = "No left ventricle in a short-axis view was found"


@dataclass(frozen=True, eq=False)
class StackSegmentation:
    """The labels of a stack of slices.

    Attributes:
        labels: `(Z, Y, X)` with the values of `STRUCTURES`.
        confidence: The Dice of the cavity that the network's probabilities predict.
    """

    labels: np.ndarray
    confidence: float

    @property
    def is_doubtful(self) -> bool:
        return self.confidence < MIN_CONFIDENCE


def select_locating_slices(slice_count: int) -> np.ndarray:
    """Return the indices of evenly spaced slices, of which some cross the ventricle in a short-axis stack."""
    count = min(slice_count, MAX_LOCATING_SLICES)
    return ((np.arange(count) + 0.5) * slice_count / count).astype(int)


def locate_heart(
    slices: np.ndarray, spacing: Sequence[float], weights: Weights, motion: np.ndarray | None = None
) -> Point:
    """Return the likeliest centre of the left ventricle anywhere in `slices`, `(Z, Y, X)`.

    `motion`, `(Y, X)`, is how much each pixel changes over a heartbeat, if that is known.
    """
    prediction = predict_whole(slices, spacing, weights)
    prior = None
    if motion is not None and motion.any():
        scales = np.divide(prediction.spacing, spacing)
        shape = prediction.probabilities.shape[2:]
        blurred = ndimage.gaussian_filter(motion, np.divide(MOTION_SIGMA_MM, spacing))
        prior = ndimage.affine_transform(blurred / blurred.max(), scales, 0, shape, order=1, mode="nearest")
        prior = prior + MIN_MOTION_WEIGHT
    return locate_ventricle(prediction, prior)


def segment_stack(
    slices: np.ndarray,
    spacing: Sequence[float],
    weights: Weights,
    center: Point | None = None,
) -> StackSegmentation | None:
    """Return the segmentation of `slices`, `(Z, Y, X)`, or None if they show no short-axis heart.

    Args:
        slices: In scanner units.
        spacing: The pixel size (y, x) in millimetres.
        weights: A network that segments.
        center: The result of `locate_heart`, or None to find it.
    """
    if center is None:
        center = locate_heart(slices[select_locating_slices(len(slices))], spacing, weights)
    prediction = predict_patch(slices, spacing, weights, center)
    sections = extract_sections(prediction, slices)
    if not any(_is_short_axis(section, spacing) for section in sections.values()):
        return None
    labels = draw_labels(prediction, sections, slices.shape)
    return StackSegmentation(labels, _compute_confidence(sections, len(slices)))


def _compute_confidence(sections: dict[int, Section], slice_count: int) -> float:
    """Return the mean confidence of `sections` by area. A cavity that ends abruptly lacks a slice."""
    areas = [section.pixel_count for section in sections.values()]
    expected_area = sum(areas)
    is_apex_inside = 0 < list(sections)[-1] < slice_count - 1
    if is_apex_inside and areas[-1] > MAX_APICAL_AREA_FRACTION * max(areas):
        expected_area += areas[-1]
    return float(np.dot([section.confidence for section in sections.values()], areas) / expected_area)


def _is_short_axis(section: Section, spacing: Sequence[float]) -> bool:
    if section.confidence < MIN_SECTION_CONFIDENCE or section.enclosure < MIN_SECTION_ENCLOSURE:
        return False
    minor, major = np.linalg.eigvalsh(np.cov((np.argwhere(section.cavity) * spacing).T, bias=True))
    return bool(major < MAX_SECTION_ELONGATION**2 * minor)
