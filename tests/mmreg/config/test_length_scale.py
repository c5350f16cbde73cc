import numpy as np
import pytest

from mmreg.config.length_scale import estimate_length_scale


@pytest.mark.parametrize(
    ("spacing", "extent", "expected"),
    [
        ((0.1, 0.1), 12.8, 1 / 15),
        ((1.0, 0.1, 0.1), 51.2, 1 / 15),
        ((0.05, 0.05), 25.6, 1 / 15),
        ((0.3, 0.3, 1.5), 76.8, 1 / 5),
        ((0.5, 0.5), 60.0, 1),
        ((0.3, 0.3, 0.3), 153.6, 1),
        ((10.0, 1.5, 1.5), 384.0, 1),
    ],
    ids=["mouse crop", "mouse stack", "oversampled mouse", "rat", "human crop", "human CT", "human MRI"],
)
def test_length_scale_follows_the_species(spacing, extent, expected):
    assert estimate_length_scale(spacing, extent) == pytest.approx(expected)


@pytest.mark.parametrize("size", [128, 384])
def test_length_scale_is_continuous_in_the_spacing(size):
    scales = [estimate_length_scale((h, h), size * h) for h in np.geomspace(0.01, 2, 5000)]
    assert np.abs(np.diff(np.log(scales))).max() < 0.01
