"""The surfaces of the ventricles, extracted from the reference frame's labels and moved by the motion."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from skimage.measure import marching_cubes

from mmreg.cine.local_strain import LocalStrain
from mmreg.cine.motion import Motion
from mmreg.cine.volumes import PropagatedMasks
from mmreg.core.interpolation import interpolate_linear
from mmreg.io.vtk_series import Mesh

NODE_SPACING_MM = 3.0  # in plane at an adult's scale, of the lattice on which a surface is extracted
DISTANCE_SIGMA_PIXELS = 0.7  # removes the pixels' corners
MARGIN_PIXELS = 4  # around a mask, so that the smoothing does not reach the array's edge
MIN_DISTANCE_MM = 1e-3  # of a node from the surface. A distance of 0 would give triangles without area.


class Surface(NamedTuple):
    """A closed triangle mesh."""

    vertices: np.ndarray  # (N, 3) in voxels
    triangles: np.ndarray  # (M, 3) indices, anticlockwise from outside if the voxel axes are right-handed


def generate_meshes(
    masks: PropagatedMasks, motion: Motion, local_strain: LocalStrain | None
) -> Iterator[tuple[str, int, Mesh]]:
    """Yield the name of each labelled surface, a frame's index, and the surface there in LPS millimetres."""
    world_axes, origin = motion.grid.get_world_axes()
    pixel_spacing = tuple(h / masks.length_scale for h in motion.grid.spacing[1:])
    for name, mask in _get_enclosed_masks(masks, motion.reference_frame).items():
        vertices, triangles = _extract_surface(mask, pixel_spacing)
        if np.linalg.det(world_axes) < 0:
            triangles = triangles[:, ::-1]
        displacements = interpolate_linear(motion.forward, torch.from_numpy(vertices.T).float()).numpy()
        strain = None if name == "right_ventricle" else local_strain
        elements = strain.find_elements(vertices) if strain else None
        for frame, displacement in enumerate(displacements):
            point_data = {}
            if strain and elements:
                point_data = {
                    f"{x}_strain_percent": strain.get_values(x, frame, elements) for x in strain.curves
                }
            yield (
                name,
                frame,
                Mesh((vertices + displacement.T) @ world_axes.T + origin, triangles, point_data),
            )


def _get_enclosed_masks(masks: PropagatedMasks, frame: int) -> dict[str, np.ndarray]:
    """Return the binary mask inside each surface. Holes, such as papillary muscles, are filled."""
    fractions = {name: masks.get_mask(name)[frame] for name in masks.structures}
    enclosed = {"endocardium": fractions.get("lv")}
    if "myocardium" in fractions:
        has_myocardium = (fractions["myocardium"] > 0.5).any((1, 2), keepdims=True)
        enclosed["epicardium"] = has_myocardium * (fractions["myocardium"] + fractions.get("lv", 0))
    enclosed["right_ventricle"] = fractions.get("rv")
    return {
        name: np.array([ndimage.binary_fill_holes(x) for x in fraction > 0.5])
        for name, fraction in enclosed.items()
        if fraction is not None and fraction.max() > 0.5
    }


def _extract_surface(mask: np.ndarray, pixel_spacing: tuple[float, ...]) -> Surface:
    """Return the surface that interpolates the slices' contours, and ends half a slice beyond the last."""
    margins = np.array([1, MARGIN_PIXELS, MARGIN_PIXELS])
    (bounds,) = ndimage.find_objects(mask.astype(np.uint8))
    mask = np.pad(mask[bounds], np.column_stack([margins, margins]))
    is_labeled = mask.any((1, 2))
    distances = np.zeros(mask.shape, np.float32)
    distances[is_labeled] = [_compute_signed_distance(x, pixel_spacing) for x in mask[is_labeled]]
    labeled_indices = np.flatnonzero(is_labeled)
    for index in np.flatnonzero(~is_labeled):
        distances[index] = -np.abs(distances[labeled_indices[np.abs(labeled_indices - index).argmin()]])

    # The lattice is symmetric, so that flipping the stored axes does not move its nodes.
    extents = np.array(mask.shape) - 1
    cell_counts = np.ceil(extents * [1, *np.minimum(np.divide(pixel_spacing, NODE_SPACING_MM), 1)])
    nodes = ndimage.zoom(distances, (cell_counts + 1) / mask.shape, order=1, mode="nearest")
    if nodes.max() <= 0:  # the structure is thinner than the lattice
        nodes, cell_counts = distances, extents
    nodes = np.copysign(np.maximum(np.abs(nodes), MIN_DISTANCE_MM), nodes)
    vertices, triangles, _, _ = marching_cubes(nodes, 0, gradient_direction="ascent")
    return Surface(vertices * extents / cell_counts + [x.start for x in bounds] - margins, triangles)


def _compute_signed_distance(mask: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
    """Return the distance from the contour of a 2D mask in mm, positive inside."""
    inside, outside = (ndimage.distance_transform_edt(x, spacing) for x in (mask, ~mask))
    distances = np.where(mask, inside - min(spacing) / 2, min(spacing) / 2 - outside)
    smoothed = ndimage.gaussian_filter(distances, DISTANCE_SIGMA_PIXELS, mode="nearest")
    return smoothed if smoothed.max() > 0 else distances
