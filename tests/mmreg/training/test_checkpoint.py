import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import mmreg
from mmreg.cli import main
from mmreg.core.errors import InputError
from mmreg.models.tensor_file import read_tensors, write_tensors
from mmreg.models.weights import load_weights
from mmreg.training.checkpoint import CHECKPOINT_FORMAT
from mmreg.training.data import load_data
from mmreg.training.outputs import get_output_paths

KILLED_TRAINING_SCRIPT = """
import os, signal, sys
import torch
from mmreg.cli import main
from mmreg.training.trainer import Trainer

sample_batch = Trainer.sample_batch

def kill_at_update_15(trainer, update, rank):
    if update == 15:
        os.kill(os.getpid(), signal.SIGKILL)
    return sample_batch(trainer, update, rank)

Trainer.sample_batch = kill_at_update_15
torch.set_num_threads(int(sys.argv[1]))
main(sys.argv[2:])
"""


@pytest.fixture
def run_training(acdc_directory, fast_training_options, tmp_path):
    """A function that trains `tmp_path / "weights"` for 4 updates, with a checkpoint after 2."""
    options = fast_training_options | {"updates": 4, "validate_every": 2}
    return partial(mmreg.train, acdc_directory, tmp_path / "weights", **options)


@pytest.fixture
def checkpoint_path(tmp_path):
    return get_output_paths(tmp_path / "weights").checkpoint


def interrupt_at_first_checkpoint(run_training, **options):
    def raise_interrupt(record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_training(report=raise_interrupt, **options)


def delete_option(checkpoint_path, group, name):
    """Rewrite a checkpoint as a version without the option `name` would have written it."""
    state, header = read_tensors(checkpoint_path, CHECKPOINT_FORMAT)
    del header["run"][group][name]
    write_tensors(checkpoint_path, CHECKPOINT_FORMAT, state, header)


def test_killed_run_resumes_to_weights_of_uninterrupted_run(
    make_train_arguments, assert_same_weights, tmp_path, capsys
):
    make_arguments = partial(make_train_arguments, updates=30, validate_every=10)
    command = [sys.executable, "-P", "-c", KILLED_TRAINING_SCRIPT, str(torch.get_num_threads())]
    process = subprocess.run([*command, *make_arguments(tmp_path / "resumed")])
    assert process.returncode == -signal.SIGKILL
    for name, first_output in {"resumed": "update 20:", "uninterrupted": "update 10:"}.items():
        with pytest.raises(SystemExit, match="0"):
            main(make_arguments(tmp_path / name))
        assert capsys.readouterr().out.startswith(first_output)
    assert load_weights(tmp_path / "resumed").training["update"] > 10
    assert_same_weights(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_mismatched_or_damaged_checkpoint_is_rejected_unless_overwritten(run_training, checkpoint_path):
    interrupt_at_first_checkpoint(run_training)
    with pytest.raises(InputError, match="differs in its recipe"):
        run_training(label_weight=0.2)
    checkpoint_path.write_bytes(b"broken")
    with pytest.raises(InputError, match=r"damaged.*--overwrite"):
        run_training()
    assert len(run_training(overwrite=True)) == 2


@pytest.mark.parametrize("preset", [None, "thesis"])
@pytest.mark.parametrize(
    ("group", "name", "other_value"),
    [("settings", "bounds", (0.1, 3.0)), ("settings", "limit", 5.0), ("recipe", "roughness_weight", 0.1)],
)
def test_checkpoint_without_option_resumes_only_at_its_default(
    run_training, checkpoint_path, preset, group, name, other_value
):
    run_training = partial(run_training, preset=preset, activation="sigmoid")
    interrupt_at_first_checkpoint(run_training)
    delete_option(checkpoint_path, group, name)
    with pytest.raises(InputError, match=f"differs in its {group};"):
        run_training(**{name: other_value})
    new_records = []
    run_training(report=new_records.append)
    assert [record.update for record in new_records] == [4]


def test_checkpoint_with_unknown_option_is_rejected(run_training, checkpoint_path):
    interrupt_at_first_checkpoint(run_training)
    state, header = read_tensors(checkpoint_path, CHECKPOINT_FORMAT)
    header["run"]["settings"]["added_in_later_version"] = 1
    write_tensors(checkpoint_path, CHECKPOINT_FORMAT, state, header)
    with pytest.raises(InputError, match="differs in its settings;"):
        run_training()


def test_checkpoint_without_artifact_detection_resumes_with_its_normalisation(
    make_heart_pair, write_nifti, fast_training_options, tmp_path, checkpoint_path, monkeypatch
):
    """Version 0.1.0 took padding for data, and recorded no such option."""
    for name in "fixed", "moving":
        padded = np.pad(getattr(make_heart_pair(), name), 12, constant_values=-3)
        write_nifti(f"{name}.nii", padded, np.diag([3, 3, 3, 1]))
    table = tmp_path / "pairs.csv"
    table.write_text("patient,fixed,moving\na,fixed.nii,moving.nii\nb,moving.nii,fixed.nii\n")
    run_training = partial(mmreg.train, table, **fast_training_options, updates=4, validate_every=2)
    with monkeypatch.context() as patch:
        patch.setattr("mmreg.training.run.load_data", lambda *arguments: load_data(*arguments[:3], False))
        expected = run_training(tmp_path / "uninterrupted")[-1].validation_loss
        interrupt_at_first_checkpoint(partial(run_training, tmp_path / "weights"))
    state, header = read_tensors(checkpoint_path, CHECKPOINT_FORMAT)
    del header["run"]["detect_artifacts"]
    write_tensors(checkpoint_path, CHECKPOINT_FORMAT, state, header)
    assert run_training(tmp_path / "weights")[-1].validation_loss == expected
    assert run_training(tmp_path / "new")[-1].validation_loss != expected
