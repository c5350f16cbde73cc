"""Conversions between a volume and a batch of its 2D slices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.lattice import find_slice_axis
from mmreg.core.transforms import DisplacementTransform, Transform

MIN_AXIS_SIZE = 3  # voxels; a deformation needs an interior node along each axis


def find_stack_axis(grid: Grid, slices: bool) -> int | None:
    """Return the axis across the slices if `grid` is registered slice by slice, or else None.

    Args:
        grid: The grid of the fixed image.
        slices: Whether to register a volume slice by slice. A volume with an axis of fewer than
            `MIN_AXIS_SIZE` voxels always is.

    Raises:
        InputError: Fewer than two axes have `MIN_AXIS_SIZE` voxels.
    """
    thin_axes = [axis for axis, size in enumerate(grid.shape) if size < MIN_AXIS_SIZE]
    if len(grid.shape) - len(thin_axes) < 2:
        raise InputError(f"an image needs two axes of at least {MIN_AXIS_SIZE} voxels, not {grid.shape}")
    if thin_axes:
        return thin_axes[0]
    if slices and len(grid.shape) == 3:
        return find_slice_axis(grid.spacing) or 0
    return None


def get_plane_axes(stack_axis: int) -> list[int]:
    """Return the two axes of a volume other than `stack_axis`."""
    return [axis for axis in range(3) if axis != stack_axis]


def drop_stack_axis[T](values: Sequence[T], stack_axis: int | None) -> tuple[T, ...]:
    """Return the entries of a shape or a spacing that describe one slice, or all without a `stack_axis`."""
    return tuple(value for axis, value in enumerate(values) if axis != stack_axis)


def split_images(volumes: Tensor, stack_axis: int) -> Tensor:
    """Convert `(B, *volume)` to `(B × slices, *plane)`."""
    return volumes.movedim(1 + stack_axis, 1).flatten(0, 1)


def split_field(displacement: Tensor, stack_axis: int) -> Tensor:
    """Convert `(3, *volume)` to `(slices, 2, *plane)`, dropping the component along `stack_axis`."""
    return displacement[get_plane_axes(stack_axis)].movedim(1 + stack_axis, 0)


def join_field(displacements: Tensor, stack_axis: int) -> Tensor:
    """Convert `(slices, 2, *plane)` to `(3, *volume)`, with a zero component along `stack_axis`."""
    components = list(displacements.movedim(0, 1 + stack_axis))
    components.insert(stack_axis, torch.zeros_like(components[0]))
    return torch.stack(components)


def join_transforms(transforms: Sequence[Transform], stack_axis: int) -> DisplacementTransform:
    """Return the transform of a volume from those of its slices. Each has a batch size of 1."""
    fields = (
        torch.cat([x.compute_displacement(inverse=inverse) for x in transforms]) for inverse in (False, True)
    )
    return DisplacementTransform(*(join_field(x, stack_axis)[None] for x in fields))
