"""Quality checks, which flag the results that need visual review. One that does not apply returns None."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from mmreg.cine.blank_images import find_blank_images
from mmreg.cine.label_frame import measure_frame_fit
from mmreg.cine.long_axis.alignment import MIN_WHOLE_BEAT_FRAMES
from mmreg.cine.measurements import Measurements
from mmreg.cine.motion import FittedMotion, Motion, compute_correlation
from mmreg.cine.segmentation import Segmentation, find_blood_pool
from mmreg.cine.shortening import find_ventricle_ends
from mmreg.cine.stack_geometry import IN_PLANE_NEIGHBORS
from mmreg.cine.study import Study
from mmreg.cine.volumes import PropagatedMasks
from mmreg.core.interpolation import interpolate_linear, make_grid_points

REGION_MARGIN_PIXELS = 4  # around the labels, in the region that is checked
MIN_CORRELATION = 0.8  # of a warped frame with the reference
MIN_LONG_AXIS_CORRELATION = 0.65  # blood that flows along such a view changes its brightness
MIN_REPAIR_SCALE = 0.9  # of the fields of a frame that folded
MAX_BRIGHTENING_FRACTION = 0.4  # of the difference between the intensities of blood and myocardium
MIN_BASAL_VOLUME_FRACTION = 0.5  # of its end-diastolic volume, below which a slice is leaving the ventricle
BLOOD_PERCENTILE = 75  # of the intensities in the cavity at end diastole
MAX_MUSCLE_FRACTION = 0.65  # of the cavity at end systole
MAX_BIPLANE_DIFFERENCE = 12.0  # points of ejection fraction
MAX_JUMP_FRACTION = 0.25  # of the largest mean displacement of any frame
MIN_JUMP_MM = 0.5  # a smaller jump is noise
MIN_FRAMES_FOR_JUMP = 10  # with fewer, normal motion between frames exceeds the limit
MAX_JUMP_SAMPLES = 50_000  # voxels
MAX_MYOCARDIAL_CHANGE_PERCENT = 20.0
MAX_LABELED_MYOCARDIAL_CHANGE_PERCENT = 40.0  # manual contours of two phases differ by more than tracked ones
MIN_SLICES_FOR_BASE = 3
MIN_LABELED_SLICES = 4  # to cover a ventricle


class CheckType(NamedTuple):
    """How a check is presented."""

    title: str
    summary_key: str | None  # of its value, if it has one


CHECK_TYPES = {
    "poor_match": CheckType("Match after warping", "match"),
    "blank_images": CheckType("Missing images", None),
    "lost_base": CheckType("Basal slice", "base_match"),
    "closed_cavity": CheckType("Blood in the cavity", None),
    "biplane": CheckType("Agreement with the long-axis views", None),
    "few_frames": CheckType("Frames of the long-axis views", None),
    "repair": CheckType("Repair of folds", "repaired_frames"),
    "jump": CheckType("Smoothness in time", "jump_mm"),
    "myocardial_change": CheckType("Myocardial volume", "myocardial_change_percent"),
    "label_frame": CheckType("Labels on their frame", None),
    "coverage": CheckType("Coverage of the ventricle", None),
    "doubtful_labels": CheckType("The model's labels", "label_confidence"),
}


# The names of these fields are keys in summary.json.
@dataclass(frozen=True)
class QualityCheck:
    """The outcome of one check.

    Attributes:
        name: The check's identifier, as in the summary's `flags`.
        failed: Whether the result needs visual review.
        text: A sentence that gives the measured value and the limit.
        value: The measured value, if the check has one.
    """

    name: str
    failed: bool
    text: str
    value: float | None = None

    @property
    def title(self) -> str:
        """The check's heading in the report."""
        return CHECK_TYPES[self.name].title


def run_checks(
    study: Study, motion: FittedMotion, measurements: Measurements | None
) -> tuple[QualityCheck, ...]:
    """Run the checks that apply, around the labels if there are any and otherwise on the whole image."""
    frames = study.crop_frames(motion.crop)
    if measurements is None:
        region = torch.ones_like(frames[0], dtype=torch.bool)
        checks = [_check_match(frames, motion, region), _check_repairs(motion), _check_jump(motion, region)]
    else:
        masks = measurements.masks
        region = _find_heart_region(masks, motion.reference_frame)
        checks = [
            _check_match(frames, motion, region, is_long_axis=masks.is_long_axis),
            _check_basal_slice(frames, motion, region, masks),
            _check_cavity(frames, masks),
            _check_biplane_volumes(measurements),
            _check_view_frame_count(measurements),
            _check_repairs(motion),
            _check_jump(motion, region, masks.length_scale),
            _check_myocardial_volume(masks),
            _check_label_frame(study, measurements.segmentation),
            _check_coverage(study, masks, motion.reference_frame),
        ]
    checks.append(_check_blank_images(frames, region))
    return tuple(check for check in checks if check is not None)


