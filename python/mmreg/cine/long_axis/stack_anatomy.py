"""The left ventricle's axis and wall directions in the patient, from the labels of a short-axis stack."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mmreg.cine.segmentation import Segmentation
from mmreg.cine.study import Study
from mmreg.core.grid import Grid
from mmreg.core.orientation import TYPICAL_APEX_DIRECTION, compute_typical_wall_directions

MIN_LABELED_SLICES = 3
MIN_TAPER_RATIO = 1.2  # of the cavity's mean areas in the two halves of the stack, to identify the base
SEPTAL_BAND_WIDTH = 0.35  # in cavity radii, of the part of the right ventricle that borders the septum


class UnusableViewError(Exception):
    """A long-axis view cannot be measured. The message completes "... was not used: ", and has no path."""


@dataclass(frozen=True, eq=False, kw_only=True)
class StackAnatomy:
    """The labelled heart in the reference frame. Points and vectors are in LPS millimetres.

    Attributes:
        study: The short-axis stack.
        reference_frame: The frame of `masks`.
        masks: By structure, the fraction of each voxel, `(slices, rows, columns)`.
        slice_indices: The slices that contain the cavity, from the base to the apex.
        centers: The cavity's centroid in each of them, `(N, 3)`.
        radii: The radius of a circle with the cavity's area in each of them, `(N,)`.
        normal: The unit normal of the slices, toward the apex.
        septal_direction: The unit vector in the slices toward the middle of the septum.
        anterior_direction: Its perpendicular toward the anterior wall.
    """

    study: Study
    reference_frame: int
    masks: dict[str, np.ndarray]
    slice_indices: np.ndarray
    centers: np.ndarray
    radii: np.ndarray
    normal: np.ndarray
    septal_direction: np.ndarray
    anterior_direction: np.ndarray

    @property
    def covers_base(self) -> bool:
        """Whether the stack has a slice beyond the labelled base."""
        first, second = self.slice_indices[:2]
        return bool(0 <= first + np.sign(first - second) < self.study.grid.shape[0])

    def compute_view_angle(self, grid: Grid) -> float:
        """Return the angle of a view about the long axis, as in `VIEW_ANGLES`."""
        direction = np.cross(compute_normal(grid), self.normal)
        return compute_wall_angle(direction, self.septal_direction, self.anterior_direction)


def compute_normal(grid: Grid) -> np.ndarray:
    """Return the unit normal of the slices of a stack's grid."""
    steps, _ = grid.get_world_axes()
    normal = np.cross(steps[:, 1], steps[:, 2])
    return normal / np.linalg.norm(normal)


def compute_wall_angle(direction: np.ndarray, septal: np.ndarray, anterior: np.ndarray) -> float:
    """Return the angle of a line from `septal` toward `anterior`, in degrees from −90 to 90."""
    return wrap_view_angle(math.degrees(math.atan2(direction @ anterior, direction @ septal)))


def wrap_view_angle[T: (float, np.ndarray)](degrees: T) -> T:
    """Return the angle of the same plane from −90 to 90."""
    return (degrees + 90) % 180 - 90


def measure_stack_anatomy(study: Study, segmentation: Segmentation) -> StackAnatomy:
    """Return the anatomy in the reference frame, or raise `UnusableViewError` for too few labels."""
    reference_masks = segmentation.get_structure_masks(segmentation.reference_frame)
    masks = {name: mask.astype(np.float32) for name, mask in reference_masks.items()}
    grid = study.grid
    if grid.affine is None or grid.has_blank_header:
        raise UnusableViewError("the short-axis stack has no position in the patient")
    if "lv" not in masks or (masks["lv"] > 0.5).any((1, 2)).sum() < MIN_LABELED_SLICES:
        raise UnusableViewError(f"the left ventricle is labelled on fewer than {MIN_LABELED_SLICES} slices")
    indices = np.flatnonzero((masks["lv"] > 0.5).any((1, 2)))
    areas = masks["lv"][indices].sum((1, 2), dtype=float) * math.prod(grid.spacing[1:])
    centers = grid.to_world(np.array([[i, *ndimage.center_of_mass(masks["lv"][i])] for i in indices]))
    normal = compute_normal(grid)
    normal *= np.sign(normal @ (centers[-1] - centers[0]))
    half_count = len(indices) // 2
    taper = math.log(areas[:half_count].mean() / areas[-half_count:].mean())
    is_base_first = (taper if abs(taper) > math.log(MIN_TAPER_RATIO) else normal @ TYPICAL_APEX_DIRECTION) > 0
    order = slice(None, None, 1 if is_base_first else -1)
    normal = normal if is_base_first else -normal
    radii = np.sqrt(areas / math.pi)

    septal, anterior = compute_typical_wall_directions(normal)
    if "rv" in masks:
        # The basal slice is omitted, since the outflow tract passes in front of the anterior wall there.
        slices = zip(indices[order][1:], centers[order][1:], radii[order][1:], strict=True)
        labeled_septal = sum(_sum_septal_directions(masks["rv"], grid, *x) for x in slices)
        if np.any(labeled_septal):
            rotation_axis = np.cross(septal, anterior)
            septal = labeled_septal / np.linalg.norm(labeled_septal)
            anterior = np.cross(rotation_axis, septal)
            anterior *= 1 if anterior[2] >= 0 else -1  # in situs inversus the order is mirrored
    return StackAnatomy(
        study=study,
        reference_frame=segmentation.reference_frame,
        masks=masks,
        slice_indices=indices[order],
        centers=centers[order],
        radii=radii[order],
        normal=normal,
        septal_direction=septal,
        anterior_direction=anterior,
    )


def _sum_septal_directions(
    rv_mask: np.ndarray, grid: Grid, index: int, center: np.ndarray, radius: float
) -> np.ndarray:
    """Return the sum of the vectors from `center` to the right ventricle's pixels next to the septum."""
    pixels = np.argwhere(rv_mask[index] > 0.5)
    offsets = grid.to_world(np.insert(pixels, 0, index, axis=1)) - center
    distances = np.linalg.norm(offsets, axis=1)
    max_distance = distances.min(initial=np.inf) + SEPTAL_BAND_WIDTH * radius
    return offsets[distances < max_distance].sum(0)
