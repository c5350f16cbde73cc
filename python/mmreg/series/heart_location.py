"""Finds the left ventricle in an aligned series, from the signal of each pixel over time.

It is a disc whose signal changes strongly, inside a ring with another signal. The stomach and the aorta are
such discs too, but only the ventricle has a second pool with the same signal beyond its wall: the right
ventricle.
"""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage, signal

CAVITY_RADII_MM = 11, 14, 17, 21, 25, 30, 35
WALL_MM = 7.0
EDGE_MM = 1.0  # on each side of the endocardium, which is in neither region
POOL_DISTANCES_MM = 8.0, 28.0  # of the right ventricle, from the endocardium
POOL_FRACTIONS = 0.01, 0.12  # of that annulus; within this range a score grows with the second pool
MAX_POOL_DIFFERENCE = 0.5  # from the cavity's signal, relative to the wall's difference
CHANGE_SIGMA_MM = 5.0
COMPONENT_COUNT = 4
CANDIDATE_COUNT = 5  # for each radius
SPREAD_FLOOR = 0.02  # of the series' variance, so that a faint pattern in a uniform region scores low


def find_ventricle(frames: np.ndarray, pixel_mm: float) -> tuple[float, tuple[int, int]]:
    """Return the score and the `(row, column)` of the likeliest ventricle in `(frames, y, x)`."""
    features = _compute_features(frames)
    changes = ndimage.gaussian_filter(frames, (0, *[CHANGE_SIGMA_MM / pixel_mm] * 2)).var(0)
    candidates = (x for radius in CAVITY_RADII_MM for x in _score_candidates(features, radius, pixel_mm))
    return max((score * float(changes[pixel]), pixel) for score, pixel in candidates)


def _compute_features(frames: np.ndarray) -> np.ndarray:
    """Return `(C, y, x)`: the principal components of the pixels' signals."""
    samples = frames.reshape(len(frames), -1).astype(np.float64)
    scale = np.quantile(np.abs(samples), 0.9) or 1.0
    samples = np.tanh(samples / (2 * scale))  # fat would otherwise dominate
    samples -= samples.mean(1, keepdims=True)
    basis = np.linalg.eigh(samples @ samples.T).eigenvectors[:, -COMPONENT_COUNT:]
    return (basis.T @ samples).reshape(-1, *frames.shape[1:])


def _score_candidates(
    features: np.ndarray, radius: float, pixel_mm: float
) -> Iterator[tuple[float, tuple[int, int]]]:
    """Yield the score and the centre of the most distinct discs of `radius`."""
    squares = np.square(features).sum(0)
    margin = int((radius + WALL_MM) / pixel_mm) + 1
    channels = np.pad([*features, squares], [(0, 0), (margin, margin), (margin, margin)], "edge")
    depths = np.hypot(*np.mgrid[-margin : margin + 1, -margin : margin + 1]) * pixel_mm - radius

    def measure_region(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means = signal.fftconvolve(channels, mask[None] / max(mask.sum(), 1), "valid", axes=(1, 2))
        return means[:-1], means[-1] - np.square(means[:-1]).sum(0)

    cavity, cavity_spread = measure_region(depths < -EDGE_MM)
    wall, wall_spread = measure_region((depths > EDGE_MM) & (depths < WALL_MM))
    contrasts = np.square(cavity - wall).sum(0)
    scores = contrasts / (cavity_spread + wall_spread + SPREAD_FLOOR * squares.mean() + 1e-12)
    peaks = np.where(scores == ndimage.maximum_filter(scores, 5), scores, 0)
    rows, columns = np.indices(scores.shape)
    for index in np.argsort(peaks, None)[-CANDIDATE_COUNT:]:
        row, column = divmod(int(index), scores.shape[1])
        distances = np.hypot(rows - row, columns - column) * pixel_mm - radius
        annulus = features[:, (distances > POOL_DISTANCES_MM[0]) & (distances < POOL_DISTANCES_MM[1])]
        differences = np.square(annulus - cavity[:, row, column, None]).sum(0)
        pool_count = (differences < MAX_POOL_DIFFERENCE**2 * contrasts[row, column]).sum()
        pool_fraction = np.clip(pool_count / max(len(differences), 1), *POOL_FRACTIONS)
        yield float(peaks[row, column] * radius * pool_fraction), (row, column)
