"""The interface that each format of points implements, and the conversions that they share."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid

POINT_MARGIN = 3  # voxels that a point may lie outside its image; the heart's base moves out of a stack
LPS_SIGNS_BY_SYSTEM = {"LPS": np.array([1.0, 1.0, 1.0]), "RAS": np.array([-1.0, -1.0, 1.0])}


class Landmark(NamedTuple):
    """What a point keeps in another format. `z_mm` is used only for an image in a 2D world."""

    label: str
    description: str
    z_mm: float = 0.0


class PointDocument(ABC):
    """The whole content of a file of points. Errors omit the path, which the caller prefixes."""

    @classmethod
    @abstractmethod
    def read_file(cls, path: Path, grid: Grid) -> tuple[Self, np.ndarray]:
        """Return the document, and its points as `(N, D)` voxel coordinates of `grid`, in array order."""

    @classmethod
    @abstractmethod
    def from_landmarks(cls, landmarks: list[Landmark]) -> Self:
        """Return a document in LPS millimetres, with a point for each of `landmarks`."""

    @abstractmethod
    def list_landmarks(self) -> list[Landmark]:
        """Return a `Landmark` for each point."""

    @abstractmethod
    def write_file(self, path: Path, voxels: np.ndarray, grid: Grid) -> None:
        """Write the document with its points moved to `voxels`, `(N, D)` on `grid`."""


def check_points_inside(voxels: np.ndarray, grid: Grid, descriptions: list[str], remedy: str) -> None:
    """Raise `InputError`, with the point's description, if one is over `POINT_MARGIN` outside `grid`."""
    upper_bound = np.array(grid.shape) - 1 + POINT_MARGIN
    for description, voxel in zip(descriptions, voxels, strict=True):
        if (voxel < -POINT_MARGIN).any() or (voxel > upper_bound).any():
            raise InputError(f"{description} lies outside the image; {remedy}")


def convert_positions_to_voxels(positions: np.ndarray, grid: Grid) -> np.ndarray:
    """Return `(N, 3)` LPS millimetres as voxel coordinates. An image in a 2D world ignores z."""
    _, origin = grid.get_itk_axes()
    return grid.to_voxels(positions[:, : len(origin)])


def convert_voxels_to_positions(voxels: np.ndarray, grid: Grid, old_positions: np.ndarray) -> np.ndarray:
    """Return voxel coordinates as `(N, 3)` LPS millimetres. In a 2D world, z is that of `old_positions`."""
    positions = grid.to_world(voxels)
    return np.column_stack([positions, old_positions[:, positions.shape[1] :]])


def format_coordinate(value: float) -> str:
    """Return `value` with four decimals."""
    return f"{value:z.4f}"
