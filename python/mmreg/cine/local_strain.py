"""Strain at each position of the myocardium, which the report and the surfaces show."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmreg.cine.spokes import SPOKE_COUNT, SliceContours

MAX_SLICE_DISTANCE = 0.501  # in slices. A surface's end lies half a slice from the last contour.


class ElementIndices(NamedTuple):
    """The elements at some points. Each array is (points,)."""

    contours: np.ndarray
    spokes: np.ndarray
    is_measured: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class LocalStrain:
    """The strain about each element, which lies between two adjacent spokes of one slice.

    Attributes:
        contours: The measured slices, in the reference frame.
        curves: By component, `(frames, slices, spokes)` in percent, and NaN where there is no element.
        septum_direction: A vector (row, column) from a short-axis cavity toward the septum, or None.
    """

    contours: list[SliceContours]
    curves: dict[str, np.ndarray]
    septum_direction: np.ndarray | None

    def find_elements(self, points: np.ndarray) -> ElementIndices:
        """Return the elements at `points`, (N, 3) in voxels of the reference frame."""
        distances = np.abs(points[:, :1] - [contour.slice_index for contour in self.contours])
        contour_indices = distances.argmin(1)
        centers = np.array([contour.center for contour in self.contours])[contour_indices]
        offsets = points[:, 1:] * self.contours[0].spacing - centers
        spoke_indices = np.round(np.arctan2(*offsets.T) * SPOKE_COUNT / (2 * np.pi)).astype(int)
        # Spoke i has the angle i + 1/2, so the centre of element i has i + 1.
        return ElementIndices(
            contour_indices, (spoke_indices - 1) % SPOKE_COUNT, distances.min(1) <= MAX_SLICE_DISTANCE
        )

    def get_values(self, component: str, frame: int, elements: ElementIndices) -> np.ndarray:
        """Return the strain of `elements` in percent, and NaN where it was not measured."""
        values = self.curves[component][frame, elements.contours, elements.spokes]
        return np.where(elements.is_measured, values, np.nan)
