import json
from unittest.mock import Mock

import numpy as np
import pytest

import mmreg
from mmreg.core.errors import InputError
from mmreg.core.labels import RV
from mmreg.evaluation import evaluate, score_pair
from mmreg.io.datasets import find_patients
from mmreg.metrics import dice
from mmreg.registration.groups import register_pairs

# The arguments of `write_patient` for a stack whose two slices both miss the heart.
STACK_WITHOUT_HEART = {"shape": (2, 24, 24), "spacing": (200.0, 4.0, 4.0)}


@pytest.mark.parametrize(("dimension", "pair_count"), [(2, 14), (3, 2)])
def test_evaluate_improves_every_measure_in_both_directions(
    patients_directory, fast_options, device, dimension, pair_count
):
    fractions = []
    evaluation = evaluate(
        patients_directory, dimension=dimension, device=device, progress=fractions.append, **fast_options
    )
    record = json.loads(json.dumps(evaluation.as_dict(), allow_nan=False))
    total = record["total"]
    assert total["pairs"] == len(record["cases"]) == pair_count
    assert list(record["patients"]) == ["[bold]p2", "p1"]
    assert record["settings"]["steps"] == 6
    assert total["seconds"] > 0
    assert fractions == pytest.approx(np.arange(1, pair_count + 1) / pair_count)
    for direction in "forward", "inverse":
        before = total["before"][direction]
        after = total["after"][direction]
        assert after["dice"] > before["dice"] + 0.15
        assert after["hausdorff_mm"] < before["hausdorff_mm"]
        assert after["mse"] < before["mse"] / 2
        assert after["folded"] == 0


def test_evaluate_dice_equals_dice_of_warp_labels(patients_directory, fast_options):
    pair = find_patients(patients_directory / "p1")[0].read_pairs(2)[0]
    case = evaluate(patients_directory / "p1", device="cpu", **fast_options).cases[0]
    result = mmreg.register(pair.fixed, pair.moving, pair.spacing, device="cpu", **fast_options)
    warped_moving_labels = result.warp_labels(pair.moving_labels)
    warped_fixed_labels = result.warp_labels(pair.fixed_labels, inverse=True)
    assert case.after["forward"]["dice_rv"] == dice(warped_moving_labels == RV, pair.fixed_labels == RV)
    assert case.after["inverse"]["dice_rv"] == dice(warped_fixed_labels == RV, pair.moving_labels == RV)


def test_evaluate_passes_loss_penalty_and_settings_to_register(patients_directory, fast_options):
    keywords = {
        "loss": lambda warped, target: (warped - target).abs().flatten(1).mean(1),
        "penalty": lambda displacement: 0.01 * displacement.square().flatten(1).mean(1),
        "settings": mmreg.Settings(smoothness=11, **fast_options),
        "steps": 4,
        "device": "cpu",
    }
    evaluation = evaluate(patients_directory / "p1", dimension=3, **keywords)
    (pair,) = find_patients(patients_directory / "p1")[0].read_pairs(3)
    expected = mmreg.register(pair.fixed, pair.moving, pair.spacing, **keywords)
    assert evaluation.cases[0].after["forward"] == score_pair(pair, expected.forward)
    assert evaluation.settings["loss"] == "custom"
    assert evaluation.settings["smoothness"] == 11
    assert evaluation.settings["steps"] == 4


def test_evaluate_warms_up_once(patients_directory, fast_options, monkeypatch):
    register = Mock(wraps=register_pairs)
    monkeypatch.setattr("mmreg.evaluation.run.register_pairs", register)
    evaluation = evaluate(patients_directory, dimension=3, **fast_options)
    assert register.call_count == len(evaluation.cases) + 1


def test_evaluate_scores_stack_too_thin_for_3d_as_one_pair(tmp_path, write_patient, fast_options):
    write_patient(tmp_path / "p1", (2, 40, 44), (10.0, 4.0, 4.0))
    (case,) = evaluate(tmp_path, dimension=3, **fast_options).cases
    assert case.after["forward"]["dice_lv"] > case.before["forward"]["dice_lv"]
    assert case.after["forward"]["folds"] == 0


def test_evaluate_reports_progress_for_patient_without_pairs(tmp_path, write_patient, fast_options):
    write_patient(tmp_path / "p1", (2, 40, 44), (10.0, 4.0, 4.0))
    write_patient(tmp_path / "p2", **STACK_WITHOUT_HEART)
    fractions = []
    evaluate(tmp_path, progress=fractions.append, **fast_options)
    assert fractions == [0.25, 0.5, 1]


def test_evaluate_rejects_directory_without_pairs(tmp_path, write_patient):
    write_patient(tmp_path / "p1", **STACK_WITHOUT_HEART)
    with pytest.raises(InputError, match=r"no slice in .* has a left ventricle"):
        evaluate(tmp_path)


def test_evaluate_rejects_invalid_dimension(patients_directory):
    with pytest.raises(InputError, match="dimension must be 2 or 3"):
        evaluate(patients_directory, dimension=4)
