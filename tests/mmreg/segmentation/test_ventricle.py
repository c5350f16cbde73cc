"""The consistency of a ventricle across slices, on made-up probabilities."""

import numpy as np

from mmreg.models.weights import Weights
from mmreg.segmentation.prediction import Prediction
from mmreg.segmentation.ventricle import draw_labels, extract_sections

ROWS, COLUMNS = np.indices((64, 64))


def draw_ring(radius, center=(24, 24), wall=3):
    distances = np.hypot(ROWS - center[0], COLUMNS - center[1])
    return np.select([distances < radius, distances < radius + wall], [3, 2])


def select_labels(slices, values=(2, 3), wall_intensities=0.2):
    """Return the slices from the base to the apex, and the labels, for a network that is sure of `slices`."""
    slices = np.array(slices)
    probabilities = np.stack([slices == value for value in (0, *values)], 1).astype(np.float32)
    prediction = Prediction(
        probabilities, Weights(None, {}, {}, values), (slice(0, 64), slice(0, 64)), (2.0, 2.0)
    )
    images = np.select([slices == 2, slices > 0], [np.reshape(wall_intensities, (-1, 1, 1)), 1.0])
    sections = extract_sections(prediction, images)
    return list(sections), draw_labels(prediction, sections, slices.shape)


def test_atrium_without_a_wall_and_detached_rings_are_dropped():
    ventricle = [draw_ring(radius) for radius in (13, 12, 10, 6)]
    stomach = draw_ring(5, (54, 54))
    slices = [draw_ring(11, wall=0), *ventricle[:3], ventricle[3] + stomach, stomach]
    for step in 1, -1:
        indices, labels = select_labels(slices[::step])
        assert indices == [1, 2, 3, 4][::step]
        np.testing.assert_array_equal(labels[::step], [0 * stomach, *ventricle, 0 * stomach])


def test_basal_slice_with_a_bright_wall_is_dropped():
    slices = [draw_ring(radius) for radius in (13, 13, 12, 10, 6)]
    assert select_labels(slices, wall_intensities=[0.6, 0.3, 0.2, 0.2, 0.6])[0] == [1, 2, 3, 4]


def test_one_missing_slice_is_interpolated():
    _, labels = select_labels([draw_ring(12), 0 * ROWS, draw_ring(12), draw_ring(8)])
    np.testing.assert_array_equal(labels[1], draw_ring(12))


def test_largest_right_ventricle_is_kept():
    expected = draw_ring(12)
    expected[10:40, 42:50] = 1
    noisy = expected.copy()
    noisy[60:, :3] = 1
    np.testing.assert_array_equal(select_labels([noisy], (1, 2, 3))[1], [expected])
