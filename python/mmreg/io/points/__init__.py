"""Reads and writes points, as CSV tables or as 3D Slicer's markups."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmreg.core.errors import InputError, prefix_read_errors
from mmreg.core.grid import Grid
from mmreg.io.points.base import PointDocument
from mmreg.io.points.csv_table import CsvDocument
from mmreg.io.points.fcsv import FcsvDocument
from mmreg.io.points.markups_json import JsonDocument

DOCUMENT_TYPES: dict[str, type[PointDocument]] = {
    ".csv": CsvDocument,
    ".fcsv": FcsvDocument,
    ".json": JsonDocument,
}
SUFFIX_LIST = ".csv, .fcsv or .mrk.json"


@dataclass(frozen=True, eq=False)
class Points:
    """A file of points, and their positions in an image.

    Attributes:
        document: The content of the file, including what is not a coordinate.
        voxels: `(N, D)` voxel coordinates in array order.
    """

    document: PointDocument
    voxels: np.ndarray


def is_points_file(path: str | os.PathLike) -> bool:
    """Return whether the suffix of `path` is that of a format of points."""
    return Path(path).suffix.lower() in DOCUMENT_TYPES


def check_points_name(input_path: str | os.PathLike, output_path: str | os.PathLike) -> None:
    """Raise `InputError` unless the points of `input_path` can be written to `output_path`."""
    if not is_points_file(output_path):
        raise InputError(
            f"--out must end in {SUFFIX_LIST} for the points of {input_path}, but is {output_path}"
        )


def read_points(path: str | os.PathLike, grid: Grid) -> Points:
    """Read the points of the image on `grid`, in the coordinate system and unit that the file states.

    Raises:
        InputError: The file is malformed or does not state its coordinates, or a point is over
            `POINT_MARGIN` voxels outside `grid`.
    """
    with prefix_read_errors(path):
        return Points(*_get_document_type(path).read_file(Path(path), grid))


def write_points(path: str | os.PathLike, points: Points, voxels: np.ndarray, grid: Grid) -> None:
    """Write `points` at new positions, in the format of the suffix of `path`.

    Args:
        path: The output file. In the format of `points`, it keeps their coordinate system, unit and other
            content. In another, it has LPS millimetres and each point's label and description.
        points: The result of `read_points`.
        voxels: `(N, D)` on `grid`, or `(frames, N, D)` for a CSV table that starts with a column `frame`.
        grid: The grid of `voxels`.

    Raises:
        InputError: The suffix is unknown, or `voxels` has frames and the format is not CSV.
    """
    document_type = _get_document_type(path)
    if voxels.ndim == 3 and document_type is not CsvDocument:
        raise InputError(
            f"cannot write {Path(path).name}: 3D Slicer's markups hold one frame, not {len(voxels)}; "
            "choose one frame, or a name that ends in .csv"
        )
    document = points.document
    if type(document) is not document_type:
        document = document_type.from_landmarks(document.list_landmarks())
    document.write_file(Path(path), voxels, grid)


def _get_document_type(path: str | os.PathLike) -> type[PointDocument]:
    if not is_points_file(path):
        raise InputError(f"the name of a file of points must end in {SUFFIX_LIST}, unlike {Path(path).name}")
    return DOCUMENT_TYPES[Path(path).suffix.lower()]
