"""NIfTI headers as scanners and converters write them. SimpleITK is the reference implementation."""

import gzip
import itertools
import warnings

import numpy as np
import pytest

from mmreg.core.errors import InputError
from mmreg.core.image import Image
from mmreg.io.readers import count_frames, read_cine, read_frames, read_image
from mmreg.io.writers import write_cine, write_image

nibabel = pytest.importorskip("nibabel")
sitk = pytest.importorskip("SimpleITK")
from mmreg.io.nifti import read_field, write_field  # noqa: E402

DATA = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)
FRAMES = np.stack([DATA, DATA + 1, DATA + 2])
SPACING = (8.0, 1.5, 1.25)
LPS_AFFINE = np.diag([-1.0, -1.0, 1.0, 1.0])  # aligned with the LPS axes

pytestmark = pytest.mark.filterwarnings("error")


def assert_matches_itk(image, path):
    itk_image = sitk.ReadImage(path)
    np.testing.assert_array_equal(image.data, sitk.GetArrayFromImage(itk_image))
    np.testing.assert_allclose(image.grid.spacing[::-1], itk_image.GetSpacing(), rtol=1e-5)
    voxels = np.vstack([np.zeros(image.data.ndim), 10 * np.eye(image.data.ndim)])
    expected = [itk_image.TransformContinuousIndexToPhysicalPoint(voxel[::-1].tolist()) for voxel in voxels]
    np.testing.assert_allclose(image.grid.to_world(voxels), expected, atol=1e-3)


# Each function takes the fixture `make_oblique_affine`, and returns keywords of `write_nifti`.
HEADERS = {
    "oblique": lambda make_affine: {"sform": make_affine(SPACING), "qform": make_affine(SPACING)},
    "left-handed": lambda make_affine: {"sform": make_affine(SPACING, flip=-1)},
    "qform only": lambda make_affine: {"qform": make_affine(SPACING, flip=-1)},
    "neither form": lambda _: {"pixdim": SPACING[::-1]},
    "unit sform": lambda _: {"sform": LPS_AFFINE, "sform_code": 2, "pixdim": SPACING[::-1]},
    "metres": lambda make_affine: {
        "sform": make_affine(SPACING) * [[1e-3], [1e-3], [1e-3], [1]],
        "xyzt_units": 1,
    },
    "microns": lambda make_affine: {
        "sform": make_affine(SPACING) * [[1e3], [1e3], [1e3], [1]],
        "xyzt_units": 3 + 8,
    },
}


@pytest.mark.parametrize("data", [DATA, DATA[:1], DATA[0]], ids=["3D", "one slice", "2D"])
@pytest.mark.parametrize("header", HEADERS)
def test_geometry_matches_itk_after_reading_and_writing(
    write_nifti, make_oblique_affine, tmp_path, header, data
):
    path = write_nifti("in.nii.gz", data, **HEADERS[header](make_oblique_affine))
    image = read_image(path)
    np.testing.assert_allclose(image.grid.spacing, SPACING[-data.ndim :], rtol=1e-6)
    assert_matches_itk(image, path)
    write_image(tmp_path / "out.nii.gz", image)
    assert_matches_itk(image, tmp_path / "out.nii.gz")


def test_acdc_spacing_comes_from_pixdim(data_directory):
    path = data_directory / "acdc_uncropped/patient001/patient001_frame01.nii.gz"
    assert read_image(path).grid.spacing == (10, 1.5625, 1.5625)
    assert_matches_itk(read_image(path), path)


def test_nearly_orthogonal_axes_are_written_orthogonal(write_nifti, make_oblique_affine, tmp_path):
    affine = make_oblique_affine(SPACING)
    affine[:3, 0] += 3e-4 * affine[:3, 1]
    image = read_image(write_nifti("in.nii", DATA, affine))
    write_image(tmp_path / "out.nii", image)
    assert_matches_itk(image, tmp_path / "out.nii")
    written_affine = nibabel.load(tmp_path / "out.nii").affine
    np.testing.assert_allclose(written_affine, affine, atol=1e-3)
    np.testing.assert_allclose(
        written_affine[:3, :3].T @ written_affine[:3, :3], np.diag(SPACING[::-1]) ** 2, atol=1e-5
    )


