import pytest

import mmreg
from mmreg.io.readers import list_series


@pytest.fixture
def read_all_labels(read_labels):
    """A function that returns the labels of the slices of each stack that `list_series` lists."""
    return lambda directory: sorted(read_labels(directory, row[0])[0] for row in list_series(directory)[1:])


@pytest.mark.parametrize("per_slice", [False, True])
@pytest.mark.parametrize(
    ("stress_positions", "stress_heartbeat", "third_positions"),
    [
        (range(-1, 6), 500, []),
        (range(1, 4), 900, []),
        ([0, 2, 4], 600, [7, 8, 9]),
        ([3, 2], 600, [0.4, 1.4, 2.4]),
        ([2.3, 3.3, 4.3, 5.3], 900, [7.4, 8.1, 8.8]),
        ([5, 6], 500, []),
    ],
)
def test_rest_and_stress_stacks_are_each_listed_whole(
    scanner, make_stack, read_all_labels, per_slice, stress_positions, stress_heartbeat, third_positions
):
    rest = make_stack(1, range(5), 10, per_slice=per_slice)
    stress = make_stack(2, stress_positions, 15, stress_heartbeat, per_slice=per_slice)
    third = make_stack(3, third_positions, 30, per_slice=per_slice)
    expected = [[1] * 5, [2] * len(stress_positions), [3] * len(third_positions)]
    assert read_all_labels(scanner.save(rest + stress + third)) == list(filter(None, expected))


def test_rounds_in_one_series_without_acquisition_numbers_are_separated(scanner, make_stack, read_all_labels):
    datasets = make_stack(1, range(3), 5, per_slice=False) + make_stack(2, range(4), 5, 500, per_slice=False)
    assert read_all_labels(scanner.save(datasets)) == [[1] * 3, [2] * 4]


def test_stress_slice_is_named_and_not_spliced(scanner, make_stack, read_labels):
    labels, notes = read_labels(scanner.save(make_stack(1, range(5), 10) + make_stack(2, [2], 15, 500)))
    assert labels == [1] * 5
    assert "Series 15 (1 slices of 4 frames) is near the stack, but is not used: it has a heartbeat" in notes


def test_stress_slice_does_not_fill_hole(scanner, make_stack):
    datasets = make_stack(1, [0, 1, 3, 4], 10) + make_stack(2, [2], 15, 500)
    with pytest.raises(mmreg.InputError, match=r"a slice is missing.*series 15 .* is not part of it"):
        mmreg.read_cine(scanner.save(datasets))


def test_repeats_stay_in_their_round(scanner, make_stack, read_all_labels):
    rest = make_stack(1, range(5), 10) + make_stack(2, [1, 3], 15, 800)
    stress = make_stack(3, range(4), 17, 500) + make_stack(4, [1], 21, 520)
    assert read_all_labels(scanner.save(rest + stress)) == [[1, 2, 1, 2, 1], [3, 4, 3, 3]]


@pytest.mark.parametrize(
    ("positions", "heartbeats"),
    [(range(6), [1050, 980, 900, 840, 760, 700]), ([0, 2, 4, 1, 3, 5], 900), ([3, 0, 4, 5, 1, 2], 900)],
    ids=["drift", "interleaved", "unordered"],
)
def test_one_round_gives_one_stack(scanner, make_stack, read_labels, positions, heartbeats):
    assert read_labels(scanner.save(make_stack(1, positions, 10, heartbeats))) == ([1] * 6, "")


def test_slice_with_irregular_heartbeat_is_used_and_named(scanner, make_stack, read_labels):
    labels, notes = read_labels(scanner.save(make_stack(1, range(5), 10, [900, 880, 450, 910, 900])))
    assert labels == [1] * 5
    assert "Slice 2, in series 12, is used, but has a heartbeat" in notes


@pytest.mark.parametrize("rest_slice_count", [3, 5])
def test_longer_stress_stack_is_not_default(scanner, make_stack, rest_slice_count):
    datasets = make_stack(1, range(rest_slice_count), 10) + make_stack(2, range(7), 20, 500)
    with pytest.raises(mmreg.InputError, match=r"several series are candidates: 10-1. .*; 20-26"):
        mmreg.read_cine(scanner.save(datasets))


@pytest.mark.parametrize("per_slice", [False, True])
@pytest.mark.parametrize("positions", [[5], [5, 6, 7]])
def test_later_slices_at_a_faster_heart_rate_do_not_extend_the_stack(
    scanner, make_stack, read_labels, per_slice, positions
):
    rest = make_stack(1, range(5), 10, 800, per_slice=per_slice)
    labels, notes = read_labels(scanner.save(rest + make_stack(2, positions, 20, 600, per_slice=per_slice)))
    assert labels == [1] * 5
    assert "is not used: it has a heartbeat whose duration differs by a factor of 1.3" in notes


@pytest.mark.parametrize("series", [3, 20], ids=["earlier", "later"])
@pytest.mark.parametrize(
    "attributes", [{"RepetitionTime": 4.2, "FlipAngle": 45}, {"RepetitionTime": 3.5, "FlipAngle": 35}]
)
def test_slice_of_a_similar_sequence_is_not_a_repeat(
    scanner, make_stack, read_all_labels, series, attributes
):
    cine = make_stack(1, range(4), 10, RepetitionTime=3.5, FlipAngle=45)
    assert read_all_labels(scanner.save(cine + make_stack(2, [1], series, **attributes))) == [[1] * 4, [2]]


def test_repeat_with_slightly_other_parameters_replaces_its_slice(scanner, make_stack, read_all_labels):
    cine = make_stack(1, range(3), 10, RepetitionTime=3.5, FlipAngle=45)
    repeat = make_stack(2, [1], 20, RepetitionTime=3.6, FlipAngle=42)
    assert read_all_labels(scanner.save(cine + repeat)) == [[1, 2, 1]]


@pytest.mark.parametrize("rest_slice_count", [3, 5])
def test_longer_stress_stack_without_trigger_times_is_not_default(scanner, make_stack, rest_slice_count):
    rest = make_stack(1, range(rest_slice_count), 10, TriggerTime=None, HeartRate=60)
    stress = make_stack(2, range(7), 20, TriggerTime=None, HeartRate=110)
    with pytest.raises(mmreg.InputError, match="several series are candidates"):
        mmreg.read_cine(scanner.save(rest + stress))


def test_end_slice_of_a_steep_drift_in_heart_rate_is_used(scanner, make_stack, read_labels):
    labels, _ = read_labels(scanner.save(make_stack(1, range(6), 10, range(480, 960, 80))))
    assert labels == [1] * 6
