"""Finds the left ventricle in a long-axis view, from the labels of the short-axis stack and the view's edges.

The labels give each contour's points on the intersection lines. Beyond the last line, the apex is the cap
with the strongest edge, and the annulus is where the myocardium ends. Coordinates are those of a `Section`.
"""

from dataclasses import dataclass

import numpy as np

from mmreg.cine.long_axis.alignment import Section
from mmreg.cine.long_axis.annulus import find_base
from mmreg.cine.long_axis.outline import SIDES, Outline
from mmreg.cine.long_axis.stack_anatomy import MIN_LABELED_SLICES, UnusableViewError

STEP_MM = 0.5
LINE_X = np.arange(-130, 130, STEP_MM)
MIN_HALF_WIDTH_MM = 4.0  # a narrower cavity on a line is its apex, within the slice's thickness
MIN_WALL_MM = 2.0
ASSUMED_WALL_MM = 7.0  # without a myocardium label
MIN_CONTRAST_RATIO = 1.3  # of the blood's intensity to the myocardium's
APICAL_BLOOD_LEVEL = 0.6  # of a normalised image; trabeculae darken the apex
APEX_PRIOR_WEIGHT = 0.03
APEX_SHIFTS_MM = np.arange(-8.0, 8.1, 2.0)
EDGE_BAND_MM = np.arange(1.0, 3.1)
APICAL_WALL_FRACTION = 0.75  # of the median thickness
TRICUSPID_OFFSET_MM = 3.0  # from the mitral annulus toward the apex


@dataclass(frozen=True, eq=False, kw_only=True)
class ViewContours:
    """The left ventricle in one frame of a view.

    Attributes:
        endocardium: The outline of the cavity.
        epicardium: The outline of the cavity and the myocardium.
        wall_ends: `(2, 2)`, the (depth, x) of the endocardium's two basal ends, in ascending order of x.
        image: The frame, with the basal myocardium at 0 and the blood beside it at 1.
    """

    endocardium: Outline
    epicardium: Outline
    wall_ends: np.ndarray
    image: np.ndarray

    @property
    def length(self) -> float:
        """The depth from the annulus to the apex."""
        return float(self.endocardium.depths[-1] - self.wall_ends[:, 0].mean())


def find_contours(section: Section, frame: int) -> ViewContours:
    """Return the contours in the view's `frame`, which has the phase of the stack's labels.

    Raises:
        UnusableViewError: The view misses the cavity, does not show it brighter than the myocardium, or does
            not show where the myocardium ends.
    """
    cavity, thicknesses = _intersect_labels(section)
    image = np.nan_to_num(section.view.frames[frame, 0].astype(float), posinf=0, neginf=0)
    # A surface coil makes the intensities differ between the two ends.
    half_count = (len(cavity.depths) + 1) // 2
    basal_image, apical_image = (
        _normalize_image(section, image, Outline(cavity.depths[x], cavity.borders[x]), thicknesses[x])
        for x in (slice(half_count), slice(-half_count, None))
    )
    apex = _find_apex(section, apical_image, cavity)
    base, wall_ends = find_base(section, basal_image, cavity.add_apex(*apex))
    is_kept = cavity.depths > base.depths[-1] + 1
    depths = np.concatenate([base.depths, cavity.depths[is_kept]])
    borders = np.concatenate([base.borders, cavity.borders[is_kept]])
    widths = np.column_stack([np.interp(depths, cavity.depths, x) for x in thicknesses.T])
    epicardial_apex = apex[0] + APICAL_WALL_FRACTION * np.median(thicknesses), apex[1]
    return ViewContours(
        endocardium=Outline(depths, borders).add_apex(*apex),
        epicardium=Outline(depths, borders + SIDES * widths).add_apex(*epicardial_apex),
        wall_ends=wall_ends,
        image=basal_image,
    )


def find_tricuspid_annulus(section: Section, contours: ViewContours) -> np.ndarray | None:
    """Return its two (depth, x) in ascending order of x, or None without a right ventricle in the view.

    The free wall is too thin to follow, so the annulus is placed by the labels and the mitral annulus.
    """
    if "rv" not in section.anatomy.masks:
        return None
    lines = _find_intervals(section, section.sample_stack(section.anatomy.masks["rv"], LINE_X))
    is_crossed = lines.half_widths > MIN_HALF_WIDTH_MM / 2
    if is_crossed.sum() < MIN_LABELED_SLICES:
        return None
    depths, borders = lines.depths[is_crossed], lines.borders[is_crossed]
    annulus_depth = contours.wall_ends[:, 0].mean() + TRICUSPID_OFFSET_MM
    if depths[0] > section.line_depths[0]:  # it ends before the left ventricle
        annulus_depth = max(annulus_depth, depths[0] - section.slice_gap / 2)
    first_index = min(int(np.searchsorted(depths, annulus_depth)), len(depths) - 1)
    return np.column_stack([[annulus_depth] * 2, borders[first_index]])


