from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mmreg.core.grid import Grid
from mmreg.core.labels import LV
from mmreg.core.orientation import TYPICAL_APEX_DIRECTION


def compute_exact_rotation(phantom, slice_index, frame):
    """Return a mid-myocardial point's angle about the axis from the base to the apex, right-handed."""
    grid, heart = phantom.grid, phantom.heart
    depth = grid.to_world(np.array([slice_index, 0, 0])) @ TYPICAL_APEX_DIRECTION
    radius = np.mean(
        [(heart.radius + x) * np.sqrt(1 - (depth / (heart.length + x)) ** 2) for x in (0, heart.wall)]
    )
    radial_direction = grid.get_world_axes()[0][:, 2] / grid.spacing[2]
    start = grid.to_voxels(depth * TYPICAL_APEX_DIRECTION + radius * radial_direction)
    end = grid.to_world(phantom.map_points(start, 0, frame))
    return np.degrees(
        np.arctan2(end @ np.cross(TYPICAL_APEX_DIRECTION, radial_direction), end @ radial_direction)
    )


def test_rotations_match_phantom(exact_beat, exact_tracking):
    slice_indices = np.flatnonzero((exact_beat.labels[0] == LV).any((1, 2)))
    basal, apical = (
        np.array([compute_exact_rotation(exact_beat.phantom, index, frame) for frame in range(20)])
        for index in slice_indices[[0, -1]]
    )
    assert abs(apical - basal).max() > 12
    for name, expected in ("basal_rotation", basal), ("apical_rotation", apical), ("twist", apical - basal):
        assert_allclose(exact_tracking.strain.rotations[name], expected, atol=0.2)
        assert exact_tracking.summary()[f"{name}_deg"] == pytest.approx(expected[7], abs=0.2)


@pytest.mark.parametrize("is_oriented", [True, False])
@pytest.mark.parametrize(("flipped_axes", "is_transposed"), [((0,), False), ((1,), False), ((0, 2), True)])
def test_rotations_do_not_depend_on_storage_order(
    exact_beat, exact_tracking, is_oriented, flipped_axes, is_transposed
):
    beat = (
        exact_beat
        if is_oriented
        else replace(exact_beat, grid=Grid(exact_beat.grid.shape, exact_beat.grid.spacing))
    )
    actual = (
        beat.reorder_axes(flipped_axes, is_transposed).make_tracking(["lv", "myocardium"]).strain.rotations
    )
    assert_allclose(list(actual.values()), list(exact_tracking.strain.rotations.values()), atol=1e-3)


def test_single_slice_has_no_twist(tracked_slice):
    assert tracked_slice.tracking.strain.rotations == {}
    assert tracked_slice.tracking.summary()["twist_deg"] is None
