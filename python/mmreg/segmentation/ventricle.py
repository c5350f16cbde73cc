"""From a network's probabilities to one left ventricle that is connected across the slices."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from mmreg.core.labels import LV, MYOCARDIUM, RV
from mmreg.segmentation.features import RANGE_QUANTILES
from mmreg.segmentation.prediction import Point, Prediction

LOCATION_SIGMA_MM = 12.0
LOCATION_RADIUS_MM = 45.0  # about the peak of the cavity's probability, within which its centroid is taken
MIN_CAVITY_AREA_MM2 = 25.0
MIN_WALL_MM = 3.5  # the calibration does not thin the myocardium further, which would open its ring
MIN_END_ENCLOSURE = 0.5  # the guidelines' criterion for a slice to be below the mitral valve
MIN_END_CONFIDENCE = 0.7
MIN_BASAL_AREA_RATIO = 0.4  # to the next slice; a smaller cavity is the outflow tract or an atrium's edge
MAX_APICAL_AREA_RATIO = 1.5  # to the previous slice; a larger cavity is fat or muscle beyond the apex
MIN_BASAL_CONTRAST_RATIO = 0.65  # to a typical slice; a brighter wall is mostly atrial blood
MIN_BRIDGE_CONFIDENCE = 0.9  # of a slice beyond a gap


@dataclass(frozen=True, eq=False)
class Section:
    """The left ventricle in one slice.

    Attributes:
        cavity: The mask of its cavity, which is connected and has no hole.
        wall: The mask of its myocardium.
        confidence: The Dice of `cavity` that the probabilities predict.
        enclosure: The fraction of the pixels next to `cavity` that are myocardium.
    """

    cavity: np.ndarray
    wall: np.ndarray
    confidence: float
    enclosure: float

    @property
    def pixel_count(self) -> int:
        return int(np.count_nonzero(self.cavity))


def locate_ventricle(prediction: Prediction, prior: np.ndarray | None = None) -> Point:
    """Return the likeliest centre of the cavity over all slices.

    Args:
        prediction: The result of `predict_whole`.
        prior: `(rows, columns)` of `prediction`: a weight on each position, such as its motion.
    """
    probability = np.square(prediction.get_probability(LV)).sum(0)
    spacing = np.array(prediction.spacing)
    evidence = ndimage.gaussian_filter(probability, LOCATION_SIGMA_MM / spacing, mode="constant")
    peak = np.unravel_index((evidence if prior is None else evidence * prior).argmax(), evidence.shape)
    offsets = (np.moveaxis(np.indices(evidence.shape), 0, -1) - peak) * spacing
    weights = probability * (np.linalg.norm(offsets, axis=-1) < LOCATION_RADIUS_MM)
    y, x = peak * spacing + np.tensordot(weights, offsets, 2) / max(weights.sum(), 1e-30)
    return float(y), float(x)


def extract_sections(prediction: Prediction, slices: np.ndarray) -> dict[int, Section]:
    """Return the ventricle's sections by slice index, in consecutive slices from the base to the apex.

    From the slice with the clearest cavity, each next slice keeps the cavity that continues it. A single
    slice without one, between two clear ones, is interpolated. `slices` are the images of `prediction`.
    """
    probabilities = prediction.probabilities
    seed_index = int((prediction.get_probability(LV) ** 4).sum((1, 2)).argmax())
    seed = find_section(prediction, probabilities[seed_index], None)
    if seed is None:
        return {}
    sections = {seed_index: seed}
    for step in -1, 1:
        for index in range(seed_index + step, len(probabilities) if step > 0 else -1, step):
            previous = sections[index - step]
            section = find_section(prediction, probabilities[index], previous)
            if section is None and 0 <= index + step < len(probabilities):
                section = _bridge_gap(prediction, probabilities[[index - step, index + step]], previous)
            if section is None:
                break
            sections[index] = section
    sections = _trim_ends(dict(sorted(sections.items())))
    return _trim_atrium(sections, slices[:, *prediction.window])


def find_section(
    prediction: Prediction, probabilities: np.ndarray, neighbor: Section | None
) -> Section | None:
    """Return the section in one slice's `probabilities` that overlaps `neighbor` most, or the largest."""
    cavity_index, wall_index = (1 + prediction.weights.labels.index(label) for label in (LV, MYOCARDIUM))
    classes = probabilities.argmax(0)
    cavity_odds, wall_odds = prediction.weights.calibration
    wall_probability = probabilities[wall_index]
    classes[(classes == cavity_index) & (probabilities[cavity_index] < cavity_odds * wall_probability)] = (
        wall_index
    )
    components, count = ndimage.label(classes == cavity_index)
    weights = probabilities[cavity_index]
    if neighbor is not None:
        weights = weights * (neighbor.cavity | neighbor.wall)
    overlaps = np.bincount(components.ravel(), weights.ravel(), count + 1)[1:]
    if not overlaps.any():
        return None
    cavity = ndimage.binary_fill_holes(components == 1 + overlaps.argmax())
    if cavity.sum() * math.prod(prediction.spacing) < MIN_CAVITY_AREA_MM2:
        return None

    is_inner = ndimage.distance_transform_edt(~cavity, prediction.spacing) <= MIN_WALL_MM
    is_wall = (classes == wall_index) & (is_inner | (wall_probability >= wall_odds * probabilities[0]))
    components, _ = ndimage.label(cavity | is_wall)
    region = ndimage.binary_fill_holes(components == components[cavity][0])
    wall = region & ~cavity
    border = ndimage.binary_dilation(cavity) & ~cavity
    nearby_probability = probabilities[cavity_index][ndimage.binary_dilation(region, iterations=3)].sum()
    confidence = 2 * probabilities[cavity_index][cavity].sum() / (nearby_probability + cavity.sum())
    return Section(cavity, wall, float(confidence), float(wall[border].sum() / max(border.sum(), 1)))


