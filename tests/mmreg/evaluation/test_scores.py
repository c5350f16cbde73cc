import numpy as np
import pytest
from scipy import ndimage

from mmreg.core.errors import InputError
from mmreg.core.labels import LV, MYOCARDIUM, RV
from mmreg.evaluation import score_pair, summarize_scores
from mmreg.io.datasets import LabeledPair, find_patients
from mmreg.metrics import dice


def make_square_pair(shift):
    """Return a pair whose left ventricle of 10 × 10 pixels is shifted by `shift` pixels along x."""
    fixed = np.zeros((20, 30), np.uint8)
    fixed[5:15, 5:15] = LV
    moving = np.roll(fixed, shift, 1)
    return LabeledPair(50 * fixed, 50 * moving, fixed, moving, (1.0, 2.0), "squares")


def test_score_pair_matches_closed_form_for_shifted_square():
    pair = make_square_pair(4)
    field = np.zeros((2, 20, 30))
    field[1] = 4
    common = {"dice_myocardium": None, "dice_rv": None, "folds": 0}
    expected_before = {"dice_lv": 0.6, "hausdorff_px": 4, "hausdorff_mm": 8, "mse": 80 / 600, **common}
    expected_after = {"dice_lv": 1, "hausdorff_px": 0, "hausdorff_mm": 0, "mse": 0, **common}
    assert score_pair(pair) == score_pair(pair, 0 * field) == pytest.approx(expected_before)
    assert score_pair(pair, field) == score_pair(pair.swap_images(), -field) == expected_after


def test_score_pair_warps_labels_by_interpolating_each_mask():
    rng = np.random.default_rng(0)
    fixed, moving = rng.integers(0, 4, (2, 6, 10, 12), dtype=np.uint8)
    field = rng.normal(size=(3, 6, 10, 12))
    points = np.indices(fixed.shape) + field
    masks = [
        ndimage.map_coordinates(1.0 * (moving == label), points, order=1, mode="nearest")
        for label in range(4)
    ]
    scores = score_pair(LabeledPair(fixed, moving, fixed, moving, (1, 1, 1), "noise"), field)
    for name, label in {"lv": LV, "myocardium": MYOCARDIUM, "rv": RV}.items():
        assert scores[f"dice_{name}"] == dice(fixed == label, np.argmax(masks, 0) == label)


def test_score_pair_rejects_displacement_of_wrong_shape():
    with pytest.raises(InputError, match=r"shape \(2, 20, 30\), not \(20, 30, 2\)"):
        score_pair(make_square_pair(0), np.zeros((20, 30, 2)))


def test_summarize_scores_skips_absent_structures_and_counts_folds_and_lost_ventricles():
    rv_in_both = make_square_pair(0)
    rv_in_both.fixed_labels[:2] = RV
    rv_in_both.moving_labels[:6, :4] = RV
    rv_in_fixed_only = make_square_pair(4)
    rv_in_fixed_only.fixed_labels[:2] = RV
    folded_field = np.zeros((2, 20, 30))
    folded_field[1, 18, 25] = 1.5
    out_of_bounds_field = np.full((2, 20, 30), 99.0)
    summary = summarize_scores(
        [
            score_pair(rv_in_both, folded_field),
            score_pair(rv_in_fixed_only),
            score_pair(make_square_pair(0), out_of_bounds_field),
        ]
    )
    dice_lv = (1 + 0.6 + 0) / 3
    dice_rv = 2 * 8 / (60 + 24)
    expected = {
        "dice": (dice_lv + dice_rv) / 2,
        "dice_lv": dice_lv,
        "dice_rv": dice_rv,
        "dice_myocardium": None,
        "hausdorff_px": 2,
        "reliability": 1 / 3,
        "folded": 1 / 3,
        "lv_lost": 1,
    }
    assert {name: summary[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("dataset", "dimension", "pair_count", "expected_dice"),
    [("acdc", 2, 175, 0.636), ("sunnybrook", 2, 135, 0.712), ("acdc", 3, 20, 0.603)],
)
def test_validation_sets_have_known_pair_count_and_unregistered_dice(
    data_directory, dataset, dimension, pair_count, expected_dice
):
    pytest.importorskip("nibabel", reason="NIfTI files need nibabel")
    patients = find_patients(data_directory / dataset / "validation")
    scores = [score_pair(pair) for patient in patients for pair in patient.read_pairs(dimension)]
    assert len(scores) == pair_count
    assert summarize_scores(scores)["dice"] == pytest.approx(expected_dice, abs=5e-4)
