"""The masks of every frame of a cine, and their volumes.

Slices are thick, and the base of the heart moves through them. So each label has an in-plane mask in each
slice, and separately a slice occupancy: the fraction of the slice's thickness that it fills.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from mmreg.cine.stack_geometry import Crop
from mmreg.cine.study import Study
from mmreg.core.errors import InputError

VOLUME_TOLERANCE = 0.03  # tracking cannot distinguish volumes that differ by a smaller fraction
MIN_SLICE_OCCUPANCY = 0.5  # above which a label appears in a slice of the label map


class Phases(NamedTuple):
    """The frame indices of end diastole and end systole."""

    ed_frame: int
    es_frame: int


class PrincipalAxis(NamedTuple):
    """The direction in which a 2D mask is longest."""

    direction: np.ndarray  # a unit vector (row, column)
    elongation: float  # length over width


@dataclass(frozen=True, eq=False, kw_only=True)
class PropagatedMasks:
    """The labels in every frame, on the grid of the motion.

    Attributes:
        in_plane_masks: By label value, the fraction of each pixel, `(frames, slices, rows, columns)`.
        slice_occupancy: By label value, the fraction of each slice's thickness, `(frames, slices)`.
        structures: The label value of each of "lv", "myocardium" and "rv" that is labelled.
        spacing: The voxel size in millimetres.
        is_long_axis: Whether the study is a single long-axis slice.
        labeled_frames: The frames that the user labelled.
        length_scale: The size of the heart relative to an adult human's.
    """

    in_plane_masks: dict[int, np.ndarray]
    slice_occupancy: dict[int, np.ndarray]
    structures: dict[str, int]
    spacing: tuple[float, ...]
    is_long_axis: bool
    labeled_frames: tuple[int, ...]
    length_scale: float = 1.0

    @cached_property
    def voxel_fractions(self) -> dict[int, np.ndarray]:
        """`in_plane_masks`, set to zero in the slices whose occupancy is too low."""
        is_present = {value: x > MIN_SLICE_OCCUPANCY for value, x in self.slice_occupancy.items()}
        if {"lv", "myocardium"} <= self.structures.keys():
            # Where both were labelled, the myocardium enters and leaves a slice together with the cavity.
            has_cavity = is_present[self.structures["lv"]]
            has_myocardium = is_present[self.structures["myocardium"]]
            is_coupled_slice = (has_cavity & has_myocardium)[list(self.labeled_frames)].any(0)
            is_tracked_frame = ~np.isin(np.arange(len(has_cavity)), self.labeled_frames)[:, None]
            np.copyto(has_myocardium, has_cavity, where=is_coupled_slice & (is_tracked_frame | has_cavity))
        return {
            value: mask * is_present[value][..., None, None] for value, mask in self.in_plane_masks.items()
        }

    def get_mask(self, structure: str) -> np.ndarray:
        """Return the entry of `voxel_fractions` for "lv", "myocardium" or "rv"."""
        return self.voxel_fractions[self.structures[structure]]

    @cached_property
    def slice_volumes(self) -> dict[str, np.ndarray]:
        """By structure, `(frames, slices)` in mL."""
        voxel_ml = math.prod(self.spacing) / 1000
        return {
            name: self.in_plane_masks[value].sum((2, 3), dtype=float) * self.slice_occupancy[value] * voxel_ml
            for name, value in self.structures.items()
        }

    @cached_property
    def volumes(self) -> dict[str, np.ndarray]:
        """By structure, `(frames,)` in mL. A long-axis view has only the left ventricle's."""
        if self.is_long_axis:
            masks = self.get_mask("lv")[:, 0]
            return {"lv": np.array([_compute_area_length_volume(mask, self.spacing[1:]) for mask in masks])}
        return {name: volumes.sum(1) for name, volumes in self.slice_volumes.items()}

    @property
    def primary_ventricle(self) -> str | None:
        """The ventricle that defines the phases: "lv" if it is labelled, or else "rv" if that is."""
        return next((name for name in ("lv", "rv") if name in self.structures), None)

    @cached_property
    def phases(self) -> Phases | None:
        """The frames of the primary ventricle's largest and smallest volume, or None without one.

        A labelled frame within `VOLUME_TOLERANCE` of the extreme is preferred, since its volume is exact.
        """
        if self.primary_ventricle is None:
            return None
        volumes = self.volumes[self.primary_ventricle]
        tolerance = min(VOLUME_TOLERANCE * volumes.max(), np.ptp(volumes) / 4)
        bias = tolerance * np.isin(np.arange(len(volumes)), self.labeled_frames)
        return Phases(ed_frame=int((volumes + bias).argmax()), es_frame=int((volumes - bias).argmin()))

    def make_label_map(self, study: Study, crop: Crop) -> np.ndarray:
        """Return the label with the largest fraction of each voxel, in the shape of `study.cine.data`."""
        dtype = np.result_type(*map(np.min_scalar_type, self.voxel_fractions))
        label_map = np.zeros(study.cine.data.shape, dtype)
        cropped_view = study.view_as_stack(label_map)[..., *crop]
        values = np.array([0, *self.voxel_fractions])
        for frame in range(len(label_map)):
            foreground = np.stack([mask[frame] for mask in self.voxel_fractions.values()])
            background = 1 - foreground.sum(0, keepdims=True)
            cropped_view[frame] = values[np.concatenate([background, foreground]).argmax(0)]
        return label_map

    def restrict_systole(self, first_slice: int, last_slice: int) -> Self:
        """Return masks whose occupancy outside these slices falls to 0 as the volume inside them does."""
        slice_volumes = next(iter(self.slice_volumes.values()))  # the left ventricle's, if it is labelled
        is_in_range = np.isin(np.arange(slice_volumes.shape[1]), range(first_slice, last_slice + 1))
        volumes = slice_volumes[:, is_in_range].sum(1)
        if not volumes.any():
            raise InputError(f"systole_slices is {first_slice} to {last_slice}, but these have no labels")
        relative_volumes = (volumes - volumes.min()) / max(np.ptp(volumes), 1e-9)
        scale = np.where(is_in_range, 1, relative_volumes[:, None])
        scaled_occupancy = {value: self.slice_occupancy[value] * scale for value in self.structures.values()}
        return replace(self, slice_occupancy=self.slice_occupancy | scaled_occupancy)


def find_principal_axis(mask: np.ndarray, spacing: tuple[float, ...]) -> PrincipalAxis:
    """Return the major axis of the covariance of a binary 2D mask's pixel positions in millimetres."""
    points = np.argwhere(mask) * spacing
    if len(points) < 3:
        return PrincipalAxis(np.array([1.0, 0.0]), 1.0)
    variances, axes = np.linalg.eigh(np.cov(points.T))
    return PrincipalAxis(axes[:, 1], math.sqrt(variances[1] / max(variances[0], 1e-12)))


def _compute_area_length_volume(mask: np.ndarray, spacing: tuple[float, ...]) -> float:
    """Return 8 A² / 3π L of a 2D mask in mL, which is exact for an ellipsoid and for half of one."""
    points = np.argwhere(mask > 0.5) * spacing
    if not len(points):
        return 0.0
    pixel_area = math.prod(spacing)
    projections = find_principal_axis(mask > 0.5, spacing).direction @ points.T
    length = np.ptp(projections) + math.sqrt(pixel_area) / 2
    area = mask.sum(dtype=float) * pixel_area
    return 8 * area**2 / (3 * math.pi * length) / 1000
