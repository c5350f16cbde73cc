"""Reads the user's label maps or contours, and determines their frames and the structure of each value."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from numbers import Real
from pathlib import Path
from typing import Literal

import numpy as np
from scipy import ndimage

from mmreg.cine.label_frame import SPECIFY_FRAME, measure_frame_fit
from mmreg.cine.stack_geometry import IN_PLANE_NEIGHBORS, Crop
from mmreg.cine.study import Study, compute_frame_distance, validate_frame
from mmreg.cine.volumes import find_principal_axis
from mmreg.config.length_scale import estimate_length_scale, refine_length_scale
from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Cine, Image
from mmreg.core.labels import LV, MYOCARDIUM, STRUCTURES
from mmreg.io.contours import read_contours
from mmreg.io.labels import attach_labels
from mmreg.io.sources import Source, TensorImage, convert_to_tensor, resolve_source

MAX_LABEL_VALUES = 16
MIN_ENCLOSED_FRACTION = 0.6  # of the pixels next to the left ventricle that are myocardium
MAX_FILLED_AREA_RATIO = 1.25  # a single label that grows more when its holes are filled is not a cavity
MAX_LV_ELONGATION = 1.5  # of a stack's cavity. 97% of the training patients' right ventricles exceed it.
MIN_SLICES_FOR_ELONGATION = 3  # fewer may be long-axis views, in which the left ventricle is elongated
MAX_CONTOUR_FRAME_OFFSET = 2  # frames between contours that can belong to one phase
MIN_SLICES_FOR_SIZE = 4  # fewer may all be near the apex, where an adult's heart is narrow too
CROP_MARGIN_MM = 25.0  # around the labels, to contain the heart's motion

LabelSource = Source | Cine | Mapping[int, Source]
LabelOrigin = Literal["user", "model", "corrected"]
Masks = dict[int, np.ndarray]  # by label value, the fraction of each voxel, (slices, rows, columns)


@dataclass(frozen=True, eq=False)
class Segmentation:
    """Labels on the grid of a study.

    Attributes:
        masks: The masks of each labelled frame, in ascending order of the frames.
        structures: The label value of each of "lv", "myocardium" and "rv" that is labelled.
        notes: Warnings about assumptions that were made in reading the labels.
        source: Whether the labels are the "user"'s, the "model"'s, or the model's "corrected" by the user.
    """

    masks: dict[int, Masks]
    structures: dict[str, int]
    notes: tuple[str, ...]
    source: LabelOrigin = "user"

    @property
    def label_values(self) -> list[int]:
        """The non-zero values of all frames, in ascending order."""
        return _list_label_values(self.masks.values())

    @property
    def reference_frame(self) -> int:
        """The frame with the most label values, and among those the one with the largest labelled volume."""
        ranks = {
            frame: (len(masks), sum(mask.sum() for mask in masks.values()))
            for frame, masks in self.masks.items()
        }
        return max(ranks, key=lambda frame: ranks[frame])

    def list_labeled_frames(self, structure: str) -> list[int]:
        """Return the frames on which `structure` is labelled."""
        return [frame for frame, masks in self.masks.items() if self.structures.get(structure) in masks]

    def get_structure_masks(self, frame: int) -> dict[str, np.ndarray]:
        """Return the mask of each structure that is labelled on `frame`."""
        masks = self.masks[frame]
        return {name: masks[value] for name, value in self.structures.items() if value in masks}

    def crop_structures(self, frame: int, crop: Crop) -> dict[str, np.ndarray]:
        """Return a binary mask within `crop` of each structure that is labelled on `frame`."""
        binary = {name: mask[:, *crop] > 0.5 for name, mask in self.get_structure_masks(frame).items()}
        return {name: mask for name, mask in binary.items() if mask.any()}

    def estimate_length_scale(self, grid: Grid, *, is_long_axis: bool) -> float:
        """Return the size of the heart relative to an adult human's, in (0, 1]. `grid` is that of a stack."""
        pixel_spacing = grid.spacing[1:]
        scale = estimate_length_scale(pixel_spacing, max(np.multiply(grid.shape[1:], pixel_spacing).tolist()))
        if not {"lv", "myocardium"} <= self.structures.keys():
            return scale  # the cavity alone does not tell, since an adult's nearly closes in systole
        values = self.structures["lv"], self.structures["myocardium"]
        pixel_counts = np.max(
            [
                sum((masks[x].sum((1, 2)) for x in values if x in masks), np.zeros(grid.shape[0]))
                for masks in self.masks.values()
            ],
            0,
        )
        if scale == 1 and not is_long_axis and np.count_nonzero(pixel_counts) < MIN_SLICES_FOR_SIZE:
            return scale
        return refine_length_scale(scale, math.sqrt(pixel_counts.max() * math.prod(pixel_spacing) / math.pi))

    def compute_crop(self, spacing: Sequence[float]) -> Crop:
        """Return the in-plane bounding box of all labels, enlarged by `CROP_MARGIN_MM`."""
        is_labeled = np.any([mask.any(0) for masks in self.masks.values() for mask in masks.values()], 0)
        bounds = []
        for axis, indices in enumerate(np.nonzero(is_labeled)):
            margin = CROP_MARGIN_MM / spacing[1 + axis]
            start = max(int(indices.min() - margin), 0)
            stop = min(int(indices.max() + margin) + 2, is_labeled.shape[axis])
            bounds.append(slice(start, stop))
        return Crop(*bounds)


