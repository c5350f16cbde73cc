import numpy as np
from numpy.testing import assert_array_equal


def test_point_is_assigned_to_element_between_its_spokes(exact_tracking):
    local_strain = exact_tracking.strain.local
    spoke_points = local_strain.contours[2].compute_points()[1]
    elements = local_strain.find_elements((spoke_points + np.roll(spoke_points, -1, 0)) / 2 + [0.4, 0, 0])
    assert_array_equal(elements.contours, 2)
    assert_array_equal(elements.spokes, range(len(spoke_points)))


def test_strain_is_nan_beyond_measured_slices(exact_tracking):
    local_strain = exact_tracking.strain.local
    points = local_strain.contours[0].compute_points()[1, 0] - np.array([[0.5, 0, 0], [0.6, 0, 0]])
    values = local_strain.get_values("radial", 7, local_strain.find_elements(points))
    assert_array_equal(np.isnan(values), [False, True])