def test_sheared_axes_are_rejected(write_nifti, make_oblique_affine):
    affine = make_oblique_affine(SPACING)
    affine[:3, 2] += affine[:3, 1]
    with pytest.raises(InputError, match=r"in\.nii: its sform is sheared"):
        read_image(write_nifti("in.nii", DATA, affine))


@pytest.mark.parametrize(("code", "expected_form"), [(1, "sform"), (2, "qform")])
def test_conflicting_forms_warn_and_match_itk(write_nifti, make_oblique_affine, code, expected_form):
    path = write_nifti(
        "in.nii",
        DATA,
        make_oblique_affine(SPACING),
        make_oblique_affine(SPACING, (0, 50, 10)),
        sform_code=code,
    )
    with pytest.warns(UserWarning, match=f"disagree; using the {expected_form}"):
        assert_matches_itk(read_image(path), path)


def test_scaled_sform_overrides_default_pixdim(write_nifti, make_oblique_affine):
    actual = read_image(write_nifti("actual.nii", DATA, make_oblique_affine(SPACING), pixdim=1))
    expected = read_image(write_nifti("expected.nii", DATA, make_oblique_affine(SPACING)))
    np.testing.assert_allclose(actual.grid.spacing, SPACING, rtol=1e-6)
    np.testing.assert_allclose(actual.grid.affine, expected.grid.affine, atol=1e-5)


def test_conflicting_pixdim_and_sform_spacing_is_rejected(write_nifti, make_oblique_affine):
    with pytest.raises(InputError, match=r"2 × 2 × 5 by pixdim but 1.25 × 1.5 × 8 by the sform"):
        read_image(write_nifti("in.nii", DATA, make_oblique_affine(SPACING), pixdim=(2, 2, 5)))


def test_single_slice_needs_no_third_axis(write_nifti):
    path = write_nifti("in.nii", DATA[:1], np.diag([2.0, 3.0, 0.0, 1.0]), pixdim=(2, 3, 1))
    assert read_image(path).grid.spacing == (1, 3, 2)


def test_slope_and_byte_order_are_applied(write_nifti):
    image = read_image(write_nifti("in.nii", DATA.astype(">i2"), LPS_AFFINE, scl_slope=0.5, scl_inter=-3))
    np.testing.assert_array_equal(image.data, DATA * 0.5 - 3)
    assert read_image(write_nifti("unscaled.nii", DATA.astype(">i2"), LPS_AFFINE)).data.dtype.isnative


@pytest.mark.parametrize("name", ["SCAN.NII.GZ", "Scan.Nii.gz", "cœur à l'arrêt.nii"])
def test_upper_case_and_non_ascii_file_names_are_read_and_written(write_nifti, tmp_path, name):
    write_image(tmp_path / name, read_image(write_nifti("in.nii", DATA, LPS_AFFINE)))
    assert {path.name for path in tmp_path.iterdir()} == {"in.nii", name}
    np.testing.assert_array_equal(read_image(tmp_path / name).data, DATA)


def test_nifti_2_is_read(tmp_path):
    nibabel.Nifti2Image(DATA.T, LPS_AFFINE).to_filename(tmp_path / "in.nii")
    np.testing.assert_array_equal(read_image(tmp_path / "in.nii").data, DATA)


def test_4d_file_requires_valid_frame_index(write_nifti):
    path = write_nifti("cine.nii.gz", np.stack([DATA, DATA + 1, DATA + 2]), LPS_AFFINE)
    assert count_frames(path) == 3
    np.testing.assert_array_equal(read_image(path, frame=2).data, DATA + 2)
    with pytest.raises(InputError, match=r"3 frames .*--frames A B"):
        read_image(path)
    for frame in (-1, 3):
        with pytest.raises(InputError, match=f"no frame {frame}, only 0 to 2"):
            read_image(path, frame=frame)


@pytest.mark.parametrize("name", ["cine.nii", "cine.nii.gz"])
def test_frames_are_read_in_any_order(write_nifti, name):
    frames = np.stack([DATA, DATA + 1, DATA + 2])
    images = read_frames(write_nifti(name, frames, LPS_AFFINE), [2, 0, 2])
    np.testing.assert_array_equal([image.data for image in images], frames[[2, 0, 2]])


