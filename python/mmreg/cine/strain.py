"""Engineering strain of the left ventricle, from its tracked contours.

In the reference frame, two adjacent spokes, the endocardium and the epicardium bound a quadrilateral element
of myocardium, whose corners are tracked. The thickness of a set of elements is their area over their midline
length, so neither rotation nor shear counts as thickening.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from scipy import ndimage

from mmreg.cine.aha_segments import (
    assign_four_chamber_segments,
    assign_short_axis_segments,
    find_septum_direction,
)
from mmreg.cine.local_strain import LocalStrain
from mmreg.cine.motion import Motion
from mmreg.cine.septum import estimate_septum_direction
from mmreg.cine.spokes import SPOKE_COUNT, SliceContours, extract_contours
from mmreg.cine.stack_geometry import Crop
from mmreg.cine.study import Study
from mmreg.cine.twist import measure_rotations
from mmreg.cine.volumes import PropagatedMasks

MIN_RADIUS_PIXELS = 2.5  # a smaller cavity has no measurable contour
MIN_CLOSED_FRACTION = 0.9  # of the spokes, which must cross the myocardium for it to count as a closed ring
LOCAL_WINDOW_ELEMENTS = 11  # 33°, over which local strain is measured
COMPONENTS = (
    "radial",
    "circumferential",
    "circumferential_endocardial",
    "circumferential_epicardial",
    "longitudinal",
    "longitudinal_endocardial",
    "longitudinal_epicardial",
)

Curves = dict[str, np.ndarray]
SeptumSource = Literal["labels", "images"]


@dataclass(frozen=True, eq=False)
class Strain:
    """Strain curves of the left ventricle, each `(frames,)` in percent of end diastole.

    Attributes:
        curves: The global curves. A short-axis study has "circumferential", "radial",
            "circumferential_endocardial" and "circumferential_epicardial", in this order. A long-axis view
            has "longitudinal" for "circumferential". Without a myocardium there is only the endocardial one.
        segments: The same curves by AHA segment number. A long-axis view has them only if it is identified.
        rates: The derivative of each global curve in 1/s. It is empty without enough frames of known times.
        rotations: "basal_rotation", "apical_rotation" and "twist" in degrees, for a short-axis stack.
        local: The strain along the myocardium. A loaded result does not have it.
        septum_source: What located the septum of a short-axis study: the "labels" or the "images".
    """

    curves: Curves
    segments: dict[int, Curves]
    rates: Curves = field(default_factory=dict)
    rotations: Curves = field(default_factory=dict)
    local: LocalStrain | None = field(default=None, repr=False)
    septum_source: SeptumSource | None = None

    @property
    def segment_components(self) -> list[str]:
        """The keys of the curves that are written and plotted for the segments that have them."""
        components = select_main_components(self.curves)
        return [x for x in components if any(x in curves for curves in self.segments.values())]


class _ElementSizes(NamedTuple):
    """The sizes of the elements, each (frames, slices, spokes), in mm or mm²."""

    endocardial_lengths: np.ndarray
    epicardial_lengths: np.ndarray
    areas: np.ndarray


def find_peak(curve: np.ndarray) -> float:
    """Return the value with the largest magnitude."""
    return float(curve[np.abs(curve).argmax()])


def select_main_components(components: Collection[str]) -> list[str]:
    """Return one component for each direction: the mid-myocardial one, or else the endocardial one."""
    return [x for x in components if x.partition("_")[0] == x or x.partition("_")[0] not in components]


def measure_strain(masks: PropagatedMasks, motion: Motion, study: Study) -> Strain | None:
    """Return the left ventricle's strain, or None if it is not labelled or has no measurable contour."""
    if "lv" not in masks.structures or masks.phases is None:
        return None
    ed_frame = masks.phases.ed_frame
    contours = _extract_frame_contours(masks, motion.reference_frame)
    closed_contours = [x for x in contours if x.has_myocardium.mean() >= MIN_CLOSED_FRACTION]
    if masks.is_long_axis:
        has_myocardium = "myocardium" in masks.structures
        is_valid_spoke = np.array([contour.find_non_valve_spokes() for contour in contours])
    elif closed_contours:
        contours = closed_contours
        has_myocardium = True
        is_valid_spoke = np.array([contour.has_myocardium for contour in contours])
    else:
        has_myocardium = False
        is_valid_spoke = np.ones((len(contours), SPOKE_COUNT), bool)
    if not contours:
        return None
    is_valid = is_valid_spoke & np.roll(is_valid_spoke, -1, 1)  # element i is between spokes i and i + 1
    if not is_valid.any():
        return None
    points = _track_contours(contours, motion)
    sizes = _measure_elements(*points)

    def compute_strains(summed_sizes: Iterable[np.ndarray]) -> Curves:
        lengths = _compute_lengths(_ElementSizes(*summed_sizes), masks.is_long_axis, has_myocardium)
        return {component: 100 * (length / length[ed_frame] - 1) for component, length in lengths.items()}

    def compute_curves(is_selected: np.ndarray) -> Curves:
        return compute_strains(size[:, is_selected].sum(1) for size in sizes)

    local_curves = compute_strains(_sum_local_windows(size, is_valid) for size in sizes)
    if masks.is_long_axis:
        rotations = {}
        direction = None
        septum_source = None
        reference_lengths = sizes.endocardial_lengths[motion.reference_frame, 0]
        numbers = assign_four_chamber_segments(contours[0], is_valid[0], reference_lengths, study)
    else:
        rotations = measure_rotations(contours, points.mean(0), ed_frame, study)
        direction, septum_source = _locate_septum(contours, masks, ed_frame, motion.crop, study)
        numbers = None if direction is None else assign_short_axis_segments(contours, direction, study)
    local = LocalStrain(
        contours=contours,
        curves={component: local_curves[component] for component in select_main_components(local_curves)},
        septum_direction=direction,
    )
    segments = {}
    if numbers is not None:
        for number in np.unique(numbers.reshape(is_valid.shape)[is_valid]).tolist():
            segments[number] = compute_curves(is_valid & (numbers == number))
    return Strain(
        compute_curves(is_valid), segments, rotations=rotations, local=local, septum_source=septum_source
    )


