"""Correcting the `labels.nii.gz` of a result, and running `mmreg cine` again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mmreg
from mmreg.core.grid import Grid
from mmreg.io.writers import write_cine

LABELS_PATH = Path("out/labels.nii.gz")
COMMAND = f"cine cine.nii.gz --labels {LABELS_PATH} --outputs labels --out out"


@pytest.fixture
def first_output(run_command, make_phantom_cine):
    """Run the command without labels, on one slice whose end systole is frame 2. Return what it prints."""
    _, frames = make_phantom_cine((48, 48), (2.5, 2.5), 6)
    write_cine(Path("cine.nii.gz"), frames, Grid((1, 48, 48), (8.0, 2.5, 2.5)), None)
    return run_command("cine cine.nii.gz --outputs labels --out out").out


def shrink_cavity(frame, path=LABELS_PATH):
    """Edit one frame of the result's labels, and save them as floats. Return the edited frame."""
    labels = mmreg.read_cine(path)
    data = labels.data.astype(np.float32)
    row = np.flatnonzero((data[frame, 0] == 3).any(1))[0]
    data[frame, 0, row][data[frame, 0, row] == 3] = 2
    write_cine(path, data, labels.grid, None)
    return data[frame]


def test_edited_frames_are_used_and_kept_in_the_same_directory(first_output, run_command):
    assert "The labels are the model's." in first_output
    # An edit near end diastole supersedes the model's frame 0, and one of end systole adds to it.
    for frame, labeled_frames, kept_name in (5, [5], "corrected_labels"), (2, [2, 5], "corrected_labels_2"):
        expected = shrink_cavity(frame)
        content = LABELS_PATH.read_bytes()
        assert kept_name in run_command(f"{COMMAND} --overwrite").out
        summary = json.loads(Path("out/summary.json").read_text())
        assert summary["labelled_frames"] == labeled_frames
        assert summary["label_source"] == "corrected"
        assert Path(f"out/{kept_name}.nii.gz").read_bytes() == content
        np.testing.assert_array_equal(mmreg.load("out").labels[frame], expected)


@pytest.mark.usefixtures("first_output")
def test_unedited_labels_keep_their_frames_and_source(run_command):
    assert "model's" in mmreg.track("cine.nii.gz", LABELS_PATH, frame=[0, 2]).summary()["ef_caveat"]
    for source in "model", "corrected":
        expected = mmreg.load("out").summary()
        run_command(f"{COMMAND} --overwrite")
        summary = json.loads(Path("out/summary.json").read_text())
        assert (summary["label_source"], summary["labelled_frames"]) == (source, [0])
        assert summary["ef_caveat"] == expected["ef_caveat"] is not None
        shrink_cavity(0)
        run_command(f"{COMMAND} --overwrite")


@pytest.mark.usefixtures("first_output")
def test_copy_beside_the_result_is_a_correction_that_keeps_earlier_edits(run_command):
    path = Path(shutil.copy(LABELS_PATH, "out/edited.nii.gz"))
    for frame, expected_frames in (5, [5]), (0, [0, 5]):
        shrink_cavity(frame, path)
        run_command(f"cine cine.nii.gz --labels {path} --outputs labels --out out --overwrite")
        summary = json.loads(Path("out/summary.json").read_text())
        assert (summary["label_source"], summary["labelled_frames"]) == ("corrected", expected_frames)


@pytest.mark.usefixtures("first_output")
def test_emptied_frames_are_not_labelled():
    labels = mmreg.read_cine(LABELS_PATH)
    write_cine(
        LABELS_PATH, labels.data * (np.arange(6) == 2)[:, None, None, None].astype("u1"), labels.grid, None
    )
    assert mmreg.track("cine.nii.gz", LABELS_PATH).measurements.masks.labeled_frames == (2,)


@pytest.mark.usefixtures("first_output")
def test_failed_run_leaves_the_edited_file(assert_rejected, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    shrink_cavity(0)
    assert_rejected(COMMAND, "already exists")
    assert_rejected("cine cine.nii.gz --out out --overwrite", "was modified")
    monkeypatch.setattr("mmreg.cine.result.write_cine", raise_disk_full)
    assert_rejected(f"{COMMAND} --frame 0 --overwrite", "No space left")
