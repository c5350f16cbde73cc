"""Points in a CSV table, whose header names each coordinate with its unit: voxels or millimetres."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.io.points.base import Landmark, PointDocument, check_points_inside, format_coordinate
from mmreg.io.tables import read_table, write_table

COORDINATE_PATTERN = re.compile(r"(?P<axis>[xyz])[\s_(\[-]+(?P<unit>mm|voxel|pixel|px)s?[)\]]?")
LABEL_COLUMNS = "label", "name", "id"  # in order of preference
DESCRIPTION_COLUMNS = "description", "desc"


@dataclass(frozen=True)
class CsvDocument(PointDocument):
    """A table with a row for each point.

    Attributes:
        header: The column names.
        rows: The cells of each point.
        column_indices: The column of each coordinate, by "x", "y" or "z".
        in_millimeters: Whether the table has world coordinates rather than voxel coordinates.
    """

    header: list[str]
    rows: list[list[str]]
    column_indices: dict[str, int]
    in_millimeters: bool

    @classmethod
    def read_file(cls, path: Path, grid: Grid) -> tuple[Self, np.ndarray]:
        table = read_table(path, lambda name: name in ("x", "y", "z") or COORDINATE_PATTERN.fullmatch(name))
        column_indices, in_millimeters = _find_coordinate_columns(table.header, grid)
        axes = _get_required_axes(grid, in_millimeters=in_millimeters)
        coordinates = np.array(
            [table.get_number(number, column_indices[axis]) for number in table.rows for axis in axes]
        ).reshape(-1, len(axes))
        voxels = grid.to_voxels(coordinates) if in_millimeters else coordinates[:, ::-1]
        descriptions = [
            f"line {number}: the point {point}"
            for number, point in zip(table.rows, coordinates.tolist(), strict=True)
        ]
        check_points_inside(
            voxels, grid, descriptions, "check its units, and that millimetres are LPS, not RAS"
        )
        return cls(table.header, list(table.rows.values()), column_indices, in_millimeters), voxels

    @classmethod
    def from_landmarks(cls, landmarks: list[Landmark]) -> Self:
        rows = [[label, "", "", format_coordinate(z), description] for label, description, z in landmarks]
        header = ["label", "x_mm", "y_mm", "z_mm", "description"]
        return cls(header, rows, {"x": 1, "y": 2, "z": 3}, in_millimeters=True)

    def list_landmarks(self) -> list[Landmark]:
        return list(map(Landmark, self._get_column(LABEL_COLUMNS), self._get_column(DESCRIPTION_COLUMNS)))

    def write_file(self, path: Path, voxels: np.ndarray, grid: Grid) -> None:
        """Write the table. If `voxels` is `(frames, N, D)`, repeat its rows for each frame."""
        if voxels.ndim == 2:
            write_table(path, [self.header, *self._format_rows(voxels, grid)])
            return
        header = ["frame", *("source_frame" if name == "frame" else name for name in self.header)]
        rows = [
            [str(frame_index), *row]
            for frame_index, frame_voxels in enumerate(voxels)
            for row in self._format_rows(frame_voxels, grid)
        ]
        write_table(path, [header, *rows])

    def _format_rows(self, voxels: np.ndarray, grid: Grid) -> list[list[str]]:
        coordinates = grid.to_world(voxels) if self.in_millimeters else voxels[:, ::-1]
        rows = [list(row) for row in self.rows]
        for axis, values in zip("xyz", coordinates.T, strict=False):
            if axis in self.column_indices:
                for row, value in zip(rows, values, strict=True):
                    row[self.column_indices[axis]] = format_coordinate(value)
        return rows

    def _get_column(self, names: tuple[str, ...]) -> list[str]:
        """Return the cells of the first of `names` that is in the header, or empty cells."""
        index = next((self.header.index(name) for name in names if name in self.header), None)
        return ["" if index is None else row[index] for row in self.rows]


def _find_coordinate_columns(header: list[str], grid: Grid) -> tuple[dict[str, int], bool]:
    """Return the column index of each coordinate, and whether they are in millimetres."""
    matches = {
        index: match for index, name in enumerate(header) if (match := COORDINATE_PATTERN.fullmatch(name))
    }
    column_indices = {match["axis"]: index for index, match in matches.items()}
    units = {match["unit"] for match in matches.values()}
    in_millimeters = "mm" in units
    has_mixed_units = in_millimeters and len(units) > 1
    has_repeated_axis = len(column_indices) < len(matches)
    has_all_axes = set(_get_required_axes(grid, in_millimeters=in_millimeters)) <= column_indices.keys()
    if has_mixed_units or has_repeated_axis or not has_all_axes:
        world_header = ",".join(f"{axis}_mm" for axis in _get_required_axes(grid, in_millimeters=True))
        voxel_header = ",".join(f"{axis}_voxel" for axis in _get_required_axes(grid, in_millimeters=False))
        raise InputError(
            f"its header must name each coordinate once, with its unit: {world_header} for LPS world "
            f"coordinates or {voxel_header} for indices from 0, not {','.join(header)}"
        )
    return column_indices, in_millimeters


def _get_required_axes(grid: Grid, *, in_millimeters: bool) -> str:
    """Return "xy" or "xyz". A sagittal or coronal 2D image has three world coordinates."""
    _, origin = grid.get_itk_axes()
    return "xyz"[: len(origin) if in_millimeters else len(grid.shape)]
