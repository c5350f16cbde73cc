"""The rotation of the left ventricle about its long axis, positive anticlockwise as seen from the apex."""

import numpy as np

from mmreg.cine.aha_segments import (
    MIN_SLICES_FOR_LEVELS,
    get_plane_directions,
    is_base_first,
    is_displayed_from_apex,
)
from mmreg.cine.spokes import SliceContours
from mmreg.cine.study import Study

ROTATION_NAMES = "basal_rotation", "apical_rotation", "twist"


def measure_rotations(
    contours: list[SliceContours], midline_points: np.ndarray, ed_frame: int, study: Study
) -> dict[str, np.ndarray]:
    """Return the curves of `ROTATION_NAMES`, (frames,) in degrees from end diastole, or none for few slices.

    A line is fitted to the slices' rotations, since a single slice at the apex has little texture. The basal
    and the apical rotation are its values at the end slices, and twist is the second minus the first.

    Args:
        contours: The slices.
        midline_points: Their mid-myocardial points, (frames, slices, spokes, 3) in mm.
        ed_frame: The index of end diastole.
        study: The geometry that orients the slices.
    """
    if len(contours) < MIN_SLICES_FOR_LEVELS:
        return {}
    positions = midline_points[..., 2] + 1j * midline_points[..., 1]
    positions -= positions.mean(-1, keepdims=True)
    # The least-squares rotation of each slice, (frames, slices), clockwise on a screen.
    angles = np.angle((positions * positions[ed_frame].conj()).sum(-1), deg=True)
    slice_indices = np.array([contour.slice_index for contour in contours])
    slopes, intercepts = np.polyfit(slice_indices, angles.T, 1)
    apex_step = 1 if is_base_first(contours) else -1
    sign = -1 if _is_apex_toward_viewer(study, apex_step) else 1
    basal, apical = (sign * (slopes * index + intercepts) for index in slice_indices[[0, -1]][::apex_step])
    return dict(zip(ROTATION_NAMES, (basal, apical, apical - basal), strict=True))


def _is_apex_toward_viewer(study: Study, apex_step: int) -> bool:
    """Return whether a screen shows the slices from the apex. Slice indices grow toward it by `apex_step`."""
    if not study.has_orientation:
        return is_displayed_from_apex(study)
    world_axes, _ = study.grid.get_world_axes()
    return bool(apex_step * world_axes[:, 0] @ np.cross(*get_plane_directions(study).T) > 0)