def _find_heart_region(masks: PropagatedMasks, frame: int) -> Tensor:
    is_labeled = sum(mask[frame] for mask in masks.voxel_fractions.values()) > 0.5
    return torch.from_numpy(ndimage.binary_dilation(is_labeled, IN_PLANE_NEIGHBORS, REGION_MARGIN_PIXELS))


def _correlate_warped_frames(
    frames: Tensor, motion: Motion, region: Tensor, frame_indices: list[int]
) -> list[float]:
    """Return the correlation within `region` of each listed frame, after warping, with the reference."""
    points = make_grid_points(motion.grid.shape, region.device)[:, region]
    reference = frames[motion.reference_frame][region]
    warped_frames = (
        interpolate_linear(frames[frame], points + motion.forward[frame][:, region])
        for frame in frame_indices
    )
    return [compute_correlation(warped, reference) for warped in warped_frames]


def _check_match(
    frames: Tensor, motion: Motion, region: Tensor, *, is_long_axis: bool = False
) -> QualityCheck:
    limit = MIN_LONG_AXIS_CORRELATION if is_long_axis else MIN_CORRELATION
    moving_frames = [frame for frame in range(motion.frame_count) if frame != motion.reference_frame]
    correlations = _correlate_warped_frames(frames, motion, region, moving_frames)
    correlation, frame = min(zip(correlations, moving_frames, strict=True))
    text = (
        f"Frame {frame} has the lowest correlation with the reference after warping, {correlation:.2f} "
        f"(expected: {limit} or more)."
    )
    return QualityCheck("poor_match", correlation < limit, text, correlation)


def _check_blank_images(frames: Tensor, region: Tensor) -> QualityCheck | None:
    is_blank = find_blank_images(frames) & region.flatten(1).any(1).numpy()
    if not is_blank.any():
        return None
    frame, slice_index = np.argwhere(is_blank)[0].tolist()
    text = (
        f"{is_blank.sum()} of {is_blank.size} images are constant or NaN, starting with slice {slice_index} "
        f"of frame {frame}. Their motion is interpolated."
    )
    return QualityCheck("blank_images", True, text)


def _check_repairs(motion: FittedMotion) -> QualityCheck:
    """Blurring away a fold is routine, and keeps the motion. Only a repair that scales it down fails."""
    scales = {
        frame: min(repair.scale for repair in repairs if repair)
        for frame, repairs in motion.repairs.items()
        if any(repairs)
    }
    if not scales:
        return QualityCheck("repair", False, "No frame needed repair.", 0)
    text = (
        f"Frames {list(scales)} were smoothed to remove folds, and kept at least {min(scales.values()):.0%} "
        f"of their amplitude (expected: {MIN_REPAIR_SCALE:.0%} or more)."
    )
    return QualityCheck("repair", min(scales.values()) < MIN_REPAIR_SCALE, text, len(scales))


