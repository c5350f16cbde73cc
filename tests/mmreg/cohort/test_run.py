import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import mmreg
from mmreg import read_image
from mmreg.models.output_head import count_output_channels
from mmreg.models.unet import Architecture, UNet
from mmreg.models.weights import LOCKED_SETTINGS, Weights, save_weights
from mmreg.phantom import Phantom
from mmreg.solver.resolve import resolve_settings

FIELDS_ONLY = "--outputs", "fields"


def get_result_mtimes():
    return {path.parent.name: path.stat().st_mtime_ns for path in Path("out").glob("*/result.json")}


@pytest.fixture
def list_recomputed_cases(run_batch):
    """A function that calls `run_batch`, and returns the sorted ids of the cases that it wrote."""

    def run_and_compare(*options, expected_status=0):
        original_mtimes = get_result_mtimes()
        run_batch(*options, expected_status=expected_status)
        return sorted(case_id for case_id, _ in get_result_mtimes().items() - original_mtimes.items())

    return run_and_compare


@pytest.fixture
def pair(make_heart_pair):
    return make_heart_pair()


@pytest.fixture
def affine(pair, make_oblique_affine):
    """The affine of the images of `write_cohort`."""
    return make_oblique_affine(pair.spacing)


def test_pair_outputs_and_summary_row_match_register(run_batch, write_cohort, write_nifti, pair, affine):
    write_cohort(1)
    write_nifti("mask.nii", (pair.fixed_labels > 0).astype(np.uint8), affine)
    Path("cases.csv").write_text(
        "id,fixed,moving,labels,mask\nc0,fixed0.nii,moving0.nii,moving_labels0.nii,mask.nii"
    )
    row = run_batch("--smoothness", "9").rows["c0"]
    expected = mmreg.register("fixed0.nii", "moving0.nii", mask="mask.nii", smoothness=9)
    expected.save("expected", labels="moving_labels0.nii")
    assert set(os.listdir("out/c0")) == {*os.listdir("expected"), "batch.json"}
    for name in "warped", "jacobian", "labels":
        actual_image = read_image(f"out/c0/{name}.nii.gz")
        expected_image = read_image(f"expected/{name}.nii.gz")
        assert actual_image.grid == expected_image.grid
        np.testing.assert_allclose(actual_image.data, expected_image.data, atol=0.01)
    assert (row["status"], row["error"], row["repairs"], row["warnings"]) == ("ok", "", "0", "")
    assert float(row["loss_after"]) == pytest.approx(expected.loss_after, rel=1e-3)


def test_cluster_results_match_register(run_batch, write_cohort, assert_fields_match_register):
    write_cohort(12)
    result = run_batch(*FIELDS_ONLY)
    assert list(result.rows) == [f"c{index}" for index in range(12)]
    assert "12/12 cases, 0 failed" in result.stderr
    assert_fields_match_register(12)


def test_killed_worker_loses_no_case(run_batch, write_cohort, assert_fields_match_register):
    write_cohort(12)
    Path("kill-a-worker").touch()
    run_batch(*FIELDS_ONLY)
    assert not Path("kill-a-worker").exists()
    assert_fields_match_register(12)


def test_options_select_outputs_and_compression(run_batch, write_cohort):
    write_cohort(1)
    run_batch("--no-picture", "--uncompressed")
    images = {f"{name}.nii" for name in ("forward", "inverse", "warped", "jacobian", "labels")}
    assert set(os.listdir("out/c0")) == {"batch.json", "result.json", *images}
    run_batch("--outputs", "labels,jacobian")
    assert set(os.listdir("out/c0")) == {"batch.json", "result.json", "labels.nii.gz", "jacobian.nii.gz"}


def test_rerun_recomputes_only_changed_cases(run_batch, write_cohort, list_recomputed_cases):
    write_cohort(5)
    first_run = run_batch(*FIELDS_ONLY)
    second_run = run_batch(*FIELDS_ONLY, "--scheduler", "unused://", local=True)
    assert "5 ok (5 skipped), 0 failed" in second_run.stdout
    assert second_run.rows == first_run.rows

    # c0 gets other bytes with the same size and modification time, and c1 the same bytes in another file.
    status = os.stat("moving0.nii")
    shutil.copyfile("moving4.nii", "moving0.nii")
    os.utime("moving0.nii", ns=(status.st_atime_ns, status.st_mtime_ns))
    shutil.copyfile("fixed1.nii", "copy.nii")
    Path("cases.csv").write_text(Path("cases.csv").read_text().replace("fixed1.nii", "copy.nii"))
    Path("out/c2/inverse.nii.gz").unlink()
    Path("out/c3/result.json").write_bytes(b"")
    assert list_recomputed_cases(*FIELDS_ONLY) == ["c0", "c2", "c3"]
    assert "5 skipped" in run_batch(*FIELDS_ONLY).stdout
    assert len(list_recomputed_cases(*FIELDS_ONLY, "--smoothness", "9")) == 5


