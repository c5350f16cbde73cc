from itertools import chain

import numpy as np
import pytest

import mmreg


def test_short_axis_stack_is_preferred_to_larger_axial_stack(scanner, voxels):
    axial = scanner.make_series(np.ones((6, 9, 8, 10)), 2, axes=(1, 0, 0, 0, 1, 0))
    assert mmreg.read_cine(scanner.save(axial + scanner.make_series(voxels))).series == "5"


@pytest.mark.parametrize(
    "overrides",
    [{}, {"first_slice": 0.3}, {"pixel": (2, 2)}, {"StudyInstanceUID": "1.2.4"}, {"PatientID": "other"}],
)
def test_two_complete_stacks_are_ambiguous(scanner, voxels, overrides):
    second_stack = scanner.make_series(voxels // 2, 20, **overrides)
    directory = scanner.save(chain(second_stack, *scanner.make_series_per_slice(voxels)))
    with pytest.raises(mmreg.InputError, match=r"several series are candidates: 10-14 .*; 20 .*--series"):
        mmreg.read_cine(directory)
    assert np.array_equal(mmreg.read_cine(directory, series=20).data, voxels // 2)


def test_single_slice_views_are_ambiguous(scanner, voxels):
    views = scanner.make_series(voxels[:, :1], 3, axes=scanner.LONG_AXIS) + scanner.make_series(
        voxels[:, :1], 4
    )
    with pytest.raises(mmreg.InputError, match="several series"):
        mmreg.read_cine(scanner.save(views))


def test_partly_malformed_series_list_is_rejected(scanner, voxels):
    with pytest.raises(mmreg.InputError, match="no series 5,x, only 5 "):
        mmreg.read_cine(scanner.save(scanner.make_series(voxels)), series="5,x")
