"""Aligns a long-axis view with a short-axis stack, in space and in time, along their intersection lines."""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from mmreg.cine.long_axis.stack_anatomy import StackAnatomy, UnusableViewError, compute_normal
from mmreg.cine.study import Study
from mmreg.core.grid import Grid

HUMAN_RADIUS_RANGE_MM = 16.0, 40.0  # of the cavity; other hearts are scaled to it
LINE_MARGIN_MM = 30.0  # beyond the cavity, over which the lines are compared
LINE_STEP_MM = 1.5
# Coarse to fine: the step between trial shifts in millimetres, and their number on each side.
SHIFT_SEARCH = (2.0, 7), (0.5, 3)
SHIFT_PENALTY_PER_MM2 = 1e-4  # in units of correlation; it decides where the images do not
SHIFT_FRAME_COUNT = 4
MIN_LINE_CORRELATION = 0.6
MIN_WHOLE_BEAT_FRAMES = 5  # fewer frames are selected phases, which cannot be interpolated
SYSTOLE_PHASE = 0.4  # the fraction of the stack's cycle whose duration in the view is estimated
SYSTOLE_RATIOS = np.geomspace(1 / 1.5, 1.5, 17)
MAX_DEVIATION_RATIO = 4  # of a frame's change to the median over the frames
PHASE_PENALTY = 0.02  # in units of correlation, for the largest ratio, and for any offset of the first frame


