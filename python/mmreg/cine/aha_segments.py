"""Assigns myocardial elements, each between two adjacent spokes, to the 16 segments of the AHA model."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from mmreg.cine.shortening import find_ventricle_ends
from mmreg.cine.spokes import SPOKE_COUNT, SPOKE_DIRECTIONS, SliceContours
from mmreg.cine.study import Study
from mmreg.core.orientation import TYPICAL_APEX_DIRECTION

# Segments are numbered from 1 in this order: by level from the base, and within a level as listed.
SIX_REGIONS = "anterior", "anteroseptal", "inferoseptal", "inferior", "inferolateral", "anterolateral"
REGIONS_BY_LEVEL = {
    "basal": SIX_REGIONS,
    "mid": SIX_REGIONS,
    "apical": ("anterior", "septal", "inferior", "lateral"),
}
BASAL, MID, APICAL = range(3)
MIN_SLICES_FOR_LEVELS = 3
ANGLE_BIN_COUNT = 24
# By level and angle bin. Angles run from the middle of the septum toward the anterior segment.
SHORT_AXIS_SEGMENTS = np.array(
    [
        np.repeat([2, 1, 6, 5, 4, 3], 4),
        np.repeat([8, 7, 12, 11, 10, 9], 4),
        np.repeat([14, 13, 13, 16, 16, 15, 15, 14], 3),
    ]
)
# By long-axis view, from the septal or anterior base over the apex to the opposite base.
VIEW_SEGMENTS = {
    "two_chamber": (1, 7, 13, 15, 10, 4),
    "three_chamber": (2, 8, 14, 16, 11, 5),
    "four_chamber": (3, 9, 14, 16, 12, 6),
}
MIN_ANTERIOR_ELEVATION = 0.3  # the z component of a unit vector, from which it points toward the head
# Of the distance from the base to the apex, how far the right ventricle extends in a four-chamber view.
MIN_RV_EXTENT = 0.5
MIN_HIGH_RV_EXTENT = 0.7  # if it lies higher than the left ventricle


def find_septum_direction(contours: Sequence[SliceContours]) -> np.ndarray | None:
    """Return a vector (row, column) from the cavity toward the septum, or None if no spoke is septal."""
    direction = np.sum([contour.is_septal for contour in contours], 0) @ SPOKE_DIRECTIONS
    return direction if direction.any() else None


def assign_short_axis_segments(
    contours: Sequence[SliceContours], septum_direction: np.ndarray, study: Study
) -> np.ndarray:
    """Return the segment number of each element of a stack, (slices, spokes)."""
    anterior_direction = _find_anterior_direction(septum_direction, study)
    element_directions = SPOKE_DIRECTIONS + np.roll(SPOKE_DIRECTIONS, -1, 0)
    angles = np.arctan2(element_directions @ anterior_direction, element_directions @ septum_direction)
    # Rounding decides an element on the border of two bins in the same way for every storage order.
    angle_bins = np.floor((angles / (2 * np.pi) * ANGLE_BIN_COUNT).round(6)).astype(int) % ANGLE_BIN_COUNT
    return SHORT_AXIS_SEGMENTS[_assign_levels(contours)][:, angle_bins]


def assign_four_chamber_segments(
    contour: SliceContours, is_valid: np.ndarray, lengths: np.ndarray, study: Study
) -> np.ndarray | None:
    """Return the segment number of each element, (spokes,), by dividing the contour into sixths.

    `is_valid` is false for the elements at the valve, and `lengths` has each element's endocardial length.
    The result is None for a view that may have three chambers, which shows other segments.
    """
    valve_index = int(ndimage.uniform_filter1d(is_valid.astype(float), 9, mode="wrap").argmin())
    order = np.roll(np.arange(SPOKE_COUNT), -valve_index)
    is_septal = contour.is_septal & np.roll(contour.is_septal, -1)
    positions = np.empty(SPOKE_COUNT)  # of the elements' centres, from 0 at one base to 1 at the other
    valid_lengths = (lengths * is_valid)[order]
    positions[order] = (np.cumsum(valid_lengths) - valid_lengths / 2) / valid_lengths.sum()
    septal_positions = positions[is_septal & is_valid]
    if not len(septal_positions):
        return None
    if septal_positions.mean() > 0.5:
        positions = 1 - positions
    if not _is_four_chamber_view(contour, 2 * positions[is_septal & is_valid].max(), study):
        return None
    return np.take(VIEW_SEGMENTS["four_chamber"], (6 * positions).round(4).astype(int).clip(max=5))


def is_base_first(contours: Sequence[SliceContours]) -> bool:
    """Return whether the base, the end with the wider cavity, has the lowest index of 3 or more slices."""
    base, apex = find_ventricle_ends(np.square([contour.mean_radius_pixels for contour in contours]))
    return base < apex


def is_displayed_from_apex(study: Study) -> bool:
    """Return whether a screen shows the slices from the side of a normal apex, as it does an array's."""
    viewer_direction = np.cross(*get_plane_directions(study).T)
    return study.cine.grid.affine is None or bool(viewer_direction @ TYPICAL_APEX_DIRECTION > 0)


def get_plane_directions(study: Study) -> np.ndarray:
    """Return the LPS unit vectors of increasing row and column index, as the columns of (3, 2)."""
    world_axes, _ = study.grid.get_world_axes()
    return world_axes[:, 1:] / study.grid.spacing[1:]


def _is_four_chamber_view(contour: SliceContours, rv_extent: float, study: Study) -> bool:
    """Distinguish the view from a three-chamber one, which cuts the right ventricle's outflow tract.

    That tract is short, and lies higher than the left ventricle. `rv_extent` is the fraction of the
    distance from the base to the apex at which the right ventricle ends.
    """
    minor_axis = contour.major_axis[::-1] * [1, -1]
    septum_direction = np.sign(contour.is_septal @ SPOKE_DIRECTIONS @ minor_axis) * minor_axis
    is_rv_higher = study.has_orientation and get_plane_directions(study)[2] @ septum_direction > 0
    return rv_extent >= (MIN_HIGH_RV_EXTENT if is_rv_higher else MIN_RV_EXTENT)


def _assign_levels(contours: Sequence[SliceContours]) -> np.ndarray:
    """Return `BASAL`, `MID` or `APICAL` for each slice."""
    if len(contours) < MIN_SLICES_FOR_LEVELS:
        return np.full(len(contours), MID)
    levels = (3 * (np.arange(len(contours)) + 0.5) / len(contours)).astype(int)
    return levels if is_base_first(contours) else levels[::-1]


def _find_anterior_direction(septum_direction: np.ndarray, study: Study) -> np.ndarray:
    """Return the perpendicular of `septum_direction` toward the anterior wall, whatever the storage order.

    It points toward the patient's head. Where the header does not show that, it is clockwise from the
    septum as seen from the side of a normal apex, which is how scanners display a slice.
    """
    clockwise = np.array([septum_direction[1], -septum_direction[0]])
    elevation = get_plane_directions(study)[2] @ clockwise / np.linalg.norm(clockwise)
    if study.has_orientation and abs(elevation) > MIN_ANTERIOR_ELEVATION:
        return np.sign(elevation) * clockwise
    return clockwise if is_displayed_from_apex(study) else -clockwise
