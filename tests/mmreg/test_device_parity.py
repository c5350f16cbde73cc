"""Each feature on a GPU against the CPU. The measurements go into the report of `make gpu-check`."""

import csv
import json
import re
import subprocess
import sys
from statistics import median

import numpy as np
import pytest
import torch

import mmreg
from mmreg.config.settings import Settings
from mmreg.diagnostics.demo import make_phantom_pair
from mmreg.evaluation import score_pair, summarize_scores
from mmreg.io.datasets import find_patients
from mmreg.phantom import Heart, Phantom
from mmreg.solver.resolve import resolve_settings
from mmreg.training.config import TrainingConfig, resolve_training_config
from mmreg.training.data import TrainingData, make_example
from mmreg.training.trainer import Trainer

MAX_FIELD_RMS = 0.05  # voxels
MAX_DICE_DIFFERENCE = 0.005
PHANTOM_GRIDS = {2: ((72, 80), (2.0, 2.0)), 3: ((8, 48, 48), (10.0, 3.0, 3.0))}
parametrize_source = pytest.mark.parametrize("source", ["phantom", "scans"])


@pytest.fixture(autouse=True)
def skip_cpu_unless_selected(device, pytestconfig):
    if device == "cpu" and not pytestconfig.getoption("--device"):
        pytest.skip("would compare the CPU with itself")


def make_phantom_pairs(dimension):
    hearts = [Heart(ejection_fraction=fraction) for fraction in (0.4, 0.6)]
    return [
        make_phantom_pair(Phantom(*PHANTOM_GRIDS[dimension], noise=0.02, heart=heart)) for heart in hearts
    ]


def find_scan_directory(request, dataset_name):
    pytest.importorskip("nibabel")
    directory = request.getfixturevalue("data_directory") / dataset_name / "validation"
    if not directory.is_dir():
        pytest.skip(f"no scans in {directory}")
    return directory


def compute_rms(difference):
    return difference.square().sum(0).mean().sqrt().item()


def register_pairs(pairs, **options):
    arguments = ([getattr(pair, name) for pair in pairs] for name in ("fixed", "moving", "spacing"))
    return [result.forward for result in mmreg.register_batch(*arguments, **options)]


@parametrize_source
@pytest.mark.parametrize(
    ("dimension", "settings"),
    [
        (2, {}),
        (3, {}),
        (2, {"method": "unet", "refine": 0}),
        (2, {"method": "unet"}),
        (2, {"method": "siren", "levels": [(4, 15, 2, 3)]}),
        (2, {"method": "siren"}),
    ],
    ids=["direct-2d", "direct-3d", "unet-one-pass", "unet-refined", "siren-15-iterations", "siren"],
)
def test_registration_matches_cpu(request, record_property, device, source, dimension, settings):
    if source == "phantom":
        pairs = make_phantom_pairs(dimension)
    else:
        patients = find_patients(find_scan_directory(request, "acdc"))[:2]
        pairs = [pair for patient in patients for pair in patient.read_pairs(dimension)[::4]]
    fields = register_pairs(pairs, device=device, **settings)
    cpu_fields = [field for pair in pairs for field in register_pairs([pair], device="cpu", **settings)]

    field_rms = median(
        compute_rms(field - cpu_field) for field, cpu_field in zip(fields, cpu_fields, strict=True)
    )
    scores = summarize_scores([*map(score_pair, pairs, fields)])
    cpu_scores = summarize_scores([*map(score_pair, pairs, cpu_fields)])
    record_property("field_rms_voxels", field_rms)
    record_property("dice", scores["dice"])
    record_property("cpu_dice", cpu_scores["dice"])
    assert scores["folded"] == 0
    assert scores["dice"] == pytest.approx(cpu_scores["dice"], abs=MAX_DICE_DIFFERENCE)
    assert scores["dice"] > summarize_scores([*map(score_pair, pairs)])["dice"] + 0.05
    # On one CPU too, the SIREN's 180 iterations amplify rounding to 0.2–0.6 voxels, at the same Dice.
    assert field_rms < MAX_FIELD_RMS or settings == {"method": "siren"}


