import numpy as np
import pytest

from mmreg.core.errors import InputError
from mmreg.io.readers import read_cine, stream_series
from mmreg.io.writers import write_cine

nifti = pytest.importorskip("mmreg.io.nifti", reason="NIfTI files need nibabel")


@pytest.fixture
def path(write_nifti, make_oblique_affine):
    data = np.random.default_rng(0).integers(4000, size=(4, 3, 30, 20), dtype=np.int16)
    return write_nifti(
        "in.nii.gz", data, make_oblique_affine((8, 2, 1.5)), scl_slope=2, scl_inter=1, xyzt_units=10
    )


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_streamed_copy_equals_that_of_whole_cine(path, tmp_path, suffix):
    cine = read_cine(path)
    write_cine(tmp_path / f"expected{suffix}", cine.data.astype(np.float32), cine.grid, (0, 900, 1800, 2700))
    nifti.write_frames(tmp_path / f"copy{suffix}", *stream_series(tmp_path / f"expected{suffix}"))
    assert np.array_equal(list(stream_series(path).frames), cine.data)
    copy, expected = (read_cine(tmp_path / f"{name}{suffix}") for name in ("copy", "expected"))
    assert np.array_equal(copy.data, expected.data)
    assert copy.times == pytest.approx(expected.times)
    assert np.allclose(copy.grid.affine, expected.grid.affine, atol=1e-5)


def test_truncated_file_is_named(path):
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InputError, match=r"cannot read .*in\.nii\.gz: it is truncated"):
        list(stream_series(path).frames)
