"""Collects the curves that a `Tracking` returns from the measurements of a study and its long-axis views."""

from collections.abc import Sequence
from dataclasses import replace

from mmreg.cine.measurements import Measurements
from mmreg.cine.strain import Curves, Strain
from mmreg.cine.strain_rates import compute_strain_rates


def collect_strain(measurements: Measurements, times: Sequence[float] | None) -> Strain | None:
    """Return the study's strain, with the longitudinal strain of its long-axis views and with the rates."""
    strain = measurements.strain
    view_strain = measurements.long_axis.strain if measurements.long_axis else None
    if view_strain:
        strain = _add_longitudinal_strain(strain or Strain({}, {}), view_strain)
    return strain and replace(strain, rates=compute_strain_rates(strain.curves, times))


def collect_long_axis_curves(measurements: Measurements) -> Curves:
    """Return the value of `Tracking.long_axis_curves`."""
    if measurements.long_axis is None:
        return {}
    curves = {
        "mitral_excursion_mm": measurements.long_axis.mitral_excursion_mm,
        "tricuspid_excursion_mm": measurements.long_axis.tricuspid_excursion_mm,
        "biplane_volume_ml": measurements.long_axis.biplane_volumes_ml,
    }
    return {name: curve for name, curve in curves.items() if curve is not None}


def _add_longitudinal_strain(strain: Strain, view_strain: Strain) -> Strain:
    def select_longitudinal(curves: Curves) -> Curves:
        return {name: curve for name, curve in curves.items() if name.startswith("longitudinal")}

    segments = {
        number: strain.segments.get(number, {}) | select_longitudinal(view_strain.segments.get(number, {}))
        for number in sorted(strain.segments | view_strain.segments)
    }
    return replace(strain, curves=strain.curves | select_longitudinal(view_strain.curves), segments=segments)
