import numpy as np
import pytest

import mmreg
from mmreg.cine.long_axis.sources import list_view_sources, read_study_and_views


@pytest.fixture
def study_directory(scanner):
    """A stack, two long-axis cines, and a long-axis localiser and tagged cine."""
    view = np.ones((4, 1, 8, 8))
    return scanner.save(
        scanner.make_series(np.ones((4, 5, 8, 8)))
        + scanner.make_series(view, 6, axes=scanner.LONG_AXIS)
        + scanner.make_series(view, 7, axes=(0.48, -0.36, 0.8, 0.64, -0.48, -0.6))
        + scanner.make_series(view[:1], 8, first_slice=9, axes=scanner.LONG_AXIS)
        + scanner.make_series(view, 9, axes=scanner.LONG_AXIS, SequenceName="tag2d1")
    )


def test_long_axis_selects_the_cines_of_a_dicom_study(study_directory, write_nifti, make_oblique_affine):
    path = write_nifti("view.nii", np.ones((3, 2, 8, 8), np.float32), make_oblique_affine((8, 2, 2)))
    for long_axis, expected_names in [
        ("auto", ["series 6", "series 7"]),
        ("none", []),
        ([7, path], ["series 7", "long_axis[1], slice 0", "long_axis[1], slice 1"]),
    ]:
        _, views = read_study_and_views(study_directory, None, None, list_view_sources(long_axis))
        assert [view.name for view in views] == expected_names
        assert all(view.read_cine().data.shape[1:] == (1, 8, 8) for view in views)
    with pytest.raises(mmreg.InputError, match="no series 12"):
        read_study_and_views(study_directory, None, None, ["12"])


@pytest.mark.parametrize(
    ("long_axis", "message"),
    [
        (14, "long_axis=14 requires a DICOM directory"),
        (["none", "14"], "cannot be combined"),
        (np.ones((3, 8, 8)), "with a position in the patient, not ndarray"),
    ],
)
def test_track_rejects_invalid_long_axis(stack, long_axis, message):
    with pytest.raises(mmreg.InputError, match=message):
        mmreg.track(stack.cine, stack.labels, long_axis=long_axis)


def test_track_rejects_views_beside_a_single_slice(make_view):
    view, cine = make_view("two_chamber")
    with pytest.raises(mmreg.InputError, match="requires a short-axis stack with labels"):
        mmreg.track(cine, view.labels(0), frame=0, long_axis=cine)
