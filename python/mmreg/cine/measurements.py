"""The part of a tracking result that exists only for a labelled cine."""

from dataclasses import dataclass

from mmreg.cine.long_axis.result import LongAxisMeasures
from mmreg.cine.long_axis.single_view import measure_single_view
from mmreg.cine.long_axis.tracking import TrackedViews
from mmreg.cine.long_axis.view_measures import combine_views
from mmreg.cine.motion import Motion
from mmreg.cine.propagation import propagate_labels
from mmreg.cine.segmentation import Segmentation
from mmreg.cine.strain import Strain, measure_strain
from mmreg.cine.study import Study
from mmreg.cine.volumes import PropagatedMasks


@dataclass(frozen=True, eq=False, kw_only=True)
class Measurements:
    """The user's labels and what is derived from them.

    Attributes:
        segmentation: The labels as read.
        masks: The labels in every frame, with their volumes.
        strain: The left ventricle's strain, or None if it has no measurable contour.
        systole_slices: The first and last slice to which the volumes are restricted at end systole, if any.
        long_axis: The measures of the long-axis views, or None if the study has none.
    """

    segmentation: Segmentation
    masks: PropagatedMasks
    strain: Strain | None
    systole_slices: tuple[int, int] | None
    long_axis: LongAxisMeasures | None = None


def measure_labels(
    segmentation: Segmentation,
    motion: Motion,
    study: Study,
    *,
    is_long_axis: bool,
    systole_slices: tuple[int, int] | None,
    tracked_views: TrackedViews | None = None,
) -> Measurements:
    """Propagate the labels and measure them. Strain ignores `systole_slices`."""
    masks = propagate_labels(segmentation, motion, is_long_axis=is_long_axis)
    strain = measure_strain(masks, motion, study)
    if systole_slices:
        masks = masks.restrict_systole(*systole_slices)
    long_axis = None
    if is_long_axis:
        long_axis = measure_single_view(study, motion, masks, strain)
        strain = long_axis.strain if long_axis else strain
    elif tracked_views:
        ed_frame = masks.phases.ed_frame if masks.phases else motion.reference_frame
        long_axis = combine_views(tracked_views.views, ed_frame, tracked_views.notes)
    return Measurements(
        segmentation=segmentation,
        masks=masks,
        strain=strain,
        systole_slices=systole_slices,
        long_axis=long_axis,
    )
