"""The figure of a motion correction: two lines through the heart over time, before and after."""

from collections.abc import Callable, Iterable

import numpy as np
from PIL import Image
from scipy import ndimage

from mmreg.config.length_scale import estimate_length_scale
from mmreg.core.grid import Grid
from mmreg.core.slices import drop_stack_axis, find_stack_axis
from mmreg.registration.panels import PANEL_SIZE, Panel, draw_panels
from mmreg.series.heart_location import find_ventricle

MAX_ROW_COUNT = 5  # slices that are shown
MAX_SCORED_FRAME_COUNT = 32
SCORED_PIXEL_MM = 2.0
MAX_SCORED_SIZE = 192  # pixels along an axis
LINE_LENGTH_MM = 150.0
WINDOW_PERCENTILES = 0.5, 99.5

FrameSource = Callable[[], Iterable[np.ndarray]]


def draw_profiles(generate_before: FrameSource, generate_after: FrameSource, grid: Grid) -> Image.Image:
    """Return a figure with a row for each of up to `MAX_ROW_COUNT` evenly spaced slices.

    A row has the mean of the corrected frames with the two lines, and each line's profile before and after,
    with time from left to right. Each frame has its own grey scale, so that the darkest is visible too.
    """
    stack_axis = find_stack_axis(grid, slices=True)
    spacing = np.array(drop_stack_axis(grid.spacing, stack_axis))
    slice_count = 1 if stack_axis is None else grid.shape[stack_axis]
    row_count = min(slice_count, MAX_ROW_COUNT)
    slice_indices = ((np.arange(row_count) + 0.5) * slice_count / row_count).astype(int)

    def select_slices(frames: Iterable[np.ndarray]) -> Iterable[np.ndarray]:
        for frame in frames:
            slices = frame[None] if stack_axis is None else np.moveaxis(frame, stack_axis, 0)[slice_indices]
            yield np.nan_to_num(slices, posinf=0, neginf=0)

    shape = np.array(drop_stack_axis(grid.shape, stack_axis))
    spacing /= estimate_length_scale(spacing.tolist(), float((shape * spacing).max()))
    center, means = _locate_heart(select_slices(generate_after()), shape, spacing)
    half_lengths = np.minimum(LINE_LENGTH_MM / 2 / spacing, (shape - 1) / 2).astype(int)
    starts = np.clip(center - half_lengths, 0, shape - 1 - 2 * half_lengths)
    (top, left), (bottom, right) = starts, starts + 2 * half_lengths
    row, column = center

    def sample_lines(frames: Iterable[np.ndarray]) -> list[np.ndarray]:
        """Return the vertical and the horizontal profiles, each `(slices, pixels, frames)`."""
        lines = []
        for slices in select_slices(frames):
            region = _apply_window(slices[:, top : bottom + 1, left : right + 1])
            lines.append((region[:, :, column - left].copy(), region[:, row - top].copy()))
        return [_widen_frames(np.stack(profiles, -1)) for profiles in zip(*lines, strict=True)]

    before, after = sample_lines(generate_before()), sample_lines(generate_after())
    lines = [np.array([[column, top], [column, bottom]]), np.array([[left, row], [right, row]])]
    rows = [
        [
            Panel(
                "Mean, corrected" if slice_count == 1 else f"Mean, corrected, slice {slice_index}",
                mean,
                lines=lines,
            ),
            Panel("Vertical line over time, before", before[0][index]),
            Panel("Vertical line over time, after", after[0][index]),
            Panel("Horizontal line over time, before", before[1][index]),
            Panel("Horizontal line over time, after", after[1][index]),
        ]
        for index, (slice_index, mean) in enumerate(zip(slice_indices, _apply_window(means), strict=True))
    ]
    return draw_panels(rows, shape * spacing)


def _locate_heart(
    frames: Iterable[np.ndarray], shape: np.ndarray, spacing: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the heart's `(row, column)` in frames of `(slices, y, x)`, and the sum of the frames."""
    pixel_mm = max(SCORED_PIXEL_MM, (shape * spacing).max() / MAX_SCORED_SIZE)
    strides = pixel_mm / spacing
    points = np.array(np.meshgrid(*map(np.arange, (0, 0), shape - 0.5, strides), indexing="ij"))
    total = np.zeros(())
    thumbnails = []
    stride = 1
    for index, slices in enumerate(frames):
        total = total + slices
        if index % stride == 0:
            blurred = ndimage.gaussian_filter(slices, (0, *strides / 3))
            thumbnails.append([ndimage.map_coordinates(x, points, order=1, mode="nearest") for x in blurred])
        if len(thumbnails) == MAX_SCORED_FRAME_COUNT:
            thumbnails = thumbnails[::2]
            stride *= 2
    _, pixel = max(find_ventricle(x, pixel_mm) for x in np.swapaxes(thumbnails, 0, 1))
    return points[:, *pixel].round().astype(int).clip(0, shape - 1), total


def _apply_window(slices: np.ndarray) -> np.ndarray:
    low, high = np.percentile(slices, WINDOW_PERCENTILES, axis=(1, 2), keepdims=True)
    return (slices - low) / np.where(high > low, high - low, 1)


def _widen_frames(profiles: np.ndarray) -> np.ndarray:
    """Repeat each frame's column, so that the panel does not interpolate between frames."""
    return profiles.repeat(-(-PANEL_SIZE // profiles.shape[-1]), -1)
