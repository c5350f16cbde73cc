import itertools
import os
import re
import sys

import numpy as np
import pytest

import mmreg

sitk = pytest.importorskip("SimpleITK")
DATA = np.random.default_rng(1).integers(1, 4000, (6, 5, 8, 10))  # frames, slices, rows, columns


@pytest.mark.parametrize(
    ("name", "combine_volumes"),
    list(itertools.product(["in.nrrd", "in.mha", "in.nii"], [sitk.JoinSeries, sitk.Compose])),
)
def test_cine_equals_its_dicom_source(scanner, tmp_path, name, combine_volumes):
    if name == "in.nrrd":
        pytest.importorskip("nrrd")
    expected = mmreg.read_cine(scanner.save(scanner.make_series(DATA)))
    steps, origin = expected.grid.get_world_axes()
    volumes = [sitk.GetImageFromArray(frame) for frame in expected.data]
    for volume in volumes:
        volume.SetSpacing(expected.grid.spacing[::-1])
        volume.SetOrigin(origin)
        volume.SetDirection((steps / expected.grid.spacing)[:, ::-1].flatten())
    sitk.WriteImage(combine_volumes(volumes), tmp_path / name)
    actual = mmreg.read_cine(tmp_path / name)
    assert np.array_equal(actual.data, DATA)
    assert np.allclose(actual.grid.affine, expected.grid.affine, atol=1e-4)
    assert np.array_equal(mmreg.read_image(tmp_path / name, frame=4).data, DATA[4])


def test_color_is_read_as_luma_and_rejected_as_labels(tmp_path):
    rgb = np.moveaxis(DATA[:3], 0, -1).astype(np.uint8)
    sitk.WriteImage(sitk.GetImageFromArray(rgb, isVector=True), tmp_path / "in.mha")
    np.testing.assert_allclose(
        mmreg.read_image(tmp_path / "in.mha").data, rgb @ [0.299, 0.587, 0.114], rtol=1e-6
    )
    with pytest.raises(mmreg.InputError, match="in colour"):
        mmreg.read_image(tmp_path / "in.mha", labels=True)


@pytest.mark.parametrize(
    ("name", "data_name", "is_compressed"),
    [
        ("in.mha", "in.mha", False),
        ("in.mha", "in.mha", True),
        ("in.mhd", "in.raw", False),
        ("in.mhd", "in.zraw", True),
    ],
)
def test_truncated_file_is_rejected_without_other_output(tmp_path, capfd, name, data_name, is_compressed):
    path, data_path = tmp_path / name, tmp_path / data_name
    sitk.WriteImage(sitk.GetImageFromArray(DATA, isVector=False), path, useCompression=is_compressed)
    if data_name == "in.zraw":  # other programs omit this field
        path.write_text(re.sub("CompressedDataSize.*\n", "", path.read_text()))
    assert np.array_equal(mmreg.read_cine(path).data, DATA)
    for byte_count in data_path.stat().st_size - 1, 100:
        os.truncate(data_path, byte_count)
        with pytest.raises(mmreg.InputError, match="truncated"):
            mmreg.read_cine(path)
    assert capfd.readouterr().err == ""


def test_missing_simpleitk_error_names_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    monkeypatch.delitem(sys.modules, "mmreg.io.itk", raising=False)
    with pytest.raises(ImportError, match="pip install SimpleITK"):
        mmreg.read_cine(tmp_path / "in.mha")
