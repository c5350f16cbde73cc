"""Simulates T1-mapping and perfusion series with known motion, for tests and benchmarks."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import ndimage

from mmreg.core.labels import LV, MYOCARDIUM, RV

Contrast = Literal["native", "post-contrast", "perfusion"]
Motion = Literal["none", "shift", "breathing"]

# The tissues are lung, muscle, liver, fat, the right ventricle, the myocardium and the left ventricle.
TISSUE_THRESHOLDS = 0.15, 0.33, 0.55  # between the first four, in units of the blood's intensity
HEART_LABELS = RV, MYOCARDIUM, LV
PROTON_DENSITIES = 0.12, 0.5, 0.55, 1.0, 0.9, 0.55, 0.9
T1_MS = {
    "native": (1200, 950, 580, 260, 1550, 1000, 1600),
    "post-contrast": (450, 650, 380, 230, 300, 480, 310),
}
INVERSION_TIMES_MS = {  # of the MOLLI schemes 5(3)3 and 4(1)3(1)2, for a heartbeat of 1 s: (offset, beat)
    "native": [(100, beat) for beat in range(5)] + [(180, beat) for beat in range(3)],
    "post-contrast": [(100 + 80 * k, beat) for k, count in enumerate((4, 3, 2)) for beat in range(count)],
}
# Of each tissue's first pass: the arrival and the time to the peak, as fractions of the series, and the peak
# and the plateau of the added relaxation rate, per second.
ENHANCEMENTS = (
    (0.18, 0.12, 6.0, 1.0),
    (0.45, 0.4, 0.1, 0.2),
    (0.5, 0.4, 1.0, 1.5),
    (0.5, 0.4, 0.0, 0.1),
    (0.1, 0.1, 16.0, 2.5),
    (0.33, 0.2, 1.8, 1.2),
    (0.25, 0.13, 12.0, 2.5),
)
SATURATION_DELAY_S = 0.11
PERFUSION_FRAME_COUNT = 40
TEXTURE_AMPLITUDE = 0.06  # of T1 and of the enhancement
BREATHING_SIGMA_MM = 60.0  # of the region about the heart that moves
IRREGULAR_MOTION_MM = 1.0  # the rms of each component of the smooth random field that breathing adds


@dataclass(frozen=True, eq=False)
class SimulatedSeries:
    """A series and its true motion.

    Attributes:
        frames: `(frames, y, x)`.
        displacements: `(frames, 2, y, x)` in voxels: frame(x) shows the tissue at x + displacement(x).
        myocardium: `(y, x)`: the mask of that tissue.
        spacing: The pixel size in millimetres.
    """

    frames: np.ndarray
    displacements: np.ndarray
    myocardium: np.ndarray
    spacing: tuple[float, ...]

    def measure_errors(self, forward: np.ndarray) -> np.ndarray:
        """Return `(frames,)`: the mean misalignment in the myocardium, in millimetres.

        `forward`, `(frames, 2, y, x)`, is a correction towards any position. A pixel's misalignment is the
        distance from the tissue that it shows to the mean of that position over the frames.
        """
        points = np.indices(self.myocardium.shape) + forward
        tissue = points + np.array(list(map(_sample_channels, self.displacements, points)))
        mean = tissue.mean(0)
        is_myocardium = ndimage.map_coordinates(self.myocardium, mean, order=0)
        offsets = (tissue - mean)[..., is_myocardium] * np.array(self.spacing)[:, None]
        return np.linalg.norm(offsets, axis=1).mean(1)


def simulate_series(
    image: np.ndarray,
    labels: np.ndarray,
    spacing: tuple[float, ...],
    contrast: Contrast,
    motion: Motion,
    *,
    noise: float = 0.02,
    seed: int = 0,
) -> SimulatedSeries:
    """Return a series of magnitude images with the anatomy and the texture of one slice of a cine.

    Args:
        image: The slice, with bright blood.
        labels: Its labels, with ACDC's values.
        spacing: The pixel size in millimetres.
        contrast: Inversion recovery without or with a contrast agent, or its first pass.
        motion: Each frame is displaced by 5 to 10 mm at the heart: as a whole in a random direction, or by
            "breathing", which fades with the distance from the heart and differs in shape between frames.
        noise: The standard deviation of the Rician noise, relative to the series' brightest tissue.
        seed: The seed of everything random.
    """
    rng = np.random.default_rng(seed)
    relative = image / np.median(image[labels == LV])
    tissues = np.digitize(ndimage.gaussian_filter(relative, 1), TISSUE_THRESHOLDS)
    for index, label in enumerate(HEART_LABELS, len(TISSUE_THRESHOLDS) + 1):
        tissues[labels == label] = index
    means = ndimage.mean(relative, tissues, tissues)
    density = np.take(PROTON_DENSITIES, tissues) * np.sqrt((relative / means).clip(0.25, 2))
    texture = 1 + TEXTURE_AMPLITUDE * _make_smooth_noise(rng, image.shape, 4 / np.array(spacing))
    if contrast == "perfusion":
        signals = _compute_first_pass(tissues, texture)
    else:
        heartbeat_ms = rng.uniform(700, 1100)
        times = np.sort([offset + beat * heartbeat_ms for offset, beat in INVERSION_TIMES_MS[contrast]])
        signals = 1 - 1.9 * np.exp(-times[:, None, None] / (np.take(T1_MS[contrast], tissues) * texture))
    signals = ndimage.gaussian_filter(density * signals, (0, 0.6, 0.6))  # partial volumes, before the modulus
    displacements = _make_displacements(rng, labels, np.array(spacing), motion, len(signals))
    points = np.indices(image.shape) + displacements
    moved = [ndimage.map_coordinates(x, p, mode="nearest") for x, p in zip(signals, points, strict=True)]
    real, imaginary = rng.normal(0, noise * np.quantile(np.abs(signals), 0.999), (2, *signals.shape))
    frames = 1000 * np.hypot(moved + real, imaginary)
    return SimulatedSeries(frames.astype(np.float32), displacements, labels == MYOCARDIUM, tuple(spacing))


def _compute_first_pass(tissues: np.ndarray, texture: np.ndarray) -> np.ndarray:
    """Return the saturation-recovery signal, with a gamma variate and a plateau in each tissue."""
    arrival, rise, peak, plateau = np.array(ENHANCEMENTS).T
    phase = ((np.linspace(0, 1, PERFUSION_FRAME_COUNT)[:, None] - arrival) / rise).clip(0)
    added_rates = peak * (phase * np.exp(1 - phase)) ** 3 + plateau * (1 - np.exp(-(phase**2) / 2))
    rates = (1000 / np.take(T1_MS["native"], tissues) + added_rates[:, tissues]) * texture
    return 1 - np.exp(-SATURATION_DELAY_S * rates)


def _make_displacements(
    rng: np.random.Generator, labels: np.ndarray, spacing: np.ndarray, motion: Motion, frame_count: int
) -> np.ndarray:
    displacements = np.zeros((frame_count, 2, *labels.shape))
    if motion == "none":
        return displacements
    angles = rng.uniform(0, 2 * np.pi, frame_count)
    lengths = rng.uniform(5, 10, frame_count)
    if motion == "breathing":
        angles = angles[0] + rng.normal(0, 0.2, frame_count) + np.pi * rng.integers(2, size=frame_count)
    displacements += (lengths * [np.sin(angles), np.cos(angles)]).T[..., None, None]
    if motion == "breathing":
        offsets = (np.indices(labels.shape).T - ndimage.center_of_mass(labels > 0)) * spacing
        displacements *= np.exp(-(offsets**2).sum(-1).T / (2 * BREATHING_SIGMA_MM**2))
        for component in displacements.reshape(-1, *labels.shape):
            component += IRREGULAR_MOTION_MM * _make_smooth_noise(rng, labels.shape, 25 / spacing)
    return displacements / spacing[:, None, None]


def _make_smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], sigma: np.ndarray) -> np.ndarray:
    noise = ndimage.gaussian_filter(rng.standard_normal(shape), sigma, mode="wrap")
    return (noise - noise.mean()) / noise.std()


def _sample_channels(channels: np.ndarray, points: np.ndarray) -> list[np.ndarray]:
    return [ndimage.map_coordinates(channel, points, order=1, mode="nearest") for channel in channels]
