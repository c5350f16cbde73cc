"""`Result.save` and `load`."""

import json
from dataclasses import asdict, fields

import numpy as np
import pytest
import torch

import mmreg
from mmreg.config.resolved import ThickSliceConfig

PLANE = ((48, 56), (2.5, 3.0))
VOLUME = ((9, 40, 44), (12.0, 3.0, 3.5))


@pytest.mark.parametrize(
    ("shape", "spacing", "angles"),
    [
        (*PLANE, (25, -15, 40)),
        (*VOLUME, (25, -15, 40)),
        ((1, 48, 56), (8.0, 2.5, 3.0), (90, 0, 90)),
    ],
    ids=["2D", "3D", "one sagittal slice"],
)
@pytest.mark.parametrize("flip", [1, -1])
def test_simpleitk_reproduces_both_warps(
    make_heart_pair, write_nifti, make_oblique_affine, tmp_path, shape, spacing, angles, flip
):
    sitk = pytest.importorskip("SimpleITK")
    pair = make_heart_pair(*PLANE) if shape[0] == 1 else make_heart_pair(shape, spacing)
    affine = make_oblique_affine(spacing, angles, flip)
    fixed = write_nifti("fixed.nii", pair.fixed.reshape(shape), affine)
    moving = write_nifti("moving.nii", pair.moving.reshape(shape), affine)
    result = mmreg.register(fixed, moving)
    result.save(tmp_path / "out", picture=False)
    assert result.forward.abs().max() > 1
    actual = {"forward": mmreg.read_image(tmp_path / "out/warped.nii.gz").data}
    actual["inverse"] = result.warp(fixed, inverse=True)
    for name, source in {"forward": moving, "inverse": fixed}.items():
        field = sitk.ReadImage(tmp_path / f"out/{name}.nii.gz", sitk.sitkVectorFloat64)
        transform = sitk.DisplacementFieldTransform(field)
        expected = sitk.Resample(sitk.ReadImage(source), transform, useNearestNeighborExtrapolator=True)
        # Beyond the grid ITK extrapolates by the nearest voxel alone.
        points = np.indices(shape) + getattr(result, name).numpy(force=True)
        is_inside = np.all(
            [abs(p - (n - 1) / 2) < n / 2 - 0.01 for p, n in zip(points, shape, strict=True)], 0
        )
        assert is_inside.mean() > 0.9
        np.testing.assert_allclose(
            sitk.GetArrayFromImage(expected)[is_inside], actual[name][is_inside], atol=1e-3
        )


@pytest.mark.parametrize("case", ["2D", "3D", "slices", "arrays", "thin arrays", "another grid"])
def test_loaded_result_equals_the_saved_one(
    make_heart_pair, write_nifti, make_oblique_affine, tmp_path, case
):
    pair = make_heart_pair(*(VOLUME if case in ("3D", "slices", "another grid") else PLANE))
    affine = make_oblique_affine(pair.spacing)
    fixed = write_nifti("fixed.nii", pair.fixed, affine)
    moving = write_nifti("moving.nii", pair.moving, affine)
    spacing = None
    if case == "another grid":
        moving = write_nifti("moving.nii", pair.moving[:, ::2], affine * [1, 2, 1, 1])
    elif case == "arrays":
        fixed, moving = pair.fixed, pair.moving
        spacing = pair.spacing
    elif case == "thin arrays":
        fixed, moving = pair.fixed[..., None], pair.moving[..., None]
        spacing = (*pair.spacing, 8)
    saved = mmreg.register(fixed, moving, spacing, slices=case == "slices", device="cpu")
    saved.save(tmp_path / "out", picture=False)
    loaded = mmreg.load(tmp_path / "out")
    for name in {field.name for field in fields(saved)} - {"transform", "pair", "warped_path"}:
        assert getattr(loaded, name) == getattr(saved, name)
    for name in ("forward", "inverse"):
        torch.testing.assert_close(getattr(loaded, name), getattr(saved, name), atol=1e-5, rtol=0)
    warped = mmreg.read_image(tmp_path / "out/warped.nii.gz").data
    np.testing.assert_allclose(loaded.warp(moving), warped, atol=1e-4)
    loaded.save(tmp_path / "copy")
    assert mmreg.load(tmp_path / "copy").fixed_grid == saved.fixed_grid


