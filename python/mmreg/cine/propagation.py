"""Propagates the user's masks from the labelled frames to every frame."""

import numpy as np
import torch
from torch import Tensor

import mmkernels
from mmreg.cine.cycle import compute_blend_weights
from mmreg.cine.motion import Motion
from mmreg.cine.segmentation import Segmentation
from mmreg.cine.volumes import PropagatedMasks

MIN_BLEND_WEIGHT = 1e-6  # below which a labelled frame is not warped to another frame


def propagate_labels(segmentation: Segmentation, motion: Motion, *, is_long_axis: bool) -> PropagatedMasks:
    """Return the masks of every frame."""
    in_plane_masks = {}
    occupancy = {}
    for value in segmentation.label_values:
        source_masks = {frame: masks[value] for frame, masks in segmentation.masks.items() if value in masks}
        in_plane_masks[value], occupancy[value] = _propagate_mask(source_masks, motion)

    myocardium_frames = segmentation.list_labeled_frames("myocardium")
    if myocardium_frames and set(myocardium_frames) < set(segmentation.list_labeled_frames("lv")):
        # Some frames have only the cavity. The myocardium then spans from that cavity to the tracked
        # epicardium, which is the tracked myocardium plus the cavity as tracked from the same frames.
        lv = segmentation.structures["lv"]
        myocardium = segmentation.structures["myocardium"]
        source_masks = {frame: segmentation.masks[frame][lv] for frame in myocardium_frames}
        tracked_cavity, tracked_occupancy = _propagate_mask(source_masks, motion)
        correction = (tracked_occupancy > 0)[..., None, None] * (tracked_cavity - in_plane_masks[lv])
        in_plane_masks[myocardium] = (in_plane_masks[myocardium] + correction).clip(0, 1)
        occupancy[myocardium] = np.minimum(occupancy[myocardium], 1 - tracked_occupancy + occupancy[lv])
    return PropagatedMasks(
        in_plane_masks=in_plane_masks,
        slice_occupancy=occupancy,
        structures=segmentation.structures,
        spacing=motion.grid.spacing,
        is_long_axis=is_long_axis,
        labeled_frames=tuple(segmentation.masks),
        length_scale=segmentation.estimate_length_scale(motion.grid, is_long_axis=is_long_axis),
    )


def _propagate_mask(source_masks: dict[int, np.ndarray], motion: Motion) -> tuple[np.ndarray, np.ndarray]:
    """Return one label's in-plane masks and slice occupancy, from its mask in each labelled frame."""
    in_plane_masks = np.zeros((motion.frame_count, *motion.grid.shape), np.float32)
    occupancy = np.zeros(in_plane_masks.shape[:2])
    for source_frame, weights in compute_blend_weights(motion.forward.numpy(), list(source_masks)).items():
        padded_masks = _pad_mask(source_masks[source_frame][:, *motion.crop])
        for frame in np.flatnonzero(weights > MIN_BLEND_WEIGHT).tolist():
            warped = _warp_masks(padded_masks, motion, source_frame, frame)
            bounded_areas, extruded_areas = warped.sum((2, 3), dtype=float)
            in_plane_masks[frame] += np.float32(weights[frame]) * warped[1]
            occupancy[frame] += weights[frame] * bounded_areas / np.maximum(extruded_areas, 1e-9)
    return in_plane_masks, occupancy


def _pad_mask(mask: np.ndarray) -> Tensor:
    """Return the bounded and the extruded form of `mask`, (2, slices + 2, rows, columns).

    The bounded form has an empty slice added at each end. The extruded form repeats the first and last
    non-empty slices instead, so it stays whole in plane while the bounded one moves out of a slice.
    """
    bounded = np.pad(mask.astype(np.float32), [(1, 1), (0, 0), (0, 0)])
    labeled_slices = np.flatnonzero(bounded.any((1, 2)))
    extruded = bounded[np.arange(len(bounded)).clip(labeled_slices[0], labeled_slices[-1])]
    return torch.from_numpy(np.stack([bounded, extruded]))


def _warp_masks(padded_masks: Tensor, motion: Motion, source_frame: int, target_frame: int) -> np.ndarray:
    """Warp the result of `_pad_mask` between two frames, and remove the padding."""
    if target_frame != source_frame:
        displacement = _pad_displacement(motion.inverse[target_frame])
        if source_frame != motion.reference_frame:
            displacement = mmkernels.compose(displacement, _pad_displacement(motion.forward[source_frame]))
        padded_masks = mmkernels.warp(padded_masks[None], displacement)[0]
    return padded_masks[:, 1:-1].numpy()


def _pad_displacement(displacement: Tensor) -> Tensor:
    """(3, slices, rows, columns) → (1, 3, slices + 2, rows, columns), with the end slices repeated."""
    return torch.nn.functional.pad(displacement[None], [0, 0, 0, 0, 1, 1], "replicate")
