import numpy as np
import pytest
from scipy import ndimage

import mmreg
from mmreg.series.heart_location import find_ventricle


@pytest.mark.parametrize("contrast", ["native", "post-contrast", "perfusion"])
def test_ventricle_is_found_away_from_the_center(make_series, contrast):
    series = make_series(contrast, "none")
    _, pixel = find_ventricle(np.pad(series.frames, [(0, 0), (0, 50), (40, 0)]), pixel_mm=3)
    assert np.subtract(pixel, (0, 40)) == pytest.approx(ndimage.center_of_mass(series.myocardium), abs=2)


def test_stomach_of_a_real_series_is_not_taken_for_the_ventricle(data_directory):
    pytest.importorskip("nibabel")
    frames = mmreg.read_cine(data_directory / "molli" / "molli.nii.gz").data[:, 0]
    _, pixel = find_ventricle(frames, pixel_mm=1.4)
    assert pixel == pytest.approx((107, 107), abs=6)
