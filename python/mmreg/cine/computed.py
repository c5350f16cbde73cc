"""The `Tracking` that `track` returns, which holds everything in memory."""

from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmreg.cine.curves import collect_long_axis_curves, collect_strain
from mmreg.cine.label_input import LabelInput
from mmreg.cine.measurements import Measurements
from mmreg.cine.motion import FittedMotion
from mmreg.cine.quality import QualityCheck
from mmreg.cine.result import Tracking
from mmreg.cine.strain import Strain
from mmreg.cine.strain_rates import get_time_axis
from mmreg.cine.study import Study
from mmreg.cine.summary import DECIMALS, make_summary
from mmreg.io.vtk_series import write_mesh_series


class ComputedTracking(Tracking):
    """A result with its intermediate values.

    Attributes:
        measurements: The source of `labels`, `volumes` and `strain`, or None if `track` had no labels.
    """

    def __init__(
        self,
        study: Study,
        motion: FittedMotion,
        measurements: Measurements | None,
        checks: tuple[QualityCheck, ...],
        label_input: LabelInput | None = None,
    ) -> None:
        label_input = label_input or LabelInput()
        self._strain = collect_strain(measurements, study.cine.times) if measurements else None
        super().__init__(
            grid=study.cine.grid,
            field_grid=motion.grid,
            summary=make_summary(motion, measurements, self._strain, checks),
            checks=checks,
            notes=_collect_notes(study, measurements, label_input),
            correction=label_input.correction,
        )
        self.measurements = measurements
        self._study = study
        self._motion = motion

    @property
    def study(self) -> Study:
        return self._study

    @property
    def times(self) -> tuple[float, ...] | None:
        return self.study.cine.times

    @property
    def motion(self) -> FittedMotion:
        return self._motion

    @cached_property
    def labels(self) -> np.ndarray | None:
        return self.measurements.masks.make_label_map(self.study, self._crop) if self.measurements else None

    @property
    def volumes(self) -> dict[str, np.ndarray]:
        return self.measurements.masks.volumes if self.measurements else {}

    @property
    def strain(self) -> Strain | None:
        return self._strain

    @property
    def long_axis_curves(self) -> dict[str, np.ndarray]:
        return collect_long_axis_curves(self.measurements) if self.measurements else {}

    def _write_surfaces(self, path: Path) -> None:
        from mmreg.cine.surfaces import generate_meshes  # its dependencies are slow to import

        if self.measurements:
            local_strain = self.strain.local if self.strain else None
            meshes = generate_meshes(self.measurements.masks, self.motion, local_strain)
            write_mesh_series(path, meshes, get_time_axis(self.times) or range(self.frame_count))

    def _has_output(self, output: str) -> bool:
        return True

    def _get_field(self, name: str, frame: int) -> np.ndarray:
        return getattr(self.motion, name)[frame].numpy()

    def _get_report(self) -> str:
        from mmreg.cine.report.page import render_report  # its dependencies are slow to import

        return render_report(self, self.measurements)

    def _get_metadata(self) -> dict[str, Any]:
        return {
            "checks": [asdict(check) for check in self.checks],
            "notes": list(self.notes),
            "series": self.study.cine.series,
            **_describe_labels(self.measurements),
            "settings": asdict(self.motion.settings),
            "device": self.motion.device,
            "grid": asdict(self.grid),
            "field_grid": asdict(self.motion.grid),
            "long_axis": _describe_long_axis_views(self.measurements),
        }


def _collect_notes(
    study: Study, measurements: Measurements | None, label_input: LabelInput
) -> tuple[str, ...]:
    notes = study.cine.notes + label_input.notes
    if measurements and measurements.long_axis:
        notes += tuple(note for note in measurements.long_axis.notes if note not in notes)
    return notes


def _describe_long_axis_views(measurements: Measurements | None) -> list[dict[str, Any]]:
    views = measurements.long_axis.views if measurements and measurements.long_axis else ()
    return [
        {
            "name": view.name,
            "series": view.study.cine.series,
            "shift_mm": round(float(view.shift_mm), DECIMALS),
        }
        for view in views
    ]


def _describe_labels(measurements: Measurements | None) -> dict[str, Any]:
    if measurements is None:
        return {"view": None, "structures": {}, "labelled_frames": [], "systole_slices": None}
    return {
        "view": "long" if measurements.masks.is_long_axis else "short",
        "structures": measurements.masks.structures,
        "labelled_frames": list(measurements.masks.labeled_frames),
        "systole_slices": measurements.systole_slices,
    }
