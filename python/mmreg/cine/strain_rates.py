"""Strain rates: the derivatives of strain curves with respect to time, in 1/s."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmreg.cine.volumes import Phases

MIN_FRAMES_FOR_RATES = 15  # with fewer, systole and early filling have under 5 frames each
EARLY_DIASTOLE_FRACTION = 2 / 3  # of diastole. The atria contract in the rest.


class PeakRates(NamedTuple):
    """The peaks of a strain rate in 1/s, or None for a phase that has no frames."""

    systolic: float | None
    early_diastolic: float | None


def get_time_axis(times: Sequence[float] | None) -> Sequence[float] | None:
    """Return `times` if they increase from frame to frame, and otherwise None."""
    return times if times is not None and np.all(np.diff(times) > 0) else None


def compute_strain_rates(
    curves: dict[str, np.ndarray], times: Sequence[float] | None
) -> dict[str, np.ndarray]:
    """Return the rates of `curves`, which are in percent, or none without enough increasing `times` in ms."""
    times = get_time_axis(times)
    if times is None or len(times) < MIN_FRAMES_FOR_RATES:
        return {}
    from scipy.interpolate import CubicSpline  # slow to import

    # Central differences would lower a peak by 3% at 20 frames. The spline is not periodic, since a
    # prospectively gated cine omits the end of the cycle.
    seconds = np.array(times) / 1000
    return {name: CubicSpline(seconds, x / 100, bc_type="natural")(seconds, 1) for name, x in curves.items()}


def find_peak_rates(component: str, rates: np.ndarray, phases: Phases) -> PeakRates:
    """Return the fastest contraction in systole and the fastest relaxation in early diastole."""
    contraction_sign = 1 if component == "radial" else -1
    contraction_rates = contraction_sign * np.roll(rates, -phases.ed_frame)
    systole_length = (phases.es_frame - phases.ed_frame) % len(rates)
    if systole_length == 0:
        return PeakRates(None, None)
    early_length = int(EARLY_DIASTOLE_FRACTION * (len(rates) - systole_length))
    return PeakRates(
        systolic=float(contraction_sign * contraction_rates[: systole_length + 1].max()),
        early_diastolic=float(
            contraction_sign * contraction_rates[systole_length:][: early_length + 1].min()
        ),
    )
