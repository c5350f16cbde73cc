"""Finds the mitral annulus in a long-axis view, by following the myocardium to its basal ends.

Coordinates are those of a `Section`. Images are normalised, with the myocardium at 0 and the blood at 1.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from mmreg.cine.long_axis.alignment import Section
from mmreg.cine.long_axis.outline import SIDES, Outline
from mmreg.cine.long_axis.stack_anatomy import UnusableViewError

STEP_MM = 0.5
WALL_TOLERANCES = 0.15, 0.3  # below and above the myocardium's intensity
MIN_BLOOD_LEVEL = 0.3
WALL_BAND_MM = np.arange(1.0, 4.1)  # outside the endocardium; the atrial wall is thinner
BLOOD_BAND_MM = np.arange(1.0, 3.1)
WALL_STEPS_MM = np.arange(-1.5, 1.1, STEP_MM)  # outward, for each millimetre toward the base
WALL_BEND_PENALTY = 0.05
WALL_THRESHOLD = 0.55  # of the evidence for myocardium, from 0 to 1; lower values follow the atrial wall
LENGTH_PER_RADIUS = 3.3  # of a typical cavity at end diastole
MAX_LENGTH_PER_RADIUS = 4.6
LENGTH_SIGMA_MM = 15.0
PRIOR_WEIGHT = 1.5
TILT_SIGMA_MM = 10.0  # of the difference between the depths of the two walls' ends
MIN_DIAMETER_MM = 10.0
HINGE_RANGE_MM = 12.0  # from the end of the myocardium
HINGE_LEVEL = 0.55  # below which tissue is not blood
HINGE_DEPTH_PENALTY = 0.75  # for each millimetre toward the base, against one of inward progress
JUNCTION_FRACTIONS = np.linspace(0.25, 0.7, 37)  # of the way from the septum to the inferolateral hinge
JUNCTION_DEPTHS_MM = np.arange(-15.0, 5.1)  # relative to that hinge
ROOT_ANGLES = np.radians([15, 25, 35, 45])  # of the aortic root, from the long axis toward the septum
ROOT_LENGTH_MM = 12.0
ROOT_FLANK_MM = 4.0
MIN_ROOT_CONTRAST = 0.12


def find_base(section: Section, image: np.ndarray, cavity: Outline) -> tuple[Outline, np.ndarray]:
    """Return the cavity from the annulus to the basal line, and the (depth, x) of the two walls' ends.

    Raises:
        UnusableViewError: The walls do not end within a plausible length, or they meet.
    """
    gap = section.slice_gap
    radius = cavity.half_widths.max()
    first_depth = cavity.depths[0] + min(gap, 10.0)
    last_depth = min(cavity.depths[-1] - MAX_LENGTH_PER_RADIUS * radius, cavity.depths[0] - gap - 15)
    depths = np.arange(first_depth, last_depth, -1.0)
    expected_depth = cavity.depths[0] - gap / 2
    sigma = gap / 2 + 3
    if not section.anatomy.covers_base:
        expected_depth = min(expected_depth, cavity.depths[-1] - LENGTH_PER_RADIUS * radius)
        sigma = LENGTH_SIGMA_MM
    # The prior has heavy tails, since labels may stop short of the base.
    prior = PRIOR_WEIGHT * np.log1p(((depths - expected_depth) / sigma) ** 2)
    starts = cavity.compute_borders(np.array(first_depth))
    walls = [_trace_wall(section, image, depths, x, side) for x, side in zip(starts, SIDES, strict=True)]
    tilts = np.subtract.outer(depths, depths) / TILT_SIGMA_MM
    scores = np.add.outer(walls[0].scores - prior, walls[1].scores - prior) - tilts**2
    end_indices = np.unravel_index(scores.argmax(), scores.shape)
    paths = []
    for wall, index, side in zip(walls, end_indices, SIDES, strict=True):
        path = np.column_stack([depths[: index + 1], wall.get_path(int(index))])
        paths.append(np.vstack([path, _find_hinge(section, image, path[-1], side)])[::-1])
    wall_ends = np.array([path[0] for path in paths])
    top = wall_ends[:, 0].min()
    knots = np.arange(top, max(cavity.depths[0] - 3, top + 1), 2.0)
    borders = np.column_stack([np.interp(knots, *path.T) for path in paths])
    if max(end_indices) == len(depths) - 1 or np.diff(borders).min() < MIN_DIAMETER_MM:
        raise UnusableViewError("the mitral annulus was not found")
    return Outline(knots, borders), wall_ends


def find_aortic_junction(
    section: Section, image: np.ndarray, septal_end: np.ndarray, lateral_end: np.ndarray
) -> np.ndarray | None:
    """Return the anterior end of the mitral annulus in a three-chamber view, or None without an aortic root.

    It is the ventricular end of the dark line between the aorta and the left atrium.
    """
    x = septal_end[1] + JUNCTION_FRACTIONS * (lateral_end[1] - septal_end[1])
    candidates = np.stack(np.broadcast_arrays(lateral_end[0] + JUNCTION_DEPTHS_MM[:, None], x), -1)
    septal_side = np.sign(septal_end[1] - lateral_end[1])
    distances = np.linspace(-ROOT_LENGTH_MM / 2, ROOT_LENGTH_MM, 13)
    scores = []
    for angle in ROOT_ANGLES:
        direction = np.array([-np.cos(angle), septal_side * np.sin(angle)])
        flanks = np.outer([0, -ROOT_FLANK_MM, ROOT_FLANK_MM], direction[::-1] * [1, -1])
        points = candidates + (flanks[:, None] + np.outer(distances, direction))[:, :, None, None]
        samples = section.sample_view(image, points[..., 0], points[..., 1]).clip(max=1.2)
        contrasts = (samples[1:].min(0) - samples[0]).clip(0)
        scores.append(contrasts[distances >= 0].mean(0) - contrasts[distances < 0].mean(0) / 2)
    best_scores = np.max(scores, 0)
    if best_scores.max() < MIN_ROOT_CONTRAST:
        return None
    return candidates[np.unravel_index(best_scores.argmax(), best_scores.shape)]


def _find_hinge(section: Section, image: np.ndarray, wall_end: np.ndarray, side: np.integer) -> np.ndarray:
    """Return the innermost point of the tissue that continues a wall, where the leaflet is attached."""
    basal_offsets = np.arange(0, HINGE_RANGE_MM, STEP_MM)[:, None]
    inward_offsets = np.arange(-WALL_BAND_MM[-1], HINGE_RANGE_MM, STEP_MM)
    depths, x = np.broadcast_arrays(wall_end[0] - basal_offsets, wall_end[1] - side * inward_offsets)
    components, _ = ndimage.label(section.sample_view(image, depths, x) < HINGE_LEVEL)
    is_attached = np.isin(components, components[0, inward_offsets <= 0]) & (components > 0)
    is_attached &= np.hypot(basal_offsets, inward_offsets) < HINGE_RANGE_MM
    is_attached[0, inward_offsets == 0] = True
    scores = np.where(is_attached, inward_offsets - HINGE_DEPTH_PENALTY * basal_offsets, -np.inf)
    index = np.unravel_index(scores.argmax(), scores.shape)
    return np.array([depths[index] - STEP_MM / 2, x[index]])


class _WallTrace(NamedTuple):
    """The best paths of the endocardium toward the base, by dynamic programming."""

    x: np.ndarray  # (states,)
    totals: np.ndarray  # (depths, states), the score of the best path that ends there
    predecessors: np.ndarray  # (depths, states)

    @property
    def scores(self) -> np.ndarray:
        """The score of ending at each depth."""
        return self.totals.max(1)

    def get_path(self, end_index: int) -> np.ndarray:
        """Return the x of the best path at each depth up to `end_index`."""
        states = [self.totals[end_index].argmax()]
        for index in range(end_index, 0, -1):
            states.append(self.predecessors[index, states[-1]])
        return ndimage.gaussian_filter1d(self.x[states[::-1]], 1.5, mode="nearest")


def _trace_wall(
    section: Section, image: np.ndarray, depths: np.ndarray, start: float, side: np.integer
) -> _WallTrace:
    """Score each path by its length along myocardium that borders blood, less its length elsewhere."""
    offsets = np.arange(-25, 15, STEP_MM)  # outward
    x = start + side * offsets
    wall, blood = (
        section.sample_view(image, depths[:, None], x + side * band[:, None, None])
        for band in (WALL_BAND_MM, -BLOOD_BAND_MM)
    )
    wall_likeness = np.exp(-((wall / np.where(wall < 0, *WALL_TOLERANCES)) ** 2)).mean(0)
    blood_likeness = special.expit(10 * (blood - MIN_BLOOD_LEVEL)).mean(0)
    gains = wall_likeness * blood_likeness - WALL_THRESHOLD
    totals = np.empty_like(gains)
    predecessors = np.zeros(gains.shape, int)
    totals[0] = -((offsets / 3) ** 2)
    sources = (np.arange(len(x)) - (WALL_STEPS_MM[:, None] / STEP_MM).round().astype(int)).clip(0, len(x) - 1)
    for index in range(1, len(depths)):
        options = totals[index - 1, sources] - WALL_BEND_PENALTY * WALL_STEPS_MM[:, None] ** 2
        predecessors[index] = np.take_along_axis(sources, options.argmax(0)[None], 0)[0]
        totals[index] = options.max(0) + gains[index]
    return _WallTrace(x, totals, predecessors)