def read_segmentation(
    labels: LabelSource, study: Study, selected_frames: list[int], structures: Mapping[str, int] | None
) -> Segmentation:
    """Read and validate the `labels`, `frame` and `structures` arguments of `track`."""
    notes: list[str] = []
    if isinstance(labels, str | os.PathLike) and Path(labels).is_dir():
        if structures is not None:
            raise InputError("structures does not apply to contours, whose file names give their structure")
        masks = _select_frames(_read_contour_masks(Path(labels), study, notes), selected_frames)
        label_values = _list_label_values(masks.values())
        structures = {name: value for name, value in STRUCTURES.items() if value in label_values}
    else:
        images = _assign_frames(labels, study, selected_frames)
        image_masks = {frame: _read_image_masks(image, study, notes) for frame, image in images.items()}
        for frame, frame_masks in image_masks.items():
            if not frame_masks:
                raise InputError(
                    "the labels " + ("" if frame is None else f"of frame {frame} ") + "are empty"
                )
        if structures is None:
            structures = _identify_structures(max(image_masks.values(), key=len), study, notes)
        else:
            structures = _validate_structures(structures, _list_label_values(image_masks.values()))
        masks = {
            _find_frame(frame_masks, structures, study, notes) if frame is None else frame: frame_masks
            for frame, frame_masks in image_masks.items()
        }
    segmentation = Segmentation(dict(sorted(masks.items())), structures, tuple(dict.fromkeys(notes)))
    _validate_slice_counts(segmentation)
    return segmentation


def find_blood_pool(masks: Masks, structures: Mapping[str, int]) -> np.ndarray | None:
    """Return a binary mask of the left ventricle's cavity, or else of the right's, or None."""
    regions = {name: masks[value] > 0.5 for name, value in structures.items() if value in masks}
    if (myocardium := regions.get("myocardium")) is not None:
        regions["enclosed"] = ndimage.binary_fill_holes(myocardium, IN_PLANE_NEIGHBORS) & ~myocardium
    candidates = (regions[name] for name in ("lv", "enclosed", "rv") if name in regions)
    return next((mask for mask in candidates if mask.any()), None)


def _find_frame(masks: Masks, structures: Mapping[str, int], study: Study, notes: list[str]) -> int:
    """Return the frame that `masks` fit. Append to `notes` if it is not the first."""
    blood_pool = find_blood_pool(masks, structures)
    if blood_pool is None:
        raise InputError(f"the labels have no cavity by which to find their frame; {SPECIFY_FRAME}")
    frame = measure_frame_fit(blood_pool, study.frames).select_frame()
    if frame != 0:
        notes.append(f"The labels fit frame {frame} best, so it is used as their frame.")
    return frame


def _list_label_values(masks_of_frames: Iterable[Masks]) -> list[int]:
    return sorted({value for masks in masks_of_frames for value in masks})