def _locate_septum(
    contours: Sequence[SliceContours], masks: PropagatedMasks, ed_frame: int, crop: Crop, study: Study
) -> tuple[np.ndarray | None, SeptumSource | None]:
    """Return the direction of a short-axis study's septum, and what it was found from."""
    if (direction := find_septum_direction(contours)) is not None:
        return direction, "labels"
    # At end diastole the right ventricle is largest, and the myocardium thinnest.
    # The whole image is searched, since the tracked region may end within the right ventricle.
    crop_origin = np.multiply([crop.rows.start, crop.columns.start], masks.spacing[1:])
    contours = [replace(x, center=x.center + crop_origin) for x in _extract_frame_contours(masks, ed_frame)]
    direction = estimate_septum_direction(contours, study.frames[ed_frame], study) if contours else None
    return direction, None if direction is None else "images"


def _extract_frame_contours(masks: PropagatedMasks, frame: int) -> list[SliceContours]:
    """Return the contours of each slice whose cavity is large enough in `frame`."""
    frame_masks = {name: masks.get_mask(name)[frame] for name in masks.structures}
    slice_indices = np.flatnonzero((frame_masks["lv"] > 0.5).any((1, 2))).tolist()
    contours = [
        extract_contours(frame_masks, index, masks.spacing, masks.length_scale) for index in slice_indices
    ]
    return [contour for contour in contours if contour.mean_radius_pixels > MIN_RADIUS_PIXELS]


def _track_contours(contours: Sequence[SliceContours], motion: Motion) -> np.ndarray:
    """Return the endocardium and the epicardium in every frame, (2, frames, slices, spokes, 3) in mm."""
    reference_points = np.array([contour.compute_points() for contour in contours])  # (slices, 2, spokes, 3)
    return np.moveaxis(motion.track_points(reference_points), 2, 0) * motion.grid.spacing


def _measure_elements(endocardium: np.ndarray, epicardium: np.ndarray) -> _ElementSizes:
    """Return the sizes of the elements between contours of the shape (frames, slices, spokes, 3)."""
    next_endocardium = np.roll(endocardium, -1, 2)
    next_epicardium = np.roll(epicardium, -1, 2)
    diagonal_product = np.cross(next_epicardium - endocardium, epicardium - next_endocardium)
    return _ElementSizes(
        endocardial_lengths=np.linalg.norm(next_endocardium - endocardium, axis=-1),
        epicardial_lengths=np.linalg.norm(next_epicardium - epicardium, axis=-1),
        areas=np.linalg.norm(diagonal_product, axis=-1) / 2,
    )


def _sum_local_windows(size: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return the sum of `size` over the valid elements about each valid one, and NaN at the others."""
    sums = ndimage.convolve1d(size * is_valid, np.ones(LOCAL_WINDOW_ELEMENTS), mode="wrap")
    return np.where(is_valid, sums, np.nan)


def _compute_lengths(sizes: _ElementSizes, is_long_axis: bool, has_myocardium: bool) -> Curves:
    """Return the length whose change each strain component is, from sums of elements' sizes."""
    direction = "longitudinal" if is_long_axis else "circumferential"
    endocardial_length, epicardial_length, area = sizes
    if not has_myocardium:
        return {f"{direction}_endocardial": endocardial_length}
    midline_length = (endocardial_length + epicardial_length) / 2
    return {
        direction: midline_length,
        "radial": area / midline_length,
        f"{direction}_endocardial": endocardial_length,
        f"{direction}_epicardial": epicardial_length,
    }
