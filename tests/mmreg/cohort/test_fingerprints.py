import shutil

import pytest

from mmreg.cohort.fingerprints import compute_content_hash, compute_stat_signature

FILE_CONTENTS = {
    "a.nii": "voxels",
    "a.mhd": "NDims = 2\r\nElementDataFile = a.raw\r\n",
    "a.nhdr": "NRRD0004\ndata file: slices/%d.raw 1 1 1\n",
    "a.raw": "voxels",
    "DICOMDIR": "index",
    "slices/1.raw": "voxels",
}


@pytest.fixture
def scan_directory(tmp_path):
    directory = tmp_path / "scans"
    (directory / "slices").mkdir(parents=True)
    for name, text in FILE_CONTENTS.items():
        (directory / name).write_text(text)
    return directory


@pytest.mark.parametrize("compute_fingerprint", [compute_stat_signature, compute_content_hash])
@pytest.mark.parametrize(
    ("input_name", "modified_name", "expected_change"),
    [
        ("a.nii", "a.nii", True),
        ("a.nii", "a.raw", False),
        ("a.mhd", "a.raw", True),
        ("a.mhd", "a.nii", False),
        ("a.nhdr", "slices/1.raw", True),
        ("DICOMDIR", "slices/1.raw", True),
        ("", "slices/new.raw", True),
    ],
)
def test_fingerprint_covers_the_files_that_a_reader_opens(
    scan_directory, compute_fingerprint, input_name, modified_name, expected_change
):
    inputs = {"study": str(scan_directory / input_name)}
    original_fingerprint = compute_fingerprint(inputs)
    (scan_directory / modified_name).write_text("other voxels")
    assert (compute_fingerprint(inputs) != original_fingerprint) == expected_change


def test_copy_has_equal_content_hash_and_different_signature(scan_directory, tmp_path):
    copy_directory = shutil.copytree(scan_directory, tmp_path / "copy")
    original = {"study": str(scan_directory)}
    copy = {"study": str(copy_directory)}
    assert compute_content_hash(copy) == compute_content_hash(original)
    assert compute_stat_signature(copy) != compute_stat_signature(original)
    (copy_directory / "a.raw").rename(copy_directory / "b.raw")
    assert compute_content_hash(copy) != compute_content_hash(original)
