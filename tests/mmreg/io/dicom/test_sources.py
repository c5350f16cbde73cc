import shutil
import zipfile

import numpy as np
import pytest

import mmreg
from mmreg.io.readers import list_series

pytest.importorskip("pydicom")


@pytest.fixture
def archive_path(scanner, voxels, tmp_path):
    directory = scanner.save(scanner.make_series(voxels[:3, :2]))
    shutil.make_archive(tmp_path / "study", "zip", directory)
    shutil.rmtree(directory)
    return (tmp_path / "study.zip").rename(tmp_path / "study.ZIP")


def test_archive_is_read_without_extraction(archive_path, voxels, tmp_path):
    with zipfile.ZipFile(archive_path, "a") as archive:
        archive.writestr("__MACOSX/._1.dcm", b"\0\5\x16\7")
        archive.writestr("viewer/README.txt", "text")
    assert np.array_equal(mmreg.read_cine(archive_path).data, voxels[:3, :2])
    assert list_series(archive_path)[1][:3] == ["5", "2", "3"]
    assert list(tmp_path.iterdir()) == [archive_path]


def test_truncated_archive_is_rejected(archive_path):
    archive_path.write_bytes(archive_path.read_bytes()[:-200])
    with pytest.raises(mmreg.InputError, match="zip archive is truncated or damaged"):
        mmreg.read_cine(archive_path)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("file_size", 2**31, "over the limit"), ("flag_bits", 1, "encrypted"), ("compress_type", 9, "method 9")],
)
def test_unreadable_archive_is_rejected_from_its_directory(archive_path, field, value, message):
    with zipfile.ZipFile(archive_path, "a") as archive:
        archive.writestr("extra", "text")
        setattr(archive.getinfo("extra"), field, value)
    with pytest.raises(mmreg.InputError, match=message):
        mmreg.read_cine(archive_path)
