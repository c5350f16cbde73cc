"""Contours in the coordinates of a `Section`, as an interval of x at each depth."""

from typing import NamedTuple

import numpy as np
from scipy.interpolate import PchipInterpolator

SIDES = np.array([-1, 1])  # the outward direction of x at the two ends of an interval


class Outline(NamedTuple):
    """A region whose intersection with each depth is one interval, and which closes at an apex."""

    depths: np.ndarray  # (N,), in ascending order; the apex, if it has been added, is the last
    borders: np.ndarray  # (N, 2), the lowest and the highest x

    @property
    def half_widths(self) -> np.ndarray:
        return np.diff(self.borders)[:, 0] / 2

    def compute_borders(self, depths: np.ndarray) -> np.ndarray:
        """Return the interval at each of `depths`, `(..., 2)`. The squared width gives a rounded apex."""
        knots = np.column_stack([self.borders.mean(1), self.half_widths**2])
        values = PchipInterpolator(self.depths, knots)(depths.clip(self.depths[0], self.depths[-1]))
        return values[..., :1] + SIDES * np.sqrt(values[..., 1:].clip(0))

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        """Return whether each (depth, x) is inside. The region extends without limit toward the base."""
        borders = self.compute_borders(points[..., 0])
        return (borders[..., 0] < points[..., 1]) & (points[..., 1] < borders[..., 1])

    def add_apex(self, depth: float, x: float) -> "Outline":
        """Return the outline closed at this point."""
        return Outline(np.append(self.depths, depth), np.vstack([self.borders, [x, x]]))
