from itertools import chain

import numpy as np
import pytest

import mmreg
from mmreg.io.readers import list_series


def list_stacks(directory):
    """Return the rows of `list_series` without the header, the size in pixels and the description."""
    return [row[:3] + row[5:] for row in list_series(directory)[1:]]


def test_series_per_slice_are_assembled_among_views_localizers_and_maps(scanner, voxels):
    view = scanner.make_series(voxels[:, :1], 3, axes=scanner.LONG_AXIS, SeriesDescription="SAX stack")
    localizers = scanner.make_series(np.ones((1, 9, 8, 10)), 1, first_slice=-2)
    maps = scanner.make_series(np.ones((8, 5, 6, 6)), 30, SequenceName="tfi_map", TriggerTime=600)
    tagging = scanner.make_series(voxels[:, :2] // 2, 40, first_slice=1, SequenceName="*tl2d1r5")
    directory = scanner.save(chain(view, localizers, maps, tagging, *scanner.make_series_per_slice(voxels)))
    cine = mmreg.read_cine(directory)
    assert (cine.series, cine.notes) == ("10-14", ())
    assert np.array_equal(cine.data, voxels)
    assert list_stacks(directory) == [
        ["1", "9", "1", ""],
        ["3", "1", "6", ""],
        ["10-14", "5", "6", "default"],
        ["30", "5", "8", ""],
        ["40", "2", "6", ""],
    ]
    assert np.array_equal(mmreg.read_cine(directory, series=3).data, voxels[:, :1])
    assert np.array_equal(mmreg.read_cine(directory, series="11-12,13").data, voxels[:, 1:4])
    with pytest.raises(mmreg.InputError, match=r"no series 99, only .*10-14 \(5 slices of 6 frames\)"):
        mmreg.read_cine(directory, series=99)


@pytest.mark.parametrize(
    "earlier_shape", [(6, 1, 8, 10), (4, 1, 8, 10), (6, 1, 12, 10)], ids=["same", "fewer frames", "more rows"]
)
def test_repeated_slice_uses_later_acquisition(scanner, voxels, earlier_shape):
    slices = scanner.make_series_per_slice(voxels)
    earlier = scanner.make_series(np.ones(earlier_shape), 12, first_slice=2)
    later = scanner.make_series(voxels[:, [2]], 15, first_slice=2)
    slices[2] = earlier + later
    with pytest.warns(UserWarning, match="Slice 2 was acquired again; the later, in series 15"):
        cine = mmreg.read_cine(scanner.save(chain(*slices)))
    assert np.array_equal(cine.data, voxels)
    assert cine.series == "10-11,13-15"


def test_view_between_slices_is_separate_stack(scanner, voxels):
    directory = scanner.save(
        scanner.make_series(voxels) + scanner.make_series(voxels[:, :1], 6, first_slice=1.5)
    )
    assert list_stacks(directory) == [["5", "5", "6", "default"], ["6", "1", "6", ""]]


def test_stack_repeated_within_series_gives_numbered_names(scanner, voxels):
    rest = scanner.make_series(voxels, AcquisitionNumber=1)
    stress = scanner.make_series(voxels // 2, AcquisitionNumber=2)
    directory = scanner.save(rest + stress)
    assert list_stacks(directory) == [["5.1", "5", "6", ""], ["5.2", "5", "6", ""]]
    assert np.array_equal(mmreg.read_cine(directory, series="5.2").data, voxels // 2)


def test_frames_without_trigger_times_are_ordered_by_instance_number(scanner, voxels):
    cine = mmreg.read_cine(scanner.save(scanner.make_series(voxels, TriggerTime=None)))
    assert np.array_equal(cine.data, voxels)
    assert cine.times is None