def _assign_frames(labels: LabelSource, study: Study, selected_frames: list[int]) -> dict[int | None, Source]:
    """Return the label image of each labelled frame. The key None stands for an unknown frame."""
    if isinstance(labels, Mapping):
        if not labels:
            raise InputError("labels is an empty mapping")
        if selected_frames:
            raise InputError("frame does not apply if labels is a mapping, whose keys are the frames")
        return {validate_frame(frame, len(study.frames)): image for frame, image in labels.items()}
    images = _split_frames(labels, study)
    if len(images) == 1:
        if len(selected_frames) > 1:
            raise InputError(f"labels is one image, but frame is {selected_frames}; pass one for each frame")
        return {selected_frames[0] if selected_frames else None: images[0]}
    if len(images) != len(study.frames):
        raise InputError(f"the labels have {len(images)} frames, but the study has {len(study.frames)}")
    labeled_images = {frame: image for frame, image in enumerate(images) if _has_labels(image)}
    return dict(_select_frames(labeled_images, selected_frames).items())


def _split_frames(labels: Source | Cine, study: Study) -> Sequence[Source]:
    """Return the frames of labels that have a time axis, or a single label image as the only item."""
    labels = resolve_source(labels, "labels", labels=True)
    if isinstance(labels, Cine):
        return [Image(data, labels.grid) for data in labels.data]
    if isinstance(labels, Image | TensorImage):
        return [labels]
    array = convert_to_tensor(labels, "labels").numpy(force=True)
    return (
        list(array) if array.squeeze().ndim == study.cine.data.squeeze().ndim and len(array) > 1 else [array]
    )


def _has_labels(image: Source) -> bool:
    """Return whether a frame in memory has a label. Rescaling on saving can make its zeros inexact."""
    data = np.asarray(image.data if isinstance(image, Image) else image)
    return bool((np.abs(data) >= 0.5).any())


def _select_frames[T](labels_by_frame: dict[int, T], selected_frames: list[int]) -> dict[int, T]:
    """Return the entries of `selected_frames`, or all entries if it is empty."""
    if missing_frames := [frame for frame in selected_frames if frame not in labels_by_frame]:
        raise InputError(
            f"frame {missing_frames[0]} has no labels; they are on the frames {sorted(labels_by_frame)}"
        )
    if not labels_by_frame:
        raise InputError("the labels are empty")
    return {frame: labels_by_frame[frame] for frame in selected_frames or labels_by_frame}


def _read_image_masks(source: Source, study: Study, notes: list[str]) -> Masks:
    """Return a binary mask for each value of a label image. Warnings are appended to `notes`."""
    grid = study.header_grid
    attached = attach_labels(
        source,
        grid,
        lambda: convert_to_tensor(study.cine.data, "study"),
        name="labels",
        reference_name="the study",
    )
    if attached.note:
        notes.append(attached.note)
    labels = study.view_as_stack(attached.resample_to_grid(grid).numpy(force=True))
    values = np.unique(labels[labels != 0])
    if len(values) > MAX_LABEL_VALUES or np.any(values != values.round()):
        raise InputError(
            f"labels must be integers, with 0 as background and at most {MAX_LABEL_VALUES} other values; "
            f"got {len(values)} non-zero values from {values[0]:g} to {values[-1]:g}"
        )
    return {int(value): labels == value for value in values}


def _read_contour_masks(directory: Path, study: Study, notes: list[str]) -> dict[int, Masks]:
    """Return the masks of each frame that has Sunnybrook contours. Warnings are appended to `notes`."""
    contours = read_contours(directory, study.cine)
    _merge_nearby_frames(contours, len(study.frames), notes)
    masks = {}
    for frame, (endocardial, epicardial) in contours.items():
        if not endocardial.any():
            raise InputError(f"frame {frame} has epicardial contours but no endocardial one")
        masks[frame] = {LV: endocardial}
        myocardium = (epicardial - endocardial).clip(0)
        if myocardium.any():
            masks[frame][MYOCARDIUM] = myocardium
    return masks


def _merge_nearby_frames(contours: dict[int, np.ndarray], frame_count: int, notes: list[str]) -> None:
    """Merge, in place, nearby frames whose contours are on disjoint slices.

    Sunnybrook's contours of one phase are sometimes a frame earlier or later on some slices.
    """
    slice_masks = {frame: filled.any((0, 2, 3)) for frame, filled in contours.items()}
    for frame in sorted(contours, key=lambda frame: slice_masks[frame].sum()):
        candidates = [
            other
            for other in contours
            if 0 < compute_frame_distance(frame, other, frame_count) <= MAX_CONTOUR_FRAME_OFFSET
            and not (slice_masks[other] & slice_masks[frame]).any()
        ]
        if candidates:
            target_frame = max(candidates, key=lambda other: slice_masks[other].sum())
            notes.append(f"The contours on frame {frame} were merged into those on frame {target_frame}.")
            contours[target_frame] += contours.pop(frame)
            slice_masks[target_frame] |= slice_masks[frame]