@dataclass(frozen=True, eq=False, kw_only=True)
class Section:
    """Coordinates in the plane of a view: `depth` toward the apex, and `x` along the stack's slices.

    Their unit is a millimetre of a human heart, so that one set of constants serves any species.

    Attributes:
        anatomy: The stack.
        view: The long-axis cine.
        line_depths: The depth of each of `anatomy.slice_indices`, in ascending order.
        axes: `(3, 3)`, the world vectors of a unit of depth, of x, and across the view within the slices.
        stack_origin: The world position of depth 0 and x 0 in the stack's breath-hold.
        view_origin: The same in the view's breath-hold.
    """

    anatomy: StackAnatomy
    view: Study
    line_depths: np.ndarray
    axes: np.ndarray
    stack_origin: np.ndarray
    view_origin: np.ndarray

    @property
    def shift(self) -> np.ndarray:
        """The heart's translation from the stack's breath-hold to the view's, in LPS millimetres."""
        return self.view_origin - self.stack_origin

    @property
    def slice_gap(self) -> float:
        """The depth between adjacent slices of the stack."""
        return float(np.ptp(self.line_depths) / np.ptp(self.anatomy.slice_indices))

    def to_pixels(self, points: np.ndarray) -> np.ndarray:
        """Convert (depth, x) to the view's (row, column), both `(..., 2)`."""
        return self.view.grid.to_voxels(self.view_origin + points @ self.axes[:2])[..., 1:]

    def from_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Invert `to_pixels`."""
        world_points = self.view.grid.to_world(np.insert(pixels, 0, 0, axis=-1))
        return (world_points - self.view_origin) @ np.linalg.pinv(self.axes[:2])

    def sample_view(self, images: np.ndarray, depth: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Interpolate images of the view, `([frames,] rows, columns)`. `depth` and `x` are broadcast."""
        pixels = self.to_pixels(np.stack(np.broadcast_arrays(depth, x), -1))
        return _interpolate(images, np.moveaxis(pixels, -1, 0))

    def sample_stack(self, volumes: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Interpolate one or several volumes of the stack along the lines, `([frames,] lines, len(x))`."""
        points = np.stack(np.broadcast_arrays(self.line_depths[:, None], x), -1)
        voxels = self.anatomy.study.grid.to_voxels(self.stack_origin + points @ self.axes[:2])
        voxels[..., 0] = self.anatomy.slice_indices[:, None]
        return _interpolate(volumes, np.moveaxis(voxels, -1, 0))


class Alignment(NamedTuple):
    """A view relative to the stack."""

    section: Section
    frame_positions: np.ndarray  # for each frame of the stack, the view's fractional frame of that phase


def align_view(anatomy: StackAnatomy, view: Study) -> Alignment:
    """Return the translation and the frames at which `view` best matches the stack.

    Raises:
        UnusableViewError: The images do not match, or the frames of one are not a whole beat.
    """
    stack_count, view_count = len(anatomy.study.frames), len(view.frames)
    is_whole_beat = min(stack_count, view_count) >= MIN_WHOLE_BEAT_FRAMES
    if not is_whole_beat and stack_count != view_count:
        raise UnusableViewError(f"its {view_count} frames cannot be matched to the stack's {stack_count}")
    section = _make_section(anatomy, view)
    half_length = anatomy.radii.max() / np.linalg.norm(section.axes[1]) + LINE_MARGIN_MM
    x = np.arange(-half_length, half_length, LINE_STEP_MM)
    positions = np.arange(stack_count) * view_count / stack_count
    for step, count in SHIFT_SEARCH:
        section, correlation = _search_shift(section, positions, x, step * np.arange(-count, count + 1))
        if is_whole_beat:
            positions = _match_phases(section, x)
    if correlation < MIN_LINE_CORRELATION:
        raise UnusableViewError(
            f"its correlation with the stack where they intersect is {correlation:.2f}, "
            f"under {MIN_LINE_CORRELATION}"
        )
    return Alignment(section, positions)


def interpolate_frames(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate `values` along axis 0, the frames of a closed cycle, at fractional `positions`."""
    lower_indices = np.floor(positions).astype(int)
    weights = (positions - lower_indices).reshape(-1, *[1] * (values.ndim - 1))
    lower, upper = (values[(lower_indices + offset) % len(values)] for offset in (0, 1))
    return (1 - weights) * lower + weights * upper


def _make_section(anatomy: StackAnatomy, view: Study) -> Section:
    """Return the section that the headers give. Its origin is nearest to the basal slice's centroid."""
    view_normal = compute_normal(view.grid)
    x_axis = np.cross(view_normal, anatomy.normal)
    x_axis /= np.linalg.norm(x_axis)
    depth_axis = np.cross(x_axis, view_normal)
    cross_axis = np.cross(anatomy.normal, x_axis)
    distance = compute_plane_distances(view.grid, anatomy.centers[0])
    origin = anatomy.centers[0] - cross_axis * distance / (cross_axis @ view_normal)
    radius = anatomy.radii.max()
    axes = np.array([depth_axis, x_axis, cross_axis]) * radius / np.clip(radius, *HUMAN_RADIUS_RANGE_MM)
    return Section(
        anatomy=anatomy,
        view=view,
        line_depths=(anatomy.centers - origin) @ anatomy.normal / (axes[0] @ anatomy.normal),
        axes=axes,
        stack_origin=origin,
        view_origin=origin,
    )


def compute_plane_distances(grid: Grid, points: np.ndarray) -> np.ndarray:
    """Return the signed distances of world `points` from the plane of a view, in millimetres."""
    return (points - grid.get_world_axes()[1]) @ compute_normal(grid)


def _search_shift(
    section: Section, positions: np.ndarray, x: np.ndarray, offsets: np.ndarray
) -> tuple[Section, float]:
    """Try `offsets` along each axis. Return the best section, and the mean correlation of its lines."""
    stack_frames = section.anatomy.study.frames
    frames = np.unique(np.arange(SHIFT_FRAME_COUNT) * len(stack_frames) // SHIFT_FRAME_COUNT)
    images = section.view.frames[positions[frames].round().astype(int) % len(section.view.frames), 0]
    volumes = stack_frames[frames]
    cross_shifts = offsets[:, None] * section.axes[2]
    stack_lines = [
        replace(section, stack_origin=origin).sample_stack(volumes, x)
        for origin in section.stack_origin - cross_shifts
    ]
    plane_offsets = np.array(list(itertools.product(offsets, repeat=2)))
    depths = section.line_depths[:, None] + plane_offsets[:, 0, None, None]
    view_lines = section.sample_view(images, depths, x + plane_offsets[:, 1, None, None])
    correlations = _correlate_lines(np.array(stack_lines), view_lines.swapaxes(0, 1))
    plane_shifts = plane_offsets @ section.axes[:2]
    shifts = (section.shift + cross_shifts[:, None] + plane_shifts) / np.linalg.norm(section.axes[1])
    scores = correlations - SHIFT_PENALTY_PER_MM2 * (shifts**2).sum(-1)
    cross_index, plane_index = np.unravel_index(scores.argmax(), scores.shape)
    shifted_section = replace(
        section,
        stack_origin=section.stack_origin - cross_shifts[cross_index],
        view_origin=section.view_origin + plane_shifts[plane_index],
    )
    return shifted_section, float(correlations[cross_index, plane_index])


def _match_phases(section: Section, x: np.ndarray) -> np.ndarray:
    """Return the view's fractional frame for each frame of the stack.

    A change of heart rate alters diastole more than systole, so the map is linear within each of the two.
    """
    stack_lines = section.sample_stack(section.anatomy.study.frames, x)
    view_lines = section.sample_view(section.view.frames[:, 0], section.line_depths[:, None], x)
    stack_changes, view_changes = map(_compute_changes, (stack_lines, view_lines))
    phases = np.arange(len(stack_lines)) / len(stack_lines)
    is_triggered = section.view.cine.times and section.anatomy.study.cine.times  # both start at the R wave
    offsets = np.arange(1 if is_triggered else len(view_lines))
    view_phases = [
        np.interp(phases, [0, SYSTOLE_PHASE, 1], [0, r * SYSTOLE_PHASE, 1]) for r in SYSTOLE_RATIOS
    ]
    candidates = (len(view_lines) * np.array(view_phases)[:, None] + offsets[:, None]) % len(view_lines)
    # A candidate is linear in the frames, so its correlation follows from their pairwise products.
    weights = interpolate_frames(np.eye(len(view_lines)), candidates.ravel()).reshape(*candidates.shape, -1)
    covariances = (weights * (stack_changes @ view_changes.T)).sum((2, 3))
    variances = (weights @ (view_changes @ view_changes.T) * weights).sum((2, 3))
    correlations = covariances / np.maximum(np.sqrt(variances) * np.linalg.norm(stack_changes), 1e-12)
    ratio_penalties = (np.log(SYSTOLE_RATIOS) / np.log(SYSTOLE_RATIOS[-1])) ** 2
    scores = correlations - PHASE_PENALTY * (ratio_penalties[:, None] + (offsets > 0))
    return candidates[np.unravel_index(scores.argmax(), scores.shape)]


def _compute_changes(lines: np.ndarray) -> np.ndarray:
    """Return each frame's difference from the mean, `(frames, N)`, or 0 for a corrupt frame."""
    frames = lines.reshape(len(lines), -1)
    deviations = np.linalg.norm(frames - np.median(frames, 0), axis=1)
    is_valid = deviations <= MAX_DEVIATION_RATIO * np.median(deviations)
    return (frames - frames[is_valid].mean(0)) * is_valid[:, None]


def _correlate_lines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the mean correlation of the lines, `(A, B)`, of `(A, frames, lines, x)` and `(B, ...)`."""
    unit_vectors = []
    for lines in first, second:
        centered = lines - lines.mean(-1, keepdims=True)
        norms = np.maximum(np.linalg.norm(centered, axis=-1, keepdims=True), 1e-12)
        unit_vectors.append((centered / norms).reshape(len(lines), -1))
    return unit_vectors[0] @ unit_vectors[1].T / (first.shape[1] * first.shape[2])


def _interpolate(images: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Sample an image, or each of several, at `coordinates`, `(D, ...)`. Non-finite values become 0."""
    frame_shape = images.shape[: -len(coordinates)]
    values = np.empty((*frame_shape, *coordinates.shape[1:]))
    for index in np.ndindex(frame_shape):
        ndimage.map_coordinates(images[index], coordinates, output=values[index], order=1, mode="nearest")
    return np.where(np.isfinite(values), values, 0)
