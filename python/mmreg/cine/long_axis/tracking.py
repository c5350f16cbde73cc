"""Tracks the long-axis views of a study from the labels of its short-axis stack."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from mmreg.cine.descent import BaseDescent
from mmreg.cine.fitting import fit_motion
from mmreg.cine.long_axis.result import ViewName
from mmreg.cine.long_axis.selection import ContouredView, note_unusable_view, select_views
from mmreg.cine.long_axis.stack_anatomy import StackAnatomy, UnusableViewError, measure_stack_anatomy
from mmreg.cine.long_axis.view_labels import label_view
from mmreg.cine.long_axis.view_measures import MeasuredView, measure_view, track_pixels
from mmreg.cine.motion import Motion
from mmreg.cine.propagation import propagate_labels
from mmreg.cine.segmentation import Segmentation
from mmreg.cine.study import Study
from mmreg.config.settings import Settings
from mmreg.core.labels import LV, MYOCARDIUM
from mmreg.io.base import DeferredCine

MIN_TRACKED_CORRELATION = 0.6  # of each warped frame with the reference frame, in the left ventricle

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class TrackedViews:
    """The usable long-axis views of a study, the descent that they show, and notes on the others."""

    views: list[MeasuredView]
    descent: BaseDescent | None
    notes: list[str]


def track_views(
    candidates: Sequence[DeferredCine],
    study: Study,
    segmentation: Segmentation,
    settings: Settings,
    device: torch.device,
    progress: Callable[[float], None],
) -> TrackedViews:
    """Select, contour and track the views among `candidates`. `progress` gets the fraction done."""
    try:
        anatomy = measure_stack_anatomy(study, segmentation)
    except UnusableViewError as error:
        return TrackedViews([], None, [f"No long-axis view was used: {error}."])
    notes: list[str] = []
    contoured_views = select_views(anatomy, candidates, notes)
    views = []
    for index, (name, view) in enumerate(contoured_views.items()):
        logger.debug("tracking %s as %s, at %.0f degrees", view.source_name, name, view.angle)
        with note_unusable_view(view.source_name, notes):
            views.append(_track_view(name, view, settings, device))
        progress((index + 1) / len(contoured_views))
    if views and "myocardium" not in anatomy.masks:
        notes.append("The myocardium is not labelled, so the long-axis views assume a typical thickness.")
    return TrackedViews(views, _measure_descent(views, anatomy) if views else None, notes)


def _track_view(
    name: ViewName, view: ContouredView, settings: Settings, device: torch.device
) -> MeasuredView:
    section, frame_positions = view.alignment
    study = section.view
    segmentation, landmarks = label_view(name, view)
    crop = segmentation.compute_crop(study.grid.spacing)
    motion = fit_motion(
        study, crop, view.reference_frame, segmentation, settings, device, None, is_long_axis=True
    )
    _check_match(study, motion, segmentation)
    masks = propagate_labels(segmentation, motion, is_long_axis=True)
    shift_mm = float(np.linalg.norm(section.shift))
    return measure_view(
        name,
        study,
        motion,
        masks,
        landmarks.move_into_crop(crop),
        frame_positions=frame_positions,
        shift_mm=shift_mm,
    )


def _check_match(study: Study, motion: Motion, segmentation: Segmentation) -> None:
    """Raise `UnusableViewError` if a frame does not resemble the reference frame along the tracks."""
    masks = segmentation.masks[motion.reference_frame]
    is_ventricle = (masks[LV] + masks[MYOCARDIUM])[0, *motion.crop] > 0.5
    tracks = track_pixels(np.argwhere(is_ventricle), motion)
    images = study.crop_frames(motion.crop)[:, 0].nan_to_num(0, 0, 0).numpy()
    values = np.array([ndimage.map_coordinates(x, y.T, order=1) for x, y in zip(images, tracks, strict=True)])
    values -= values.mean(1, keepdims=True)
    values /= np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)
    correlations = values @ values[motion.reference_frame]
    if correlations.min() < MIN_TRACKED_CORRELATION:
        raise UnusableViewError(
            f"its tracked frame {correlations.argmin()} has a correlation of {correlations.min():.2f} with "
            f"the reference frame, under {MIN_TRACKED_CORRELATION}"
        )


def _measure_descent(views: Sequence[MeasuredView], anatomy: StackAnatomy) -> BaseDescent:
    """Return the mean displacement of each annulus along the stack's normal."""

    def compute_descent(view: MeasuredView, points: np.ndarray) -> np.ndarray:
        depths = view.to_world(points).mean(1) @ anatomy.normal
        return depths - depths[anatomy.reference_frame]

    lv = np.mean([compute_descent(x, x.view.annulus_points) for x in views], 0)
    rv = [compute_descent(x, x.tricuspid_points) for x in views if x.tricuspid_points is not None]
    return BaseDescent(lv, next(iter(rv), None))