def _identify_structures(masks: Masks, study: Study, notes: list[str]) -> dict[str, int]:
    """Return the label value of each structure, inferred from the shapes. Append to `notes` if not ACDC's."""
    structures = {}
    if len(masks) == 1:
        ((value, mask),) = masks.items()
        if _is_lv_cavity(value, mask, study.grid.spacing[1:]):
            structures = {"lv": value}
    elif len(masks) <= len(STRUCTURES):
        structures = _identify_by_contact(masks)
    if not structures:
        raise InputError(
            f"cannot identify the structures of the label values {sorted(masks)}; specify them, as in "
            "--structures lv=3,myocardium=2,rv=1 (structures= in Python)"
        )
    if not structures.items() <= STRUCTURES.items():
        assignments = ", ".join(f"{name}={value}" for name, value in structures.items())
        notes.append(f"The labels were identified by their shapes as {assignments}.")
    return structures


def _is_lv_cavity(value: int, mask: np.ndarray, pixel_spacing: tuple[float, ...]) -> bool:
    """Return whether a single label is neither a ring, as the myocardium is, nor a right ventricle."""
    if ndimage.binary_fill_holes(mask, IN_PLANE_NEIGHBORS).sum() > MAX_FILLED_AREA_RATIO * mask.sum():
        return False
    slices = mask[mask.any((1, 2))]
    if value == LV or len(slices) < MIN_SLICES_FOR_ELONGATION:
        return True
    roundness = [1 / find_principal_axis(x, pixel_spacing).elongation for x in slices]
    return bool(np.average(roundness, weights=slices.sum((1, 2))) >= 1 / MAX_LV_ELONGATION)


def _identify_by_contact(masks: Masks) -> dict[str, int]:
    """Identify the left ventricle as the label that another one encloses. Return {} if there is none."""
    borders = {
        value: ndimage.binary_dilation(mask, IN_PLANE_NEIGHBORS) & ~mask for value, mask in masks.items()
    }
    # contact[a, b] is the fraction of the pixels next to label a that have label b.
    contact = {
        (a, b): (borders[a] & masks[b]).sum() / max(borders[a].sum(), 1) for a, b in permutations(masks, 2)
    }
    cavity, myocardium = max(contact, key=lambda pair: contact[pair])
    if contact[cavity, myocardium] <= MIN_ENCLOSED_FRACTION:
        return {}
    structures = {"lv": cavity, "myocardium": myocardium}
    for other in masks.keys() - {cavity, myocardium}:
        # An atrium or a papillary muscle would have more contact with the cavity than with the myocardium.
        if contact[other, myocardium] > contact[other, cavity]:
            structures["rv"] = other
    return structures


def _validate_structures(structures: Mapping[str, int], label_values: list[int]) -> dict[str, int]:
    """Return the user's `structures` with int values, in the order of `STRUCTURES`."""
    if not structures or len(set(structures.values())) < len(structures):
        raise InputError(f"structures must map one or more names to distinct values, not {dict(structures)}")
    for name, value in structures.items():
        if name not in STRUCTURES:
            raise InputError(f"a name in structures must be one of {', '.join(STRUCTURES)}, not {name!r}")
        if not isinstance(value, Real) or value not in label_values:
            raise InputError(f"structures has {name}={value!r}, but the labels contain only {label_values}")
    return {name: int(structures[name]) for name in STRUCTURES if name in structures}


def _validate_slice_counts(segmentation: Segmentation) -> None:
    """Reject a partly labelled frame, which would be measured as a nearly empty ventricle."""
    slice_counts = {
        frame: segmentation.masks[frame][segmentation.structures["lv"]].any((1, 2)).sum()
        for frame in segmentation.list_labeled_frames("lv")
    }
    max_count = max(slice_counts.values(), default=0)
    for frame, slice_count in slice_counts.items():
        if slice_count < max_count / 2:
            raise InputError(
                f"frame {frame} has the left ventricle on {slice_count} slices, but another frame has it on "
                f"{max_count}; complete its labels, or select the frames to use with --frame"
            )
