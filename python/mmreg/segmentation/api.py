"""Segments one image: the entry point `segment`."""

import os
import warnings

import numpy as np
import torch

from mmreg.core.device import choose_device, use_standard_defaults
from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.lattice import find_slice_axis
from mmreg.core.slices import get_plane_axes
from mmreg.io.sources import Source, Spacing, apply_spacing, read_source
from mmreg.models.weights import load_segmentation_weights
from mmreg.segmentation.prediction import MIN_FIELD_OF_VIEW_MM
from mmreg.segmentation.stack import MIN_CONFIDENCE, NO_HEART_NOTE, segment_stack


@use_standard_defaults()
def segment(
    image: Source,
    spacing: Spacing = None,
    *,
    weights: str | os.PathLike | None = None,
    device: str | torch.device = "auto",
) -> np.ndarray:
    """Label the left ventricle and its myocardium in a bright-blood short-axis slice or stack.

    The heart may be anywhere in the image. A warning is issued if the segmentation is doubtful, or if no
    short-axis heart is found, in which case every label is 0.

    Args:
        image: A 2D or 3D image, as `register` takes it. The slices of a stack may lie along any axis.
        spacing: The voxel size in millimetres, one number or one for each axis in array order. An array,
            a raster image and a file with a blank header (unit spacing, zero origin) require it.
        weights: A file from `mmreg train --task segmentation`, or None for the shipped weights.
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.

    Returns:
        A uint8 array of the image's shape in array order: 2 in the myocardium, 3 in the left ventricle's
        cavity and 0 elsewhere. Weights that were trained with a right ventricle give it the label 1.

    Raises:
        InputError: An argument or a file's content is invalid.
        OSError: A file cannot be opened.
    """
    network_weights = load_segmentation_weights(weights, choose_device(device))
    data, grid = read_source(image, "image")
    if spacing is None and not grid.has_voxel_size:
        raise InputError(
            "spacing, the voxel size in millimetres, is required if the image is an array, a raster image "
            "or has a blank header (unit spacing, zero origin); specify --spacing (spacing= in Python)"
        )
    grid = apply_spacing(grid, spacing)
    volume = data.detach().float().numpy(force=True)
    if volume.ndim == 2:
        volume, grid = volume[None], Grid((1, *grid.shape), (1.0, *grid.spacing))

    segmentations = {}
    for axis in _list_stack_axes(grid):
        pixel_size = [grid.spacing[index] for index in get_plane_axes(axis)]
        if segmentation := segment_stack(np.moveaxis(volume, axis, 0), pixel_size, network_weights):
            segmentations[axis] = segmentation
    if not segmentations:
        warnings.warn(f"{NO_HEART_NOTE}, so every label is 0.", stacklevel=3)
        return np.zeros(data.shape, np.uint8)
    axis, segmentation = max(segmentations.items(), key=lambda item: item[1].confidence)
    if segmentation.is_doubtful:
        warnings.warn(
            f"The segmentation is doubtful: its confidence is {segmentation.confidence:.3f}, "
            f"under {MIN_CONFIDENCE:g}. Check the labels.",
            stacklevel=3,
        )
    return np.ascontiguousarray(np.moveaxis(segmentation.labels, 0, axis)).reshape(data.shape)


def _list_stack_axes(grid: Grid) -> list[int]:
    """Return the axes of a volume along which it may be a short-axis stack."""
    lengths = np.multiply(grid.shape, grid.spacing)
    axes = [axis for axis in range(3) if lengths[get_plane_axes(axis)].min() >= MIN_FIELD_OF_VIEW_MM]
    if not axes:
        shape, spacing = (
            (grid.shape[1:], grid.spacing[1:]) if grid.shape[0] == 1 else (grid.shape, grid.spacing)
        )
        raise InputError(
            f"the shape {shape} and the spacing {spacing} give no slice of {MIN_FIELD_OF_VIEW_MM:g} mm "
            "along both axes; spacing must be in millimetres, in array order"
        )
    slice_axis = find_slice_axis(grid.spacing)
    return [slice_axis] if slice_axis is not None and slice_axis in axes else axes
