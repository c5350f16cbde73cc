"""The training and validation examples, from directories of patients, tables of pairs and phantoms."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mmreg.core.errors import InputError, prefix_errors
from mmreg.core.grid import Grid
from mmreg.core.lattice import find_slice_axis
from mmreg.core.normalization import normalize_pairs
from mmreg.core.slices import find_stack_axis, get_plane_axes
from mmreg.io.datasets import Patient, find_patients, read_pair_table
from mmreg.io.labels import attach_labels
from mmreg.phantom import Heart, Phantom
from mmreg.registration.inputs import read_pair
from mmreg.training.config import ResolvedTrainingConfig

MAX_STRUCTURES = 32
PHANTOM_GRID = Grid((9, 112, 112), (10.0, 1.5, 1.5))

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    """One normalised pair, as stacks of slices. A 2D image is a stack of one slice.

    Attributes:
        images: `(2, Z, Y, X)` in [0, 1]: fixed, then moving.
        labels: Of the same shape, or None. 0 is the background, and the structures are numbered from 1.
        spacing: The voxel size in millimetres, (y, x) in 2D and (z, y, x) in 3D.
        motion_center: (x, y) from −1 to 1: the centroid of the images' difference.
    """

    images: Tensor
    labels: Tensor | None
    spacing: tuple[float, ...]
    motion_center: Tensor


@dataclass(frozen=True)
class TrainingData:
    """The examples of a training.

    Attributes:
        training: Those that the batches are drawn from, including the phantoms.
        validation: Those of the held-out patients.
        structure_count: The highest label, or 0 without labels.
        patient_counts: The number of training patients, and of held-out ones.
        detect_artifacts: As for `normalize_pairs`, when the examples were made.
    """

    training: list[Example]
    validation: list[Example]
    structure_count: int
    patient_counts: tuple[int, int]
    detect_artifacts: bool = True


def make_example(
    images: Tensor, labels: Tensor | None, spacing: Sequence[float], detect_artifacts: bool = True
) -> Example:
    """Return the example of `images`, `(2, *grid)` in raw scanner units, and `labels` of the same shape."""
    slice_axis = find_slice_axis(spacing) or 0

    def to_stacks(pair: Tensor) -> Tensor:
        return (pair[:, None] if len(spacing) == 2 else pair.movedim(1 + slice_axis, 1)).contiguous()

    normalized, _ = normalize_pairs(images[:1], images[1:], None, detect_artifacts=detect_artifacts)
    images = to_stacks(normalized[0])
    return Example(
        images=images,
        labels=None if labels is None else to_stacks(labels),
        spacing=(spacing[slice_axis], *spacing[:slice_axis], *spacing[slice_axis + 1 :]),
        motion_center=_find_motion_center(images),
    )


def load_data(
    sources: Sequence[Path], dimension: int, config: ResolvedTrainingConfig, detect_artifacts: bool = True
) -> TrainingData:
    """Read every pair of `sources`, hold out some patients for validation, and add the phantoms."""
    use_labels = config.label_weight > 0
    examples_by_patient = _read_sources(sources, dimension, use_labels, detect_artifacts)
    condition = "with a structure labelled in both images" if use_labels else "whose images are not blank"
    training, validation, patient_counts = split_patients(examples_by_patient, config, condition)
    for seed in range(config.phantoms):
        training += _make_phantom_examples(seed, dimension, use_labels, detect_artifacts)
    logger.debug("%d training and %d validation pairs", len(training), len(validation))

    label_values = _find_label_values(training + validation)
    return TrainingData(
        training=[_renumber_labels(example, label_values) for example in training],
        validation=[_renumber_labels(example, label_values) for example in validation],
        structure_count=len(label_values) - 1,
        patient_counts=patient_counts,
        detect_artifacts=detect_artifacts,
    )


def split_patients[T](
    examples_by_patient: Mapping[str, list[T]], config: ResolvedTrainingConfig, condition: str
) -> tuple[list[T], list[T], tuple[int, int]]:
    """Return the training examples, those of the held-out patients, and the number of patients of each.

    `condition` describes the patients who have examples, for the error if there are fewer than two.
    """
    patient_count = len(examples_by_patient)
    if patient_count < 2:
        raise InputError(f"training needs two patients {condition}, one to hold out, but has {patient_count}")
    names = np.random.default_rng(config.seed).permutation(sorted(examples_by_patient))
    held_out_count = min(max(round(config.held_out * patient_count), 1), patient_count - 1)
    validation = [example for name in names[:held_out_count] for example in examples_by_patient[name]]
    training = [example for name in names[held_out_count:] for example in examples_by_patient[name]]
    return training, validation, (patient_count - held_out_count, held_out_count)


def _find_motion_center(images: Tensor) -> Tensor:
    """Return the in-plane centroid of the difference's fourth power, which emphasises moving edges."""
    weights = (images[0] - images[1]).pow(4).sum(0) + 1e-12
    profiles = weights.sum(0), weights.sum(1)  # along x, and along y
    return torch.stack(
        [profile @ torch.linspace(-1, 1, len(profile)) / profile.sum() for profile in profiles]
    )