def test_invalid_cases_fail_separately_and_are_retried(
    run_batch, write_cohort, list_recomputed_cases, write_nifti, pair, affine
):
    invalid_cases = {
        "missing": ("absent.nii,moving0.nii", "absent.nii: No such file"),
        "truncated": ("truncated.nii,moving0.nii", "truncated.nii: it is truncated"),
        "blank": ("fixed0.nii,nan.nii", "moving has no finite voxel"),
        "pipe": ("pipe.nii,moving0.nii", "neither a regular file nor a directory"),
        "labels": ("fixed0.nii,moving0.nii,distant.nii", "lies outside the moving image"),
    }
    rows = []
    for case_id, (cells, _) in invalid_cases.items():
        rows += [f"{case_id},{cells}", f"after-{case_id},fixed0.nii,moving0.nii"]
    write_cohort(1, *rows)
    Path("truncated.nii").write_bytes(Path("fixed0.nii").read_bytes()[:1000])
    write_nifti("nan.nii", np.full_like(pair.fixed, np.nan), affine)
    write_nifti("distant.nii", pair.moving_labels, affine + np.outer([1, 1, 0, 0], [0, 0, 0, 900]))
    os.mkfifo("pipe.nii")
    result = run_batch("--outputs", "labels", expected_status=1)
    assert "6 ok (0 skipped), 5 failed" in result.stdout
    for case_id, (_, cause) in invalid_cases.items():
        assert result.rows[case_id]["status"] == "failed"
        assert cause in result.rows[case_id]["error"]
        assert f"{case_id} failed: " in result.stderr
        assert not Path("out", case_id).exists()
    shutil.copyfile("fixed0.nii", "absent.nii")
    assert list_recomputed_cases("--outputs", "labels", expected_status=1) == ["missing"]


def test_result_is_kept_while_its_input_is_missing(run_batch, write_cohort, list_recomputed_cases):
    write_cohort(1)
    run_batch(*FIELDS_ONLY)
    os.rename("fixed0.nii", "moved.nii")
    assert list_recomputed_cases(*FIELDS_ONLY, expected_status=1) == []
    os.rename("moved.nii", "fixed0.nii")
    assert list_recomputed_cases(*FIELDS_ONLY) == []


def test_output_used_as_input_is_never_replaced(run_batch, write_cohort):
    write_cohort(1)
    run_batch("--outputs", "warped")
    Path("cases.csv").write_text("id,fixed,moving\nc0,fixed0.nii,out/c0/warped.nii.gz")
    assert "is an input" in run_batch(*FIELDS_ONLY, expected_status=1).rows["c0"]["error"]
    assert Path("out/c0/warped.nii.gz").exists()


def test_full_disk_ends_the_run_and_rerun_completes_it(run_batch, write_cohort, assert_fields_match_register):
    write_cohort(12)
    Path("disk-is-full").touch()
    result = run_batch(*FIELDS_ONLY, expected_status=1)
    assert result.stderr.splitlines()[-1].endswith("out: No space left on device")
    assert any(row["error"].startswith("not finished") for row in result.rows.values())
    Path("disk-is-full").unlink()
    run_batch(*FIELDS_ONLY)
    assert_fields_match_register(12)


def test_warning_is_in_its_case_row_with_the_path_redacted(
    run_batch, write_cohort, write_nifti, make_oblique_affine, pair, affine
):
    write_cohort(1, "=warned,Smith.nii,moving0.nii", "warned,.//Smith.nii,moving0.nii")
    write_nifti("Smith.nii", pair.fixed, affine, make_oblique_affine(pair.spacing, (0, 0, 0)))
    rows = run_batch(*FIELDS_ONLY).rows
    assert rows["c0"]["warnings"] == ""
    for case_id in "'=warned", "warned":
        assert rows[case_id]["warnings"].startswith("fixed: its sform and qform disagree")
    for path in Path("out/warned").glob("*.json"):
        assert "Smith" not in json.dumps(json.loads(path.read_text()))


def test_all_manifest_errors_are_reported_before_any_work(run_batch, write_cohort):
    write_cohort(2, "c0,a.nii,b.nii", "../up,a.nii,")
    lines = run_batch(local=True, expected_status=1).stderr.splitlines()
    assert lines[0] == "mmreg: error: cases.csv has 3 errors"
    assert [line.split(": ")[2] for line in lines[1:]] == ["line 4", "line 5", "line 5"]
    assert not Path("out").exists()


def test_user_summary_file_is_not_replaced(run_batch, write_cohort):
    write_cohort(1)
    Path("out").mkdir()
    Path("out/summary.csv").write_text("id,age\nc0,61\n")
    assert "summary.csv was not written by mmreg batch" in run_batch(local=True, expected_status=1).stderr
    assert Path("out/summary.csv").read_text() == "id,age\nc0,61\n"


