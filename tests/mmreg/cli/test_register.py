import json
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import mmreg
from mmreg import read_image
from mmreg.core.labels import LV
from mmreg.metrics import dice
from mmreg.solver.resolve import resolve_settings

REGISTER_PAIR = "register fixed.nii.gz moving.nii.gz --no-picture --out out"
SOLVER_ENTRY_POINT = (
    "mmreg.registration.groups.register_tensors"  # patched to None to assert that it is not called
)


def test_register_writes_result_directory(run_command, volume_pair):
    sitk = pytest.importorskip("SimpleITK")
    output = run_command("register fixed.nii.gz moving.nii.gz --labels labels.nii.gz --out out")
    assert "no folds" in output.out
    image_names = [f"{name}.nii.gz" for name in ("forward", "inverse", "jacobian", "labels", "warped")]
    assert {path.name for path in Path("out").iterdir()} == {*image_names, "result.json", "overview.png"}
    fixed = sitk.ReadImage("fixed.nii.gz")
    for name in image_names:
        image = sitk.ReadImage(f"out/{name}")
        assert image.IsSameImageGeometryAs(fixed, 1e-4, 1e-4)
        assert "Doe" not in image.GetMetaData("descrip")
    labels = read_image("out/labels.nii.gz").data
    assert np.unique(labels).tolist() == [0, 200, 300, 500]
    assert dice(labels == 500, volume_pair.fixed_labels == LV) > 0.85

    text = Path("out/result.json").read_text()
    assert not any(word in text for word in ("Doe", "fixed.nii", "moving.nii", "/"))
    record = json.loads(text)
    assert record["format"] == 1
    assert record["version"] == mmreg.__version__
    assert mmreg.Settings(**record["settings"]) == resolve_settings(mmreg.Settings(), 3).settings
    assert record["loss_after"] < record["loss_before"]
    jacobian = read_image("out/jacobian.nii.gz").data
    assert 0 < record["jacobian_min"] == jacobian.min() < jacobian.max() == record["jacobian_max"]
    assert 0 < record["inverse_consistency_mean_mm"] < min(0.5, record["inverse_consistency_max_mm"])
    assert record["seconds"] > 0


def test_register_passes_options_to_settings(run_command, volume_pair):
    run_command(f"{REGISTER_PAIR} --slices --loss mse --bounds 0.2 4 --steps 5 --levels 6,3,1,6/3.5,2,2,3")
    levels = [(6, 3, 1, 6), (3.5, 2, 2, 3)]
    expected = mmreg.Settings(slices=True, loss="mse", bounds=(0.2, 4), steps=5, levels=levels)
    assert mmreg.load("out").settings == resolve_settings(expected, 2).settings
    assert not Path("out/overview.png").exists()


def test_register_frames_select_pair_labels_and_mask_from_cine(run_command, volume_pair):
    run_command(
        "register cine.nii.gz --frames 2 0 --labels cine_labels.nii.gz --mask cine_labels.nii.gz --out out"
    )
    expected = mmreg.register("fixed.nii.gz", "moving.nii.gz", mask=volume_pair.fixed_labels)
    np.testing.assert_allclose(mmreg.load("out").forward, expected.forward.cpu(), atol=1e-4)
    expected_labels = expected.warp_labels(volume_pair.moving_labels)
    np.testing.assert_array_equal(read_image("out/labels.nii.gz").data, expected_labels)


def test_register_applies_spacing_to_raster_images(run_command, make_heart_pair):
    pair = make_heart_pair()
    PIL.Image.fromarray((pair.fixed * 50000).astype(np.uint16)).save("fixed.tif")
    PIL.Image.fromarray((pair.moving * 200).astype(np.uint8)).convert("RGB").save("moving.png")
    PIL.Image.fromarray(pair.moving_labels).save("labels.png")
    run_command("register fixed.tif moving.png --spacing 3 --out out --no-picture")
    run_command("apply out labels.png --labels --out labels.nii")
    labels = read_image("labels.nii")
    assert labels.grid.spacing == (3, 3)
    assert dice(labels.data == LV, pair.fixed_labels == LV) > 0.9


