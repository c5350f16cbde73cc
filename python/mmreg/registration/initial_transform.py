"""Reads the transform from which a registration continues."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from mmreg.core.affine import convert_affine_to_voxels, make_homogeneous
from mmreg.core.errors import InputError, prefix_errors
from mmreg.core.grid import Grid, compute_voxel_map
from mmreg.core.interpolation import apply_voxel_map, make_grid_points
from mmreg.core.transforms import DisplacementTransform, split_affine
from mmreg.io.itk_transform import read_affine
from mmreg.io.layouts import PAIR_RECORD
from mmreg.registration.inputs import InitialTransform, Pair
from mmreg.registration.result import Result, load_result

TransformSource = Result | str | os.PathLike

MIN_DETERMINANT = 1e-6


def attach_initial_transform(pair: Pair, source: TransformSource | None) -> Pair:
    """Return `pair` with a result, a result directory or an ITK transform file as its initial transform."""
    if source is None:
        return pair
    if not isinstance(source, Result | str | os.PathLike):
        raise InputError(
            "initial_transform must be a Result, or the path of a result directory or of an ITK transform "
            f"file, not {type(source).__name__}"
        )
    grid = pair.fixed.grid
    with prefix_errors("initial_transform"):
        if isinstance(source, Result):
            initial = _convert_result(source, grid)
        elif Path(source).name == PAIR_RECORD:
            initial = _convert_result(load_result(Path(source).parent), grid)
        elif Path(source).is_dir():
            initial = _convert_result(load_result(source), grid)
        else:
            initial = InitialTransform(_convert_itk_affine(read_affine(source), grid), None)
        if not np.isfinite(initial.matrix).all() or not np.linalg.det(initial.matrix) > MIN_DETERMINANT:
            raise InputError("its affine map must be finite, and must neither mirror nor flatten the image")
    if initial.deformation is not None:
        device = pair.fixed.data.device
        initial = initial._replace(deformation=initial.deformation.map_tensors(lambda x: x.to(device)))
    return replace(pair, initial=initial)


def _convert_itk_affine(matrix: np.ndarray, grid: Grid) -> np.ndarray:
    axes = grid.get_itk_axes() if len(matrix) == 3 else grid.get_world_axes()
    if len(matrix) != len(axes[1]) + 1:
        raise InputError(f"it is {len(matrix) - 1}D, but the fixed image lies in a {len(axes[1])}D world")
    return convert_affine_to_voxels(matrix, axes)


def _convert_result(result: Result, grid: Grid) -> InitialTransform:
    """Return the transform of `result` on `grid`, which may differ from its own in world coordinates."""
    source_grid = result.fixed_grid
    if len(source_grid.shape) != len(grid.shape):
        raise InputError(f"it is {len(source_grid.shape)}D, but the fixed image is {len(grid.shape)}D")
    if None in (source_grid.affine, grid.affine):
        if source_grid.shape != grid.shape:
            raise InputError(
                f"the shape of its fixed image, {source_grid.shape}, is not {grid.shape}; images without "
                "world coordinates must match voxel for voxel"
            )
        source_grid = grid
    deformation, affine = split_affine(result.transform)
    voxel_map = compute_voxel_map(grid, source_grid)
    to_source = np.eye(len(grid.shape) + 1) if voxel_map is None else make_homogeneous(voxel_map)
    from_source = np.linalg.inv(to_source)
    matrix = np.eye(len(to_source)) if affine is None else affine.matrices[0].numpy(force=True)
    matrix = from_source @ matrix @ to_source
    fields = [deformation.compute_displacement(inverse=inverse) for inverse in (False, True)]
    if not fields[0].any():
        return InitialTransform(matrix, None)
    if voxel_map is not None:
        nodes = make_grid_points(grid.shape, fields[0].device)
        points = apply_voxel_map(voxel_map, nodes)[None]
        mapped = (deformation.map_points(points, inverse=inverse)[0] for inverse in (False, True))
        fields = list(torch.stack([apply_voxel_map(from_source[:-1], x) - nodes for x in mapped]).split(1))
    return InitialTransform(matrix, DisplacementTransform(*fields))
