"""The septum that is found in the images, against the one that ACDC's right-ventricle label gives."""

from functools import partial

import numpy as np
import pytest

import mmreg
from mmreg.core.labels import STRUCTURES

from .test_cine import acdc_pairs, time_without_baseline  # noqa: F401

pytestmark = pytest.mark.long
HALF_SEGMENT_DEGREES = 30


def find_septum_angle(pair, names):
    """Return the septum's direction in degrees, from a static cine with the labels of `names`."""
    structures = {name: STRUCTURES[name] for name in names}
    labels = np.where(np.isin(pair.fixed_labels, list(structures.values())), pair.fixed_labels, 0)
    tracking = mmreg.track([pair.fixed] * 2, labels, frame=0, spacing=pair.spacing, structures=structures)
    return np.degrees(np.arctan2(*tracking.strain.local.septum_direction))


@pytest.mark.parametrize("names", [("lv", "myocardium"), ("lv",)], ids="+".join)
def test_septum_without_right_ventricle_label(harness, acdc_pairs, names):  # noqa: F811
    expected = [find_septum_angle(pair, STRUCTURES) for pair in acdc_pairs]
    actual = []

    def append_angle(pair):
        actual.append(find_septum_angle(pair, names))

    calls = [partial(append_angle, pair) for pair in acdc_pairs]
    row = time_without_baseline(harness, f"septum from the labels of {', '.join(names)}", calls)
    errors = np.abs((np.subtract(actual[-len(expected) :], expected) + 180) % 360 - 180)
    row.note = (
        f"error: mean {errors.mean():.0f}°, largest {errors.max():.0f}°, "
        f"{np.sum(errors > HALF_SEGMENT_DEGREES)} of {len(errors)} over {HALF_SEGMENT_DEGREES}°"
    )
