"""Writes and reads volumes.csv, strain.csv and long_axis.csv, which have a row for each frame."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from mmreg.cine.strain import Curves, Strain
from mmreg.core.errors import InputError, prefix_read_errors
from mmreg.io.tables import read_table, write_table

VOLUME_TABLE = "volumes.csv"
STRAIN_TABLE = "strain.csv"
LONG_AXIS_TABLE = "long_axis.csv"
SEGMENT_PATTERN = re.compile(r"aha(\d+)_(\w+)")

Times = tuple[float, ...] | None


def write_volume_table(path: Path, volumes: Curves, times: Times, summary: dict[str, Any]) -> None:
    """Write the volumes, with the caveats that `summary` has for them."""
    columns = {f"{name}_ml": curve for name, curve in volumes.items()}
    caveats = {key: summary[key] for key in ("ef_caveat", "rv_caveat")}
    _write_frame_table(path, columns, times, caveats)


def write_strain_table(path: Path, strain: Strain, times: Times, summary: dict[str, Any]) -> None:
    """Write the curves of `strain`, with the caveat that `summary` has for them."""
    columns = {f"{component}_percent": curve for component, curve in strain.curves.items()}
    for number, curves in strain.segments.items():
        for component in strain.segment_components:
            if component in curves:
                columns[f"aha{number}_{component}_percent"] = curves[component]
    columns |= {f"{component}_rate_per_s": curve for component, curve in strain.rates.items()}
    columns |= {f"{name}_deg": curve for name, curve in strain.rotations.items()}
    _write_frame_table(path, columns, times, {"strain_caveat": summary["strain_caveat"]})


def write_long_axis_table(path: Path, curves: Curves, times: Times) -> None:
    """Write curves whose names end in their units, "_mm" or "_ml"."""
    _write_frame_table(path, curves, times, {})


def read_long_axis_table(path: Path, frame_count: int) -> Curves:
    """Return the curves that `write_long_axis_table` wrote."""
    return _read_columns(path, ("_mm", "_ml"), frame_count)


def read_volume_table(path: Path, frame_count: int) -> Curves:
    """Return the volumes that `write_volume_table` wrote."""
    return _select_unit(_read_columns(path, ("_ml",), frame_count), "_ml")


def read_strain_table(path: Path, frame_count: int) -> Strain:
    """Return the strain that `write_strain_table` wrote."""
    columns = _read_columns(path, ("_percent", "_rate_per_s", "_deg"), frame_count)
    strain = Strain(
        {}, {}, rates=_select_unit(columns, "_rate_per_s"), rotations=_select_unit(columns, "_deg")
    )
    for name, curve in _select_unit(columns, "_percent").items():
        if match := SEGMENT_PATTERN.fullmatch(name):
            strain.segments.setdefault(int(match[1]), {})[match[2]] = curve
        else:
            strain.curves[name] = curve
    return strain


def read_table_times(path: Path, frame_count: int) -> Times:
    """Return the times in a table, or None if it has none."""
    times = _read_columns(path, ("_ms",), frame_count).get("time_ms")
    return None if times is None else tuple(times.tolist())


def _write_frame_table(path: Path, columns: Curves, times: Times, caveats: dict[str, str | None]) -> None:
    """Each caveat is a column that is filled for frame 0, unless it is None."""
    if times is not None:
        columns = {"time_ms": np.array(times), **columns}
    rows = [["frame", *columns, *caveats]]
    for frame, values in enumerate(zip(*columns.values(), strict=True)):
        caveat_cells = [text if text and frame == 0 else "" for text in caveats.values()]
        rows.append([str(frame), *(f"{value:z.3f}" for value in values), *caveat_cells])
    write_table(path, rows)


def _read_columns(path: Path, unit_suffixes: tuple[str, ...], frame_count: int) -> Curves:
    """Return the columns whose names end in one of `unit_suffixes`."""
    with prefix_read_errors(path):
        table = read_table(path, lambda name: name == "frame")
        if len(table.rows) != frame_count:
            raise InputError(f"it has {len(table.rows)} rows, but the result has {frame_count} frames")
        return {
            name: np.array([table.get_number(line, index) for line in table.rows])
            for index, name in enumerate(table.header)
            if name.endswith(unit_suffixes)
        }


def _select_unit(columns: Curves, unit_suffix: str) -> Curves:
    """Return the columns whose names end in `unit_suffix`, by their names without it."""
    return {name.removesuffix(unit_suffix): x for name, x in columns.items() if name.endswith(unit_suffix)}