def test_4d_file_of_one_frame_is_read_as_volume(write_nifti):
    np.testing.assert_array_equal(read_image(write_nifti("in.nii", DATA[None], LPS_AFFINE)).data, DATA)


@pytest.mark.parametrize("name", ["bad.nii", "bad.nii.gz"])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda _: b"", "empty"),
        (lambda content: content[:-60], "truncated"),
        (lambda content: content[:30], "truncated|not a NIfTI"),
        (lambda _: b"no image here\n" * 100, "damaged|not a NIfTI"),
    ],
)
def test_damaged_file_is_rejected_with_its_name(write_nifti, name, corrupt, message):
    path = write_nifti(name, DATA, LPS_AFFINE)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=f"{name}: .*({message})"):
        read_image(path)


@pytest.mark.parametrize(
    ("name", "new_name", "cause"),
    [("a.nii", "b.nii.gz", "not compressed"), ("a.nii.gz", "b.nii", "compressed")],
)
def test_suffix_that_contradicts_compression_is_named(write_nifti, tmp_path, name, new_name, cause):
    with pytest.raises(InputError, match=f"its suffix states: it is {cause} with gzip"):
        read_image(write_nifti(name, DATA, LPS_AFFINE).rename(tmp_path / new_name))


def test_wrong_gzip_checksum_is_rejected(write_nifti, tmp_path):
    compressed = bytearray(
        gzip.compress(write_nifti("in.nii", DATA, LPS_AFFINE).read_bytes(), compresslevel=0)
    )
    compressed[-20] ^= 1
    (tmp_path / "bad.nii.gz").write_bytes(compressed)
    with pytest.raises(InputError, match="damaged"):
        read_image(tmp_path / "bad.nii.gz")


def test_oversized_image_is_rejected_from_its_header(write_nifti):
    path = write_nifti("huge.nii", DATA, LPS_AFFINE, dim=[3, 30000, 30000, 30000, 1, 1, 1, 1])
    with pytest.raises(InputError, match=r"huge\.nii: .*over the limit of 67,108,864 voxels"):
        read_image(path)


def test_signed_vectors_are_channels(write_nifti):
    data = np.stack([DATA[None] - 60.0] * 3)
    cine = read_cine(write_nifti("in.nii", data, LPS_AFFINE, intent_code=1007))
    np.testing.assert_array_equal(cine.data, data[:, 0])


@pytest.mark.parametrize(
    ("data", "intent_code", "message"),
    [
        (DATA.astype(np.complex64), 0, "not real numbers"),
        (np.stack([DATA[None]] * 3), 1006, "kind displacement"),
        (np.stack([FRAMES] * 2), 0, "3 frames of 2 components each"),
    ],
)
def test_voxels_that_are_not_frames_or_colours_are_rejected(write_nifti, data, intent_code, message):
    with pytest.raises(InputError, match=message):
        read_cine(write_nifti("in.nii", data, LPS_AFFINE, intent_code=intent_code))


@pytest.mark.parametrize("intent_code", [0, 1007])
def test_frames_on_the_fifth_axis_are_read(write_nifti, intent_code):
    path = write_nifti("in.nii.gz", FRAMES[:, None], LPS_AFFINE, intent_code=intent_code)
    assert count_frames(path) == 3
    np.testing.assert_array_equal(read_cine(path).data, FRAMES, strict=True)
    np.testing.assert_array_equal(read_image(path, frame=1).data, FRAMES[1])


@pytest.mark.parametrize("storage", ["RGB24", "vector of bytes", "RGB vector"])
def test_color_is_read_as_luma_and_rejected_as_labels(write_nifti, storage):
    rgb = np.stack([DATA, 2 * DATA, 200 - DATA], -1).astype(np.uint8)
    data, intent_code = {
        "RGB24": (rgb.view([("R", "u1"), ("G", "u1"), ("B", "u1")])[..., 0], 0),
        "vector of bytes": (np.moveaxis(rgb, -1, 0)[:, None], 1007),
        "RGB vector": (np.moveaxis(rgb, -1, 0)[:, None].astype(np.float32), 2003),
    }[storage]
    path = write_nifti("in.nii", data, LPS_AFFINE, intent_code=intent_code)
    np.testing.assert_allclose(read_image(path).data, rgb @ [0.299, 0.587, 0.114], rtol=1e-6)
    with pytest.raises(InputError, match="in colour"):
        read_cine(path, labels=True)