@pytest.mark.parametrize("dimension", [2, 3])
def test_training_updates_match_cpu(monkeypatch, record_property, device, dimension):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # the CPU convolves in float32
    examples = [
        make_example(
            torch.tensor(np.stack([pair.fixed, pair.moving])),
            torch.tensor(np.stack([pair.fixed_labels, pair.moving_labels])),
            pair.spacing,
        )
        for pair in make_phantom_pairs(dimension)
    ]
    data = TrainingData(training=examples, validation=examples, structure_count=3, patient_counts=(2, 2))
    config = resolve_training_config(
        TrainingConfig(updates=12, batch=2, voxel=4.0, filters=0.5, label_weight=0.4, learning_rate=0.03),
        dimension,
    )
    registration = resolve_settings(Settings(method="unet"), dimension, read_stored=False)

    def measure_improvement(device):
        trainer = Trainer(data, dimension, config, registration, torch.device(device))
        initial_loss = trainer.compute_validation_loss()
        for _ in range(config.updates):
            trainer.run_update()
        return initial_loss - trainer.compute_validation_loss()

    actual = measure_improvement(device)
    expected = measure_improvement("cpu")
    record_property("loss_improvement", actual)
    record_property("cpu_loss_improvement", expected)
    assert actual > 1e-3
    assert actual == pytest.approx(expected, rel=0.05)


@parametrize_source
def test_tracking_matches_cpu(request, record_property, device, source):
    if source == "phantom":
        make_phantom_cine = request.getfixturevalue("make_phantom_cine")
        phantom, images = make_phantom_cine((8, 48, 48), (12.0, 3.0, 3.0), frames=6)
        arguments = {"study": images, "labels": phantom.labels(0), "frame": 0, "spacing": phantom.spacing}
    else:
        study = min(find_scan_directory(request, "sunnybrook_cine").glob("*/*_4d.nii.gz"))
        labels = max(study.parent.glob("*_gt.nii.gz"))
        frame = int(re.search(r"_frame(\d+)", labels.name)[1]) - 1  # file names count from 1
        arguments = {"study": study, "labels": labels, "frame": frame}
    actual = mmreg.track(**arguments, device=device).summary()
    expected = mmreg.track(**arguments, device="cpu").summary()
    record_property("ef_percent", actual["ef_percent"])
    record_property("cpu_ef_percent", expected["ef_percent"])
    assert actual["ef_percent"] > 5
    for key in "ef_percent", "circumferential_strain_percent":
        assert actual[key] == pytest.approx(expected[key], abs=0.5)


@parametrize_source
def test_default_batch_command_matches_cpu(request, record_property, tmp_path, device, source):
    pytest.importorskip("distributed")
    directory = (
        request.getfixturevalue("acdc_directory")
        if source == "phantom"
        else find_scan_directory(request, "acdc")
    )
    patients = find_patients(directory)[:3]
    with open(tmp_path / "cases.csv", "w", newline="") as stream:
        rows = [(patient.name, *patient.files[:2], patient.files[3]) for patient in patients]
        csv.writer(stream).writerows([("id", "fixed", "moving", "labels"), *rows])
    options = [] if device == "cuda" else ["--device", "cpu"]  # a GPU must be the default
    command = [sys.executable, "-m", "mmreg", "batch", "cases.csv", "--out", "results", *options]
    subprocess.run(command, cwd=tmp_path, check=True)

    field_rms_values = []
    for patient in patients:
        case_directory = tmp_path / "results" / patient.name
        assert json.loads((case_directory / "result.json").read_text())["device"].startswith(device)
        expected = mmreg.register(*patient.files[:2], device="cpu").forward
        field_rms_values.append(compute_rms(mmreg.load(case_directory).forward - expected))
    record_property("field_rms_voxels", median(field_rms_values))
    assert median(field_rms_values) < MAX_FIELD_RMS
