"""Points in 3D Slicer's .fcsv format: CSV rows under comments such as `# CoordinateSystem = LPS`."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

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
    format_coordinate,
)
from mmreg.io.tables import DELIMITERS, Table, parse_rows, read_lines

DEFAULT_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID"
DEFAULT_COMMENTS = (
    "# Markups fiducial file version = 4.11",
    "# CoordinateSystem = LPS",
    f"# columns = {DEFAULT_COLUMNS}",
)
SYSTEMS_BY_CODE = {"0": "RAS", "1": "LPS"}  # before Slicer 4.11
STATUS_INDEX = 14  # of the cell that Slicer 5 appends to each row, and does not name
UNPLACED_STATUSES = "0", "3"  # undefined and missing
COMMENT_PATTERN = re.compile(r"#\s*(?P<key>[^=]*?)\s*=\s*(?P<value>.*)")


@dataclass(frozen=True, eq=False)
class FcsvDocument(PointDocument):
    """A list of markups.

    Attributes:
        comments: The lines that start with "#".
        columns: The column names, in lower case.
        rows: The cells of each control point, including those that have no position.
        row_indices: The index in `rows` of each point that has a position.
        positions: `(N, 3)`, their LPS millimetres.
        system: The coordinate system of the cells, "LPS" or "RAS".
    """

    comments: list[str]
    columns: list[str]
    rows: list[list[str]]
    row_indices: list[int]
    positions: np.ndarray
    system: str

    @classmethod
    def read_file(cls, path: Path, grid: Grid) -> tuple[Self, np.ndarray]:
        comments, rows = _read_comments_and_rows(path)
        matches = filter(None, map(COMMENT_PATTERN.fullmatch, comments))
        settings = {match["key"].lower(): match["value"] for match in matches}
        system = _parse_system(settings.get("coordinatesystem"))
        columns = settings.get("columns", DEFAULT_COLUMNS).lower().split(",")
        if any(columns.count(axis) != 1 for axis in "xyz"):
            raise InputError(f"its columns must include x, y and z once each, but are {','.join(columns)}")
        for line_number, cells in rows.items():
            if len(cells) <= max(map(columns.index, "xyz")):
                raise InputError(f"line {line_number} has too few cells for the columns {','.join(columns)}")
        table = Table(columns, {number: row for number, row in rows.items() if _has_position(row, columns)})
        coordinates = np.array(
            [table.get_number(number, columns.index(axis)) for number in table.rows for axis in "xyz"]
        ).reshape(-1, 3)
        positions = coordinates * LPS_SIGNS_BY_SYSTEM[system]
        voxels = convert_positions_to_voxels(positions, grid)
        descriptions = [
            f"line {number}: the point {point}"
            for number, point in zip(table.rows, coordinates.tolist(), strict=True)
        ]
        check_points_inside(voxels, grid, descriptions, f"check that it is in {system}, as the file states")
        row_indices = [index for index, number in enumerate(rows) if number in table.rows]
        return cls(comments, columns, list(rows.values()), row_indices, positions, system), voxels

    @classmethod
    def from_landmarks(cls, landmarks: list[Landmark]) -> Self:
        rows = [
            [str(number), "", "", "", "0", "0", "0", "1", "1", "1", "0", label, description, ""]
            for number, (label, description, _) in enumerate(landmarks, 1)
        ]
        positions = np.array([(0, 0, landmark.z_mm) for landmark in landmarks]).reshape(-1, 3)
        columns = DEFAULT_COLUMNS.lower().split(",")
        return cls(list(DEFAULT_COMMENTS), columns, rows, list(range(len(rows))), positions, "LPS")

    def list_landmarks(self) -> list[Landmark]:
        points = [dict(zip(self.columns, self.rows[index], strict=False)) for index in self.row_indices]
        return [
            Landmark(point.get("label", ""), point.get("desc", ""), z)
            for point, z in zip(points, self.positions[:, 2], strict=True)
        ]

    def write_file(self, path: Path, voxels: np.ndarray, grid: Grid) -> None:
        positions = convert_voxels_to_positions(voxels, grid, self.positions)
        rows = [list(row) for row in self.rows]
        for index, point in zip(self.row_indices, positions * LPS_SIGNS_BY_SYSTEM[self.system], strict=True):
            for axis, value in zip("xyz", point, strict=True):
                rows[index][self.columns.index(axis)] = format_coordinate(value)
        with open(path, "w", encoding="utf-8", newline="") as stream:
            stream.writelines(f"{comment}\n" for comment in self.comments)
            # Slicer reads each line as one point, so a cell cannot hold a line break.
            csv.writer(stream, lineterminator="\n").writerows(
                [" ".join(cell.splitlines()) for cell in row] for row in rows
            )


def _read_comments_and_rows(path: Path) -> tuple[list[str], dict[int, list[str]]]:
    """Return the comments, and the other rows by line number. A title above the comments is skipped."""
    lines = read_lines(path)
    comment_indices = [index for index, line in enumerate(lines) if line.lstrip('" \t').startswith("#")]
    delimiter = max(DELIMITERS, key="".join(lines[max(comment_indices, default=0) + 1 :]).count)
    comments = []
    rows = {}
    for line_number, cells in parse_rows(lines, delimiter, min(comment_indices, default=0)).items():
        if cells[0].startswith("#"):
            comments.append(",".join(cells).rstrip(","))  # a spreadsheet pads each row with empty cells
        else:
            rows[line_number] = cells
    return comments, rows


def _parse_system(text: str | None) -> str:
    if text is None:
        raise InputError("it states no coordinate system; add the line '# CoordinateSystem = LPS' or '= RAS'")
    system = SYSTEMS_BY_CODE.get(text, text.upper())
    if system not in LPS_SIGNS_BY_SYSTEM:
        raise InputError(f"its CoordinateSystem is {text!r}, not LPS (1) or RAS (0)")
    return system


def _has_position(cells: list[str], columns: list[str]) -> bool:
    if len(columns) <= STATUS_INDEX < len(cells) and cells[STATUS_INDEX] in UNPLACED_STATUSES:
        return False
    return any(cells[columns.index(axis)] for axis in "xyz")