@pytest.mark.parametrize(
    ("step", "unit", "start", "expected_times"),
    [
        (0.035, "sec", 0, (0, 35, 70)),
        (35, "msec", 12.5, (12.5, 47.5, 82.5)),
        (35000, "usec", 0, (0, 35, 70)),
        (1000, "msec", 0, (0, 1000, 2000)),
        (1, "unknown", 0, None),
        (1, "sec", 0, None),  # ITK's default
        (35, "unknown", 0, None),
        (35, "hz", 0, None),
        (0, "sec", 0, None),
    ],
)
def test_time_step_is_read_and_written(tmp_path, step, unit, start, expected_times):
    file = nibabel.Nifti1Image(FRAMES.T, LPS_AFFINE)
    file.header.set_xyzt_units("mm", unit)
    file.header["pixdim"][4] = step
    file.header["toffset"] = start
    file.to_filename(tmp_path / "in.nii")
    cine = read_cine(tmp_path / "in.nii")
    assert cine.times == expected_times
    write_cine(tmp_path / "out.nii", cine.data, cine.grid, cine.times)
    assert read_cine(tmp_path / "out.nii").times == expected_times


@pytest.mark.parametrize("shear", [0, 3e-5, 8e-5, 2e-4, 1e-3, 5e-3, 0.05])
@pytest.mark.parametrize("sform_code", [1, 2, 4])
def test_choice_between_sheared_sform_and_qform_matches_itk(
    write_nifti, make_oblique_affine, shear, sform_code
):
    sform = make_oblique_affine(SPACING)
    sform[:3, 0] += shear * sform[:3, 1] * SPACING[2] / SPACING[1]
    for qform_code, angles, offset in itertools.product([1, 2], [(25, -15, 40), (0, 50, 10)], [0, 0.005, 9]):
        qform = make_oblique_affine(SPACING, angles)
        qform[:3, 3] += offset
        path = write_nifti("in.nii", DATA, sform, qform, sform_code=sform_code, qform_code=qform_code)
        with warnings.catch_warnings(action="ignore"):
            assert_matches_itk(read_image(path), path)


@pytest.mark.parametrize("name", ["cine.nii", "cine.nii.gz"])
def test_first_frame_of_truncated_cine_is_rejected(write_nifti, name):
    path = write_nifti(name, FRAMES, LPS_AFFINE)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InputError, match="truncated"):
        read_image(path, frame=0)


@pytest.mark.parametrize("dtype", [bool, np.uint16, np.int64, np.float16, np.float64])
def test_values_are_written_exactly(write_nifti, tmp_path, dtype):
    grid = read_image(write_nifti("in.nii", DATA, LPS_AFFINE)).grid
    write_image(tmp_path / "out.nii", Image(DATA.astype(dtype), grid))
    np.testing.assert_array_equal(read_image(tmp_path / "out.nii").data, DATA.astype(dtype))


@pytest.mark.parametrize("angles", [(25, -15, 40), (90, 0, 90)], ids=["oblique", "sagittal"])
@pytest.mark.parametrize("data", [DATA, DATA[:1], DATA[0]], ids=["3D", "one slice", "2D"])
def test_read_field_inverts_write_field(write_nifti, make_oblique_affine, tmp_path, data, angles):
    grid = read_image(write_nifti("in.nii", data, make_oblique_affine(SPACING, angles))).grid
    field = np.random.default_rng(0).normal(size=(data.ndim, *data.shape)).astype(np.float32)
    write_field(tmp_path / "field.nii.gz", field, grid)
    np.testing.assert_allclose(read_field(tmp_path / "field.nii.gz", grid), field, atol=1e-5)
    header = nibabel.load(tmp_path / "field.nii.gz").header
    assert (header["intent_code"], header["dim"][0], header.get_data_dtype()) == (1007, 5, np.float32)
    assert (header["sform_code"], header["qform_code"], header.get_xyzt_units()[0]) == (1, 1, "mm")
