from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import ndimage

import mmreg
from mmreg.cine.strain import find_peak, measure_strain
from mmreg.cine.study import Study
from mmreg.core.grid import Grid
from mmreg.core.image import Cine
from mmreg.core.labels import LV, RV

MID_ANTERIOR = 7
MID_INFERIOR = 10


@pytest.mark.parametrize(
    ("affine", "expected_segment"),
    [
        pytest.param(None, MID_ANTERIOR, id="no_orientation"),
        pytest.param([[1.2, 0, 0.8, 0], [1.6, 0, -0.6, 0], [0, -2, 0, 0]], MID_ANTERIOR, id="head_at_top"),
        pytest.param([[1.2, 0, 0.8, 0], [1.6, 0, -0.6, 0], [0, 2, 0, 0]], MID_INFERIOR, id="head_at_bottom"),
    ],
)
def test_segment_of_static_myocardium_has_lowest_strain(make_phantom_cine, affine, expected_segment):
    """The right ventricle is on the left of the image, and the myocardium at the top does not move."""
    phantom, frames = make_phantom_cine(orientation=180.0, twist=(0.0, 0.0))
    indices = np.indices(phantom.shape)
    center = np.array(ndimage.center_of_mass(phantom.labels(0) == LV))
    row_offsets, column_offsets = indices - center[:, None, None]
    motion_scale = np.clip(np.abs(np.arctan2(column_offsets, -row_offsets)) - 0.5, 0, 1)
    systolic_frame = ndimage.map_coordinates(frames[0], indices + motion_scale * phantom.displacement(2, 0))
    cine = Cine(np.stack([frames[0], systolic_frame]), Grid(phantom.shape, (2, 2), affine))
    segments = mmreg.track(cine, phantom.labels(0)).strain.segments
    peaks = {number: abs(find_peak(curves["radial"])) for number, curves in segments.items()}
    assert min(peaks, key=peaks.get) == expected_segment


def reorder_affine(affine, shape, flipped_axes, is_transposed):
    """Return the affine of a stack (z, y, x) after `flipped_axes` are reversed, and y and x exchanged."""
    affine = np.array(affine, float)
    for axis in flipped_axes:
        affine[:, 3] += (shape[axis] - 1) * affine[:, 2 - axis]
        affine[:, 2 - axis] *= -1
    return affine[:, [1, 0, 2, 3]] if is_transposed else affine


def measure_reordered_segments(tracking, affine, flipped_axes=(), is_transposed=False):
    """Return the segments' curves for the same masks and motion in another storage order."""
    axes = [0, 2, 1] if is_transposed else [0, 1, 2]

    def reorder_array(array):
        array = np.flip(np.asarray(array), [axis - 3 for axis in flipped_axes])
        return (array.swapaxes(-1, -2) if is_transposed else array).copy()

    signs = np.where(np.isin(range(3), flipped_axes), -1, 1).astype(np.float32)[:, None, None, None]
    forward = torch.from_numpy(reorder_array(signs * tracking.motion.forward.numpy())[:, axes])
    masks = tracking.measurements.masks
    masks = replace(
        masks,
        in_plane_masks={value: reorder_array(mask) for value, mask in masks.in_plane_masks.items()},
        slice_occupancy={
            value: x[:, ::-1] if 0 in flipped_axes else x for value, x in masks.slice_occupancy.items()
        },
    )
    affine = reorder_affine(affine, tracking.motion.grid.shape, flipped_axes, is_transposed)
    grid = Grid(forward.shape[2:], masks.spacing, affine)
    study = Study(Cine(np.zeros((1, *grid.shape)), grid))
    segments = measure_strain(masks, replace(tracking.motion, forward=forward, grid=grid), study).segments
    return {number: list(curves.values()) for number, curves in segments.items()}


def make_affine(directions, spacing):
    return np.column_stack([np.array(directions) * spacing[::-1], [10, -20, 30]])


AXIAL = np.eye(3)
CORONAL = [[1, 0, 0], [0, 0, 1], [0, -1, 0]]
SHORT_AXIS = [[0.6, 0, 0.8], [0.8, 0, -0.6], [0, -1, 0]]
NEARLY_AXIAL = [[1, 0, 0], [0, 0.995, -0.1], [0, 0.1, 0.995]]
RV_LOWER = [[0.8, 0, -0.6], [0, 1, 0], [0.6, 0, 0.8]]
RV_HIGHER = [[0.8, 0, 0.6], [0, 1, 0], [-0.6, 0, 0.8]]


@pytest.fixture(scope="module")
def small_stack_tracking(make_phantom_cine):
    phantom, frames = make_phantom_cine((4, 36, 40), (18.0, 3.0, 3.0), frames=2)
    return mmreg.track(frames, phantom.labels(0), frame=0, spacing=phantom.spacing)


@pytest.fixture(scope="module")
def long_axis_cine(make_phantom_cine):
    phantom, frames = make_phantom_cine((64, 1, 64), (2.0, 2.0, 2.0), frames=2, orientation=180.0)
    return frames[:, :, 0], phantom.labels(0)[:, 0]


@pytest.fixture(scope="module")
def long_axis_tracking(long_axis_cine):
    return mmreg.track(*long_axis_cine, frame=0, spacing=2)


@pytest.mark.parametrize(
    ("fixture_name", "directions", "segment_count"),
    [
        *(("small_stack_tracking", x, 16) for x in (AXIAL, CORONAL, SHORT_AXIS, NEARLY_AXIAL)),
        *(("long_axis_tracking", x, 6) for x in (AXIAL, RV_LOWER)),
    ],
)
def test_segments_do_not_depend_on_storage_order(request, fixture_name, directions, segment_count):
    tracking = request.getfixturevalue(fixture_name)
    affine = make_affine(directions, tracking.motion.grid.spacing)
    expected = measure_reordered_segments(tracking, affine)
    assert len(expected) == segment_count
    for flipped_axes, is_transposed in product([(), (1,), (0, 2)], [False, True]):
        actual = measure_reordered_segments(tracking, affine, flipped_axes, is_transposed)
        assert list(actual) == list(expected)
        assert_allclose(list(actual.values()), list(expected.values()), atol=0.01)


@pytest.mark.parametrize("directions", [AXIAL, CORONAL])
def test_axis_aligned_header_in_display_order_gives_segments_of_array(small_stack_tracking, directions):
    affine = make_affine(directions, small_stack_tracking.grid.spacing)
    actual = measure_reordered_segments(small_stack_tracking, affine)
    expected = [list(curves.values()) for curves in small_stack_tracking.strain.segments.values()]
    assert_allclose(list(actual.values()), expected)


def test_long_axis_view_with_right_ventricle_above_left_has_no_segments(long_axis_tracking):
    affine = make_affine(RV_HIGHER, long_axis_tracking.motion.grid.spacing)
    assert measure_reordered_segments(long_axis_tracking, affine) == {}


def test_long_axis_view_with_only_outflow_tract_has_no_segments(long_axis_cine):
    frames, labels = long_axis_cine
    rv_rows = np.flatnonzero((labels == RV).any(1))
    is_apical = np.arange(len(labels))[:, None] > np.median(rv_rows)
    strain = mmreg.track(frames, np.where(is_apical & (labels == RV), 0, labels), frame=0, spacing=2).strain
    assert strain.segments == {}
    assert strain.curves["longitudinal"][1] < -10
