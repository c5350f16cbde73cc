"""Reads contours in Sunnybrook's format: `x y` on each line, in a file named after its DICOM image."""

import logging
import re
from pathlib import Path

import numpy as np

from mmreg.core.errors import InputError, prefix_read_errors
from mmreg.core.image import Cine, DicomInstance
from mmreg.io.tables import parse_number

FILE_NAME_PATTERN = re.compile(r"IM-\d+-(?P<instance>\d+)-(?P<surface>[io])contour.*\.txt", re.IGNORECASE)
CHANNEL_BY_SURFACE = {"i": 0, "o": 1}  # inner is the endocardium, and outer the epicardium
PIXEL_CENTER_OFFSET = 0.5  # the files count from the corner of the first pixel, and a grid from its centre
SCANLINES_PER_ROW = 16

logger = logging.getLogger(__name__)


def read_contours(directory: Path, cine: Cine) -> dict[int, np.ndarray]:
    """Read and rasterise the contours of a DICOM cine.

    Args:
        directory: Contains files such as IM-0001-0048-icontour-manual.txt, at any depth.
        cine: The cine on whose images the contours were drawn.

    Returns:
        For each frame that has a contour, `(2, z, y, x)`: the fraction of each voxel inside the endocardium
            and inside the epicardium.

    Raises:
        InputError: There is no contour, `cine` is not from DICOM, or a contour is malformed, duplicated,
            outside its image, or does not match exactly one image.
    """
    with prefix_read_errors(directory):
        paths = _find_contour_files(directory)
        if not cine.instances:
            raise InputError("contours are matched by instance number, so the study must be DICOM")
    slice_shape = cine.grid.shape[1:]
    masks: dict[int, np.ndarray] = {}
    for (instance_number, channel), path in paths.items():
        with prefix_read_errors(path):
            instance = _get_instance(cine, instance_number)
            polygon = _read_polygon(path) @ instance.pixel_map[:2, :2].T + instance.pixel_map[:2, 2]
            if (polygon < -1).any() or (polygon > slice_shape).any():
                raise InputError("its points lie outside the image; they must be in pixels")
        if instance.frame_index not in masks:
            masks[instance.frame_index] = np.zeros((2, *cine.grid.shape), np.float32)
        masks[instance.frame_index][channel, instance.slice_index] = rasterize_polygon(polygon, slice_shape)
    logger.debug("read %d contours on the frames %s", len(paths), sorted(masks))
    return masks


def rasterize_polygon(polygon: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the fraction of each pixel of a 2D `shape` inside `polygon`, `(N, 2)` as (row, column).

    This averages the winding number over each pixel: exactly along rows, and by scanlines across them.
    """
    row_count, column_count = shape
    scanline_y = (np.arange(row_count * SCANLINES_PER_ROW) + 0.5) / SCANLINES_PER_ROW - 0.5
    start_y, start_x = polygon.T
    end_y, end_x = np.roll(polygon, -1, 0).T
    # One entry for each crossing of a scanline and an edge.
    scanline, edge = np.nonzero((start_y <= scanline_y[:, None]) != (end_y <= scanline_y[:, None]))
    delta_y = (end_y - start_y)[edge]
    delta_x = (end_x - start_x)[edge]
    crossing_x = start_x[edge] + (scanline_y[scanline] - start_y[edge]) / delta_y * delta_x
    # A crossing changes the winding number of the part of each pixel to its left by ±1.
    left_fraction = np.clip(crossing_x[:, None] - (np.arange(column_count) - 0.5), 0, 1)
    winding_change = np.sign(delta_y)[:, None] * left_fraction / SCANLINES_PER_ROW
    winding_number = np.zeros(shape)
    np.add.at(winding_number, scanline // SCANLINES_PER_ROW, winding_change)
    return np.abs(winding_number).clip(0, 1).round(6)


def _find_contour_files(directory: Path) -> dict[tuple[int, int], Path]:
    """Return the contour files under `directory`, by instance number and channel."""
    paths: dict[tuple[int, int], Path] = {}
    for path in sorted(directory.rglob("*")):
        if match := FILE_NAME_PATTERN.fullmatch(path.name):
            key = int(match["instance"]), CHANNEL_BY_SURFACE[match["surface"].lower()]
            if key in paths:
                raise InputError(f"{paths[key]} and {path} are the same contour; remove one of them")
            paths[key] = path
    if not paths:
        raise InputError("it contains no contours with names like IM-0001-0048-icontour-manual.txt")
    return paths


def _get_instance(cine: Cine, instance_number: int) -> DicomInstance:
    instances = cine.instances.get(instance_number, [])
    if len(instances) != 1:
        raise InputError(
            f"{len(instances)} images of series {cine.series} have the instance number {instance_number}"
        )
    return instances[0]


def _read_polygon(path: Path) -> np.ndarray:
    """Return the points of a contour file, `(N, 2)` as (row, column) from the centre of the first pixel."""
    points = []
    for line_number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        coordinates = [parse_number(word) for word in line.split()]
        if not coordinates:
            continue
        if len(coordinates) != 2 or None in coordinates:
            raise InputError(f"line {line_number} is {line[:40]!r}, not two numbers 'x y'")
        points.append(coordinates)
    if len(points) < 3:
        raise InputError(f"it has {len(points)} points, and a contour needs 3")
    return np.array(points)[:, ::-1] - PIXEL_CENTER_OFFSET
