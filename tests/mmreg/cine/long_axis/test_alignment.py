from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mmreg.cine.long_axis.alignment import align_view
from mmreg.cine.study import Study


def test_align_view_finds_the_shift_and_end_systole_at_another_heart_rate(stack, make_view):
    view, cine = make_view("four_chamber", 8, (-5, 2, 3))
    section, positions = align_view(stack.measure_anatomy(), Study(cine))
    assert_allclose(section.shift, (-5, 2, 3), atol=1.5)
    assert positions[0] == 0
    assert positions[stack.phantom.es_frame] == pytest.approx(view.es_frame, abs=0.3)


def test_align_view_finds_the_first_frame_of_a_rotated_cycle(stack, make_view):
    _, cine = make_view("two_chamber")
    _, positions = align_view(stack.measure_anatomy(), Study(replace(cine, data=np.roll(cine.data, 2, 0))))
    assert_allclose(positions[:3], [2, 3, 4], atol=0.3)