def test_result_does_not_alias_the_input_tensors(make_heart_pair, tmp_path):
    pair = make_heart_pair()
    moving = torch.tensor(pair.moving)
    result = mmreg.register(pair.fixed, moving, pair.spacing)
    moving.zero_()
    result.save(tmp_path, picture=False)
    np.testing.assert_array_equal(mmreg.read_image(tmp_path / "warped.nii.gz").data, result.warp(pair.moving))


def test_load_rejects_a_missing_or_malformed_record(make_shift_result, tmp_path):
    with pytest.raises(FileNotFoundError, match="not a finished result"):
        mmreg.load(tmp_path)
    make_shift_result((0, 0), (10, 12)).save(tmp_path)
    record = json.loads((tmp_path / "result.json").read_text())
    record["fixed_grid"]["shape"] = [12, 10]
    (tmp_path / "result.json").write_text(json.dumps(record))
    with pytest.raises(
        mmreg.InputError, match=r"forward\.nii\.gz: .* not that of a field on a grid of \(12, 10\)"
    ):
        mmreg.load(tmp_path)
    (tmp_path / "result.json").write_text('{"format": 1}')
    with pytest.raises(mmreg.InputError, match="not the record of a registration"):
        mmreg.load(tmp_path)


@pytest.mark.parametrize(
    ("outputs", "compress", "names"),
    [
        (["fields"], False, ["forward.nii", "inverse.nii"]),
        (["fields", "labels"], True, ["forward.nii.gz", "inverse.nii.gz", "labels.nii.gz"]),
    ],
)
def test_overwrite_with_fewer_or_uncompressed_outputs_is_loadable(
    make_shift_result, tmp_path, outputs, compress, names
):
    make_shift_result((0, 0), (10, 12)).save(tmp_path, compress=not compress)
    result = make_shift_result((1, -2), (10, 12))
    labels = np.ones((10, 12), np.uint8)
    result.save(tmp_path, labels=labels, outputs=outputs, compress=compress, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == [*names, "result.json"]
    torch.testing.assert_close(mmreg.load(tmp_path).forward, result.forward)


def test_save_rejects_an_unknown_output_and_load_a_result_without_fields(make_shift_result, tmp_path):
    with pytest.raises(mmreg.InputError, match=r"outputs must be among fields, .* not 'field'"):
        make_shift_result((0, 0), (10, 12)).save(tmp_path, outputs=["field"])
    make_shift_result((0, 0), (10, 12)).save(tmp_path, outputs=["jacobian"])
    with pytest.raises(mmreg.InputError, match="saved without its fields"):
        mmreg.load(tmp_path)


@pytest.mark.parametrize(
    ("spacing", "slices", "expected"),
    [
        pytest.param((10.0, 2.0, 2.0), False, ThickSliceConfig(), id="thick stack"),
        pytest.param((2.0, 2.0, 10.0), False, ThickSliceConfig(), id="thick last axis"),
        pytest.param((10.0, 2.0, 2.0), True, None, id="slice by slice"),
        pytest.param((4.0, 2.0, 2.0), False, None, id="nearly isotropic"),
        pytest.param((10.0, 2.0), False, None, id="2D"),
    ],
)
def test_record_has_thick_slices_only_for_a_thick_stack_fitted_in_3d(tmp_path, spacing, slices, expected):
    fixed, moving = np.random.default_rng(0).random((2, *[8] * len(spacing)))
    mmreg.register(fixed, moving, spacing, slices=slices, levels=[(8, 1, 1, 8)]).save(tmp_path, picture=False)
    record = json.loads((tmp_path / "result.json").read_text())
    assert record["thick_slices"] == (expected and asdict(expected))
    assert mmreg.load(tmp_path).thick_slices == expected
