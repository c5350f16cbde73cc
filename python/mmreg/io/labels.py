"""The one rule by which labels and masks are attached to their image."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from mmreg.core.errors import InputError, prefix_errors
from mmreg.core.grid import VOXEL_TOLERANCE, Grid, compute_voxel_map
from mmreg.core.interpolation import apply_voxel_map, interpolate_labels, is_inside
from mmreg.core.label_fit import compute_label_fit, find_better_orientation
from mmreg.io.placement import (
    assign_geometry,
    describe_blank_header,
    has_lost_header,
    have_same_shape,
    match_voxels,
)
from mmreg.io.sources import Source, TensorImage, read_source

MAX_ROUNDING_ERROR = 1 / 500  # of the largest label: half a step of values that were rescaled to 8 bits
EQUAL_HEADERS_MIN_Z_SCORE = 5  # such labels are usually right; at this value no training slice is rejected


@dataclass(frozen=True)
class LabelLimits:
    """When labels are rejected.

    Attributes:
        max_outside_fraction: Of the non-zero voxels, how many may lie outside the image.
        min_alignment: The `LabelFit.alignment` from which a better fit in another position counts.
        min_z_score: As for `find_better_orientation`.
    """

    max_outside_fraction: float
    min_alignment: float
    min_z_score: float = 0


LABEL_LIMITS = LabelLimits(max_outside_fraction=0.02, min_alignment=0.5)
# A mask may be loose, and follow no edge.
MASK_LIMITS = LabelLimits(max_outside_fraction=0.2, min_alignment=0.7)


@dataclass(frozen=True, eq=False)
class AttachedLabels:
    """Labels whose position on their image is established.

    Attributes:
        image: The labels, not resampled.
        note: A warning if their header was ignored.
    """

    image: TensorImage
    note: str | None = None

    def resample_to_grid(self, grid: Grid) -> Tensor:
        """Return the labels at the voxels of `grid`."""
        return self.image.resample_to_grid(grid, interpolate_labels, 0)

    def issue_warning(self) -> "AttachedLabels":
        """Issue `note` as a warning, if there is one, and return `self`."""
        if self.note:
            warnings.warn(self.note, stacklevel=2)
        return self


def attach_labels(
    source: Source,
    grid: Grid,
    images: Tensor | Callable[[], Tensor | None],
    *,
    name: str,
    reference_name: str,
    limits: LabelLimits = LABEL_LIMITS,
) -> AttachedLabels:
    """Read labels or a mask, and establish where they lie on an image.

    Args:
        source: Values that were rescaled on saving are rounded.
        grid: The grid of the image.
        images: The image, or all frames of its cine. It is needed only if a header is at least partly blank,
            so it may be a function that returns it, or None where it was not stored.
        name: What messages call `source`.
        reference_name: What they call the image.
        limits: Those for labels or for a mask.

    Raises:
        InputError: The labels lie outside the image, have no position and do not fit it voxel for voxel, or
            have a partly blank header that the image contradicts.
    """
    data, label_grid = read_source(source, name, labels=True)
    labels = TensorImage(_round_rescaled_values(data), label_grid)
    get_images = images if callable(images) else lambda: images
    if label_grid.affine is None or grid.affine is None:
        return AttachedLabels(match_voxels(labels, grid, name, reference_name))
    if has_lost_header(grid, label_grid):
        note = describe_blank_header(reference_name, name)
    elif label_grid.has_blank_header and not _is_blank_header_credible(label_grid, grid):
        note = describe_blank_header(name, reference_name)
    elif label_grid.has_blank_header and grid.has_blank_header and have_same_shape(label_grid, grid):
        note = None  # the headers agree, but say nothing about the orientation
        limits = replace(limits, min_z_score=EQUAL_HEADERS_MIN_Z_SCORE)
    else:
        _check_inside(labels, grid, limits, name, reference_name)
        labels = assign_geometry(labels, grid, name, reference_name)
        if _has_partly_blank_header(label_grid, grid) and (references := get_images()) is not None:
            _check_header_position(labels, TensorImage(references, grid), limits, name, reference_name)
        return AttachedLabels(labels)

    with prefix_errors(f"the header of {name} is blank"):
        labels = match_voxels(labels, grid, name, reference_name)
    references = get_images()
    if references is None:
        return AttachedLabels(
            labels, note and f"{note} The image was not stored, so a flip cannot be detected."
        )
    _check_orientation(labels, references, limits, name, reference_name)
    return AttachedLabels(labels, note)


def _round_rescaled_values(labels: Tensor) -> Tensor:
    """Return `labels` without NaN, and rounded if all are integers up to the error of rescaling."""
    if not labels.is_floating_point():
        return labels
    labels = labels.detach().nan_to_num()
    rounded = labels.round()
    is_rescaled = (labels - rounded).abs().max() <= (MAX_ROUNDING_ERROR * labels.abs().max()).clamp(max=0.25)
    return rounded if is_rescaled else labels


def _is_blank_header_credible(label_grid: Grid, grid: Grid) -> bool:
    """Return whether labels with a blank header may really have unit spacing and start at the origin."""
    is_same_shape = have_same_shape(label_grid, grid)
    if not is_same_shape and sorted(label_grid.shape) != sorted(grid.shape) and np.allclose(grid.spacing, 1):
        return True
    tolerance_mm = VOXEL_TOLERANCE if is_same_shape else max(1, *grid.spacing)
    return np.allclose(_compute_bounds(label_grid), _compute_bounds(grid), rtol=0, atol=tolerance_mm)


def _has_partly_blank_header(label_grid: Grid, grid: Grid) -> bool:
    """Return whether labels of the image's shape have a unit spacing or a zero origin that it lacks."""
    has_unit_spacing = [np.allclose(x.spacing, 1) for x in (label_grid, grid)]
    has_zero_origin = [np.allclose(x.get_world_affine()[:, 3], 0) for x in (label_grid, grid)]
    return have_same_shape(label_grid, grid) and [True, False] in (has_unit_spacing, has_zero_origin)


