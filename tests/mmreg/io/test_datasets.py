import numpy as np
import pytest

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Image
from mmreg.core.labels import LV
from mmreg.io.datasets import Patient, find_patients, read_pair_table
from mmreg.io.readers import read_image
from mmreg.io.writers import write_image


@pytest.fixture
def phantom(tmp_path, write_patient):
    """The phantom of the patient `p1` in `tmp_path`."""
    return write_patient(tmp_path / "p1")


def test_3d_pair_has_diastole_as_fixed_and_systole_as_moving(tmp_path, phantom):
    (pair,) = find_patients(tmp_path)[0].read_pairs(3)
    assert (pair.patient, pair.slice_index, pair.spacing) == ("p1", None, phantom.spacing)
    assert np.array_equal(pair.fixed, 1000 * phantom.image(0))
    assert np.array_equal(pair.moving_labels, phantom.labels(phantom.es_frame))
    assert pair.swap_images().moving is pair.fixed
    assert pair.swap_images().fixed_labels is pair.moving_labels


@pytest.mark.parametrize("axis", [0, 2])
def test_2d_pairs_are_slices_with_left_ventricle_in_both_phases(tmp_path, write_patient, axis):
    phantom = write_patient(tmp_path / "p1", (12, 32, 34), (10.0, 4.0, 4.0))
    for path in tmp_path.glob("p1/*.gz"):
        data = np.moveaxis(read_image(path).data, 0, axis)
        write_image(path, Image(data, Grid(data.shape, tuple(np.roll(phantom.spacing, axis)))))
    pairs = find_patients(tmp_path)[0].read_pairs(2)
    assert LV in phantom.labels(0)[2]  # but not at end systole, when the base has moved towards the apex
    assert [pair.slice_index for pair in pairs] == [3, 4, 5, 6, 7, 8, 9]
    assert pairs[0].spacing == (4, 4)
    assert np.array_equal(pairs[0].moving, 1000 * phantom.image(phantom.es_frame)[3])


def test_find_patients_sorts_by_name_and_ignores_other_files(tmp_path, phantom, write_patient, monkeypatch):
    write_patient(tmp_path / "[p0]")
    (tmp_path / "notes").mkdir()
    for unrelated_name in ("MANDATORY_CITATION.md", "p1/p1_4d.nii.gz", "p1/._p1_frame01.nii.gz"):
        (tmp_path / unrelated_name).touch()
    (tmp_path / "p1/Info.cfg").write_bytes(b"\xef\xbb\xbfES:8\r\nED : 01 \r\n")
    assert [patient.name for patient in find_patients(tmp_path)] == ["[p0]", "p1"]
    monkeypatch.chdir(tmp_path / "p1")
    assert [(patient.name, patient.files[1].name) for patient in find_patients(".")] == [
        ("p1", "p1_frame08.nii.gz")
    ]


def test_letter_case_of_info_file_and_its_keys_is_ignored(tmp_path, phantom):
    expected = find_patients(tmp_path)
    (tmp_path / "p1/Info.cfg").unlink()
    (tmp_path / "p1/info.CFG").write_text("Patient 1\ned: 1  # first\nEs = '8'\n")
    assert find_patients(tmp_path) == expected


def test_info_file_with_two_numbers_for_a_phase_is_rejected(tmp_path, phantom):
    (tmp_path / "p1/Info.cfg").write_text("ED: 1\nES: 8\nes: 9\n")
    with pytest.raises(InputError, match=r"ES several frame numbers, \[8, 9\]"):
        find_patients(tmp_path)


def test_find_patients_rejects_directory_without_patients_and_suggests_subdirectory(tmp_path, write_patient):
    with pytest.raises(InputError, match="absent is not a directory"):
        find_patients(tmp_path / "absent")
    with pytest.raises(InputError, match="contains no patients"):
        find_patients(tmp_path)
    write_patient(tmp_path / "training" / "p1")
    with pytest.raises(InputError, match=r"there are some in .*training$"):
        find_patients(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("Info.cfg", "p1 has no Info.cfg"), ("p1_frame08_gt.nii.gz", "NAME_frame08_gt.nii.gz")],
)
def test_find_patients_reports_missing_file(tmp_path, phantom, name, message):
    (tmp_path / "p1" / name).unlink()
    with pytest.raises(InputError, match=message):
        find_patients(tmp_path)


@pytest.mark.parametrize("text", ["ED: 1\n", "ED: 1\nES: late\n", "ED: 1\nES: 8.5\n"])
def test_find_patients_rejects_info_file_without_frame_number(tmp_path, phantom, text):
    (tmp_path / "p1/Info.cfg").write_text(text)
    with pytest.raises(InputError, match=r"Info\.cfg has no line 'ES: N'"):
        find_patients(tmp_path)


@pytest.mark.parametrize(
    ("perturb", "message"),
    [(lambda labels: np.tile(labels, 2), " lies outside"), (lambda labels: 50 * labels, ": its labels")],
)
def test_pairs_reject_labels_outside_image_or_with_other_values(tmp_path, phantom, perturb, message):
    labels = perturb(phantom.labels(0))
    write_image(tmp_path / "p1/p1_frame01_gt.nii.gz", Image(labels, Grid(labels.shape, phantom.spacing)))
    with pytest.raises(InputError, match=rf"p1_frame01_gt\.nii\.gz{message}"):
        find_patients(tmp_path)[0].read_pairs(2)


def test_list_pairs_resolves_paths_relative_to_table(tmp_path):
    files = (tmp_path / "ed.nii", tmp_path / "es.nii")
    for file in files:
        file.touch()
    (tmp_path / "pairs.csv").write_text("Pairs\nmoving,fixed,patient\nes.nii,ed.nii,p1\nes.nii,ed.nii\n")
    assert read_pair_table(tmp_path / "pairs.csv", labels=False) == [
        Patient("p1", files),
        Patient("ed.nii", files),
    ]


@pytest.mark.parametrize(
    ("text", "labels", "message"),
    [
        ("fixed,moving\n", True, "one column named fixed_labels"),
        ("fixed,moving,patient,patient\n", False, "one column named patient"),
        ("fixed,moving,patients\n", False, "'patients' looks like patient"),
        ("fixed,moving,Patient ID\n", False, "'patient id' looks like patient"),
        ("fixed,moving,fixed_label,moving_labels\n", True, "'fixed_label' looks like fixed_labels"),
        ("fixed,moving\n", False, "lists no pairs"),
        (
            "fixed,moving\nabsent.nii,absent.nii\n",
            False,
            "line 2: fixed is 'absent.nii', which is not a file",
        ),
    ],
)
def test_list_pairs_rejects_invalid_table(tmp_path, text, labels, message):
    (tmp_path / "pairs.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_pair_table(tmp_path / "pairs.csv", labels=labels)