def test_unavailable_device_is_reported_once(run_batch, write_cohort):
    write_cohort(2)
    assert run_batch("--device", "cuda:99", expected_status=1).stderr.count("cuda:99 is not available") == 1
    assert not Path("out").exists()


def test_changed_weights_invalidate_results(
    run_batch, write_cohort, list_recomputed_cases, assert_fields_match_register
):
    def write_weights(refine):
        user_settings = mmreg.Settings(method="unet", refine=refine)
        settings = resolve_settings(user_settings, 2, read_stored=False).settings
        channel_count = count_output_channels(2, settings.output)
        network = UNet(Architecture((3.0, 3.0), ((4,), (4,)), ((4,),), 1, channel_count))
        stored_settings = {name: getattr(settings, name) for name in (*LOCKED_SETTINGS, "refine")}
        save_weights(Path("net.safetensors"), Weights(network, stored_settings, {}))

    write_cohort(2)
    options = *FIELDS_ONLY, "--method", "unet", "--weights", "net.safetensors"
    assert run_batch(*options, expected_status=1).stderr.count("net.safetensors are not a file") == 1
    write_weights(refine=10)
    run_batch(*options)
    assert list_recomputed_cases(*options) == []
    write_weights(refine=12)
    assert list_recomputed_cases(*options) == ["c0", "c1"]
    assert_fields_match_register(2, method="unet", weights="net.safetensors")


@pytest.mark.usefixtures("write_cohort")
def test_cine_outputs_and_summary_row_match_track(run_batch, write_nifti, make_oblique_affine):
    phantom = Phantom((5, 40, 44), (18.0, 4.0, 4.0), noise=0.02)
    cine_affine = make_oblique_affine(phantom.spacing)
    write_nifti("cine.nii", np.stack([phantom.image(frame) for frame in (13, 0, 4, 7)]), cine_affine)
    write_nifti("ed.nii", phantom.labels(0), cine_affine)
    Path("cases.csv").write_text(
        "id,study,labels,frame\nunlabelled,cine.nii\nlabelled,cine.nii,ed.nii,1.0\none_frame,ed.nii\n"
    )
    options = "--structures", "lv=3,myocardium=2", "--smoothness", "9"
    rows = run_batch(*options, expected_status=1).rows
    expected = mmreg.track("cine.nii", "ed.nii", frame=1, structures={"lv": 3, "myocardium": 2}, smoothness=9)
    expected.save("expected")
    assert set(os.listdir("out/labelled")) == {*os.listdir("expected"), "batch.json"}
    assert float(rows["labelled"]["ef_percent"]) == pytest.approx(expected.summary()["ef_percent"], abs=0.05)
    assert rows["labelled"]["flags"] == expected.summary()["flags"]
    assert [rows[name]["label_source"] for name in ("unlabelled", "labelled")] == ["model", "user"]
    assert rows["unlabelled"]["reference_frame"] == "1"
    assert "a cine has 2 to" in rows["one_frame"]["error"]

    Path("cases.csv").write_text(
        "id,study,labels,frame\nunlabelled,cine.nii,,2\nlabelled,cine.nii,ed.nii,1\n"
    )
    second_run = run_batch(*options)
    assert "2 ok (1 skipped)" in second_run.stdout
    assert second_run.rows["unlabelled"]["reference_frame"] == "2"
    rows = run_batch(*options, "--labels", "none").rows
    assert [rows[name]["label_source"] for name in ("unlabelled", "labelled")] == ["", "user"]
    stderr = run_batch("--method", "unet", expected_status=1).stderr
    assert "--method does not apply to a manifest of cines" in stderr


@pytest.mark.usefixtures("write_cohort")
def test_series_are_corrected_and_resumed(run_batch, write_nifti, make_heart_pair):
    image = make_heart_pair().fixed
    write_nifti("t1.nii", np.stack([np.roll(image, 2, 1), 1 - image])[:, None], np.diag([3, 3, 8, 1]))
    write_nifti("single.nii", image, np.diag([3, 3, 8, 1]))
    Path("cases.csv").write_text(
        "id,series,reference_frame\nmean,t1.nii\nsecond,t1.nii,1\nsingle,single.nii\n"
    )
    options = "--no-deformable", "--no-picture"
    rows = run_batch(*options, expected_status=1).rows
    displacements = [float(rows[name]["displacement_max_mm"]) for name in ("mean", "second")]
    assert displacements == pytest.approx([3, 6], abs=0.2)
    assert "a series has 2 to" in rows["single"]["error"]
    assert np.abs(mmreg.load("out/second").corrected[0, 0] - image)[:, :-3].mean() < 0.01
    assert "2 ok (2 skipped)" in run_batch(*options, expected_status=1).stdout
    assert (
        "--loss does not apply to a manifest of series"
        in run_batch("--loss", "mse", expected_status=1).stderr
    )


