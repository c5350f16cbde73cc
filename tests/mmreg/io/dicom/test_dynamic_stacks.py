import numpy as np
import pytest

from mmreg.core.errors import InputError
from mmreg.io.readers import list_series, stream_series

pydicom = pytest.importorskip("pydicom")
dynamic_reader = pytest.importorskip("mmreg.io.dicom.dynamic_reader")

INVERSION_TIMES = [100, 1100, 2100, 3100, 180, 1180]  # in order of acquisition
INVERSION_ORDER = np.argsort(INVERSION_TIMES)


def read_series(directory, series=None):
    header, frames = stream_series(directory, series=series)
    return header, np.array(list(frames))


@pytest.fixture
def make_dynamic(scanner):
    """As `Scanner.make_series`, with a frame for each heartbeat from just before midnight."""

    def make_datasets(data, series, *, inversion_times=None, **options):
        datasets = scanner.make_series(data, series, **options)
        for index, dataset in enumerate(datasets):
            slice_index, frame_index = divmod(index, len(data))
            dataset.TriggerTime = 300 + 100 * slice_index + 2.5 * (frame_index % 2)
            prefix, seconds = ("2359", 58 + frame_index) if frame_index < 2 else ("0000", frame_index - 2)
            dataset.AcquisitionTime = f"{prefix}{seconds:02d}.{slice_index}"
            dataset.InversionTime = 110 if inversion_times is None else inversion_times[frame_index]
        return datasets

    return make_datasets


def test_molli_slices_are_read_by_inversion_time_without_maps_or_cines(scanner, make_dynamic, voxels):
    datasets = scanner.make_series(voxels // 2, 3)
    for index in range(3):
        data = voxels[:, [index]]
        options = {"first_slice": 2 * index, "inversion_times": np.add(INVERSION_TIMES, index).tolist()}
        datasets += make_dynamic(data, 10 + 3 * index, **options)
        datasets += make_dynamic(
            data // 2, 11 + 3 * index, ImageType=["ORIGINAL", "PRIMARY", "M", "MOCO"], **options
        )
        datasets += make_dynamic(
            data[:1], 12 + 3 * index, ImageType=["DERIVED", "PRIMARY", "T1 MAP"], **options
        )
    directory = scanner.save(datasets)
    header, frames = read_series(directory)
    assert np.array_equal(frames, voxels[INVERSION_ORDER, :3])
    assert header.grid.spacing == pytest.approx((20, 1.5, 1.25))
    assert header.frame_attributes["inversion_times_ms"][:2] == [[100, 101, 102], [180, 181, 182]]
    assert header.times is None
    assert [row[0] for row in list_series(directory, is_dynamic=True) if row[-1]] == ["10,13,16"]
    assert np.array_equal(read_series(directory, 14)[1], voxels[INVERSION_ORDER, 1:2] // 2)


@pytest.mark.parametrize("layout", ["a series for each image", "a map in the series", "enhanced"])
def test_other_layouts_of_molli_give_the_same_frames(scanner, make_dynamic, voxels, layout):
    data = voxels[:, :1]
    datasets = make_dynamic(data, 20, inversion_times=INVERSION_TIMES)
    if layout == "a series for each image":
        for index, dataset in enumerate(datasets):
            dataset.update(
                {"SeriesNumber": 20 + index, "SeriesInstanceUID": f"1.2.{index}", "InstanceNumber": 1}
            )
    elif layout == "a map in the series":
        datasets += make_dynamic(data[:1] // 2, 20, ImageType=["ORIGINAL", "PRIMARY", "T1 MAP", "T1"])
    else:
        datasets = datasets[:1]
        del datasets[0].InversionTime
        groups = [pydicom.Dataset() for _ in INVERSION_TIMES]
        for group, time in zip(groups, INVERSION_TIMES, strict=True):
            group.MRModifierSequence = [pydicom.Dataset()]
            group.MRModifierSequence[0].InversionTimes = float(time)
        datasets[0].PerFrameFunctionalGroupsSequence = groups
        datasets[0].set_pixel_data(data[:, 0].astype(np.uint16), "MONOCHROME2", 12)
    assert np.array_equal(read_series(scanner.save(datasets))[1], data[INVERSION_ORDER])


def test_perfusion_is_read_by_acquisition_time_without_its_input_function(
    scanner, make_dynamic, voxels, monkeypatch
):
    monkeypatch.setattr(dynamic_reader, "CHUNK_VOXELS", 4 * voxels[0].size)
    datasets = make_dynamic(voxels, 7, FlipAngle=15)
    for dataset, number in zip(datasets, np.random.default_rng(0).permutation(30), strict=True):
        dataset.InstanceNumber = int(number)
    for dataset in datasets[::6]:  # weighted by proton density
        dataset.update({"FlipAngle": 5, "InversionTime": 0})
    header, frames = read_series(scanner.save(datasets + make_dynamic(voxels[:, :1, :4, :4], 8)))
    assert np.array_equal(frames, voxels)
    assert header.times == (0, 1000, 2000, 3000, 4000, 5000)
    assert header.frame_attributes["acquisition_times_ms"][1] == [1000, 1100, 1200, 1300, 1400]


def test_rest_and_stress_need_a_choice(scanner, make_dynamic, voxels):
    directory = scanner.save(make_dynamic(voxels, 7) + make_dynamic(voxels // 2, 9))
    with pytest.raises(InputError, match=r"several series are candidates: 7 \(5 slices of 6 frames\); 9"):
        stream_series(directory)
    assert np.array_equal(read_series(directory, "9")[1], voxels // 2)
    with pytest.raises(InputError, match="it has no series 8, only 7"):
        stream_series(directory, series=8)


def test_unevenly_spaced_slices_are_separate_stacks(scanner, make_dynamic, voxels):
    datasets = make_dynamic(voxels[:, :4], 7)
    directory = scanner.save(datasets[:12] + datasets[18:])
    with pytest.raises(InputError, match=r"7\.1 .* 7\.2 .* 7\.3"):
        stream_series(directory)
    assert np.array_equal(read_series(directory, "7.3")[1], voxels[:, 3:4])


@pytest.mark.parametrize("missing_index", [2, 8])
def test_missing_frame_is_rejected(scanner, make_dynamic, voxels, missing_index):
    datasets = make_dynamic(voxels, 7)
    del datasets[missing_index]
    with pytest.raises(InputError, match="has 5 frames where the others have 6"):
        stream_series(scanner.save(datasets))