def _find_label_values(examples: Sequence[Example]) -> Tensor:
    """Return the sorted values of all labels, starting with the background's 0."""
    per_example = [example.labels.unique() for example in examples if example.labels is not None]
    values = torch.cat([torch.zeros(1), *per_example]).unique()
    if len(values) - 1 > MAX_STRUCTURES or values[0] != 0:
        raise InputError(
            f"labels must be 0 for background and at most {MAX_STRUCTURES} positive values, "
            f"but have {len(values)} values from {values[0]:g} to {values[-1]:g}"
        )
    return values


def _renumber_labels(example: Example, label_values: Tensor) -> Example:
    """Return `example` with each label replaced by its index in `label_values`."""
    if example.labels is None:
        return example
    return replace(example, labels=torch.searchsorted(label_values, example.labels).to(torch.uint8))


def _read_sources(
    sources: Sequence[Path], dimension: int, use_labels: bool, detect_artifacts: bool
) -> dict[str, list[Example]]:
    """Return the examples of each patient who has any, by name."""
    examples_by_patient: dict[str, list[Example]] = defaultdict(list)
    for source in sources:
        list_patients = read_pair_table if source.is_file() else find_patients
        for patient in list_patients(source, labels=use_labels):
            with prefix_errors(patient.name):
                examples = _read_patient(patient, dimension, detect_artifacts)
            if examples:
                examples_by_patient[patient.name] += examples
    return examples_by_patient


def _read_patient(patient: Patient, dimension: int, detect_artifacts: bool) -> list[Example]:
    fixed_path, moving_path, *label_paths = patient.files
    pair = read_pair(fixed_path, moving_path, None, None)
    pair.check_overlap()
    grid = pair.fixed.grid
    images = torch.stack([pair.fixed.data, pair.moving_on_fixed_grid])
    labels = None
    if label_paths:
        fixed_labels = read_labels(label_paths[0], pair.fixed.data, grid, "the fixed image", grid)
        moving_labels = read_labels(
            label_paths[1], pair.moving.data, pair.moving.grid, "the moving image", grid
        )
        labels = torch.stack([fixed_labels, moving_labels])
    return _split_into_examples(images, labels, grid, dimension, detect_artifacts)


def read_labels(path: Path, image: Tensor, image_grid: Grid, image_name: str, grid: Grid) -> Tensor:
    """Return the labels of `image` on `grid`."""
    labels = attach_labels(path, image_grid, image, name=path.name, reference_name=image_name)
    return labels.issue_warning().resample_to_grid(grid).float()


def _split_into_examples(
    images: Tensor, labels: Tensor | None, grid: Grid, dimension: int, detect_artifacts: bool
) -> list[Example]:
    """Return the example of a pair `(2, *grid.shape)`, or one for each slice, omitting blank ones."""
    stack_axis = find_stack_axis(grid, slices=dimension == 2)
    if dimension == 3 and (stack_axis is not None or len(grid.shape) == 2):
        raise InputError(f"a 3D network needs volumes, not images of shape {grid.shape}")
    if stack_axis is None:
        examples = [make_example(images, labels, grid.spacing, detect_artifacts)]
    else:
        spacing = [grid.spacing[axis] for axis in get_plane_axes(stack_axis)]
        examples = [
            make_example(
                images.select(1 + stack_axis, index),
                None if labels is None else labels.select(1 + stack_axis, index),
                spacing,
                detect_artifacts,
            )
            for index in range(grid.shape[stack_axis])
        ]
    return [example for example in examples if not _is_blank(example)]


def _is_blank(example: Example) -> bool:
    """Return whether either image, or the labels of either, are zero everywhere."""
    label_maps = () if example.labels is None else example.labels
    return not all(stack.any() for stack in (*example.images, *label_maps))


def _make_phantom_examples(
    seed: int, dimension: int, use_labels: bool, detect_artifacts: bool
) -> list[Example]:
    """Return the examples of a random heart, at end diastole and near end systole."""
    images, labels = make_phantom_frames(seed)
    labels_if_used = labels if use_labels else None
    return _split_into_examples(images, labels_if_used, PHANTOM_GRID, dimension, detect_artifacts)


def make_phantom_frames(seed: int) -> tuple[Tensor, Tensor]:
    """Return the images and the labels of a random heart, each `(2, *PHANTOM_GRID.shape)`."""
    draw_uniform = np.random.default_rng(seed).uniform
    contractility = draw_uniform()  # from 0, dilated and failing, to 1, hypertrophic
    heart = Heart(
        radius=draw_uniform(28, 38) - 10 * contractility,
        length=draw_uniform(70, 95),
        wall=draw_uniform(5, 9) + draw_uniform(0, 8) * contractility,
        rv_width=draw_uniform(14, 36),
        ejection_fraction=0.15 + 0.65 * contractility,
        rv_ejection_fraction=draw_uniform(0.2, 0.5) + 0.2 * contractility,
        shortening=draw_uniform(0.02, 0.1) + 0.06 * contractility,
    )
    noise = draw_uniform(0.005, 0.05)
    phantom = Phantom(PHANTOM_GRID.shape, PHANTOM_GRID.spacing, noise=noise, seed=seed, heart=heart)
    frames = 0, phantom.es_frame - int(draw_uniform(0, 2) ** 2)
    images = torch.tensor(np.stack([phantom.image(frame) for frame in frames])).float()
    labels = torch.tensor(np.stack([phantom.labels(frame) for frame in frames])).float()
    return images, labels
