import numpy as np
import pytest
from numpy.testing import assert_allclose

from mmreg.cine.strain_rates import compute_strain_rates, find_peak_rates
from mmreg.cine.volumes import Phases
from mmreg.phantom import Phantom


def test_peak_rates_match_phantom(fine_exact_beat):
    summary = fine_exact_beat.make_tracking(["lv", "myocardium"]).summary()
    phantom = Phantom((1, 4, 4), frames=200)  # the same slice and cycle, sampled 10 times as often
    strains = [phantom.strains(frame) for frame in range(phantom.frames)]
    interval_seconds = np.diff(fine_exact_beat.times).mean() / 10 / 1000
    for component in strains[0]:
        rates = np.gradient([x[component] / 100 for x in strains], interval_seconds)
        systolic, diastolic = (x[np.abs(x).argmax()] for x in np.split(rates, [phantom.es_frame]))
        assert summary[f"{component}_systolic_rate_per_s"] == pytest.approx(systolic, rel=0.06)
        assert summary[f"{component}_early_diastolic_rate_per_s"] == pytest.approx(diastolic, rel=0.06)


def test_rates_allow_for_uneven_times():
    times = np.cumsum(np.tile([30, 50], 10))
    assert_allclose(compute_strain_rates({"radial": times / 10}, times)["radial"], 1)


@pytest.mark.parametrize(
    "times", [None, range(0, 700, 50), [0, *range(0, 950, 50)]], ids=["none", "few", "equal"]
)
def test_no_rates_without_enough_increasing_times(times):
    assert compute_strain_rates({"radial": np.arange(len(times or range(20)))}, times) == {}


@pytest.mark.parametrize("ed_frame", [0, 7, 11])
def test_early_diastolic_peak_excludes_atrial_contraction(ed_frame):
    rates = np.roll([0, -1, -0.5, 0, 0.3, 0.6, 0.2, 0, 0, 0, 0.9, 0.4], ed_frame)
    assert find_peak_rates("longitudinal", rates, Phases(ed_frame, (ed_frame + 3) % 12)) == (-1, 0.6)
