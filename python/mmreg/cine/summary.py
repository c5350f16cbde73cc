"""The flat summary of a tracked cine. Its keys are those of summary.json and a cohort's summary.csv."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from mmreg.cine.curves import collect_long_axis_curves
from mmreg.cine.measurements import Measurements
from mmreg.cine.motion import Motion
from mmreg.cine.quality import CHECK_TYPES, QualityCheck
from mmreg.cine.strain import COMPONENTS, Strain, find_peak
from mmreg.cine.strain_rates import find_peak_rates
from mmreg.cine.twist import ROTATION_NAMES
from mmreg.cine.volumes import Phases

MYOCARDIAL_DENSITY = 1.05  # g/mL
DECIMALS = 3
# The text of each caveat. With None, its key in the summary is null and no output shows it.
CAVEATS: dict[str, str | None] = {
    "lv": "Tracked, not drawn: on average it is 5 points from a clinician's, and at times 20.",
    "model": "From the model's labels: on average it is 6 points from a clinician's, and at times 20.",
    "rv": "Tracked, not drawn: on average it is 10 points from a clinician's, and at times 30.",
    "long_axis": "Tracked in one plane, by the area-length formula.",
    "strain": "Validated on a phantom only. Radial and segmental strain depend on the smoothing.",
}
# What outputs say about each `label_source` other than the user.
LABEL_SOURCE_TEXTS = {
    "model": "The labels are the model's. To correct them, edit a frame of labels.nii.gz and pass it as "
    "--labels.",
    "corrected": "The labels are the model's, with corrections.",
}
# The keys of end-diastolic, end-systolic and stroke volume, ejection fraction and caveat.
VENTRICLE_KEYS = {
    "lv": ("edv_ml", "esv_ml", "sv_ml", "ef_percent", "ef_caveat"),
    "rv": ("rv_edv_ml", "rv_esv_ml", "rv_sv_ml", "rv_ef_percent", "rv_caveat"),
}
STRAIN_KEYS = {component: f"{component}_strain_percent" for component in COMPONENTS}
ES_STRAIN_KEYS = {component: f"{component}_es_strain_percent" for component in COMPONENTS}
# The keys of the peak systolic and the peak early-diastolic strain rate.
RATE_KEYS = {x: (f"{x}_systolic_rate_per_s", f"{x}_early_diastolic_rate_per_s") for x in COMPONENTS}
ROTATION_KEYS = {name: f"{name}_deg" for name in ROTATION_NAMES}
EXCURSION_KEYS = "mitral_excursion_mm", "tricuspid_excursion_mm"
BIPLANE_KEYS = "biplane_edv_ml", "biplane_esv_ml", "biplane_sv_ml", "biplane_ef_percent"
MEASUREMENT_KEYS = (
    "ed_frame",
    "es_frame",
    *VENTRICLE_KEYS["lv"],
    *VENTRICLE_KEYS["rv"],
    "mass_g",
    *STRAIN_KEYS.values(),
    "strain_caveat",
    *ES_STRAIN_KEYS.values(),
    *chain(*RATE_KEYS.values()),
    *ROTATION_KEYS.values(),
    "septum_source",
    "long_axis_views",
    *EXCURSION_KEYS,
    *BIPLANE_KEYS,
    "label_source",
)
SUMMARY_KEYS = (
    *MEASUREMENT_KEYS,
    "flags",
    *(check_type.summary_key for check_type in CHECK_TYPES.values() if check_type.summary_key),
    "frames",
    "slices",
    "reference_frame",
    "seconds",
)


def make_summary(
    motion: Motion, measurements: Measurements | None, strain: Strain | None, checks: Sequence[QualityCheck]
) -> dict[str, Any]:
    """Return the value of `Tracking.summary`."""
    summary: dict[str, Any] = dict.fromkeys(MEASUREMENT_KEYS)
    if measurements:
        summary["label_source"] = measurements.segmentation.source
        summary |= _summarize_volumes(measurements, motion.reference_frame)
        summary |= _summarize_long_axis(measurements)
        if strain and measurements.masks.phases:
            summary |= _summarize_strain(strain, measurements.masks.phases)
    summary |= _summarize_checks(checks)
    summary |= {
        "frames": motion.frame_count,
        "slices": motion.grid.shape[0],
        "reference_frame": motion.reference_frame,
        "seconds": motion.seconds,
    }
    return {key: round(float(x), DECIMALS) if isinstance(x, float) else x for key, x in summary.items()}


def _summarize_volumes(measurements: Measurements, reference_frame: int) -> dict[str, Any]:
    volumes = measurements.masks.volumes
    phases = measurements.masks.phases
    summary: dict[str, Any] = {}
    if "myocardium" in volumes:
        mass_frame = phases.ed_frame if phases else reference_frame
        summary["mass_g"] = MYOCARDIAL_DENSITY * volumes["myocardium"][mass_frame]
    if phases is None:
        return summary
    summary |= {"ed_frame": phases.ed_frame, "es_frame": phases.es_frame}
    for ventricle in VENTRICLE_KEYS.keys() & volumes.keys():
        if measurements.masks.is_long_axis:
            caveat = CAVEATS["long_axis"]
        elif ventricle == "lv" and measurements.segmentation.source == "model":
            caveat = CAVEATS["model"]
        elif set(phases) <= set(measurements.segmentation.list_labeled_frames(ventricle)):
            caveat = None  # both volumes are the user's
        else:
            caveat = CAVEATS[ventricle]
        values = *_compute_ejection(*volumes[ventricle][list(phases)]), caveat
        summary.update(zip(VENTRICLE_KEYS[ventricle], values, strict=True))
    return summary


def _compute_ejection(edv_ml: float, esv_ml: float) -> tuple[float, float, float, float]:
    """Return the end-diastolic, end-systolic and stroke volume, and the ejection fraction in percent."""
    return edv_ml, esv_ml, edv_ml - esv_ml, 100 * (1 - esv_ml / max(edv_ml, 1e-9))


def _summarize_long_axis(measurements: Measurements) -> dict[str, Any]:
    views = measurements.long_axis.views if measurements.long_axis else ()
    curves = collect_long_axis_curves(measurements)
    summary: dict[str, Any] = {key: float(curves[key].max()) for key in EXCURSION_KEYS if key in curves}
    summary["long_axis_views"] = " ".join(view.name for view in views) or None
    if (volumes := curves.get("biplane_volume_ml")) is not None:
        # The views are other heartbeats than the stack, so their phases may fall on other frames.
        summary.update(
            zip(BIPLANE_KEYS, _compute_ejection(float(volumes.max()), float(volumes.min())), strict=True)
        )
    return summary


def _summarize_strain(strain: Strain, phases: Phases) -> dict[str, Any]:
    summary: dict[str, Any] = {"strain_caveat": CAVEATS["strain"], "septum_source": strain.septum_source}
    for component, curve in strain.curves.items():
        summary[STRAIN_KEYS[component]] = find_peak(curve)
        summary[ES_STRAIN_KEYS[component]] = float(curve[phases.es_frame])
    for component, rates in strain.rates.items():
        summary.update(zip(RATE_KEYS[component], find_peak_rates(component, rates, phases), strict=True))
    return summary | {ROTATION_KEYS[name]: find_peak(curve) for name, curve in strain.rotations.items()}


def _summarize_checks(checks: Sequence[QualityCheck]) -> dict[str, Any]:
    values = {check.name: check.value for check in checks}
    return {
        "flags": " ".join(check.name for check in checks if check.failed),
        **{x.summary_key: values.get(name) for name, x in CHECK_TYPES.items() if x.summary_key},
    }
