"""Opens the output directory of a tracked cine as a `Tracking` that reads its files on first use."""

import os
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmreg.cine.motion import Motion
from mmreg.cine.quality import QualityCheck
from mmreg.cine.result import REPORT_NAME, Tracking, format_field_name
from mmreg.cine.strain import Strain
from mmreg.cine.study import Study
from mmreg.cine.summary import BIPLANE_KEYS, EXCURSION_KEYS, STRAIN_KEYS, SUMMARY_KEYS
from mmreg.cine.tables import (
    LONG_AXIS_TABLE,
    STRAIN_TABLE,
    VOLUME_TABLE,
    read_long_axis_table,
    read_strain_table,
    read_table_times,
    read_volume_table,
)
from mmreg.config.settings import Settings
from mmreg.core.errors import InputError, prefix_read_errors
from mmreg.core.grid import Grid
from mmreg.core.image import Cine
from mmreg.io import result_store
from mmreg.io.layouts import CINE_LAYOUT
from mmreg.io.readers import read_cine

# Every version wrote these keys of the summary. The others are None if a record lacks them.
REQUIRED_SUMMARY_KEYS = "flags", "frames", "slices", "reference_frame", "seconds"
METADATA_KEYS = (
    "checks",
    "notes",
    "series",
    "view",
    "structures",
    "labelled_frames",
    "systole_slices",
    "settings",
    "device",
    "grid",
    "field_grid",
)


def load_tracking(directory: str | os.PathLike) -> Tracking:
    """Open a directory that `Tracking.save` wrote. Only its summary.json is read now.

    Raises:
        FileNotFoundError: The directory has no summary.json.
        InputError: That file is damaged, or has another format version.
    """
    record = result_store.read_record(directory, CINE_LAYOUT)
    with prefix_read_errors(Path(directory, CINE_LAYOUT.record_name)):
        try:
            return StoredTracking(Path(directory).absolute(), record)
        except (KeyError, TypeError) as error:
            raise InputError(f"it is not the record of a tracked cine ({error!r})") from error


class StoredTracking(Tracking):
    """A result in its output directory."""

    def __init__(self, directory: Path, record: dict[str, Any]) -> None:
        super().__init__(
            grid=Grid(**record["grid"]),
            field_grid=Grid(**record["field_grid"]),
            summary={
                key: record[key] if key in REQUIRED_SUMMARY_KEYS else record.get(key) for key in SUMMARY_KEYS
            },
            checks=tuple(QualityCheck(**check) for check in record["checks"]),
            notes=tuple(record["notes"]),
        )
        self._directory = directory
        self._record = record
        self._metadata = {key: record[key] for key in METADATA_KEYS}
        self._metadata["long_axis"] = record.get("long_axis", [])
        self._settings = Settings(**record["settings"])
        file_names = result_store.list_recorded_files(directory, CINE_LAYOUT)
        self._paths = {name.removesuffix(".gz"): directory / name for name in file_names}

    @cached_property
    def study(self) -> Study:
        data = self._read_frames("cine").data
        return Study(Cine(data, self.grid, times=self.times, series=self._metadata["series"]))

    @cached_property
    def times(self) -> tuple[float, ...] | None:
        if "times_ms" in self._record:
            return None if self._record["times_ms"] is None else tuple(self._record["times_ms"])
        # Version 0.1.0 stored the times only in the tables, and their mean interval in the cine's header.
        if self._has_output("tables"):
            return read_table_times(self._get_path(VOLUME_TABLE), self.frame_count)
        return self._read_frames("cine").times if self._has_output("cine") else None

    @cached_property
    def motion(self) -> Motion:
        return Motion(
            forward=self._read_fields("forward"),
            inverse=self._read_fields("inverse"),
            crop=self._crop,
            grid=self._field_grid,
            reference_frame=self.reference_frame,
            settings=self._settings,
            seconds=self._summary["seconds"],
            device=self._metadata["device"],
        )

    @cached_property
    def labels(self) -> np.ndarray | None:
        return self._read_frames("labels").data if self._metadata["labelled_frames"] else None

    @cached_property
    def volumes(self) -> dict[str, np.ndarray]:
        if not self._metadata["labelled_frames"]:
            return {}
        return read_volume_table(self._get_path(VOLUME_TABLE), self.frame_count)

    @cached_property
    def strain(self) -> Strain | None:
        if all(self._summary[key] is None for key in STRAIN_KEYS.values()):
            return None
        return read_strain_table(self._get_path(STRAIN_TABLE), self.frame_count)

    @cached_property
    def long_axis_curves(self) -> dict[str, np.ndarray]:
        if all(self._summary[key] is None for key in EXCURSION_KEYS + BIPLANE_KEYS):
            return {}
        return read_long_axis_table(self._get_path(LONG_AXIS_TABLE), self.frame_count)

    def _write_surfaces(self, path: Path) -> None:
        if self._metadata["structures"]:
            shutil.copyfile(self._get_path(path.name), path)
            for name in self._paths.keys() & set(CINE_LAYOUT.outputs["surfaces"]) - {path.name}:
                shutil.copyfile(self._paths[name], path.with_name(name))

    def _has_output(self, output: str) -> bool:
        return CINE_LAYOUT.outputs[output][0] in self._paths

    def _get_field(self, name: str, frame: int) -> np.ndarray:
        self._check_record_unchanged()
        displacement = result_store.read_field(
            self._directory, format_field_name(name, frame), self._field_grid, CINE_LAYOUT
        )
        if self._settings.slices:  # converting oblique world vectors to voxels leaves rounding errors there
            displacement[0] = 0
        return displacement

    def _get_report(self) -> str:
        return self._get_path(REPORT_NAME).read_text(encoding="utf-8")

    def _get_metadata(self) -> dict[str, Any]:
        return self._metadata

    def _get_path(self, name: str) -> Path:
        """Return the path of the layout's file `name`, or raise `InputError` if it is not this result's."""
        if name not in self._paths:
            output = next(output for output, names in CINE_LAYOUT.outputs.items() if name in names)
            raise InputError(f"{self._directory} was saved without its {output}, so it has no {name}")
        self._check_record_unchanged()
        return self._paths[name]

    def _check_record_unchanged(self) -> None:
        if result_store.read_record(self._directory, CINE_LAYOUT) != self._record:
            raise InputError(f"{self._directory} was overwritten after it was loaded; load it again")

    def _read_fields(self, name: str) -> Tensor:
        fields = np.empty((self.frame_count, 3, *self._field_grid.shape), np.float32)
        for frame in range(self.frame_count):
            fields[frame] = self._get_field(name, frame)
        return torch.from_numpy(fields)

    def _read_frames(self, name: str) -> Cine:
        """Return the 4D image "cine" or "labels" on `grid`. Its file has a slice axis even if that is 2D."""
        path = self._get_path(name + ".nii")
        cine = read_cine(path)
        shape = self.frame_count, *self.grid.shape
        if cine.data.squeeze().shape != tuple(size for size in shape if size > 1):
            raise InputError(f"cannot read {path}: its shape is {cine.data.shape}, not the result's {shape}")
        return Cine(cine.data.reshape(shape), self.grid, times=cine.times)
