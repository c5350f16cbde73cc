import numpy as np
import pytest

import mmreg


@pytest.mark.parametrize(
    ("keyword", "values"),
    [
        ("NominalPercentageOfCardiacPhase", [0, 25, 50, 75]),
        ("TemporalPositionIdentifier", [1, 2, 3, 4]),
        ("AcquisitionTime", ["095959.5", "095959.75", "100000", "100000.25"]),
        ("ContentTime", ["120000", "120001", "120002", "120003"]),
    ],
)
def test_frames_without_trigger_times_are_ordered_before_instance_number(scanner, voxels, keyword, values):
    datasets = scanner.make_series(voxels[:4, :2], TriggerTime=None)
    for index, dataset in enumerate(datasets):
        dataset.update({keyword: values[index % 4], "InstanceNumber": 3 * index % 8})
    assert np.array_equal(mmreg.read_cine(scanner.save(datasets)).data, voxels[:4, :2])


@pytest.mark.parametrize("uid_count", [4, 12], ids=["UID per phase", "UID per file"])
@pytest.mark.parametrize(
    ("has_own_number", "attributes"), [(False, {}), (True, {}), (False, {"TriggerTime": None})]
)
def test_series_per_phase_or_file_give_one_cine(scanner, voxels, uid_count, has_own_number, attributes):
    datasets = scanner.make_series(voxels[:4, :3], **attributes)
    for index, dataset in enumerate(datasets):
        dataset.SeriesInstanceUID = f"1.2.{index % uid_count + 1}"
        dataset.SeriesNumber = 1 + has_own_number * (index % uid_count)
    assert np.array_equal(mmreg.read_cine(scanner.save(datasets)).data, voxels[:4, :3])


def test_static_images_with_different_trigger_times_are_repeats_and_not_frames(scanner, voxels):
    for index in range(3):
        scanner.save(scanner.make_series(voxels[[index], :1], 5 + index, TriggerTime=600 + 20 * index))
    with pytest.warns(UserWarning, match="acquired again"):
        assert np.array_equal(mmreg.read_cine(scanner.directory).data, voxels[[2], :1])


def test_slice_repeated_within_series_uses_later_acquisition(scanner, make_stack, read_labels):
    datasets = make_stack(1, range(3), 5, per_slice=False) + make_stack(2, [1], 5, 840)
    assert read_labels(scanner.save(datasets))[0] == [1, 2, 1]


@pytest.mark.parametrize("thickness", [0.1, None])
def test_slices_a_tenth_of_a_millimetre_apart_stay_distinct(scanner, voxels, thickness):
    datasets = scanner.make_series(voxels, gap=0.1, pixel_spacing=(0.1, 0.1), SliceThickness=thickness)
    cine = mmreg.read_cine(scanner.save(datasets))
    np.testing.assert_array_equal(cine.data, voxels)
    np.testing.assert_allclose(cine.grid.spacing, 0.1, atol=1e-4)


@pytest.mark.parametrize("dates", [("", ""), ("19000101", "19000101"), ("20240506", "20240507")])
def test_acquisition_times_are_ordered_across_midnight(scanner, voxels, dates):
    datasets = scanner.make_series(voxels[:, :1], TriggerTime=None, InstanceNumber=None)
    for dataset, time in zip(
        datasets, ["235958", "235959", "000000", "000001", "000002", "000003"], strict=True
    ):
        dataset.AcquisitionDate = dates[time.startswith("00")]
        dataset.AcquisitionTime = time
    np.testing.assert_array_equal(mmreg.read_cine(scanner.save(datasets)).data, voxels[:, :1])
