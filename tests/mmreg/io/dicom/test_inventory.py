import numpy as np
import pytest

import mmreg


@pytest.mark.parametrize("byte_count", [0, 100, 132, 200, 500, -120])
def test_end_slice_with_truncated_headers_is_named(scanner, make_stack, read_labels, byte_count):
    directory = scanner.save(make_stack(1, range(2), 10))
    for index, dataset in enumerate(make_stack(2, [2], 12)):
        path = directory / f"Doe_{index}"
        dataset.save_as(path, enforce_file_format=True)
        path.write_bytes(path.read_bytes()[:byte_count])
    labels, notes = read_labels(directory)
    assert labels == [1, 1]
    assert notes.startswith("4 DICOM files are empty or have damaged headers")
    assert "Doe" not in notes


def test_error_for_missing_frame_names_unreadable_file(scanner, make_stack):
    datasets = make_stack(1, range(3), 10)
    directory = scanner.save(datasets[:5] + datasets[6:])
    (directory / "6.dcm").touch()
    with pytest.raises(mmreg.InputError, match=r"slice 1 .* has 3 frames.*6\.dcm is truncated or damaged"):
        mmreg.read_cine(directory)


@pytest.mark.parametrize(
    "attributes",
    [
        {"ImageType": ["ORIGINAL", "PRIMARY", "R", "ND"]},
        {"ImageType": ["DERIVED", "PRIMARY", "P", "ND"], "ScanningSequence": ["GR", "IR"]},
        {"ComplexImageComponent": "REAL"},
    ],
)
def test_phase_sensitive_inversion_recovery_is_read_unless_magnitude_exists(scanner, voxels, attributes):
    directory = scanner.save(scanner.make_series(voxels[:1], 6, RescaleIntercept=-2048, **attributes))
    assert np.array_equal(mmreg.read_image(directory).data, voxels[0] - 2048)
    scanner.save(scanner.make_series(voxels[1:2], 5))
    assert np.array_equal(mmreg.read_image(directory).data, voxels[1])
    assert np.array_equal(mmreg.read_image(directory, series=6).data, voxels[0] - 2048)


def test_flow_phase_alone_is_rejected(scanner, voxels):
    directory = scanner.save(scanner.make_series(voxels[:2, :1], ImageType=["ORIGINAL", "PRIMARY", "P"]))
    with pytest.raises(mmreg.InputError, match="no DICOM magnitude image"):
        mmreg.read_cine(directory)
