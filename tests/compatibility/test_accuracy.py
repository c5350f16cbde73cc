"""With default settings, Dice stays within `DICE_MARGIN` of the release's, and no pair folds."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import mmkernels
import mmreg
from mmreg.metrics import dice
from mmreg.phantom import Heart, Phantom

DICE_MARGIN = 0.003
RV_LABEL, MYOCARDIUM_LABEL, LV_LABEL = 1, 2, 3


class LabelledPair(NamedTuple):
    fixed: np.ndarray
    moving: np.ndarray
    fixed_labels: np.ndarray
    moving_labels: np.ndarray
    spacing: tuple[float, ...]


def make_phantom_pairs(dimension: int) -> list[LabelledPair]:
    shape, spacing = {2: ((96, 96), (1.5, 1.5)), 3: ((10, 80, 80), (10, 1.75, 1.75))}[dimension]
    pairs = []
    for index, ejection_fraction in enumerate([0.6, 0.3, 0.75] if dimension == 2 else [0.6]):
        heart = Heart(ejection_fraction=ejection_fraction)
        # The shipped U-Net was trained on the seeds 0 to 19.
        phantom = Phantom(shape, spacing, noise=0.03, seed=100 + index, heart=heart)
        frames = 0, phantom.es_frame
        pairs.append(LabelledPair(*map(phantom.image, frames), *map(phantom.labels, frames), spacing))
    return pairs


def read_patient_pairs(directory: Path, dimension: int) -> list[LabelledPair]:
    """Return the pairs of `mmreg evaluate`: the volume, or each slice with an LV in both phases."""
    info = (directory / "Info.cfg").read_text()
    frames = [int(re.search(rf"^{phase}: *(\d+)", info, re.MULTILINE)[1]) for phase in ("ED", "ES")]
    images = [
        mmreg.read_image(directory / f"{directory.name}_frame{frame:02d}{suffix}.nii.gz")
        for suffix in ("", "_gt")
        for frame in frames
    ]
    arrays = [image.data for image in images]
    spacing = images[0].grid.spacing
    if dimension == 3:
        return [LabelledPair(*arrays, spacing)]
    pairs = [LabelledPair(*slices, spacing[1:]) for slices in zip(*arrays, strict=True)]
    return [pair for pair in pairs if LV_LABEL in pair.fixed_labels and LV_LABEL in pair.moving_labels]


def assert_accuracy_is_kept(pairs: list[LabelledPair], method: str, released_dice: float) -> None:
    """Dice is averaged over the pairs that have a structure in both phases, then over the structures.

    That is the total of `mmreg evaluate`, which takes about twice as long because it fits pairs one by one.
    """
    fixed, moving, _, _, spacings = zip(*pairs, strict=True)
    results = mmreg.register_batch(fixed, moving, spacings, method=method, device="cpu")

    scores = {RV_LABEL: [], MYOCARDIUM_LABEL: [], LV_LABEL: []}
    for index, (pair, result) in enumerate(zip(pairs, results, strict=True)):
        fold_counts = mmkernels.count_folds(torch.stack([result.forward, result.inverse]))
        assert fold_counts.tolist() == [0, 0], f"pair {index} folds"
        warped_labels = result.warp_labels(pair.moving_labels)
        for label, label_scores in scores.items():
            if label in pair.fixed_labels and label in pair.moving_labels:
                label_scores.append(dice(pair.fixed_labels == label, warped_labels == label))
    mean_dice = np.mean([np.mean(label_scores) for label_scores in scores.values() if label_scores])
    assert mean_dice >= released_dice - DICE_MARGIN


@pytest.mark.parametrize(
    ("method", "dimension", "released_dice"), [("direct", 2, 0.983), ("direct", 3, 0.959), ("unet", 2, 0.977)]
)
def test_default_dice_on_phantom(method, dimension, released_dice):
    assert_accuracy_is_kept(make_phantom_pairs(dimension), method, released_dice)


@pytest.mark.parametrize(
    ("method", "dataset", "dimension", "pair_count", "released_dice"),
    [
        ("direct", "acdc", 2, 175, 0.880),
        ("direct", "sunnybrook", 2, 135, 0.923),
        ("direct", "acdc", 3, 20, 0.858),
        ("unet", "acdc", 2, 175, 0.878),
        ("unet", "sunnybrook", 2, 135, 0.929),
    ],
)
def test_default_dice_on_validation_scans(request, method, dataset, dimension, pair_count, released_dice):
    pytest.importorskip("nibabel")
    directory = request.getfixturevalue("data_directory") / dataset / "validation"
    if not directory.is_dir():
        pytest.skip(f"no validation scans at {directory}")
    patients = sorted(directory.glob("*/"))
    pairs = [pair for patient in patients for pair in read_patient_pairs(patient, dimension)]
    assert len(pairs) == pair_count, f"{directory} is not the split that released_dice was measured on"
    assert_accuracy_is_kept(pairs, method, released_dice)
