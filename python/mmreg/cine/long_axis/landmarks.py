"""The valves' landmarks in a long-axis view, and how they follow from a label map."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mmreg.cine.spokes import extract_contours
from mmreg.cine.stack_geometry import Crop

MIN_VALVE_DEPTH_PIXELS = 1.5
# Of the myocardium's median thickness. Labels from a closed epicardial contour have a rim over the valve.
VALVE_DEPTH_FRACTION = 0.65
MIN_VALVE_PIXELS = 5
CORNER_WIDTH_WEIGHT = 0.4  # of the distance from the axis, against the distance toward the base
MIN_JUNCTION_OFFSET = 0.05  # of the distance between the walls' ends


@dataclass(frozen=True, eq=False, kw_only=True)
class Landmarks:
    """Points of the reference frame, each a (row, column) in pixels.

    Attributes:
        wall_ends: `(2, 2)`, the endocardium's basal ends. In a named view the septal or anterior is first.
        junction: Where the mitral annulus meets the aortic one in a three-chamber view, or None.
        tricuspid_annulus: `(2, 2)`, the septal and the lateral end in a four-chamber view, or None.
    """

    wall_ends: np.ndarray
    junction: np.ndarray | None = None
    tricuspid_annulus: np.ndarray | None = None

    @property
    def mitral_annulus(self) -> np.ndarray:
        """Its two ends, `(2, 2)`."""
        return self.wall_ends if self.junction is None else np.array([self.junction, self.wall_ends[1]])

    def move_into_crop(self, crop: Crop) -> "Landmarks":
        """Return the same points in pixels of the cropped image."""
        offset = [bounds.start for bounds in crop]
        return Landmarks(**{name: x - offset for name, x in vars(self).items() if x is not None})


def find_apex(cavity: np.ndarray, wall_ends: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Return the pixel of a binary cavity that is farthest from the middle of its base."""
    pixels = np.argwhere(cavity)
    return pixels[np.linalg.norm((pixels - wall_ends.mean(0)) * spacing, axis=1).argmax()]


def find_valve_pixels(masks: dict[str, np.ndarray]) -> tuple[np.ndarray, float]:
    """Return the part of the cavity's border that has the least myocardium, and its depth in pixels.

    The pixels are `(N, 2)`, and N is 0 if the myocardium is missing or is equally thick all around.
    """
    if "myocardium" not in masks:
        return np.empty((0, 2)), 0.0
    cavity = ndimage.binary_fill_holes(masks["lv"] > 0.5)
    border = cavity & ~ndimage.binary_erosion(cavity)
    depths = ndimage.distance_transform_edt(ndimage.binary_fill_holes(cavity | (masks["myocardium"] > 0.5)))
    wall_depth = np.median(depths[border])
    is_thin = border & (depths <= max(MIN_VALVE_DEPTH_PIXELS, VALVE_DEPTH_FRACTION * wall_depth))
    components, count = ndimage.label(is_thin, np.ones((3, 3)))
    if count == 0:
        return np.empty((0, 2)), 0.0
    is_valve = (
        components == 1 + ndimage.sum_labels(1 / depths.clip(1), components, range(1, count + 1)).argmax()
    )
    return np.argwhere(is_valve), float(np.median(depths[is_valve]))


def find_wall_ends(masks: dict[str, np.ndarray], spacing: np.ndarray) -> np.ndarray:
    """Return the endocardium's two basal ends in the 2D `masks`, by structure, in any order."""
    valve, depth = find_valve_pixels(masks)
    if len(valve) >= MIN_VALVE_PIXELS:
        distances = np.linalg.norm((valve[:, None] - valve) * spacing, axis=-1)
        ends = valve[list(np.unravel_index(distances.argmax(), distances.shape))]
        cavity = np.argwhere(masks["lv"] > 0.5)
        return np.array([_find_valve_corner(valve, end, cavity, depth, spacing) for end in ends])
    contour = extract_contours({"lv": masks["lv"][None]}, 0, (1.0, *spacing))
    valve_center = contour.compute_points()[0, ~contour.find_non_valve_spokes(), 1:].mean(0) * spacing
    base_direction = contour.major_axis * np.sign(contour.major_axis @ (valve_center - contour.center))
    return find_basal_corners(np.argwhere(masks["lv"] > 0.5), base_direction, spacing)


def _find_valve_corner(
    valve: np.ndarray, end: np.ndarray, cavity: np.ndarray, depth: float, spacing: np.ndarray
) -> np.ndarray:
    """Return where the cavity's border leaves the straight line of the half of `valve` that has `end`."""
    distances = np.linalg.norm((valve - end) * spacing, axis=1)
    half_valve = valve[distances <= np.median(distances)] * spacing
    center = half_valve.mean(0)
    _, _, (outward, normal) = np.linalg.svd(half_valve - center)
    outward = outward * np.sign(outward @ (end * spacing - center))
    normal = normal * np.sign(normal @ (center - cavity.mean(0) * spacing))
    candidates = cavity[np.linalg.norm((cavity - end) * spacing, axis=1) <= np.median(distances)]
    corner = candidates[(candidates * spacing @ (normal + CORNER_WIDTH_WEIGHT * outward)).argmax()]
    return corner + (depth - 0.5) * normal


def find_basal_corners(pixels: np.ndarray, base_direction: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Return the two basal corners among `pixels`. `base_direction` is a unit vector in millimetres."""
    across = CORNER_WIDTH_WEIGHT * base_direction[::-1] * [1, -1]
    directions = np.column_stack([base_direction - across, base_direction + across])
    return pixels[(pixels * spacing @ directions).argmax(0)].astype(float)


def find_labeled_junction(masks: dict[str, np.ndarray], wall_ends: np.ndarray) -> np.ndarray | None:
    """Return the corner between the mitral and the aortic valve, or None if the labels' base is straight."""
    valve, depth = find_valve_pixels(masks)
    if len(valve) < MIN_VALVE_PIXELS:
        return None
    along, basal = compute_chord_coordinates(valve, wall_ends, np.argwhere(masks["lv"] > 0.5).mean(0))
    basal[np.abs(along - 0.5) > 0.25] = -np.inf
    offset = basal.max() + (depth - 0.5) / np.linalg.norm(wall_ends[1] - wall_ends[0])  # to the rim's outside
    return valve[basal.argmax()].astype(float) if offset > MIN_JUNCTION_OFFSET else None


def compute_chord_coordinates(
    pixels: np.ndarray, wall_ends: np.ndarray, cavity_center: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of `pixels` along the chord `wall_ends` and toward the atrium, in its lengths."""
    chord = wall_ends[1] - wall_ends[0]
    normal = chord[::-1] * [1, -1]
    normal *= np.sign(normal @ (wall_ends[0] - cavity_center))
    offsets = (pixels - wall_ends[0]) / max(chord @ chord, 1.0)
    return offsets @ chord, offsets @ normal
