"""Follows the frames of a cine around the cardiac cycle.

Two chains start at the reference frame, one in each direction of time, and meet at the frame that is least
similar to it. Each frame starts from its predecessor's coefficients. Its fixed image is in part that
predecessor, warped to the reference, so the fit sees only the small motion between the two and does not lose
rotation or the valve plane. The reference itself makes up the rest of that image, which limits the drift.

Coefficients can be added. So the chains' disagreement is spread over the cycle, and so is the correction that
the labels of a frame make.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from scipy import ndimage, signal
from torch import Tensor

from mmreg.cine.frame_fitter import FrameFitter
from mmreg.cine.motion import compute_correlation
from mmreg.config.resolved import OptimizerConfig

PREDECESSOR_WEIGHT = 0.4  # in the fixed image of a step
# A step's iterations and learning rate are those of a fit from the identity, times these powers of its size.
ITERATION_EXPONENTS = 0.0, 0.7  # of the finest and the coarsest level
RATE_EXPONENT = 0.5
LABEL_STEP_SIZE = 0.7  # of the fit of a labelled frame
MIN_FRAMES_FOR_MEDIAN = 8  # with fewer, a median filter would remove the systolic peak itself
MIN_FRAMES_FOR_SMOOTHING = 15
SMOOTHING_WINDOW_FRAMES = 5
MIN_STEP_LENGTH = 1e-9  # so that arc lengths increase where nothing moves


@dataclass(frozen=True)
class Cycle:
    """The order in which the frames are followed.

    Attributes:
        chains: The frames from the reference to the peak, both included, forward and backward in time. A cine
            of two frames has one chain.
        step_sizes: `(frames,)`: the dissimilarity of each frame and the next, relative to that of the
            reference and the peak.
    """

    chains: list[list[int]]
    step_sizes: np.ndarray

    @property
    def step_count(self) -> int:
        """The number of fits in the chains."""
        return sum(len(chain) - 1 for chain in self.chains)

    def get_step_size(self, frame: int, neighbor: int) -> float:
        """Return the entry of `step_sizes` for two adjacent frames, in either order."""
        return float(self.step_sizes[frame if (frame + 1) % len(self.step_sizes) == neighbor else neighbor])


def plan_cycle(frames: Tensor, reference_frame: int) -> Cycle:
    """Return the chains through `frames`, `(frames, ...)`."""
    frame_count = len(frames)
    distances = np.array([_compute_dissimilarity(frames[reference_frame], frame) for frame in frames])
    if frame_count >= MIN_FRAMES_FOR_MEDIAN:
        # The median keeps one corrupt frame from being the maximum. The small term breaks the median's ties.
        distances = np.minimum(distances, ndimage.median_filter(distances, 3, mode="wrap") + 1e-3 * distances)
    distances[reference_frame] = 0
    peak_frame = int(distances.argmax())
    chains = []
    for direction in (1, -1) if frame_count > 2 else (1,):
        step_count = direction * (peak_frame - reference_frame) % frame_count
        chains.append([(reference_frame + direction * step) % frame_count for step in range(step_count + 1)])
    steps = [_compute_dissimilarity(frames[x], frames[(x + 1) % frame_count]) for x in range(frame_count)]
    return Cycle(chains, np.minimum(np.array(steps) / distances[peak_frame], 1))


def follow_frames(
    fitter: FrameFitter, cycle: Cycle, report_step: Callable[[], None] = lambda: None
) -> Tensor:
    """Return the coefficients of every frame, `(frames, B, C, *modes)`, which are 0 at the reference."""
    paths = [_follow_chain(fitter, cycle, chain, report_step) for chain in cycle.chains]
    peak = torch.stack([path[-1] for path in paths]).mean(0)
    coefficients = peak.new_zeros(len(fitter.frames), *peak.shape)
    for chain, path in zip(cycle.chains, paths, strict=True):
        arc_lengths = (path.diff(dim=0, prepend=path[:1]).flatten(2).norm(dim=2) + MIN_STEP_LENGTH).cumsum(0)
        fractions = (arc_lengths / arc_lengths[-1]).view(*arc_lengths.shape, *[1] * (peak.ndim - 1))
        coefficients[chain] = path + fractions * (peak - path[-1])
    if len(coefficients) >= MIN_FRAMES_FOR_SMOOTHING:
        smoothed = signal.savgol_filter(
            coefficients.cpu().numpy(), SMOOTHING_WINDOW_FRAMES, 2, axis=0, mode="wrap"
        )
        coefficients.copy_(torch.from_numpy(smoothed))
    coefficients[fitter.reference_frame] = 0
    return coefficients + _compute_label_corrections(fitter, coefficients) if fitter.labels else coefficients


def compute_blend_weights(path: np.ndarray, source_frames: list[int]) -> dict[int, np.ndarray]:
    """Return each source frame's weight in every frame, linear in the arc length of the closed `path`."""
    if len(source_frames) == 1:  # the usual case, in which no field need be read
        return {source_frames[0]: np.ones(len(path))}
    step_lengths = [np.linalg.norm(b - a) + MIN_STEP_LENGTH for a, b in pairwise([*path, path[0]])]
    arc_lengths = np.cumsum([0, *step_lengths], dtype=float)
    return {
        frame: np.interp(
            arc_lengths[:-1],
            arc_lengths[source_frames],
            np.equal(source_frames, frame),
            period=arc_lengths[-1],
        )
        for frame in source_frames
    }


