"""The command line, on a DICOM cine."""

import csv
import gzip
import json
import re

import numpy as np
import pytest

import mmreg
from mmreg.cli import main

nibabel = pytest.importorskip("nibabel")

NIFTI_HEADER_BYTES = 352


@pytest.fixture
def run_main(capsys):
    """A function that runs `mmreg` and returns its exit status and its output on both streams."""

    def call_main(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, "".join(capsys.readouterr())

    return call_main


@pytest.fixture
def dicom_directory(make_phantom_cine, scanner):
    """A study with a short-axis slice of 5 frames as series 5, and a localiser as series 1."""
    _, frames = make_phantom_cine()
    frames = 1000 * frames[::2, None]
    cine = scanner.make_series(frames, pixel_spacing=(2, 2))
    localizer = scanner.make_series(frames[:1], 1, axes=scanner.LONG_AXIS)
    return scanner.save(cine + localizer)


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def read_without_pixels(path):
    content = path.read_bytes()
    if path.suffix == ".gz":
        content = gzip.decompress(content)[:NIFTI_HEADER_BYTES]
    return re.sub(rb"base64,[^\"]*", b"", content)


def test_cine_list_prints_table_of_series(run_main, dicom_directory):
    _, output = run_main("cine", dicom_directory, "--list")
    assert re.search(r"^5 +1 +5 +64 × 64 +Jane's cine +default$", output, re.MULTILINE)


def test_cine_measures_labels_of_its_nifti_export_and_writes_no_patient_data(
    run_main, dicom_directory, scanner, make_phantom_cine, tmp_path
):
    phantom, _ = make_phantom_cine()
    status, _ = run_main("cine", dicom_directory, "--labels", "none", "--out", tmp_path / "unlabeled")
    assert status == 0
    cine = nibabel.load(tmp_path / "unlabeled/cine.nii.gz")
    assert cine.header.get_zooms() == pytest.approx((2, 2, 8, 0.14))
    label_path = dicom_directory / "Doe.nii.gz"
    nibabel.save(nibabel.Nifti1Image(phantom.labels(4).T[..., None], cine.affine), label_path)

    output_directory = tmp_path / "labeled"
    status, output = run_main(
        "cine", dicom_directory, "--labels", label_path, "--frame", 2, "--out", output_directory
    )
    summary = json.loads((output_directory / "summary.json").read_text())
    assert (status, summary["format"], summary["ed_frame"], summary["es_frame"]) == (0, 1, 0, 2)
    assert f"tracked ejection fraction {summary['ef_percent']:.1f}%" in output
    assert nibabel.load(output_directory / "labels.nii.gz").shape == cine.shape == (64, 64, 1, 5)
    volumes = read_rows(output_directory / "volumes.csv")
    assert [float(volumes[frame]["lv_ml"]) for frame in (0, 2)] == [summary["edv_ml"], summary["esv_ml"]]
    strain = read_rows(output_directory / "strain.csv")
    assert float(strain[2]["radial_percent"]) == summary["radial_strain_percent"]
    assert "aha7_circumferential_percent" in strain[0]
    html = (output_directory / "report.html").read_text("utf-8")
    for text in output, volumes[0]["rv_caveat"], summary["rv_caveat"], html:
        assert "on average it is 10 points" in text
    for path in output_directory.iterdir():
        content = read_without_pixels(path)
        assert not [
            text for text in (*scanner.PATIENT_IDENTIFIERS, tmp_path.name) if text.encode() in content
        ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--frame 5", "no frame 5, only 0 to 4"),
        ("--series 1", "but the study has 1"),
        ("--structures 3", "--structures must look like"),
        ("--labels none --segmentation-weights a", "applies only if labels is omitted"),
        ("--labels none --systole-slices 0 0", "labels is required"),
        ("--labels a.nii --labels b.nii", "a different --frame for each"),
        ("--labels a.nii --labels b.nii --frame 0 --frame 0", "a different --frame for each"),
        ("--labels a.nii --labels b.nii --frame 0 --frame 1 --frame 1", "a different --frame for each"),
        ("--labels missing.nii", "missing.nii"),
        ("--outputs movie", "outputs must be among"),
        ("--view side", "view must be"),
    ],
)
def test_cine_error_is_one_line_and_writes_nothing(run_main, dicom_directory, tmp_path, options, message):
    output_directory = tmp_path / "output"
    status, output = run_main("cine", dicom_directory, "--out", output_directory, *options.split())
    assert status == 1
    assert output.count("\n") == 1
    assert message in output
    assert not output_directory.exists()


def test_register_and_apply_accept_frames_of_dicom_study(run_main, dicom_directory, tmp_path):
    output_directory = tmp_path / "output"
    _, output = run_main("register", dicom_directory, "--out", output_directory)
    assert "--frames A B" in output
    status, _ = run_main(
        "register",
        dicom_directory,
        "--frames",
        0,
        2,
        "--series",
        5,
        "--no-picture",
        "--out",
        output_directory,
    )
    assert status == 0
    applied_path = tmp_path / "applied.nii"
    status, _ = run_main("apply", output_directory, dicom_directory, "--frame", 2, "--out", applied_path)
    assert status == 0
    warped = mmreg.read_image(output_directory / "warped.nii.gz").data
    assert np.allclose(mmreg.read_image(applied_path).data, warped, atol=0.1)
    fixed, moving = (mmreg.read_image(dicom_directory, frame=frame).data.astype(float) for frame in (0, 2))
    assert np.abs(warped - fixed).mean() < 0.6 * np.abs(moving - fixed).mean()


def test_cine_with_blank_header_requires_spacing(run_main, make_phantom_cine, write_nifti, tmp_path):
    phantom, frames = make_phantom_cine()
    study = write_nifti("study.nii", frames[[4, 0], None], np.eye(4))
    labels = write_nifti("ed.nii", phantom.labels(0)[None], np.eye(4))
    arguments = "cine", study, "--labels", labels, "--out", tmp_path / "output", "--outputs", "tables"

    status, output = run_main(*arguments)
    assert status == 1
    assert "blank header" in output
    assert not (tmp_path / "output").exists()

    status, output = run_main(*arguments, "--spacing", "8,2,2")
    assert status == 0
    assert "The labels fit frame 1 best" in output
    summary = json.loads((tmp_path / "output/summary.json").read_text())
    assert summary["edv_ml"] == pytest.approx((phantom.labels(0) == 3).sum() * 0.032)
