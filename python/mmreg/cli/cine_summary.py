"""The summary that `mmreg cine` prints."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmreg.cine.result import Tracking


def print_tracking(tracking: "Tracking") -> None:
    """Print the measures of a tracking, and its failed quality checks."""
    print(*format_summary(tracking.summary()), sep="\n")
    for check in tracking.checks:
        if check.failed:
            print(f"Review this case. {check.title}: {check.text}")


def format_summary(summary: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each group of values that was measured."""
    from mmreg.cine.summary import BIPLANE_KEYS, EXCURSION_KEYS, LABEL_SOURCE_TEXTS, VENTRICLE_KEYS

    yield (
        f"Tracked {summary['frames']} frames against frame {summary['reference_frame']} "
        f"in {summary['seconds']:.1f} s, without folds."
    )
    if summary["label_source"] in LABEL_SOURCE_TEXTS:
        yield LABEL_SOURCE_TEXTS[summary["label_source"]]
    if summary["ed_frame"] is not None:
        yield f"End diastole is frame {summary['ed_frame']}, and end systole frame {summary['es_frame']}."
    for ventricle, title in ("lv", "Left ventricle"), ("rv", "Right ventricle"):
        *volume_keys, caveat_key = VENTRICLE_KEYS[ventricle]
        yield from _format_volumes(title, *(summary[key] for key in volume_keys))
        yield from _format_caveat(summary[caveat_key])
    if summary["mass_g"] is not None:
        yield f"Myocardial mass: {summary['mass_g']:.1f} g."
    if summary["long_axis_views"]:
        names = (name.replace("_", "-") for name in summary["long_axis_views"].split())
        yield f"Long-axis views: {', '.join(names)}."
    yield from _format_volumes("Left ventricle, biplane", *(summary[key] for key in BIPLANE_KEYS))
    excursions = {key.partition("_")[0]: summary[key] for key in EXCURSION_KEYS}
    yield from _format_values("Annular excursion", excursions, "{:z.1f} mm")
    yield from _format_strain(summary)


def _format_volumes(
    title: str, edv_ml: float | None, esv_ml: float | None, _: float | None, ef_percent: float | None
) -> Iterator[str]:
    if edv_ml is not None:
        yield f"{title}: {edv_ml:.1f} to {esv_ml:.1f} mL, tracked ejection fraction {ef_percent:.1f}%."


def _format_strain(summary: dict[str, Any]) -> Iterator[str]:
    from mmreg.cine.strain import select_main_components
    from mmreg.cine.summary import ES_STRAIN_KEYS, RATE_KEYS, ROTATION_KEYS, STRAIN_KEYS

    components = select_main_components([x for x, key in STRAIN_KEYS.items() if summary[key] is not None])
    for title, keys in ("Peak strain", STRAIN_KEYS), ("End-systolic strain", ES_STRAIN_KEYS):
        yield from _format_values(title, {x: summary[keys[x]] for x in components}, "{:z.1f}%")
    for index, phase in enumerate(["systolic", "early-diastolic"]):
        rates = {x: summary[RATE_KEYS[x][index]] for x in components}
        yield from _format_values(f"Peak {phase} strain rate", rates, "{:z.2f}/s")
    rotations = {name.removesuffix("_rotation"): summary[key] for name, key in ROTATION_KEYS.items()}
    yield from _format_values("Peak rotation", rotations, "{:z.1f} degrees")
    yield from _format_caveat(summary["strain_caveat"])


def _format_values(title: str, values: Mapping[str, float | None], template: str) -> Iterator[str]:
    items = [f"{name.replace('_', ' ')} {template.format(x)}" for name, x in values.items() if x is not None]
    if items:
        yield f"{title}: {', '.join(items)}."


def _format_caveat(text: str | None) -> Iterator[str]:
    if text:
        yield f"  {text}"
