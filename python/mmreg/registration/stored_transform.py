"""Writes and reads the files of one result's transform, for a pair or for a member of a group."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mmreg.core.affine import convert_affine_to_voxels, convert_affine_to_world
from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.slices import find_stack_axis
from mmreg.core.transforms import (
    AffineTransform,
    CompositeTransform,
    DisplacementTransform,
    Transform,
    split_affine,
)
from mmreg.io.itk_transform import write_affine
from mmreg.io.layouts import AFFINE_FILE, DEFORMATION_NAMES, FIELD_NAMES, add_index
from mmreg.io.result_store import StagedDirectory


def write_transform(
    staged: StagedDirectory, transform: Transform, grid: Grid, index: int | None = None
) -> None:
    """Write the fields of `transform` and, if it has an affine map, that map and its deformation.

    `index` is the result's index in a group, which becomes part of each file name.
    """

    def get_name(name: str) -> str:
        return name if index is None else add_index(name, index)

    parts = {FIELD_NAMES: transform}
    deformation, affine = split_affine(transform)
    if affine is not None:
        matrix = convert_affine_to_world(affine.matrices[0].numpy(force=True), grid.get_itk_axes())
        write_affine(staged.get_path(get_name(AFFINE_FILE)), matrix)
        parts[DEFORMATION_NAMES] = deformation
    for names, part in parts.items():
        for name, inverse in zip(names, (False, True), strict=True):
            staged.add_field(
                get_name(name), part.compute_displacement(inverse=inverse)[0].numpy(force=True), grid
            )


def parse_affine(record: dict[str, Any], grid: Grid) -> AffineTransform:
    """Return the affine map that `Result.summary` recorded."""
    matrix = np.array(record["affine"], np.float64)
    if matrix.shape != (4, 4) or not np.isfinite(matrix).all() or not np.linalg.det(matrix) > 0:
        raise InputError("its affine is not a finite 4 × 4 matrix with a positive determinant")
    matrices = torch.from_numpy(convert_affine_to_voxels(matrix, grid.get_world_axes()))[None]
    return AffineTransform(matrices, grid.shape)


def read_transform(
    read_field: Callable[[str], np.ndarray], affine: AffineTransform | None, grid: Grid, slices: bool
) -> Transform:
    """Return the transform that `write_transform` wrote.

    Args:
        read_field: Returns the stored displacement with a name such as "forward", `(D, *grid.shape)`.
        affine: The affine map, if one was stored.
        grid: The fixed grid.
        slices: The result's setting of that name.
    """
    names = FIELD_NAMES if affine is None else DEFORMATION_NAMES
    fields = [torch.from_numpy(read_field(name))[None] for name in names]
    if (stack_axis := find_stack_axis(grid, slices)) is not None:
        for field in fields:
            field[:, stack_axis] = 0  # converting oblique world vectors leaves rounding errors there
    deformation = DisplacementTransform(*fields)
    return deformation if affine is None else CompositeTransform(deformation, affine)
