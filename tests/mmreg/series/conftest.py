from functools import cache

import pytest

from mmreg.phantom import Phantom
from mmreg.series.simulation import simulate_series


@pytest.fixture(scope="session")
def make_series():
    """A function that returns a small `SimulatedSeries` of the phantom."""
    phantom = Phantom((56, 64), (3.0, 3.0))

    @cache
    def simulate(contrast="native", motion="shift", seed=0):
        return simulate_series(
            phantom.image(0), phantom.labels(0), phantom.spacing, contrast, motion, seed=seed
        )

    return simulate
