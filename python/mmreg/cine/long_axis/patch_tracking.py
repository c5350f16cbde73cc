"""Tracks single points by matching a patch about them from frame to frame.

The tricuspid annulus slides up to 30 mm along the static liver and chest wall, which a smooth field cannot
represent. A patch follows it through systole. In diastole the inflow changes the patch's appearance, so the
error that remains after a whole cycle is attributed to the diastolic steps that disagree with the mitral
annulus's.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

PATCH_RADIUS = 10  # samples
STEP_PER_LENGTH = 0.015  # between samples, as a fraction of the left ventricle's length
SEARCH_RADIUS_FRAMES = 150  # the search radius in samples, times the number of frames
SEARCH_RADIUS_RANGE = 4, 14
DISPLACEMENT_PENALTY = 0.03  # in units of correlation, at the search radius


def track_patch(
    images: np.ndarray,
    point: np.ndarray,
    frames: tuple[int, int, int],
    length_pixels: np.ndarray,
    mitral_points: np.ndarray,
) -> np.ndarray:
    """Return the positions in every frame, `(frames, 2)`, of a `point` of the reference frame.

    Args:
        images: `(frames, rows, columns)`, a closed cycle.
        point: Its (row, column).
        frames: The indices of the reference frame, of end diastole and of end systole.
        length_pixels: The left ventricle's length in rows and in columns, which sets the scale.
        mitral_points: The centre of the mitral annulus, `(frames, 2)`.
    """
    frame_count = len(images)
    reference_frame, ed_frame, es_frame = frames
    frames_to_ed = (ed_frame - reference_frame) % frame_count
    if frames_to_ed < (ed_frame - es_frame) % frame_count / 2:
        ed_frame = reference_frame  # it is in late diastole, where the cycle may start as well
    cycle_frames = (ed_frame + np.arange(frame_count + 1)) % frame_count
    cycle = np.nan_to_num(images[cycle_frames], posinf=0, neginf=0)
    start, peak = ((frame - ed_frame) % frame_count for frame in (reference_frame, es_frame))
    search_radius = int(np.clip(math.ceil(SEARCH_RADIUS_FRAMES / frame_count), *SEARCH_RADIUS_RANGE))
    step = STEP_PER_LENGTH * length_pixels
    points = np.tile(point.astype(float), (frame_count + 1, 1))
    forward_steps = [(index, index + 1) for index in range(start, frame_count)]
    for source, target in forward_steps + [(index, index - 1) for index in range(start, 0, -1)]:
        points[target] = _match_patch(cycle[source], cycle[target], points[source], step, search_radius)
    mitral_track = mitral_points[cycle_frames] - mitral_points[ed_frame]
    contractions = mitral_track @ mitral_track[peak] / max(mitral_track[peak] @ mitral_track[peak], 1e-9)
    deviations = np.diff(
        points - np.outer(contractions, points[peak] - points[0]), axis=0, prepend=points[:1]
    )
    is_diastolic = np.arange(frame_count + 1) > max(start, peak)
    weights = np.cumsum(((deviations**2).sum(1) + 1e-9) * is_diastolic)
    points -= np.outer(weights / weights[-1], points[-1] - points[0])
    return np.roll(points[:-1], ed_frame, 0)


def _match_patch(
    source: np.ndarray, target: np.ndarray, point: np.ndarray, step: np.ndarray, search_radius: int
) -> np.ndarray:
    """Return the point of `target` whose patch is most like that of `point`."""

    def make_offsets(radius: int) -> np.ndarray:
        return np.indices((2 * radius + 1,) * 2) - radius

    def sample_patch(image: np.ndarray, radius: int) -> np.ndarray:
        coordinates = point[:, None, None] + step[:, None, None] * make_offsets(radius)
        return ndimage.map_coordinates(image, coordinates, output=float, order=1, mode="nearest")

    weights = np.exp(-2 * (make_offsets(PATCH_RADIUS) ** 2).sum(0) / PATCH_RADIUS**2)
    weights /= weights.sum()
    template = sample_patch(source, PATCH_RADIUS)
    template -= np.vdot(weights, template)
    windows = sliding_window_view(sample_patch(target, PATCH_RADIUS + search_radius), weights.shape)
    variances = np.tensordot(windows**2, weights) - np.tensordot(windows, weights) ** 2
    norms = np.sqrt((variances * np.vdot(weights, template**2)).clip(1e-24))
    correlations = (np.tensordot(windows, weights * template) / norms).clip(-1, 1)
    scores = (
        correlations - DISPLACEMENT_PENALTY * (make_offsets(search_radius) ** 2).sum(0) / search_radius**2
    )
    row, column = np.add(np.unravel_index(scores[1:-1, 1:-1].argmax(), np.subtract(scores.shape, 2)), 1)
    # The vertex of the parabola through the maximum and its two neighbours, along each axis.
    before, center, after = np.array(
        [correlations[row - 1 : row + 2, column], correlations[row, column - 1 : column + 2]]
    ).T
    fractions = ((after - before) / (2 * (2 * center - before - after)).clip(1e-12)).clip(-1, 1)
    return point + step * (np.array([row, column]) - search_radius + fractions)
