import numpy as np
import pytest

import mmreg


def make_prospective_slices(scanner, frame_counts, get_attributes=lambda frame_count: {}):
    """Return the data sets of each slice, 40 ms apart, with values of 3990 times the cardiac phase."""
    slices = []
    for index, frame_count in enumerate(frame_counts):
        data = np.arange(frame_count).reshape(-1, 1, 1, 1) * 3990 / frame_count + np.eye(2)
        datasets = scanner.make_series(data, 10 + index, first_slice=index, **get_attributes(frame_count))
        for frame, dataset in enumerate(datasets):
            dataset.TriggerTime = 40 * frame
        slices.append(datasets)
    return slices


@pytest.mark.parametrize(
    "get_attributes",
    [lambda _: {}, lambda count: {"CardiacNumberOfImages": count}, lambda _: {"CardiacNumberOfImages": 20}],
    ids=["undeclared", "declared", "nominal"],
)
def test_unequal_frame_counts_are_resampled_in_time(scanner, get_attributes):
    for datasets in make_prospective_slices(scanner, [19, 20, 21], get_attributes):
        scanner.save(datasets)
    with pytest.warns(UserWarning, match=r"Slices \[0, 2\] have \[19, 21\] frames"):
        cine = mmreg.read_cine(scanner.directory)
    expected = np.broadcast_to(np.arange(19)[:, None] * 3990 / 20, (19, 3))
    assert cine.data.shape == (20, 3, 2, 2)
    assert cine.data[:19, :, 0, 1] == pytest.approx(expected, abs=1)
    assert cine.times[:19] == pytest.approx(40 * np.arange(19))
    assert sorted(instance[:2] for instance in cine.instances[19]) == [(17, 2), (18, 1), (19, 0)]


@pytest.mark.parametrize(
    ("missing_frames", "attributes"),
    [([0], {}), ([4], {}), ([9], {"CardiacNumberOfImages": 10}), ([7, 8, 9], {})],
    ids=["first", "inner", "declared last", "several last"],
)
def test_missing_frame_is_not_resampled(scanner, missing_frames, attributes):
    first, second, third = make_prospective_slices(scanner, [10, 10, 10], lambda _: attributes)
    remaining = [dataset for frame, dataset in enumerate(second) if frame not in missing_frames]
    with pytest.raises(mmreg.InputError, match=r"slice 1 .* where the others have 10: a frame .*is missing"):
        mmreg.read_cine(scanner.save(first + remaining + third))


def test_prospective_gating_with_a_nominal_number_of_images_is_resampled(scanner):
    datasets = []
    for index, frame_count in enumerate([19, 20, 21]):
        data = np.ones((frame_count, 1, 4, 4))
        for frame, dataset in enumerate(scanner.make_series(data, first_slice=index)):
            dataset.update({"TriggerTime": 40 * frame, "CardiacNumberOfImages": 21})
            datasets.append(dataset)
    with pytest.warns(UserWarning, match="resampled in time to 20"):
        assert mmreg.read_cine(scanner.save(datasets)).data.shape == (20, 3, 4, 4)
