"""Scores a registration method with the measures of the paper and the thesis."""

import math
from collections import defaultdict
from statistics import correlation, fmean, stdev

import torch

import mmkernels
from mmreg.core.interpolation import interpolate_labels, make_grid_points
from mmreg.core.labels import LV
from mmreg.evaluation import score_pair, summarize_scores


def score_method(register_pair, pairs, clock):
    """Register each of the labelled `pairs`, and return the scores before and in both directions.

    `register_pair` returns `(2D, *grid)` on the CPU: the forward displacement, then the inverse.
    """
    seconds = 0
    forward_scores = []
    inverse_scores = []
    volumes = []
    for pair in pairs:
        start_time = clock()
        forward, inverse = register_pair(pair).chunk(2)
        seconds += clock() - start_time
        forward_scores.append(_score_displacement(pair, forward))
        inverse_scores.append(_score_displacement(pair.swap_images(), inverse))
        if len(pair.spacing) == 3:
            volumes.append(_measure_lv_volumes(pair, forward))

    lv_dice_by_patient = defaultdict(list)
    for pair, scores in zip(pairs, forward_scores, strict=True):
        lv_dice_by_patient[pair.patient].append(scores["dice_lv"])
    patient_means = [fmean(values) for values in lv_dice_by_patient.values()]
    return {
        "before": summarize_scores([score_pair(pair) for pair in pairs]),
        "forward": _summarize_direction(forward_scores),
        "inverse": _summarize_direction(inverse_scores),
        "pair_count": len(pairs),
        "patient_count": len(patient_means),
        "lv_standard_error": stdev(patient_means) / math.sqrt(len(patient_means)),
        "pair_seconds": seconds / len(pairs),
        "volumes": volumes,
        "volume_correlation": correlation(*zip(*volumes, strict=True)) if volumes else None,
    }


def _score_displacement(pair, displacement):
    is_negative = mmkernels.jacobian_determinant(displacement[None]) < 0
    return score_pair(pair, displacement) | {
        "negative_jacobian_percent": 100 * is_negative.float().mean().item()
    }


def _summarize_direction(pair_scores):
    percent = fmean(scores["negative_jacobian_percent"] for scores in pair_scores)
    return summarize_scores(pair_scores) | {"negative_jacobian_percent": percent}


def _measure_lv_volumes(pair, forward):
    """Return the left ventricle's volume in the fixed labels and in the warped moving labels, in mL."""
    points = make_grid_points(pair.fixed.shape, "cpu") + forward
    warped_labels = interpolate_labels(torch.tensor(pair.moving_labels), points)
    voxel_ml = math.prod(pair.spacing) / 1e3
    return [voxel_ml * int((labels == LV).sum()) for labels in (pair.fixed_labels, warped_labels)]
