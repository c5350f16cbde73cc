import csv

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import mmreg
from mmreg.cli import main
from mmreg.core.errors import InputError
from mmreg.models.weights import load_weights
from mmreg.training.outputs import get_output_paths
from mmreg.training.trainer import Trainer


@pytest.mark.parametrize(("dimension", "label_weight"), [(2, 0.0), (2, 0.2), (3, 0.2)])
def test_trained_network_registers_unseen_heart(
    acdc_directory, make_heart_pair, fast_training_options, tmp_path, dimension, label_weight
):
    weights_path = tmp_path / "weights.safetensors"
    # Without augmentation a network learns the heart's position in the patch, so a patch is the whole image.
    options = fast_training_options | {"updates": 80, "augmentation": "none", "crop": 155.0}
    mmreg.train(acdc_directory, weights_path, dimension=dimension, label_weight=label_weight, **options)
    pair = make_heart_pair() if dimension == 2 else make_heart_pair((5, 40, 36), (20.0, 4.0, 4.5))
    result = mmreg.register(
        pair.fixed, pair.moving, pair.spacing, method="unet", weights=weights_path, refine=0
    )
    mismatches_before = (pair.moving_labels != pair.fixed_labels).sum()
    mismatches_after = (result.warp_labels(pair.moving_labels) != pair.fixed_labels).sum()
    assert mismatches_after < 0.8 * mismatches_before
    assert result.settings.weights == weights_path.name


def test_weights_file_holds_update_with_lowest_validation_loss(
    acdc_directory, fast_training_options, tmp_path, monkeypatch
):
    validation_losses = iter([0.3, 0.1, 0.2])
    monkeypatch.setattr(Trainer, "compute_validation_loss", lambda _: next(validation_losses))
    paths = get_output_paths(tmp_path / "weights")
    mmreg.train(acdc_directory, paths.weights, updates=5, validate_every=2, **fast_training_options)
    assert load_weights(paths.weights).training["update"] == 4
    assert load_weights(paths.weights).training["data"]["patients"] == [2, 1]
    with open(paths.curve) as stream:
        rows = [(row["update"], row["validation_loss"]) for row in csv.DictReader(stream)]
    assert rows == [("2", "0.3"), ("4", "0.1"), ("5", "0.2")]
    assert sorted(tmp_path.iterdir()) == [paths.weights, paths.curve]


def test_existing_weights_are_not_replaced_without_overwrite(acdc_directory, fast_training_options, tmp_path):
    (tmp_path / "weights").write_text("existing")
    with pytest.raises(InputError, match="--overwrite"):
        mmreg.train(acdc_directory, tmp_path / "weights", updates=1, **fast_training_options)
    assert (tmp_path / "weights").read_text() == "existing"


def test_curve_file_never_replaces_input_table(fast_training_options, tmp_path):
    (tmp_path / "pairs.csv").write_text("fixed,moving\n")
    with pytest.raises(InputError, match="is an input"):
        mmreg.train(tmp_path / "pairs.csv", tmp_path / "pairs", overwrite=True, **fast_training_options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_wieght": 0.4}, "'label_wieght'; did you mean 'label_weight'"),
        ({"smoothnes": 3.0}, "'smoothnes'; did you mean 'smoothness'"),
        ({"loss": torch.dist}, "a weights file cannot record a callable"),
        ({"loss": "custom"}, "a weights file cannot record a callable"),
        ({"weights": "initial.safetensors"}, "starts from random weights"),
        ({"method": "siren"}, "only the U-Net is trained"),
        ({"seed": 2**64}, "seed must be at most"),
        ({"dimension": 4}, "dimension must be 2 or 3, not 4"),
    ],
)
def test_invalid_keyword_is_rejected_before_data_is_read(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        mmreg.train(tmp_path / "absent", tmp_path / "weights", device="cpu", **options)


def test_nan_batch_stops_training_and_keeps_best_weights(make_train_arguments, tmp_path, monkeypatch, capsys):
    sample_batch = Trainer.sample_batch

    def sample_nan_at_update_3(trainer, update, rank):
        batch = sample_batch(trainer, update, rank)
        if update == 3:
            batch.images.fill_(torch.nan)
        return batch

    monkeypatch.setattr(Trainer, "sample_batch", sample_nan_at_update_3)
    weights_path = tmp_path / "weights"
    with pytest.raises(SystemExit, match="1"):
        main(make_train_arguments(weights_path, updates=6, validate_every=2))
    (line,) = capsys.readouterr().err.splitlines()
    assert f"not finite at update 3; the best weights so far are in {weights_path}" in line
    assert load_weights(weights_path).training["update"] == 2


@pytest.mark.parametrize(("preset", "dimension", "loss"), [("thesis", 2, "mse"), ("paper", 3, "ncc")])
def test_registration_inherits_preset_from_weights(
    acdc_directory, make_heart_pair, fast_training_options, tmp_path, preset, dimension, loss
):
    rng_state = torch.get_rng_state()
    weights_path = tmp_path / "weights"
    mmreg.train(
        acdc_directory, weights_path, dimension=dimension, preset=preset, updates=2, **fast_training_options
    )
    pair = make_heart_pair() if dimension == 2 else make_heart_pair((6, 40, 36), (18.0, 4.0, 4.5))
    result = mmreg.register(pair.fixed, pair.moving, pair.spacing, method="unet", weights=weights_path)
    expected = {"preset": preset, "boundary": "dirichlet", "activation": "cubic", "loss": loss, "refine": 0}
    assert {name: getattr(result.settings, name) for name in expected} == expected
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_default_device_and_type_do_not_change_the_weights(
    acdc_directory, fast_training_options, tmp_path, change_default
):
    options = fast_training_options | {"updates": 2, "label_weight": 0.4}
    mmreg.train(acdc_directory, tmp_path / "expected.safetensors", **options)
    change_default()
    defaults = torch.get_default_device(), torch.get_default_dtype()
    mmreg.train(acdc_directory, tmp_path / "actual.safetensors", **options)
    assert (torch.get_default_device(), torch.get_default_dtype()) == defaults
    actual, expected = (load_file(tmp_path / f"{name}.safetensors") for name in ("actual", "expected"))
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [("filters", 1e3), ("phantoms", 10**9), ("batch", 10**9), ("crop", 1e6), ("voxel", 1e-300)],
)
def test_train_rejects_oversized_options(acdc_directory, tmp_path, name, value):
    output_path = tmp_path / "output" / "weights.safetensors"
    with pytest.raises(mmreg.InputError, match=f"{name}.*(at most|over the limit)"):
        mmreg.train(acdc_directory, output_path, **{name: value})
    assert not output_path.parent.exists()
