"""The accuracy measures of one labelled pair under a displacement, and their summary over many pairs."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

import mmkernels
from mmreg import metrics
from mmreg.core.device import CPU_FLOAT32
from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.interpolation import interpolate_labels, interpolate_linear, make_grid_points
from mmreg.core.labels import LV, STRUCTURES
from mmreg.core.slices import find_stack_axis, split_field
from mmreg.io.datasets import LabeledPair

RELIABILITY_DICE_THRESHOLD = 0.75
INTENSITY_SCALE_PERCENTILE = 99.5

Scores = dict[str, float | None]  # None where a measure is undefined


def score_pair(pair: LabeledPair, displacement: Tensor | np.ndarray | None = None) -> Scores:
    """Warp the moving image and its labels, and compare them with the fixed ones.

    Args:
        pair: The images, their labels and the spacing.
        displacement: A forward displacement `(D, *grid)` in voxels, from any method. None scores the
            unregistered pair.

    Returns:
        The scores by name, with None for one that is undefined.

            - `dice_lv`, `dice_myocardium`, `dice_rv`: Dice of each structure that both label images contain.
            - `hausdorff_px`, `hausdorff_mm`: The Hausdorff distance between the left ventricle's boundaries.
            - `mse`: The mean squared error, with both images divided by their joint 99.5th percentile.
            - `folds`: The number of folded cells.

    Raises:
        InputError: `displacement` does not have the shape `(D, *grid)` of the images.
    """
    fixed = np.asarray(pair.fixed, dtype=np.float32)
    moving = np.asarray(pair.moving, dtype=np.float32)
    if displacement is None:
        warped = moving
        warped_labels = pair.moving_labels
        fold_count = 0
    else:
        field = torch.as_tensor(displacement, **CPU_FLOAT32)
        expected_shape = (fixed.ndim, *fixed.shape)
        if field.shape != expected_shape:
            raise InputError(f"displacement must have the shape {expected_shape}, not {tuple(field.shape)}")
        points = make_grid_points(fixed.shape, field.device) + field
        warped = interpolate_linear(torch.tensor(moving, device="cpu"), points).numpy()
        warped_labels = interpolate_labels(torch.tensor(pair.moving_labels, device="cpu"), points).numpy()
        fold_count = _count_folds(field, Grid(fixed.shape, pair.spacing))

    intensity_scale = float(np.nanpercentile(np.stack([fixed, moving]), INTENSITY_SCALE_PERCENTILE)) or 1.0
    scores = {
        **_score_labels(pair, warped_labels),
        "mse": metrics.mean_squared_error(fixed, warped) / intensity_scale**2,
        "folds": fold_count,
    }
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}


def summarize_scores(scores: Sequence[Scores]) -> Scores:
    """Average each score over the pairs for which it is defined.

    Args:
        scores: The result of `score_pair` for each pair.

    Returns:
        The summary by name, with None for a value that is defined for no pair.

            - `dice_lv`, `dice_myocardium`, `dice_rv`, `hausdorff_px`, `hausdorff_mm`, `mse`: The means.
            - `dice`: The mean of the structures' mean Dice.
            - `reliability`: The fraction of pairs in which the left ventricle's Dice exceeds 0.75.
            - `folded`: The fraction of pairs with a folded cell.
            - `lv_lost`: The number of pairs whose warped left ventricle is empty. They have no Hausdorff
              distance.
    """

    def average_score(name: str) -> float | None:
        return compute_mean(pair_scores[name] for pair_scores in scores)

    dice_by_structure = {f"dice_{name}": average_score(f"dice_{name}") for name in STRUCTURES}
    lv_dice = [x["dice_lv"] for x in scores if x["dice_lv"] is not None]
    return {
        "dice": compute_mean(dice_by_structure.values()),
        **dice_by_structure,
        **{name: average_score(name) for name in ("hausdorff_px", "hausdorff_mm", "mse")},
        "reliability": compute_mean(dice > RELIABILITY_DICE_THRESHOLD for dice in lv_dice),
        "folded": compute_mean(x["folds"] != 0 for x in scores),
        "lv_lost": sum(x["dice_lv"] is not None and x["hausdorff_px"] is None for x in scores),
    }


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if there are none."""
    defined_values = [value for value in values if value is not None]
    return sum(defined_values) / len(defined_values) if defined_values else None


def _score_labels(pair: LabeledPair, warped_labels: np.ndarray) -> dict[str, float]:
    """Return the Dice scores and the Hausdorff distances, with NaN for one that is undefined."""
    scores = {}
    for name, label in STRUCTURES.items():
        is_in_both = label in pair.fixed_labels and label in pair.moving_labels
        dice = metrics.dice(pair.fixed_labels == label, warped_labels == label) if is_in_both else math.nan
        scores[f"dice_{name}"] = dice
    fixed_lv = pair.fixed_labels == LV
    warped_lv = warped_labels == LV
    scores["hausdorff_px"] = metrics.hausdorff(fixed_lv, warped_lv)
    scores["hausdorff_mm"] = metrics.hausdorff(fixed_lv, warped_lv, pair.spacing)
    return scores


def _count_folds(field: Tensor, grid: Grid) -> int:
    """Count the folded cells of `field`, `(D, *grid)`; by slice if the volume has too few slices for 3D."""
    stack_axis = find_stack_axis(grid, slices=False)
    batch = field[None] if stack_axis is None else split_field(field, stack_axis)
    return int(mmkernels.count_folds(batch).sum())
