import os
import shutil
from functools import partial

import pytest
import torch

import mmreg
from mmreg.cli import main
from mmreg.core import device
from mmreg.core.errors import InputError
from mmreg.io.output_lock import lock_output
from mmreg.training.outputs import check_outputs, get_output_paths
from mmreg.training.trainer import Trainer


@pytest.fixture
def paths(tmp_path):
    return get_output_paths(tmp_path / "out" / "weights")


@pytest.fixture
def run_training(acdc_directory, fast_training_options, paths):
    return partial(mmreg.train, acdc_directory, paths.weights, updates=1, **fast_training_options)


def read_files(paths):
    return {path.name: path.read_bytes() for path in paths.weights.parent.iterdir()}


def test_edited_output_is_kept_with_overwrite(run_training, paths):
    run_training()
    for path, original, replacement in (paths.curve, b"\n1,", b"\n2,"), (paths.weights, b"update", b"UPDATE"):
        content = path.read_bytes()
        path.write_bytes(content.replace(original, replacement))
        expected = read_files(paths)
        with pytest.raises(FileExistsError, match="was modified") as error_info:
            run_training(overwrite=True)
        assert error_info.value.filename == str(path)
        assert read_files(paths) == expected
        path.write_bytes(content)


@pytest.mark.parametrize("name", ["weights", "curve", "checkpoint"])
def test_file_that_no_training_wrote_is_kept_with_overwrite(run_training, paths, name):
    path = getattr(paths, name)
    path.parent.mkdir()
    path.write_text("id,age\na,61\n")
    with pytest.raises(FileExistsError, match="is kept"):
        run_training(overwrite=True)
    assert read_files(paths) == {path.name: b"id,age\na,61\n"}


def test_curve_edited_during_training_is_kept(run_training, paths):
    with pytest.raises(FileExistsError, match="was modified"):
        run_training(updates=2, validate_every=1, report=lambda _: paths.curve.write_text("edited"))
    assert paths.curve.read_text() == "edited"


def test_second_training_is_refused_and_first_runs_inside_a_lock(run_training, paths):
    def start_second_training(_):
        with pytest.raises(InputError, match="another mmreg command"):
            run_training(overwrite=True)

    with lock_output(paths.weights):
        run_training(progress=start_second_training)
    assert read_files(paths).keys() == {"weights", "weights.csv"}


def test_kill_at_any_step_of_an_overwrite_leaves_replaceable_files(
    run_training, paths, tmp_path, monkeypatch
):
    run_training()
    snapshots = []
    original_replace = os.replace

    def replace_and_snapshot(*arguments):
        original_replace(*arguments)
        snapshots.append(shutil.copytree(paths.weights.parent, tmp_path / str(len(snapshots))))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_snapshot)
        run_training(overwrite=True, updates=2, validate_every=1)
    assert len(snapshots) > 6
    for snapshot in snapshots:
        check_outputs(get_output_paths(snapshot / "weights"), [], may_exist=True)


def test_full_disk_keeps_earlier_weights_if_only_the_checkpoint_fails(run_training, paths, limit_file_size):
    run_training()
    expected = read_files(paths)
    with (
        pytest.raises(OSError, match="File too large") as error_info,
        limit_file_size(len(expected["weights"]) + 999),
    ):
        run_training(overwrite=True, seed=1)
    assert error_info.value.filename == str(paths.checkpoint)
    assert read_files(paths) == expected


def test_gpu_out_of_memory_is_one_line_and_leaves_no_directory(
    make_train_arguments, paths, monkeypatch, capsys
):
    def raise_out_of_memory(*arguments, **options):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB")

    monkeypatch.setattr(device, "_is_gpu", lambda _: True)
    monkeypatch.setattr(Trainer, "run_update", raise_out_of_memory)
    with pytest.raises(SystemExit, match="1"):
        main(make_train_arguments(paths.weights))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("is out of memory for a batch of 2: lower --batch or --crop")
    assert not paths.weights.parent.exists()