def test_register_replaces_result_only_with_overwrite(run_command, assert_rejected, volume_pair, monkeypatch):
    run_command(f"{REGISTER_PAIR} --labels labels.nii.gz")
    Path("out/notes.txt").touch()
    with monkeypatch.context() as patch:
        patch.setattr(SOLVER_ENTRY_POINT, None)
        assert_rejected(REGISTER_PAIR, "--overwrite")
    assert_rejected(f"{REGISTER_PAIR} --overwrite --labels out/labels.nii.gz", "is an input")
    run_command(f"{REGISTER_PAIR} --overwrite --slices")
    assert mmreg.load("out").settings.slices
    assert Path("out/notes.txt").exists()
    assert not Path("out/labels.nii.gz").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fixed.nii.gz absent.nii", "absent.nii: No such file"),
        ("fixed.nii.gz truncated.nii.gz", "truncated.nii.gz: it is truncated"),
        ("fixed.nii.gz", "give a MOVING image"),
        ("cine.nii.gz moving.nii.gz", "--frames A B"),
        ("cine.nii.gz --frames 0 3", "no frame 3"),
        ("fixed.nii.gz disjoint.nii --alignment none", "do not overlap"),
        ("fixed.nii.gz moving.nii.gz --labels disjoint.nii", "100% of labels lies outside the moving"),
        ("fixed.nii.gz moving.nii.gz --spacing 2", "spacing is for images that have none"),
        ("fixed.nii.gz moving.nii.gz --spacing wide", "--spacing must look like"),
        ("fixed.nii.gz moving.nii.gz --loss ssim", "loss must be one of"),
        ("fixed.nii.gz moving.nii.gz --loss custom", "callable"),
        ("fixed.nii.gz moving.nii.gz --activation cubic", "cubic"),
        ("fixed.nii.gz moving.nii.gz --rate 0", "rate must be a positive number"),
        ("fixed.nii.gz moving.nii.gz --levels fast", "--levels must look like"),
        ("fixed.nii.gz moving.nii.gz --device tpu", "device must be"),
    ],
)
def test_register_rejects_invalid_input_before_solving(
    assert_rejected, volume_pair, write_nifti, monkeypatch, arguments, message
):
    monkeypatch.setattr(SOLVER_ENTRY_POINT, None)
    Path("truncated.nii.gz").write_bytes(Path("moving.nii.gz").read_bytes()[:5000])
    write_nifti("disjoint.nii", volume_pair.moving_labels, np.eye(4) + 900 * np.eye(4, k=3))
    assert_rejected(f"register {arguments} --out out", message)
    assert not Path("out").exists()


def test_register_prints_similarity_and_flags(run_command, volume_pair, write_nifti, make_oblique_affine):
    output = run_command(REGISTER_PAIR)
    assert re.search(r"similarity 0\.\d\d to 0\.9\d, .* Flags: none\.", output.out)
    assert output.err == ""
    write_nifti("moving.nii.gz", -volume_pair.moving, make_oblique_affine(volume_pair.spacing))
    assert re.search(r"loss mi\+mind, .* Flags: none", run_command(f"{REGISTER_PAIR} --overwrite").out)
    output = run_command(f"{REGISTER_PAIR} --overwrite --loss mse+lncc")
    assert "Flags: poor_match" in output.out
    assert output.err.startswith("mmreg: warning: The registration has probably failed")


def test_register_shows_progress_bar_on_terminal(run_command, volume_pair, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "100%" in run_command(REGISTER_PAIR).err


def test_register_aligns_globally_and_continues_from_that_result(run_command, make_moved_pair, write_nifti):
    pair = make_moved_pair()
    write_nifti("fixed.nii.gz", pair.fixed[None], np.diag([2.0, 2, 8, 1]))
    write_nifti("moving.nii.gz", pair.moving[None], np.diag([2.0, 2, 8, 1]))
    assert "rigid alignment" in run_command(f"{REGISTER_PAIR} --alignment rigid --no-deformable").out
    first = mmreg.load("out")
    assert np.abs(first.forward[1:, 0].numpy() - pair.forward).max() < 0.1
    run_command(f"{REGISTER_PAIR}2 --initial-transform out --alignment none --no-deformable")
    np.testing.assert_allclose(mmreg.load("out2").affine, first.affine, atol=1e-9)


def test_register_takes_labels_an_incompressible_mask_and_channels(run_command, assert_rejected, volume_pair):
    guides = (
        "--fixed-labels cine_labels.nii.gz --moving-labels cine_labels.nii.gz --incompressible labels.nii.gz"
    )
    run_command(f"register cine.nii.gz --frames 2 0 {guides} --no-picture --out guided")
    expected = mmreg.register(
        "fixed.nii.gz",
        "moving.nii.gz",
        fixed_labels=volume_pair.fixed_labels,
        moving_labels=volume_pair.moving_labels,
        incompressible="labels.nii.gz",
    )
    assert (mmreg.load("guided").forward - expected.forward).abs().mean() < 0.01
    run_command("register cine.nii.gz cine.nii.gz --channel-axis 0 --no-deformable --out channels")
    assert mmreg.read_cine("channels/warped.nii.gz").data.shape == (3, *volume_pair.fixed.shape)
    assert_rejected(f"{REGISTER_PAIR} --channel-axis 0", "a file whose frames are the channels")
    assert_rejected(f"{REGISTER_PAIR} --fixed-labels labels.nii.gz", "moving_labels is missing")