def _check_jump(motion: Motion, region: Tensor, length_scale: float = 1.0) -> QualityCheck | None:
    """Compare each frame's displacement with the best of three predictions from its neighbours in the cycle.

    Their mean is far off at end diastole, where the motion reverses sharply. An extrapolation is not.
    """
    if motion.frame_count < MIN_FRAMES_FOR_JUMP:
        return None
    voxel_indices = region.flatten().nonzero()[:, 0]
    voxel_indices = voxel_indices[:: 1 + len(voxel_indices) // MAX_JUMP_SAMPLES]
    spacing = motion.forward.new_tensor(motion.grid.spacing)[:, None]
    displacements = motion.forward.flatten(2)[..., voxel_indices] * spacing  # (frames, 3, samples) in mm
    predictions = [
        (displacements.roll(1, 0) + displacements.roll(-1, 0)) / 2,
        2 * displacements.roll(1, 0) - displacements.roll(2, 0),
        2 * displacements.roll(-1, 0) - displacements.roll(-2, 0),
    ]
    jumps = (displacements - torch.stack(predictions)).norm(dim=2).mean(2).amin(0)
    jump_mm = jumps.max().item()
    limit_mm = max(
        MAX_JUMP_FRACTION * displacements.norm(dim=1).mean(1).max().item(), length_scale * MIN_JUMP_MM
    )
    text = (
        f"Frame {jumps.argmax()} deviates by {jump_mm:.1f} mm from the course of its neighbours "
        f"(expected: under {limit_mm:.1f})."
    )
    return QualityCheck("jump", jump_mm > limit_mm, text, jump_mm)


def _check_basal_slice(
    frames: Tensor, motion: Motion, region: Tensor, masks: PropagatedMasks
) -> QualityCheck | None:
    """Detect a basal slice that is counted as ventricle but shows the atrium or outflow tract in systole."""
    if "lv" not in masks.structures or masks.phases is None:
        return None
    reference_volumes = masks.slice_volumes["lv"][motion.reference_frame]
    if np.count_nonzero(reference_volumes) < MIN_SLICES_FOR_BASE:
        return None
    basal_slice, _ = find_ventricle_ends(reference_volumes)
    basal_region = torch.zeros_like(region)
    basal_region[basal_slice] = region[basal_slice]
    phase_frames = list(masks.phases)
    correlation = min(_correlate_warped_frames(frames, motion, basal_region, phase_frames))
    if set(phase_frames) <= set(masks.labeled_frames):
        return QualityCheck("lost_base", False, "Both phases are labelled.", correlation)
    ed_volume, es_volume = masks.slice_volumes["lv"][phase_frames, basal_slice]
    cavities = masks.get_mask("lv")[phase_frames, basal_slice] > 0.5
    if es_volume < MIN_BASAL_VOLUME_FRACTION * ed_volume or not cavities.any((1, 2)).all():
        text = f"Slice {basal_slice} leaves the ventricle, as tracked or specified."
        return QualityCheck("lost_base", False, text, correlation)

    brightening = _measure_brightening(frames[phase_frames, basal_slice].numpy(), cavities)
    failed = correlation < MIN_CORRELATION or brightening > MAX_BRIGHTENING_FRACTION
    text = (
        f"In systole, slice {basal_slice} has a correlation of {correlation:.2f} "
        f"(expected: {MIN_CORRELATION} or more), and its myocardium is {max(brightening, 0):.0%} closer to "
        f"the intensity of blood (expected: under {MAX_BRIGHTENING_FRACTION:.0%})."
    )
    if failed:
        text += " If it leaves the ventricle, specify the remaining slices with --systole-slices."
    return QualityCheck("lost_base", failed, text, correlation)


def _measure_brightening(images: np.ndarray, cavities: np.ndarray) -> float:
    """Return the systolic change in intensity around the cavity, as a fraction of the contrast to blood.

    Both arguments are (2, rows, columns): one slice at end diastole and at end systole.
    """
    ed_image, es_image = np.nan_to_num(images, posinf=0, neginf=0)
    ed_ring, es_ring = _make_myocardial_rings(cavities)
    ed_myocardium = _compute_masked_mean(ed_image, ed_ring)
    es_myocardium = _compute_masked_mean(es_image, es_ring)
    contrast = _compute_masked_mean(ed_image, cavities[0]) - ed_myocardium
    return (es_myocardium - ed_myocardium) / contrast if contrast else 0.0


def _make_myocardial_rings(cavities: np.ndarray) -> np.ndarray:
    """Return the pixels just outside each of `cavities`, (slices, rows, columns), which are myocardium."""
    outer_regions = ndimage.binary_dilation(cavities, IN_PLANE_NEIGHBORS, 3)
    return outer_regions & ~ndimage.binary_dilation(cavities, IN_PLANE_NEIGHBORS)


def _compute_masked_mean(image: np.ndarray, mask: np.ndarray) -> float:
    return float(image[mask].sum() / max(mask.sum(), 1))


def _check_cavity(frames: Tensor, masks: PropagatedMasks) -> QualityCheck | None:
    """Detect a cavity that closes. Its trabeculae then look like wall, but are still tracked as cavity."""
    if "lv" not in masks.structures or masks.phases is None or masks.phases.es_frame in masks.labeled_frames:
        return None
    ed_cavities, es_cavities = masks.get_mask("lv")[list(masks.phases)] > 0.5
    ed_images, es_images = frames[list(masks.phases)].nan_to_num(0, 0, 0).numpy()
    rings = _make_myocardial_rings(ed_cavities)
    fractions = []  # of muscle in each pixel of the end-systolic cavity
    for z in np.flatnonzero(rings.any((1, 2)) & es_cavities.any((1, 2))):
        blood = np.percentile(ed_images[z][ed_cavities[z]], BLOOD_PERCENTILE)
        if (contrast := blood - np.median(ed_images[z][rings[z]])) > 0:
            fractions.append(np.clip((blood - es_images[z][es_cavities[z]]) / contrast, 0, 1))
    if not fractions:
        return None
    fraction = float(np.concatenate(fractions).mean())
    text = (
        f"At end systole, {fraction:.0%} of the tracked cavity has the intensity of muscle "
        f"(expected: under {MAX_MUSCLE_FRACTION:.0%})."
    )
    failed = fraction > MAX_MUSCLE_FRACTION
    if failed:
        text += " The ejection fraction is probably too low; label end systole too."
    return QualityCheck("closed_cavity", failed, text, fraction)


def _check_biplane_volumes(measurements: Measurements) -> QualityCheck | None:
    masks = measurements.masks
    volumes = measurements.long_axis.biplane_volumes_ml if measurements.long_axis else None
    if volumes is None or masks.phases is None:
        return None
    ed_frame, es_frame = masks.phases
    biplane, stack = (100 * (1 - x[es_frame] / x[ed_frame]) for x in (volumes, masks.volumes["lv"]))
    text = (
        f"The biplane ejection fraction is {biplane:.0f}%, and that of the stack {stack:.0f}% "
        f"(expected: within {MAX_BIPLANE_DIFFERENCE:.0f} points)."
    )
    difference = float(biplane - stack)
    return QualityCheck("biplane", abs(difference) > MAX_BIPLANE_DIFFERENCE, text, difference)


def _check_view_frame_count(measurements: Measurements) -> QualityCheck | None:
    """Detect a long-axis view of selected phases. Without the frames between them, the annulus is lost."""
    for view in measurements.long_axis.views if measurements.long_axis else ():
        frame_count = view.motion.frame_count
        if len(view.masks.labeled_frames) < frame_count < MIN_WHOLE_BEAT_FRAMES:
            text = (
                f"A long-axis view has {frame_count} frames (expected: {MIN_WHOLE_BEAT_FRAMES} or more), "
                "so its strain, excursion and ejection fraction are probably too small."
            )
            return QualityCheck("few_frames", True, text)
    return None


def _check_myocardial_volume(masks: PropagatedMasks) -> QualityCheck | None:
    """Myocardium is nearly incompressible, so a large change of its volume is a tracking error."""
    if masks.phases is None or "myocardium" not in masks.volumes:
        return None
    volumes = masks.volumes["myocardium"]
    changes = 100 * (volumes / volumes[masks.phases.ed_frame] - 1)
    frame = int(np.abs(changes).argmax())
    change = float(changes[frame])
    has_several_frames = len(masks.labeled_frames) > 1
    limit = MAX_LABELED_MYOCARDIAL_CHANGE_PERCENT if has_several_frames else MAX_MYOCARDIAL_CHANGE_PERCENT
    text = f"The volume changes by {change:+.0f}% at frame {frame} (expected: within {limit:.0f}%)."
    return QualityCheck("myocardial_change", abs(change) > limit, text, change)


def _check_label_frame(study: Study, segmentation: Segmentation) -> QualityCheck:
    for frame, masks in segmentation.masks.items():
        blood_pool = find_blood_pool(masks, segmentation.structures)
        if blood_pool is None:
            continue
        better_frame = measure_frame_fit(blood_pool, study.frames).find_better_frame(frame)
        if better_frame is not None:
            text = f"The labels of frame {frame} fit frame {better_frame} much better."
            return QualityCheck("label_frame", True, text)
    return QualityCheck("label_frame", False, "The labels fit no frame of another phase much better.")


def _check_coverage(study: Study, masks: PropagatedMasks, reference_frame: int) -> QualityCheck | None:
    if masks.is_long_axis or masks.primary_ventricle is None:
        return None
    slices = np.flatnonzero(masks.slice_volumes[masks.primary_ventricle][reference_frame]).tolist()
    if skipped_slices := sorted(set(range(slices[0], slices[-1])) - set(slices)):
        cause = f"The labels skip the slices {skipped_slices}"
    elif study.cine.sparse:
        cause = "The slices are far apart"
    elif len(slices) < MIN_LABELED_SLICES:
        cause = f"The labels cover only {len(slices)} {'slice' if len(slices) == 1 else 'slices'}"
    else:
        return QualityCheck("coverage", False, f"The labels cover the slices {slices[0]} to {slices[-1]}.")
    return QualityCheck("coverage", True, f"{cause}, so volumes and mass are not the whole ventricle's.")
