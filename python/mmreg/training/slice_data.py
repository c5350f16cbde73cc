"""The labelled slices that a segmentation network is trained on."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from mmreg.core.errors import InputError, prefix_errors
from mmreg.core.grid import Grid
from mmreg.core.labels import LV, MYOCARDIUM, STRUCTURES
from mmreg.core.slices import find_stack_axis, get_plane_axes
from mmreg.io.datasets import find_patients, read_image_table
from mmreg.io.readers import read_image
from mmreg.io.sources import convert_to_tensor
from mmreg.segmentation.features import normalize_slices
from mmreg.training.config import ResolvedTrainingConfig
from mmreg.training.data import PHANTOM_GRID, make_phantom_frames, read_labels, split_patients

UNLABELED = 4  # the label of a pixel that is background, or one of its slice's unlabelled structures
MYOCARDIUM_RANGE_MM = (
    4.0,
    26.0,
)  # from the cavity: an unlabelled myocardium covers the first, and never the second
PARTIAL_SLICE_WEIGHT = 0.4  # how often a slice with an unlabelled structure is drawn, relative to the others
PHANTOM_FRACTION = 0.06  # of the patches, whatever the number of phantoms


@dataclass(frozen=True)
class LabeledSlice:
    """One short-axis slice.

    Attributes:
        image: `(Y, X)`, as `normalize_slices` returns it.
        labels: `(Y, X)`: 0, a value of `STRUCTURES`, or `UNLABELED`.
        unlabeled_structures: The labels that a pixel with the value `UNLABELED` may have, besides 0.
        spacing: The pixel size (y, x) in millimetres.
        center: (x, y) in millimetres from the first pixel: the centroid of the left ventricle's cavity, in
            the nearest slice that has one.
        radii: The radii of circles with the area of that cavity, and of the cavity with the myocardium.
        weight: The relative probability of drawing the slice.
    """

    image: Tensor
    labels: Tensor
    unlabeled_structures: frozenset[int]
    spacing: tuple[float, ...]
    center: tuple[float, float]
    radii: tuple[float, float]
    weight: float


@dataclass(frozen=True)
class SliceData:
    """The slices of a training.

    Attributes:
        training: Those that the batches are drawn from, including the phantoms'.
        validation: Those of the held-out patients.
        structures: The labels that the network learns, in increasing order.
        patient_counts: The number of training patients, and of held-out ones.
    """

    training: list[LabeledSlice]
    validation: list[LabeledSlice]
    structures: tuple[int, ...]
    patient_counts: tuple[int, int]


def load_slices(sources: Sequence[Path], config: ResolvedTrainingConfig) -> SliceData:
    """Read every labelled image of `sources`, hold out some patients for validation, and add the phantoms."""
    stacks_by_patient = defaultdict(list)
    for source in sources:
        for patient in read_image_table(source) if source.is_file() else find_patients(source):
            image_count = len(patient.files) // 2
            for paths in zip(patient.files[:image_count], patient.files[image_count:], strict=True):
                with prefix_errors(patient.name):
                    stacks_by_patient[patient.name].append(_read_stack(*paths))
    label_maps = [labels for stacks in stacks_by_patient.values() for _, labels, _ in stacks]
    structures = tuple(x for x in sorted(STRUCTURES.values()) if any(x in labels for labels in label_maps))
    if MYOCARDIUM not in structures:
        raise InputError(f"no image has the myocardium's label, {MYOCARDIUM}, which a segmentation needs")

    slices_by_patient = {
        name: [x for stack in stacks for x in split_stack(*stack, structures, config.voxel)]
        for name, stacks in stacks_by_patient.items()
    }
    training, validation, patient_counts = split_patients(slices_by_patient, config, "with labels")
    phantom_slices = []
    for seed in range(config.phantoms):
        for image, labels in zip(*make_phantom_frames(seed), strict=True):
            labels = labels * torch.isin(labels, torch.tensor(structures))
            phantom_slices += split_stack(image, labels, PHANTOM_GRID, structures, config.voxel)
    phantom_weight = sum(x.weight for x in training) * PHANTOM_FRACTION / (1 - PHANTOM_FRACTION)
    training += [replace(x, weight=phantom_weight / len(phantom_slices)) for x in phantom_slices]
    return SliceData(training, validation, structures, patient_counts)


def split_stack(
    image: Tensor, labels: Tensor, grid: Grid, structures: Sequence[int], voxel: float
) -> list[LabeledSlice]:
    """Return the slices of `image`, whose `labels` include the left ventricle's cavity.

    One of `structures` is unlabelled, and not absent, if no slice has it. So is the myocardium in a slice
    that has only the cavity.
    """
    stack_axis = find_stack_axis(grid, slices=True)
    if stack_axis is None:
        image, labels, spacing = image[None], labels[None], grid.spacing
    else:
        image, labels = image.movedim(stack_axis, 0), labels.movedim(stack_axis, 0)
        spacing = tuple(grid.spacing[axis] for axis in get_plane_axes(stack_axis))
    label_maps = labels.to(torch.uint8).numpy()
    absent_structures = {structure for structure in structures if structure not in label_maps}
    cavity_indices = np.flatnonzero((label_maps == LV).any((1, 2)))

    slices = []
    for index, normalized in enumerate(normalize_slices(image, spacing, voxel)):
        label_map = label_maps[index]
        unlabeled = absent_structures | (
            {MYOCARDIUM} if LV in label_map and MYOCARDIUM not in label_map else set()
        )
        nearest_map = label_maps[cavity_indices[np.abs(cavity_indices - index).argmin()]]
        y, x = np.argwhere(nearest_map == LV).mean(0) * spacing
        label_map = _mark_unlabeled_pixels(label_map, unlabeled, spacing)
        cavity_area = np.count_nonzero(nearest_map == LV) * math.prod(spacing)
        myocardium_area = np.count_nonzero(nearest_map == MYOCARDIUM) * math.prod(spacing)
        slices.append(
            LabeledSlice(
                image=normalized,
                labels=torch.from_numpy(label_map),
                unlabeled_structures=frozenset(unlabeled),
                spacing=spacing,
                center=(float(x), float(y)),
                radii=(
                    math.sqrt(cavity_area / math.pi),
                    math.sqrt((cavity_area + myocardium_area) / math.pi),
                ),
                weight=PARTIAL_SLICE_WEIGHT if unlabeled else 1.0,
            )
        )
    return slices


def _mark_unlabeled_pixels(labels: np.ndarray, structures: set[int], spacing: Sequence[float]) -> np.ndarray:
    """Return a slice's `labels` with `UNLABELED` wherever the background may be one of `structures`."""
    marked = labels.copy()
    if not structures:
        return marked
    is_background = labels == 0
    marked[is_background] = UNLABELED
    if MYOCARDIUM in structures and LV in labels:
        distances = ndimage.distance_transform_edt(labels != LV, spacing)
        marked[is_background & (distances <= MYOCARDIUM_RANGE_MM[0])] = MYOCARDIUM
        if structures == {MYOCARDIUM}:
            marked[is_background & (distances > MYOCARDIUM_RANGE_MM[1])] = 0
    return marked


def _read_stack(image_path: Path, label_path: Path) -> tuple[Tensor, Tensor, Grid]:
    """Return an image, its labels and their grid."""
    image = read_image(image_path)
    data = convert_to_tensor(image.data, image_path.name).float()
    labels = read_labels(label_path, data, image.grid, image_path.name, image.grid)
    values = labels.unique().int().tolist()
    if LV not in values or not {*values} <= {0, *STRUCTURES.values()}:
        raise InputError(
            f"the labels of {label_path.name} must include {LV} and be 0 or among {STRUCTURES}, "
            f"but are {values}"
        )
    return data, labels, image.grid