def _follow_chain(
    fitter: FrameFitter, cycle: Cycle, chain: list[int], report_step: Callable[[], None]
) -> Tensor:
    """Return the coefficients of each frame of `chain`."""
    path: list[Tensor] = []
    predecessor = None
    for previous_frame, frame in pairwise(chain):
        pairs = fitter.make_pairs(frame)
        if predecessor is not None:
            pairs.images[:, :1].lerp_(predecessor, PREDECESSOR_WEIGHT)
        optimizer = _scale_optimizer(fitter.config.optimizer, cycle.get_step_size(previous_frame, frame))
        path.append(fitter.fit_coefficients(pairs, frame, path[-1] if path else None, optimizer))
        if frame != chain[-1]:
            predecessor = fitter.warp_to_reference(pairs, frame, path[-1])
        report_step()
    return torch.stack([torch.zeros_like(path[0]), *path])


def _compute_label_corrections(fitter: FrameFitter, coefficients: Tensor) -> Tensor:
    """Fit each labelled frame again with its labels, and interpolate the changes over the cycle."""
    optimizer = _scale_optimizer(fitter.config.optimizer, LABEL_STEP_SIZE)
    source_frames = [fitter.reference_frame, *fitter.labels]
    item_weights = [compute_blend_weights(x.cpu().numpy(), source_frames) for x in coefficients.unbind(1)]
    corrections = torch.zeros_like(coefficients)
    for frame in fitter.labels:
        pairs = fitter.make_pairs(frame, with_labels=True)
        change = fitter.fit_coefficients(pairs, frame, coefficients[frame], optimizer) - coefficients[frame]
        weights = change.new_tensor(np.array([x[frame] for x in item_weights]))
        corrections += torch.einsum("bf,b...->fb...", weights, change)
    return corrections


def _scale_optimizer(optimizer: OptimizerConfig, step_size: float) -> OptimizerConfig:
    exponents = np.linspace(*ITERATION_EXPONENTS, len(optimizer.levels))[::-1]
    factors = zip(optimizer.levels, step_size**exponents, strict=True)
    return OptimizerConfig(
        levels=tuple(x._replace(iterations=math.ceil(factor * x.iterations)) for x, factor in factors),
        learning_rate=optimizer.learning_rate * step_size**RATE_EXPONENT,
    )


def _compute_dissimilarity(a: Tensor, b: Tensor) -> float:
    """Return √(1 − correlation), which is always positive."""
    return math.sqrt(max(1 - compute_correlation(a, b), 1e-12))
