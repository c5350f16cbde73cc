from itertools import chain

import numpy as np
import pytest

import mmreg


def test_geometry_matches_simpleitk(scanner, voxels, tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    paths = [str(tmp_path / f"{index}.dcm") for index in range(5)]
    for dataset, path in zip(scanner.make_series(voxels[:1]), paths, strict=True):
        dataset.save_as(path, enforce_file_format=True)
    expected = sitk.ReadImage(paths)
    actual = mmreg.read_image(tmp_path)
    assert np.array_equal(actual.data, sitk.GetArrayFromImage(expected))
    corner = actual.grid.to_world(np.array([[4, 7, 9]]))[0]
    assert corner == pytest.approx(expected.TransformIndexToPhysicalPoint((9, 7, 4)), abs=1e-3)


def test_slice_with_other_field_of_view_is_resampled(scanner, voxels):
    slices = scanner.make_series_per_slice(voxels)
    padded_voxels = np.pad(voxels[:, [4]], [(0, 0), (0, 0), (2, 2), (0, 0)])
    slices[4] = scanner.make_series(padded_voxels, 14, first_slice=4)
    two_rows = 2 * 1.5 * np.array(scanner.SHORT_AXIS[3:])
    for dataset in slices[4]:
        dataset.ImagePositionPatient = list((dataset.ImagePositionPatient - two_rows).round(4))
    with pytest.warns(UserWarning, match="resampled"):
        cine = mmreg.read_cine(scanner.save(chain(*slices)))
    assert np.allclose(cine.data, voxels, atol=1)
    assert "Slices [4]" in cine.notes[0]


@pytest.mark.parametrize("series_per_slice", [False, True])
@pytest.mark.parametrize(
    ("missing_indices", "message"),
    [
        ([8], "slice 1 .* has 5 frames where the others have 6"),
        ([29], "slice 4 .* has 5 frames"),
        (range(2, 30, 6), "a frame of slice 0 .* is missing between 116.67 and 350 ms"),
        (range(6, 12), "slices 0 and 1 are 20.00 mm apart where the median gap is 10.00"),
        (range(12, 18), "slices 1 and 2 are 20.00 mm apart"),
    ],
)
def test_missing_frame_or_slice_is_reported(scanner, voxels, series_per_slice, missing_indices, message):
    datasets = (
        chain(*scanner.make_series_per_slice(voxels)) if series_per_slice else scanner.make_series(voxels)
    )
    directory = scanner.save(
        dataset for index, dataset in enumerate(datasets) if index not in missing_indices
    )
    with pytest.raises(mmreg.InputError, match=message):
        mmreg.read_cine(directory)


def test_gaps_uneven_by_two_percent_are_rejected(scanner, voxels):
    datasets = scanner.make_series(voxels[:, :4]) + scanner.make_series(voxels[:, 4:], 6, first_slice=4.02)
    with pytest.raises(mmreg.InputError, match=r"10\.20 mm apart"):
        mmreg.read_cine(scanner.save(datasets))


def test_sparse_stack_and_missing_last_frames_give_notes_and_warnings(scanner, voxels):
    directory = scanner.save(scanner.make_series(voxels, gap=20, CardiacNumberOfImages=7))
    with pytest.warns(UserWarning, match="declare|thickness") as caught_warnings:
        cine = mmreg.read_cine(directory)
    assert cine.sparse
    assert "declare 7 frames" in cine.notes[0]
    assert "over twice their thickness" in cine.notes[1]
    assert [(str(warning.message), warning.filename) for warning in caught_warnings] == [
        (note, __file__) for note in cine.notes
    ]


def test_oversized_study_is_rejected_from_its_headers(scanner, voxels):
    with pytest.raises(mmreg.InputError, match="over the limit"):
        mmreg.read_cine(scanner.save(scanner.make_series(voxels, Rows=3000, Columns=4000)))


def test_mosaic_is_rejected_by_name(scanner, voxels):
    datasets = scanner.make_series(voxels[:2, :1], ImageType=["ORIGINAL", "PRIMARY", "M", "MOSAIC"])
    with pytest.raises(mmreg.InputError, match=r"series 5 is a Siemens mosaic.*dcm2niix"):
        mmreg.read_cine(scanner.save(datasets))
