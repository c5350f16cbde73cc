"""Names and measures a long-axis view that the user labelled."""

import math
from dataclasses import replace

import numpy as np

from mmreg.cine.long_axis.landmarks import (
    Landmarks,
    find_apex,
    find_basal_corners,
    find_labeled_junction,
    find_wall_ends,
)
from mmreg.cine.long_axis.result import LongAxisMeasures, ViewName
from mmreg.cine.long_axis.stack_anatomy import compute_wall_angle
from mmreg.cine.long_axis.view_measures import combine_views, measure_view
from mmreg.cine.motion import Motion
from mmreg.cine.strain import Strain
from mmreg.cine.study import Study
from mmreg.cine.volumes import PropagatedMasks
from mmreg.core.orientation import TYPICAL_APEX_DIRECTION, VIEW_ANGLES, compute_typical_wall_directions

MIN_APEX_COSINE = 0.6  # to the typical direction, for the typical directions of the walls to apply
MAX_ANGLE_DEVIATION = 22  # degrees from a view's typical angle; between two views it stays unnamed


def measure_single_view(
    study: Study, motion: Motion, masks: PropagatedMasks, strain: Strain | None
) -> LongAxisMeasures | None:
    """Return the measures of one labelled view, or None if it has no `strain`, and so no contour."""
    if strain is None or masks.phases is None:
        return None
    reference_masks = {name: masks.get_mask(name)[motion.reference_frame, 0] for name in masks.structures}
    name, landmarks = _identify_view(study, reference_masks, has_four_chambers=bool(strain.segments))
    measured_view = measure_view(
        name, study, motion, masks, landmarks, frame_positions=np.arange(motion.frame_count), shift_mm=0.0
    )
    measures = combine_views([measured_view], masks.phases.ed_frame, notes=())
    return replace(measures, strain=measured_view.view.strain)


def _identify_view(
    study: Study, masks: dict[str, np.ndarray], *, has_four_chambers: bool
) -> tuple[ViewName, Landmarks]:
    """Name the view by its orientation in the patient, or else by the labels' `has_four_chambers`."""
    spacing = np.array(study.grid.spacing[1:])
    wall_ends = find_wall_ends(masks, spacing)
    apex_offset = find_apex(masks["lv"] > 0.5, wall_ends, spacing) - wall_ends.mean(0)
    has_rv = "rv" in masks and bool((masks["rv"] > 0.5).any())
    name: ViewName = "four_chamber" if has_four_chambers else "long_axis"
    steps = study.grid.get_world_axes()[0][:, 1:]
    apex_direction = steps @ apex_offset / np.linalg.norm(steps @ apex_offset)
    if study.has_orientation and apex_direction @ TYPICAL_APEX_DIRECTION > MIN_APEX_COSINE:
        septal, anterior = compute_typical_wall_directions(apex_direction)
        chord = steps @ (wall_ends[0] - wall_ends[1])
        angle = compute_wall_angle(chord, septal, anterior)
        if abs(angle) > VIEW_ANGLES["two_chamber"] - MAX_ANGLE_DEVIATION and not has_rv:
            name = "two_chamber"
        elif abs(abs(angle) - VIEW_ANGLES["three_chamber"]) < MAX_ANGLE_DEVIATION:
            name = "three_chamber" if angle > 0 else "four_chamber"
        if chord @ (anterior if name == "two_chamber" else septal) < 0:
            wall_ends = wall_ends[::-1]
    tricuspid_annulus = None
    if has_rv:
        rv_center = np.argwhere(masks["rv"] > 0.5).mean(0)
        across = apex_offset[::-1] * [1, -1]
        wall_ends = wall_ends[np.argsort(np.abs((wall_ends - rv_center) @ across))]
        if name == "four_chamber":
            base_direction = -apex_offset * spacing / math.hypot(*apex_offset * spacing)
            corners = find_basal_corners(np.argwhere(masks["rv"] > 0.5), base_direction, spacing)
            tricuspid_annulus = corners[np.argsort(np.linalg.norm(corners - wall_ends[0], axis=1))]
    junction = find_labeled_junction(masks, wall_ends) if name == "three_chamber" else None
    return name, Landmarks(wall_ends=wall_ends, junction=junction, tricuspid_annulus=tricuspid_annulus)
