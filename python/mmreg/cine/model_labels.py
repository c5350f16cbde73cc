"""Labels a cine that has none: finds the heart and end diastole, and segments that frame with the network."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mmreg.cine.quality import QualityCheck
from mmreg.cine.segmentation import Segmentation
from mmreg.cine.study import Study
from mmreg.cine.volumes import PropagatedMasks
from mmreg.core.labels import LV, STRUCTURES
from mmreg.models.weights import Weights
from mmreg.segmentation.prediction import MAX_FIELD_OF_VIEW_MM, MIN_FIELD_OF_VIEW_MM, Point, predict_patch
from mmreg.segmentation.stack import MIN_CONFIDENCE, locate_heart, segment_stack, select_locating_slices
from mmreg.segmentation.ventricle import extract_sections

COARSE_FRAME_COUNT = 7  # evenly spaced frames, from the largest of which the search for end diastole starts
PHASE_SLICE_COUNT = 2  # the slices whose cavities are compared between frames
CAVITY_RADIUS_MM = 50.0  # about the heart's centre, beyond which no probability counts
MIN_AREA_GAIN = 1.01  # over frame 0, which is end diastole in a cine that is triggered by the R wave
MAX_VOLUME_DIFFERENCE_PERCENT = 15.0


@dataclass(frozen=True, eq=False)
class ModelLabels:
    """The network's labels of one frame of a study.

    Attributes:
        segmentation: The labels.
        confidence: As in `StackSegmentation`.
        center: The centre of the left ventricle.
        weights: The network.
    """

    segmentation: Segmentation
    confidence: float
    center: Point
    weights: Weights


def segment_study(study: Study, frame: int | None, weights: Weights) -> ModelLabels | None:
    """Return the network's labels of `frame`, or else of end diastole. None means no short-axis heart."""
    frames = study.frames
    spacing = study.grid.spacing[1:]
    lengths = np.multiply(frames.shape[2:], spacing)
    if lengths.min() < MIN_FIELD_OF_VIEW_MM or lengths.max() > MAX_FIELD_OF_VIEW_MM:
        return None
    sampled_frames = frames[:, select_locating_slices(frames.shape[1])]
    center = locate_heart(sampled_frames[frame or 0], spacing, weights, _measure_motion(sampled_frames))
    if frame is None:
        frame = _find_end_diastole(sampled_frames, spacing, weights, center)
    stack = segment_stack(frames[frame], spacing, weights, center)
    if stack is None:
        return None
    structures = {name: value for name, value in STRUCTURES.items() if value in stack.labels}
    masks = {value: stack.labels == value for value in sorted(structures.values())}
    segmentation = Segmentation({frame: masks}, structures, (), source="model")
    return ModelLabels(segmentation, stack.confidence, center, weights)


def check_model_labels(labels: ModelLabels, study: Study, masks: PropagatedMasks) -> QualityCheck:
    """Check the network's confidence, and that its labels of the opposite phase agree with the tracking."""
    text = f"The model's confidence is {labels.confidence:.3f} (expected: {MIN_CONFIDENCE:g} or more)."
    failed = labels.confidence < MIN_CONFIDENCE
    if masks.phases is not None:
        volumes = masks.volumes["lv"]
        reference_volume = volumes[labels.segmentation.reference_frame]
        frame = max(masks.phases, key=lambda frame: abs(volumes[frame] - reference_volume))
        slices = study.frames[frame]
        prediction = predict_patch(slices, study.grid.spacing[1:], labels.weights, labels.center, 2)
        voxel_count = sum(section.pixel_count for section in extract_sections(prediction, slices).values())
        volume = voxel_count * math.prod(study.grid.spacing) / 1000
        difference = 100 * (volume - volumes[frame]) / volumes.max()
        text += (
            f" On frame {frame}, its cavity differs from the tracked one by {difference:+.0f}% of the "
            f"end-diastolic volume (expected: within {MAX_VOLUME_DIFFERENCE_PERCENT:.0f}%)."
        )
        failed |= bool(abs(difference) > MAX_VOLUME_DIFFERENCE_PERCENT)
    return QualityCheck("doubtful_labels", failed, text, labels.confidence)


def _measure_motion(frames: np.ndarray) -> np.ndarray:
    """Return `(rows, columns)`: the amplitude of each pixel's change at the heart rate, over all slices."""
    wave = np.exp(2j * np.pi * np.arange(len(frames)) / len(frames))
    values = np.nan_to_num(frames.astype(np.float64), posinf=0, neginf=0)
    return np.hypot(np.tensordot(wave.real, values, 1), np.tensordot(wave.imag, values, 1)).sum(0)


def _find_end_diastole(frames: np.ndarray, spacing: Sequence[float], weights: Weights, center: Point) -> int:
    """Return the frame with the largest cavity, in the slices of `frames` that show it best."""

    def measure_areas(slices: np.ndarray) -> np.ndarray:
        prediction = predict_patch(slices, spacing, weights, center, view_count=1)
        rows, columns = np.ogrid[prediction.window]
        is_near = np.hypot(rows * spacing[0] - center[0], columns * spacing[1] - center[1]) < CAVITY_RADIUS_MM
        return (prediction.get_probability(LV) * is_near).sum((1, 2))

    slice_indices = np.argsort(measure_areas(frames[0]))[-PHASE_SLICE_COUNT:]
    areas: dict[int, float] = {}

    def find_largest_frame(candidates: Iterable[int]) -> int:
        for frame in sorted({candidate % len(frames) for candidate in candidates} - areas.keys()):
            areas[frame] = measure_areas(frames[frame, slice_indices]).sum()
        return max(areas, key=lambda frame: areas[frame])

    step = max(len(frames) // COARSE_FRAME_COUNT, 1)
    frame = find_largest_frame(range(0, len(frames), step))
    while step > 1:
        step = (step + 1) // 2
        frame = find_largest_frame([frame - step, frame + step])
    return frame if areas[frame] > MIN_AREA_GAIN * areas[0] else 0
