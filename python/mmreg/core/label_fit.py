"""Measures how well the boundaries of a label map follow the edges of an image."""

from collections.abc import Sequence
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np

from mmreg.core.lattice import find_slice_axis

MAX_BOUNDARY_VOXELS = 2000  # more are subsampled
MIN_STRENGTH_RATIO = 1.2  # by which a fit must exceed another to be clearly better
MIN_ALIGNMENT_GAIN = 0.05
PATCH_OFFSETS = np.mgrid[-2:3, -2:3].reshape(2, -1)
# The derivative of a Gaussian with σ = 1 voxel, with the two axes as real and imaginary part.
GRADIENT_KERNEL = (PATCH_OFFSETS[0] + 1j * PATCH_OFFSETS[1]) * np.exp(-(PATCH_OFFSETS**2).sum(0) / 2)


class LabelFit(NamedTuple):
    """The image gradients at the boundaries of labels, `(N,)` for N images. Their sign is ignored.

    Attributes:
        strength: The mean of |gradient| × cos 2θ, where θ is the angle to the boundary's normal. Edges that
            cross the boundary by chance cancel.
        alignment: `strength` over the mean of |gradient|: about 0.8 for contours, and 0 for random edges.
    """

    strength: np.ndarray
    alignment: np.ndarray

    def is_better_than(self, other: "LabelFit", min_alignment: float) -> bool:
        """Return whether some image fits clearly better than any of `other`, and reaches `min_alignment`."""
        min_alignment = max(min_alignment, other.alignment.max() + MIN_ALIGNMENT_GAIN)
        min_strength = MIN_STRENGTH_RATIO * max(other.strength.max(), 0)
        return bool(((self.alignment >= min_alignment) & (self.strength > min_strength)).any())


class Orientation(NamedTuple):
    """A rearrangement of an array: its `axes` permuted, and then `flipped_axes` reversed."""

    axes: tuple[int, ...]
    flipped_axes: tuple[int, ...]

    def rearrange_images(self, images: np.ndarray) -> np.ndarray:
        """Return a rearranged view of `images`, `(N, *grid)`."""
        permuted = images.transpose(0, *(1 + axis for axis in self.axes))
        return np.flip(permuted, tuple(1 + axis for axis in self.flipped_axes))

    def format_steps(self) -> str:
        """Return a phrase such as "transposed and reversed along y"."""
        names = "zyx"[-len(self.axes) :]
        steps = [] if list(self.axes) == sorted(self.axes) else ["transposed"]
        if self.flipped_axes:
            steps.append("reversed along " + " and ".join(names[axis] for axis in self.flipped_axes))
        return " and ".join(steps)


class _Boundary(NamedTuple):
    patches: tuple[np.ndarray, ...]  # for each axis, the indices (voxels, offsets) around each boundary voxel
    normals: np.ndarray  # (voxels,), complex and of unit length


def compute_label_fit(labels: np.ndarray, images: np.ndarray, spacing: Sequence[float]) -> LabelFit:
    """Return the fit of `labels`, `(*grid)`, to each of `images`, `(N, *grid)`, within their slices."""
    return _measure_fit(_find_boundary(labels, spacing), images)


def find_better_orientation(
    labels: np.ndarray, images: np.ndarray, spacing: Sequence[float], min_alignment: float, min_z_score: float
) -> Orientation | None:
    """Return a rearrangement of `images`, `(N, *grid)`, that `labels` fit clearly better, or None.

    Args:
        labels: `(*grid)`.
        images: The labels belong to one of them.
        spacing: The voxel size, which identifies the plane of the slices.
        min_alignment: The `LabelFit.alignment` under which a fit is taken for chance.
        min_z_score: The least gain in alignment, in units of its noise, 1 / √(boundary voxels).
    """
    boundary = _find_boundary(labels, spacing)
    stored_fit = _measure_fit(boundary, images)
    noise = max(len(boundary.normals), 1) ** -0.5
    min_alignment = max(min_alignment, stored_fit.alignment.max() + min_z_score * noise)
    fits = {x: _measure_fit(boundary, x.rearrange_images(images)) for x in _list_orientations(labels.shape)}
    candidates = [x for x, fit in fits.items() if fit.is_better_than(stored_fit, min_alignment)]
    return max(candidates, key=lambda x: fits[x].strength.max(), default=None)


def _list_orientations(shape: tuple[int, ...]) -> list[Orientation]:
    """Return the rearrangements that keep `shape`, those with the fewest steps first."""
    axes = range(len(shape))
    return [
        Orientation(order, flipped_axes)
        for order in permutations(axes)
        if tuple(shape[axis] for axis in order) == shape
        for flip_count in range(len(shape) + 1)
        for flipped_axes in combinations(axes, flip_count)
    ]


def _find_boundary(labels: np.ndarray, spacing: Sequence[float]) -> _Boundary:
    slice_axis = labels.shape.index(1) if 1 in labels.shape else find_slice_axis(spacing)
    plane_axes = [axis for axis in range(labels.ndim) if axis != slice_axis][-2:]
    is_boundary = np.zeros(labels.shape, bool)
    for axis in plane_axes:
        is_step = np.diff(np.moveaxis(labels, axis, 0), axis=0) != 0
        np.moveaxis(is_boundary, axis, 0)[1:] |= is_step
        np.moveaxis(is_boundary, axis, 0)[:-1] |= is_step
    voxels = np.argwhere(is_boundary)
    voxels = voxels[:: 1 + len(voxels) // MAX_BOUNDARY_VOXELS].T
    patches = list(voxels[..., None])
    for axis, offsets in zip(plane_axes, PATCH_OFFSETS, strict=False):
        patches[axis] = (patches[axis] + offsets).clip(0, labels.shape[axis] - 1)
    gradients = (labels[*patches] == labels[*voxels][:, None]) @ GRADIENT_KERNEL
    return _Boundary(tuple(patches), np.exp(1j * np.angle(gradients)))


def _measure_fit(boundary: _Boundary, images: np.ndarray) -> LabelFit:
    with np.errstate(invalid="ignore"):  # infinite voxels
        gradients = np.nan_to_num(
            images[(np.arange(len(images))[:, None, None], *boundary.patches)] @ GRADIENT_KERNEL,
            posinf=0,
            neginf=0,
        )
    magnitudes = np.abs(gradients)
    total = (magnitudes * np.cos(2 * np.angle(gradients / boundary.normals))).sum(1)
    return LabelFit(
        strength=total / max(len(boundary.normals), 1),
        alignment=total / magnitudes.sum(1).clip(np.finfo(float).tiny),
    )
