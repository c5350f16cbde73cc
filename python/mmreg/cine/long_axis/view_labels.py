"""Turns the contours of a long-axis view into the labels and landmarks of its reference frame."""

import math

import numpy as np

from mmreg.cine.long_axis.alignment import Section
from mmreg.cine.long_axis.annulus import find_aortic_junction
from mmreg.cine.long_axis.contours import find_tricuspid_annulus
from mmreg.cine.long_axis.landmarks import Landmarks
from mmreg.cine.long_axis.outline import SIDES, Outline
from mmreg.cine.long_axis.result import ViewName
from mmreg.cine.long_axis.selection import ContouredView
from mmreg.cine.segmentation import Segmentation
from mmreg.core.labels import LV, MYOCARDIUM
from mmreg.core.orientation import VIEW_ANGLES

SUBPIXEL_OFFSETS = np.array([[-3, -1], [-1, 3], [1, -3], [3, 1]]) / 8  # a rotated grid


def label_view(name: ViewName, view: ContouredView) -> tuple[Segmentation, Landmarks]:
    """Return the masks and the landmarks of `view.reference_frame`."""
    section = view.alignment.section
    contours = view.contours
    anatomy = section.anatomy
    angle = math.radians(VIEW_ANGLES[name])
    first_wall = math.cos(angle) * anatomy.septal_direction + math.sin(angle) * anatomy.anterior_direction
    order = slice(None, None, 1 if first_wall @ section.axes[1] < 0 else -1)
    wall_ends = contours.wall_ends[order]
    junction = find_aortic_junction(section, contours.image, *wall_ends) if name == "three_chamber" else None
    base = contours.wall_ends if junction is None else np.insert(contours.wall_ends, 1, junction, axis=0)
    cavity, ventricle = (_fill_outline(section, x, base) for x in (contours.endocardium, contours.epicardium))
    regions = {LV: cavity, MYOCARDIUM: ventricle & ~cavity}
    masks = {value: region.mean(0, dtype=np.float32)[None] for value, region in regions.items()}
    tricuspid_annulus = find_tricuspid_annulus(section, contours) if name == "four_chamber" else None
    landmarks = Landmarks(
        wall_ends=section.to_pixels(wall_ends),
        junction=None if junction is None else section.to_pixels(junction),
        tricuspid_annulus=None
        if tricuspid_annulus is None
        else section.to_pixels(tricuspid_annulus[order][::-1]),
    )
    return Segmentation({view.reference_frame: masks}, {"lv": LV, "myocardium": MYOCARDIUM}, ()), landmarks


def _fill_outline(section: Section, outline: Outline, base: np.ndarray) -> np.ndarray:
    """Return which samples of each pixel, `(4, rows, columns)`, are inside and apical of `base`."""
    shape = section.view.grid.shape[1:]
    is_inside = np.zeros((len(SUBPIXEL_OFFSETS), *shape), bool)
    depths = np.r_[base[:, 0].min(), outline.depths[-1]]
    x = np.r_[outline.borders.min(), outline.borders.max()] + SIDES
    corners = section.to_pixels(np.stack(np.broadcast_arrays(depths[:, None], x), -1)).reshape(-1, 2)
    lower, upper = (np.clip(bound, 0, shape).astype(int) for bound in (corners.min(0), corners.max(0) + 2))
    pixels = np.moveaxis(np.indices(upper - lower), 0, -1) + lower
    points = section.from_pixels(pixels + SUBPIXEL_OFFSETS[:, None, None])
    is_apical = points[..., 0] > np.interp(points[..., 1], base[:, 1], base[:, 0])
    is_inside[:, *map(slice, lower, upper)] = outline.contains_points(points) & is_apical
    return is_inside
