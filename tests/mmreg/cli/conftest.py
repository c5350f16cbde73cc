"""Runs the command line in this process, on phantom files in a temporary working directory."""

import numpy as np
import pytest

from mmreg import cli


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """A function that runs a command line in `tmp_path`, asserts its exit status and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_command(command_line, expected_status=0):
        with pytest.raises(SystemExit) as exit_info:
            cli.main(command_line.split())
        output = capsys.readouterr()
        assert exit_info.value.code == expected_status, output.err
        return output

    return run_command


@pytest.fixture
def assert_rejected(run_command, tmp_path):
    """A function that asserts status 1, a one-line error that contains `message`, and no modified file."""

    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    def assert_rejected(command_line, message):
        modification_times = get_modification_times()
        (line,) = run_command(command_line, expected_status=1).err.splitlines()
        assert line.startswith("mmreg: error: ")
        assert message in line
        assert get_modification_times() == modification_times

    return assert_rejected


@pytest.fixture
def volume_pair(make_heart_pair, write_nifti, make_oblique_affine):
    """A 3D pair. Its images, its labels and a cine of three frames are written to `tmp_path`."""
    pair = make_heart_pair((6, 40, 44), (12.0, 3.0, 3.5))
    arrays = {
        "fixed": pair.fixed,
        "moving": pair.moving,
        "labels": np.float32([0, 200, 300, 500])[pair.moving_labels],
        "cine": np.stack([pair.moving, 0 * pair.fixed, pair.fixed]),
        "cine_labels": np.stack([pair.moving_labels, 0 * pair.fixed_labels, pair.fixed_labels]),
    }
    for name, array in arrays.items():
        write_nifti(f"{name}.nii.gz", array, make_oblique_affine(pair.spacing), descrip="Doe^Jane")
    return pair