def test_summary_has_flags_and_notes_of_blank_headers(run_batch, write_cohort, write_nifti, make_heart_pair):
    write_cohort(1, "failed,fixed0.nii,noise.nii", "blank,fixed0.nii,moving0.nii,blank.nii")
    write_nifti("noise.nii", np.random.default_rng(0).random(make_heart_pair().moving.shape), np.eye(4))
    write_nifti("blank.nii", make_heart_pair().moving_labels, np.eye(4))
    run = run_batch("--outputs", "labels")
    assert "1 flagged" in run.stdout
    assert [bool(row["flags"]) for row in run.rows.values()] == [False, True, False]
    assert float(run.rows["failed"]["similarity_after"]) < 0.8 < float(run.rows["c0"]["similarity_after"])
    assert "header of labels is blank" in run.rows["blank"]["warnings"]
    assert Path("out/blank/labels.nii.gz").read_bytes() == Path("out/c0/labels.nii.gz").read_bytes()


@pytest.mark.parametrize(
    ("manifest", "record_name", "key"),
    [
        ("id,fixed,moving\na,0.nii,1.nii", "result.json", "fixed_grid"),
        ("id,study\na,cine.nii", "summary.json", "grid"),
    ],
)
@pytest.mark.usefixtures("write_cohort")
def test_spacing_applies_to_blank_headers(
    run_batch, write_nifti, make_heart_pair, manifest, record_name, key
):
    frames = np.stack([make_heart_pair().fixed, make_heart_pair().moving])[:, None]
    for name, data in {"0.nii": frames[0], "1.nii": frames[1], "cine.nii": frames}.items():
        write_nifti(name, data, np.eye(4))
    Path("cases.csv").write_text(manifest)
    run_batch("--spacing", "8,3,3", "--outputs", "fields")
    assert json.loads(Path("out/a", record_name).read_text())[key]["spacing"] == [8, 3, 3]


def test_edited_labels_fail_their_case_and_are_kept(run_batch, write_cohort, edit_in_place):
    write_cohort(2)
    run_batch("--outputs", "labels", "--uncompressed")
    labels_path = Path("out/c0/labels.nii")
    edit_in_place(labels_path, b"\x03\x03", b"\x02\x02")
    expected = labels_path.read_bytes()
    rows = run_batch("--outputs", "labels,jacobian", "--uncompressed", expected_status=1).rows
    assert "c0/labels.nii: was modified" in rows["c0"]["error"]
    assert rows["c1"]["status"] == "ok"
    assert labels_path.read_bytes() == expected


def test_flagged_cases_are_counted_among_cases_without_the_column(run_batch, write_cohort):
    write_cohort(2)
    run_batch(*FIELDS_ONLY)
    Path("out/summary.csv").unlink()
    for case_id, measures in {"c0": {}, "c1": {"flags": "first second"}}.items():
        path = Path("out", case_id, "batch.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"measures": measures | {"warnings": ""}}))
    result = run_batch(*FIELDS_ONLY)
    assert "1 flagged for review" in result.stdout
    assert [row["flags"] for row in result.rows.values()] == ["", "first second"]


def test_refused_run_and_full_disk_keep_the_earlier_summary(run_batch, write_cohort, limit_file_size):
    write_cohort(1)
    expected = run_batch(*FIELDS_ONLY).rows
    assert run_batch("--device", "cuda:99", expected_status=1).rows == expected
    with limit_file_size(20):
        result = run_batch(*FIELDS_ONLY, expected_status=1)
    assert result.stderr == "mmreg: error: out/summary.csv: File too large\n"
    assert result.rows == expected


def test_guides_come_from_columns_and_options(run_batch, write_nifti, pair, affine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = {
        "fixed": np.stack([pair.fixed, -pair.fixed])[:, None],
        "moving": np.stack([pair.moving, -pair.moving])[:, None],
        "fixed_labels": pair.fixed_labels,
        "moving_labels": pair.moving_labels,
        "incompressible": (pair.fixed_labels == 2).astype(np.uint8),
    }
    paths = {name: f"{name}.nii" for name in arrays}
    for name, array in arrays.items():
        write_nifti(paths[name], array, affine)
    columns = list(paths)[:-1]
    Path("cases.csv").write_text(f"id,{','.join(columns)}\na,{','.join(map(paths.get, columns))}\n")
    run_batch(*FIELDS_ONLY, "--incompressible", "incompressible.nii", "--channel-axis", "0")
    expected = mmreg.register(**paths, channel_axis=0)
    assert (mmreg.load("out/a").forward - expected.forward).abs().mean() < 0.01
