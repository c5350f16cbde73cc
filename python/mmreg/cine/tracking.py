"""Tracks a cine: the entry point `track`."""

import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, Unpack, get_args

import numpy as np
import torch
from scipy import ndimage

from mmreg.cine.computed import ComputedTracking
from mmreg.cine.fitting import fit_motion
from mmreg.cine.label_input import resolve_labels
from mmreg.cine.long_axis.sources import LongAxisSource, list_view_sources, read_study_and_views
from mmreg.cine.long_axis.tracking import track_views
from mmreg.cine.measurements import measure_labels
from mmreg.cine.model_labels import check_model_labels
from mmreg.cine.quality import run_checks
from mmreg.cine.result import Tracking
from mmreg.cine.segmentation import LabelSource, Segmentation
from mmreg.cine.stack_geometry import Crop
from mmreg.cine.study import Study, StudySource, validate_frame
from mmreg.cine.volumes import find_principal_axis
from mmreg.config.settings import SettingsKeywords, check_no_global_stage, make_settings
from mmreg.core.device import choose_device
from mmreg.core.errors import InputError
from mmreg.core.orientation import VIEW_ANGLES
from mmreg.core.validators import validate_choice
from mmreg.io.base import DeferredCine
from mmreg.io.manifest import NO_LABELS
from mmreg.io.sources import Spacing

MIN_LONG_AXIS_ELONGATION = 1.3  # a cavity's length over its width

View = Literal["auto", "short", "long"]
Progress = Callable[[float], None]

logger = logging.getLogger(__name__)


def track(
    study: StudySource,
    labels: LabelSource | None = None,
    *,
    frame: int | Sequence[int] | None = None,
    structures: Mapping[str, int] | None = None,
    series: str | int | None = None,
    spacing: Spacing = None,
    view: View = "auto",
    long_axis: LongAxisSource = "auto",
    systole_slices: tuple[int, int] | None = None,
    whole_image: bool = False,
    segmentation_weights: str | os.PathLike | None = None,
    device: str | torch.device = "auto",
    progress: Callable[[float], None] | None = None,
    **settings: Unpack[SettingsKeywords],
) -> Tracking:
    """Register every frame of a cine to one reference frame, and measure volumes and strain.

    Frames and slices are indexed from 0. Assumptions made in reading the input are issued as warnings, and
    kept in `Tracking.notes`.

    Args:
        study: A short-axis stack or one long-axis slice with 2 to 200 frames: a DICOM directory, a 4D NIfTI,
            NRRD or MetaImage file, a cine from `read_cine`, a 4D SimpleITK, nibabel, ANTsPy or MONAI image,
            or an array `(frames, y, x)` or `(frames, z, y, x)`.
        labels: The label image of one frame, as a path, an image or an array; a mapping from frame indices
            to such images; a 4D image that is 0 on the unlabelled frames; or a directory of Sunnybrook
            contours. The reference is the labelled frame with the most labels and the largest heart.
            By default the model segments end diastole, and nothing is measured if it finds no short-axis
            heart. "none" only tracks.
        frame: For one label image, its frame. By default that is found from the edges of the blood pool, and
            labels that leave it ambiguous are rejected. For 4D labels or contours, the frames to use, all by
            default, or those that were edited in the `labels.nii.gz` of an earlier result. Without labels,
            the reference frame, which is by default end diastole, or 0 if nothing is segmented.
        structures: The label value of any of "lv", "myocardium" and "rv". By default they are identified by
            their shapes. Other label values are propagated but not measured.
        series: The series of a DICOM directory, as `mmreg cine --list` names it. The default is the
            short-axis cine.
        spacing: The voxel size in millimetres, one number or one for each axis in array order. An array
            and a file with a blank header (unit spacing, zero origin) require it.
        view: Whether a single slice is a "short"-axis or a "long"-axis view. "auto" infers it from the
            labels.
        long_axis: The long-axis cines to use with a labelled short-axis stack. They need no labels. "auto"
            takes those of a DICOM study, and "none" takes none. Otherwise it is one or a list of: a series
            of the DICOM study, a path, or a cine with its position in the patient. A view that cannot be
            used gives a note.
        systole_slices: The first and last slice that contain the ventricle at end systole. The volumes in
            the other slices fall to 0 as the ventricle contracts.
        whole_image: Whether to track the whole image instead of the labels' bounding box plus 25 mm.
        segmentation_weights: A file from `mmreg train --task segmentation`, or None for the shipped weights.
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
        progress: Called repeatedly with the fraction done, up to 1.
        **settings: The fields of `Settings` for the direct method, with defaults tuned for volumes and
            strain. `refit` has no effect.

    Returns:
        The motion, the quality checks and any measurements. All of it is on the CPU.

    Raises:
        InputError: An argument, a setting or a file's content is invalid, or the structures of the labels
            cannot be identified.
        OSError: A file cannot be opened.
        MemoryError: One frame does not fit the GPU.
    """
    user_settings = make_settings(settings)
    check_no_global_stage(user_settings, "tracking a cine")
    if user_settings.method != "direct":
        raise InputError(f"method must be 'direct' to track a cine, not {user_settings.method!r}")
    validate_choice("view", view, get_args(View))
    compute_device = choose_device(device)
    view_sources = list_view_sources(long_axis)
    stack, view_candidates = read_study_and_views(study, series, spacing, view_sources)
    slice_count, row_count, column_count = stack.grid.shape
    selected_frames = (
        [] if frame is None else [validate_frame(index, len(stack.frames)) for index in _as_list(frame)]
    )

    if systole_slices is not None:
        if isinstance(labels, str) and labels == NO_LABELS:
            raise InputError(f"labels is required with systole_slices={systole_slices!r}, but is {labels!r}")
        systole_slices = _validate_systole_slices(systole_slices, slice_count)
    if view == "long" and slice_count > 1:
        raise InputError(f"view='long' requires a study of one slice, not {slice_count}")

    label_input = resolve_labels(
        labels,
        stack,
        selected_frames,
        structures,
        is_long_axis=view == "long",
        weights=segmentation_weights,
        device=compute_device,
    )
    for note in label_input.notes:
        warnings.warn(note, stacklevel=2)
    segmentation = label_input.segmentation
    reference_frame = selected_frames[0] if selected_frames else 0
    crop = Crop(slice(0, row_count), slice(0, column_count))
    if segmentation:
        reference_frame = segmentation.reference_frame
        if not whole_image:
            crop = segmentation.compute_crop(stack.grid.spacing)
    is_long_axis = not label_input.model_labels and _resolve_view(view, stack, segmentation) == "long"

    # A cohort's worker passes the candidates that it found, which were not asked for.
    has_explicit_views = any(not isinstance(source, DeferredCine) for source in view_sources or [])
    if has_explicit_views and (segmentation is None or slice_count == 1):
        raise InputError(
            "long_axis requires a short-axis stack with labels, from which the views are contoured"
        )

    tracked_views = None
    if view_candidates and segmentation and slice_count > 1:
        view_count = min(len(view_candidates), len(VIEW_ANGLES))
        view_progress, progress = _split_progress(progress, view_count / (view_count + slice_count))
        tracked_views = track_views(
            view_candidates, stack, segmentation, user_settings, compute_device, view_progress
        )
        for note in tracked_views.notes:
            warnings.warn(note, stacklevel=2)

    logger.debug("tracking %s of %s on %s", crop, stack.frames.shape, compute_device)
    motion = fit_motion(
        stack,
        crop,
        reference_frame,
        segmentation,
        user_settings,
        compute_device,
        progress,
        is_long_axis=is_long_axis,
        descent=tracked_views.descent if tracked_views else None,
    )

    measurements = None
    if segmentation:
        logger.debug("measuring %s, is_long_axis=%s", segmentation.structures, is_long_axis)
        measurements = measure_labels(
            segmentation,
            motion,
            stack,
            is_long_axis=is_long_axis,
            systole_slices=systole_slices,
            tracked_views=tracked_views,
        )
    checks = run_checks(stack, motion, measurements)
    if label_input.model_labels and measurements:
        checks += (check_model_labels(label_input.model_labels, stack, measurements.masks),)
    return ComputedTracking(stack, motion, measurements, checks, label_input)


