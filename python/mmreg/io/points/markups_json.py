"""Points in 3D Slicer's .mrk.json format, where each markup states its coordinate system and unit."""

import copy
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.io.points.base import (
    LPS_SIGNS_BY_SYSTEM,
    Landmark,
    PointDocument,
    check_points_inside,
    convert_positions_to_voxels,
    convert_voxels_to_positions,
)
from mmreg.io.units import parse_length_unit

SCHEMA_URL = (  # Slicer identifies the format's version by this text.
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)
RIGID_MARKUP_TYPES = "Plane", "ROI"  # defined by a centre, axes and a size, which a deformation does not keep
UNPLACED_STATUSES = "undefined", "missing"


@dataclass(frozen=True, eq=False)
class JsonDocument(PointDocument):
    """One or more markups, such as point lists, lines and curves. `content` is the parsed JSON."""

    content: dict[str, Any]

    @classmethod
    def read_file(cls, path: Path, grid: Grid) -> tuple[Self, np.ndarray]:
        try:
            document = cls(json.loads(path.read_bytes()))
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not valid JSON ({error})") from error
        voxels = convert_positions_to_voxels(document._get_positions(), grid)
        descriptions = [
            f"the point {point.get('label', '')!r} at {point['position']}"
            for point, _ in _iterate_points(document.content)
        ]
        check_points_inside(voxels, grid, descriptions, "check its coordinateSystem and coordinateUnits")
        return document, voxels

    @classmethod
    def from_landmarks(cls, landmarks: list[Landmark]) -> Self:
        points = [
            {"id": str(number), "label": label, "description": description, "position": [0, 0, z]}
            | {"positionStatus": "defined"}
            for number, (label, description, z) in enumerate(landmarks, 1)
        ]
        markup = {"type": "Fiducial", "coordinateSystem": "LPS", "coordinateUnits": "mm"}
        return cls({"@schema": SCHEMA_URL, "markups": [markup | {"controlPoints": points}]})

    def list_landmarks(self) -> list[Landmark]:
        return [
            Landmark(str(point.get("label", "")), str(point.get("description", "")), z)
            for (point, _), z in zip(_iterate_points(self.content), self._get_positions()[:, 2], strict=True)
        ]

    def write_file(self, path: Path, voxels: np.ndarray, grid: Grid) -> None:
        content = copy.deepcopy(self.content)
        positions = convert_voxels_to_positions(voxels, grid, self._get_positions())
        for (point, scales), position in zip(_iterate_points(content), positions, strict=True):
            point["position"] = (position / scales).tolist()
        for markup in content["markups"]:
            for measurement in _get_objects(markup, "measurements"):
                measurement.pop("value", None)  # a length or angle of the old points; Slicer recomputes it
        path.write_text(json.dumps(content, indent=4) + "\n", encoding="utf-8")

    def _get_positions(self) -> np.ndarray:
        """Return the points as `(N, 3)` LPS millimetres."""
        positions = [scales * point["position"] for point, scales in _iterate_points(self.content)]
        return np.array(positions).reshape(-1, 3)


def _iterate_points(content: Any) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    """Yield each control point that has a position, and the factors from that to LPS millimetres."""
    if not isinstance(content, dict) or "markups" not in content:
        raise InputError("it is not a markups file of 3D Slicer: it has no list 'markups'")
    for markup in _get_objects(content, "markups"):
        if markup.get("type") in RIGID_MARKUP_TYPES:
            raise InputError(f"it has a markup of type {markup['type']}, which cannot be deformed; remove it")
        scales = _compute_lps_scales(markup)
        for point in _get_objects(markup, "controlPoints"):
            if point.get("positionStatus") in UNPLACED_STATUSES or point.get("position", "") == "":
                continue
            if not _is_position(point["position"]):
                raise InputError(f"the position {point['position']!r} is not 3 finite numbers")
            yield point, scales


def _compute_lps_scales(markup: dict[str, Any]) -> np.ndarray:
    system = str(markup.get("coordinateSystem", "LPS")).upper()  # the defaults are those of Slicer's schema
    if system not in LPS_SIGNS_BY_SYSTEM:
        raise InputError(f"its coordinateSystem is {system!r}, not LPS or RAS")
    unit = markup.get("coordinateUnits") or "mm"
    unit_code = unit[0] if isinstance(unit, list) else unit  # a list is a code, its scheme and its meaning
    return LPS_SIGNS_BY_SYSTEM[system] * parse_length_unit(str(unit_code))


def _get_objects(parent: dict[str, Any], key: str) -> list[dict[str, Any]]:
    objects = parent.get(key, [])
    if not isinstance(objects, list) or not all(isinstance(item, dict) for item in objects):
        raise InputError(f"its {key!r} is not a list of objects")
    return objects


def _is_position(value: Any) -> bool:
    return (
        isinstance(value, list)
        and len(value) == 3
        and all(isinstance(number, int | float) and abs(number) < sys.float_info.max for number in value)
    )