def _compute_bounds(grid: Grid) -> np.ndarray:
    """Return the lowest and highest world coordinates of the voxel centres, `(2, 3)`."""
    steps, origin = grid.get_world_axes()
    edges = steps * np.subtract(grid.shape, 1)
    return origin + np.stack([edges.clip(max=0).sum(1), edges.clip(min=0).sum(1)])


def _check_inside(
    labels: TensorImage, grid: Grid, limits: LabelLimits, name: str, reference_name: str
) -> None:
    with prefix_errors(f"{name} and {reference_name} do not match"):
        matrix = compute_voxel_map(labels.grid, grid)
    if matrix is None:
        return
    points = apply_voxel_map(matrix, labels.list_channels().ne(0).any(0).nonzero().T.float())
    fraction = (~is_inside(points, grid.shape)).float().mean().item()
    if fraction > limits.max_outside_fraction:
        raise InputError(
            f"{fraction:.0%} of {name} lies outside {reference_name} in world coordinates; check their "
            f"headers, or crop {name} to the image"
        )


def _check_header_position(
    labels: TensorImage, images: TensorImage, limits: LabelLimits, name: str, reference_name: str
) -> None:
    """Reject labels that fit `images` clearly better voxel for voxel than where their header puts them."""
    grid = images.grid
    label_map = _select_label_map(labels)
    frames = images.list_channels().float().numpy(force=True)
    resampled = TensorImage(label_map, labels.grid).resample_to_grid(grid, interpolate_labels, 0)
    voxel_fit, world_fit = (
        compute_label_fit(x.reshape(grid.shape).numpy(force=True), frames, grid.spacing)
        for x in (label_map, resampled)
    )
    if voxel_fit.is_better_than(world_fit, limits.min_alignment):
        raise InputError(
            f"the header of {name} has a unit spacing or a zero origin, unlike that of {reference_name}, and "
            f"the fit is better voxel for voxel; save {name} with the header of the image"
        )


def _select_label_map(labels: TensorImage) -> Tensor:
    """Return the frame or channel with the most labelled voxels, as float32."""
    channels = labels.list_channels().float()
    return channels[channels.flatten(1).count_nonzero(1).argmax()]


def _check_orientation(
    labels: TensorImage, images: Tensor, limits: LabelLimits, name: str, reference_name: str
) -> None:
    orientation = find_better_orientation(
        _select_label_map(labels).numpy(force=True),
        images.reshape(-1, *labels.grid.shape).float().numpy(force=True),
        labels.grid.spacing,
        limits.min_alignment,
        limits.min_z_score,
    )
    if orientation is not None:
        raise InputError(
            f"a blank header leaves the orientation of {name} unknown, and the fit is better with "
            f"{reference_name} {orientation.format_steps()} (flipped); save {name} with the image's header"
        )