def draw_labels(prediction: Prediction, sections: dict[int, Section], shape: tuple[int, ...]) -> np.ndarray:
    """Return the label map of slices of `shape`, with the largest right ventricle if it is predicted."""
    labels = np.zeros(shape, np.uint8)
    window = labels[:, *prediction.window]
    if RV in prediction.weights.labels and sections:
        components, count = ndimage.label(
            prediction.probabilities.argmax(1) == 1 + prediction.weights.labels.index(RV)
        )
        if count:
            window[components == 1 + np.bincount(components.ravel())[1:].argmax()] = RV
    for index, section in sections.items():
        window[index][section.wall] = MYOCARDIUM
        window[index][section.cavity] = LV
    return labels


def _bridge_gap(prediction: Prediction, neighbors: np.ndarray, previous: Section) -> Section | None:
    """Return the mean of the probabilities of two `neighbors`, if both have a clear section."""
    following = find_section(prediction, neighbors[1], previous)
    if following is None or min(previous.confidence, following.confidence) < MIN_BRIDGE_CONFIDENCE:
        return None
    section = find_section(prediction, neighbors.mean(0), previous)
    return section and replace(section, confidence=0.0)


def _trim_ends(sections: dict[int, Section]) -> dict[int, Section]:
    """Return `sections` from the base to the apex, without the ends that are not part of the ventricle."""
    indices = list(sections)
    for end in 0, -1:
        while len(indices) > 1 and (
            sections[indices[end]].confidence < MIN_END_CONFIDENCE
            or sections[indices[end]].enclosure < MIN_END_ENCLOSURE
        ):
            del indices[end]
    areas = [sections[index].pixel_count for index in indices]
    if np.average(indices, weights=areas) > np.mean(indices):  # the ventricle tapers toward its apex
        indices.reverse()
    while len(indices) > 2 and (
        sections[indices[0]].pixel_count < MIN_BASAL_AREA_RATIO * sections[indices[1]].pixel_count
    ):
        del indices[0]
    while len(indices) > 2 and (
        sections[indices[-1]].pixel_count > MAX_APICAL_AREA_RATIO * sections[indices[-2]].pixel_count
    ):
        del indices[-1]
    return {index: sections[index] for index in indices}


def _trim_atrium(sections: dict[int, Section], images: np.ndarray) -> dict[int, Section]:
    """Return `sections` without the basal ones whose wall has much less contrast to blood than the others."""
    contrasts = [_measure_contrast(section, images[index]) for index, section in sections.items()]
    is_ventricular = np.array(contrasts) >= MIN_BASAL_CONTRAST_RATIO * np.quantile(contrasts, 0.75)
    return dict(list(sections.items())[is_ventricular.argmax() :])


def _measure_contrast(section: Section, image: np.ndarray) -> float:
    """Return how much darker than the cavity the wall is, as a fraction of the cavity's signal."""
    if not section.wall.any():
        return 0.0
    is_finite = np.isfinite(image)
    air = np.quantile(image[is_finite].astype(float), RANGE_QUANTILES[0]) if is_finite.any() else 0.0
    signal = np.where(is_finite, image - air, 0)
    blood = np.median(signal[section.cavity])
    return float(1 - np.median(signal[section.wall]) / blood) if blood > 0 else 0.0