def _find_intervals(section: Section, lines: np.ndarray) -> Outline:
    """Return the extent over which each of a mask's `lines` exceeds one half, or NaN if it does nowhere."""
    borders = np.full((len(lines), 2), np.nan)
    for index in np.flatnonzero((lines > 0.5).any(1)):
        borders[index] = LINE_X[lines[index] > 0.5][[0, -1]] + SIDES * STEP_MM / 2
    return Outline(section.line_depths, borders)


def _intersect_labels(section: Section) -> tuple[Outline, np.ndarray]:
    """Return the cavity on the lines that cross it, and the myocardium's width on each side, `(N, 2)`."""
    masks = section.anatomy.masks
    cavity_lines = section.sample_stack(masks["lv"], LINE_X)
    intervals = _find_intervals(section, cavity_lines)
    is_crossed = intervals.half_widths > MIN_HALF_WIDTH_MM
    if is_crossed.sum() < MIN_LABELED_SLICES:
        raise UnusableViewError(f"it crosses the left ventricle on fewer than {MIN_LABELED_SLICES} slices")
    cavity = Outline(intervals.depths[is_crossed], intervals.borders[is_crossed])
    thicknesses = np.full(cavity.borders.shape, ASSUMED_WALL_MM)
    if "myocardium" in masks:
        outer = _find_intervals(section, cavity_lines + section.sample_stack(masks["myocardium"], LINE_X))
        widths = SIDES * (outer.borders[is_crossed] - cavity.borders)
        for side, has_wall in enumerate(widths.T > MIN_WALL_MM):
            if has_wall.any():
                thicknesses[:, side] = np.interp(
                    cavity.depths, cavity.depths[has_wall], widths[has_wall, side]
                )
    return cavity, thicknesses


def _normalize_image(
    section: Section, image: np.ndarray, cavity: Outline, thicknesses: np.ndarray
) -> np.ndarray:
    """Return `image` with the myocardium at 0 and the blood at 1, as they are on the lines of `cavity`."""
    fractions = np.linspace(0.25, 0.75, 5)[:, None, None]
    depths = cavity.depths[:, None]
    wall = np.median(section.sample_view(image, depths, cavity.borders + SIDES * thicknesses * fractions))
    blood_x = cavity.borders[:, :1] + np.diff(cavity.borders) * fractions
    blood = np.median(section.sample_view(image, depths, blood_x))
    background = image.min()
    if not blood - background > MIN_CONTRAST_RATIO * (wall - background):
        raise UnusableViewError("its blood pool is not brighter than its myocardium")
    return (image - wall) / (blood - wall)


def _find_apex(section: Section, image: np.ndarray, cavity: Outline) -> tuple[float, float]:
    """Return the (depth, x) of the endocardial apex, whose cap has the largest fall of intensity outward."""
    radius = cavity.half_widths.max()
    last_radius = cavity.half_widths[-1]
    # The cap beyond the last line of an ellipse that is twice as long as it is wide.
    expected_height = max(2 * (radius - np.sqrt(radius**2 - last_radius**2)), 0.7 * last_radius)
    sigma = max(expected_height, section.slice_gap) / 2
    heights = np.arange(2.0, expected_height + 2.5 * sigma)
    centers = cavity.borders.mean(1)
    apex_x = centers[-1] + np.polyfit(cavity.depths, centers, 1)[0] * heights
    fractions = np.sin(np.linspace(0.3, np.pi / 2, 10))  # of the height, denser where the cap turns
    fractions = np.r_[fractions, fractions[-2::-1]]
    side_indices = np.arange(len(fractions)) > len(fractions) // 2
    depths = cavity.depths[-1] + heights[:, None] * fractions
    borders = np.array(
        [cavity.add_apex(d.max(), x).compute_borders(d) for d, x in zip(depths, apex_x, strict=True)]
    )
    x = (
        np.where(side_indices, borders[..., 1], borders[..., 0])
        + APEX_SHIFTS_MM[:, None, None] * fractions**2
    )
    points = np.stack(np.broadcast_arrays(depths, x), -1)  # (shifts, heights, fractions, 2)
    tangents = np.gradient(points, axis=-2)
    normals = tangents[..., ::-1] * [1, -1] / np.linalg.norm(tangents, axis=-1, keepdims=True)  # outward
    samples = points + np.multiply.outer(np.outer(SIDES, EDGE_BAND_MM), normals)
    levels = section.sample_view(image, samples[..., 0], samples[..., 1]) / APICAL_BLOOD_LEVEL
    inner, outer = levels.clip(0, 1).mean((1, -1))
    scores = inner - outer - APEX_PRIOR_WEIGHT * ((heights - expected_height) / sigma) ** 2
    scores[np.abs(APEX_SHIFTS_MM[:, None]) > heights / 2] = -np.inf
    shift_index, height_index = np.unravel_index(scores.argmax(), scores.shape)
    return cavity.depths[-1] + heights[height_index], apex_x[height_index] + APEX_SHIFTS_MM[shift_index]
