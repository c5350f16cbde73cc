import math

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import cdist

from mmreg import InputError
from mmreg.metrics import dice, endpoint_error, hausdorff, mean_squared_error


def make_rectangle(row_range, column_range):
    mask = np.zeros((20, 30), bool)
    mask[slice(*row_range), slice(*column_range)] = True
    return mask


def test_dice_is_twice_the_overlap_over_the_sum():
    a = make_rectangle((0, 10), (0, 10))
    assert dice(a, make_rectangle((0, 10), (5, 25))) == pytest.approx(2 * 50 / 300)
    assert dice(a, a) == 1
    assert dice(a, ~a) == 0


def test_hausdorff_is_symmetric_and_uses_the_spacing():
    small = make_rectangle((5, 10), (5, 10))
    large = make_rectangle((5, 13), (5, 14))
    assert hausdorff(small, large) == hausdorff(large, small) == 5
    assert hausdorff(small, large, (4, 1.25)) == 13


def test_hausdorff_is_between_boundaries_not_regions():
    filled = make_rectangle((0, 19), (0, 19))
    assert hausdorff(filled, filled & ~make_rectangle((9, 10), (9, 10))) == 8


def test_hausdorff_matches_brute_force_over_boundary_voxels():
    rng = np.random.default_rng(0)
    spacing = (5.0, 1.0, 1.5)
    a, b = (ndimage.gaussian_filter(rng.normal(size=(6, 20, 24)), 2) > 0.05 for _ in range(2))
    distances = cdist(*(np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in (a, b)))
    assert hausdorff(a, b, spacing) == pytest.approx(max(distances.min(0).max(), distances.min(1).max()))


def test_metrics_are_nan_without_voxels_to_compare():
    empty = make_rectangle((0, 0), (0, 0))
    non_empty = make_rectangle((0, 5), (0, 5))
    assert dice(empty, non_empty) == 0
    assert math.isnan(dice(empty, empty))
    assert math.isnan(hausdorff(empty, non_empty))
    assert math.isnan(mean_squared_error(np.full(3, np.nan), np.zeros(3)))


def test_mean_squared_error_skips_nan_and_does_not_overflow_integers():
    assert mean_squared_error(np.array([1, np.nan, 3]), np.array([0, 0, 0])) == 5
    assert mean_squared_error(np.array([0], np.uint8), np.array([200], np.uint8)) == 40000


def test_endpoint_error_is_in_the_units_of_the_spacing():
    error = endpoint_error(np.ones((2, 4, 5)), np.zeros((2, 4, 5)), (3, 4))
    assert np.array_equal(error, np.full((4, 5), 5))


@pytest.mark.parametrize("metric", [dice, hausdorff, mean_squared_error])
def test_metrics_reject_different_shapes_instead_of_broadcasting(metric):
    with pytest.raises(InputError, match=r"\(4, 4\) and \(4, 1\)"):
        metric(np.ones((4, 4), bool), np.ones((4, 1), bool))