def _split_progress(progress: Progress | None, first_fraction: float) -> tuple[Progress, Progress]:
    """Return the callbacks of two consecutive steps, the first of which is `first_fraction` of the work."""
    report = progress or (lambda _: None)
    return lambda x: report(first_fraction * x), lambda x: report(1 - (1 - first_fraction) * (1 - x))


def _resolve_view(view: View, study: Study, segmentation: Segmentation | None) -> View:
    """Return "short" or "long". In a long-axis slice the cavity is elongated and not enclosed."""
    slice_count = study.grid.shape[0]
    if view == "long" and segmentation and "lv" not in segmentation.structures:
        raise InputError(f"view='long' requires an lv label, but the labels are {segmentation.structures}")
    if view != "auto":
        return view
    if slice_count > 1 or segmentation is None:
        return "short"
    reference_masks = segmentation.get_structure_masks(segmentation.reference_frame)
    masks = {name: mask[0] > 0.5 for name, mask in reference_masks.items()}
    if "lv" not in masks:
        return "short"
    is_elongated = (
        find_principal_axis(masks["lv"], study.grid.spacing[1:]).elongation >= MIN_LONG_AXIS_ELONGATION
    )
    is_enclosed = "myocardium" in masks and ndimage.binary_fill_holes(masks["myocardium"])[masks["lv"]].all()
    return "long" if is_elongated and not is_enclosed else "short"


def _validate_systole_slices(systole_slices: object, slice_count: int) -> tuple[int, int]:
    """Return the two slice indices in ascending order."""
    indices = _as_list(systole_slices)
    if len(indices) != 2 or not all(isinstance(x, Integral) and 0 <= int(x) < slice_count for x in indices):
        raise InputError(
            f"systole_slices must be two slice indices from 0 to {slice_count - 1}, not {systole_slices!r}"
        )
    return int(min(indices)), int(max(indices))


def _as_list(value: object) -> list[Any]:
    """Return the items of a sequence or an array, or a scalar as the only item."""
    return list(np.atleast_1d(np.array(value, object)))
