"""Calculus on vector fields. Differences are central, and one-sided on the outermost nodes."""

import torch
from torch import Tensor

from mmkernels.backends import Backend
from mmkernels.backends.kernel_arguments import KernelArguments, Launch
from mmkernels.backends.replay import allocate_tensor
from mmkernels.ops.validation import Spacing, promote_tensors, validate_spacing, validate_vector_field
from mmkernels.ops.warp import warp
from mmkernels.runtime.dispatch import register_kernel


def compose(first: Tensor, second: Tensor) -> Tensor:
    """Compose two displacements: move a point by `first`, then by `second`.

    So `warp(image, compose(first, second))` approximates `warp(warp(image, second), first)`.

    Args:
        first: A displacement in voxels, `(B, D, *grid)`.
        second: Another, of the same shape.

    Returns:
        first(x) + second(x + first(x)), `(B, D, *grid)`.

    Raises:
        ValueError: The shapes or devices disagree.
    """
    validate_vector_field("first", first)
    validate_vector_field("second", second, like=first)
    return first + warp(second, first)


def to_grid(displacement: Tensor) -> Tensor:
    """Convert a displacement to the grid with which `torch.nn.functional.grid_sample` equals `warp`.

    Args:
        displacement: In voxels, `(B, D, *grid)`.

    Returns:
        `(B, *grid, D)`, in [−1, 1] and with the last axis's coordinate first, for `align_corners=True` and
            `padding_mode="border"`.

    Raises:
        ValueError: `displacement` has a wrong shape.
    """
    u = _prepare_vector_field("displacement", displacement)
    coordinates = []
    for axis, size in enumerate(u.shape[2:]):
        nodes = torch.arange(size, dtype=u.dtype, device=u.device).view(size, *[1] * (u.ndim - 3 - axis))
        coordinates.append((u[:, axis] + nodes) * (2 / (size - 1)) - 1)
    return torch.stack(coordinates[::-1], -1)


def divergence(v: Tensor) -> Tensor:
    """Compute Σ ∂ₖVₖ by central differences, which are one-sided on the outermost nodes.

    Args:
        v: A vector field in voxels, `(B, D, *grid)`.

    Returns:
        `(B, 1, *grid)`. It is dimensionless, and does not depend on the spacing.

    Raises:
        ValueError: `v` has a wrong shape.
    """
    v = _prepare_vector_field("v", v)
    return torch.stack([_differentiate_component(v, k, k) for k in range(v.shape[1])]).sum(0)


def curl(v: Tensor, *, spacing: Spacing = None) -> Tensor:
    """Compute the curl in physical space by central differences, which are one-sided on the outermost nodes.

    Args:
        v: A vector field in voxels, `(B, D, *grid)`.
        spacing: The distance between nodes: one number, or one per axis. None means 1.

    Returns:
        `(B, 1, *grid)` in 2D, where it is ∂₀V₁ − ∂₁V₀, and `(B, 3, *grid)` in 3D. It is dimensionless.

    Raises:
        ValueError: `v` has a wrong shape, or `spacing` is not positive.
    """
    v = _prepare_vector_field("v", v)
    h = validate_spacing(spacing, v.shape[1])
    planes = [(0, 1)] if len(h) == 2 else [(1, 2), (2, 0), (0, 1)]
    components = [
        _differentiate_component(v, j, i) * (h[j] / h[i]) - _differentiate_component(v, i, j) * (h[i] / h[j])
        for i, j in planes
    ]
    return torch.cat(components, 1)


def jacobian_determinant(displacement: Tensor) -> Tensor:
    """Compute det ∇(x + displacement) by central differences. They can hide a fold that `count_folds` finds.

    Args:
        displacement: In voxels, `(B, D, *grid)`.

    Returns:
        The local ratio of volumes, `(B, 1, *grid)`.

    Raises:
        ValueError: `displacement` has a wrong shape.
    """
    u = _prepare_vector_field("displacement", displacement)
    axes = range(u.shape[1])
    m = [[_differentiate_component(u, i, j) for j in axes] for i in axes]
    for k in axes:
        m[k][k] = m[k][k] + 1
    if len(m) == 2:
        return m[0][0] * m[1][1] - m[0][1] * m[1][0]
    return (
        m[0][0] * (m[1][1] * m[2][2] - m[1][2] * m[2][1])
        + m[0][1] * (m[1][2] * m[2][0] - m[1][0] * m[2][2])
        + m[0][2] * (m[1][0] * m[2][1] - m[1][1] * m[2][0])
    )


def count_folds(displacement: Tensor) -> Tensor:
    """Count the cells with a corner where the Jacobian determinant of one-sided differences is not positive.

    A cell with a NaN counts as folded.

    Args:
        displacement: In voxels, `(B, D, *grid)`.

    Returns:
        `(B,)`, int64.

    Raises:
        ValueError: `displacement` has a wrong shape.
    """
    fold_mask = mark_folds(_prepare_vector_field("displacement", displacement).detach())
    row_counts = fold_mask.sum(-1)  # float32 counts one axis exactly
    return row_counts.sum(tuple(range(1, row_counts.ndim)), dtype=torch.int64)


class FoldArguments(KernelArguments):
    displacement: Tensor
    fold_mask: Tensor


@register_kernel("(Tensor displacement) -> Tensor")
def mark_folds(backend: Backend, displacement: Tensor) -> Tensor:
    """Return `(B, *grid)`: 1 at the lowest corner of each folded cell, and 0 elsewhere."""
    fold_mask = allocate_tensor(displacement, (displacement.shape[0], *displacement.shape[2:]))
    arguments = FoldArguments(displacement=displacement, fold_mask=fold_mask)
    backend.launch_kernel(Launch("folds", arguments, like=displacement))
    return fold_mask


def _prepare_vector_field(name: str, x: Tensor) -> Tensor:
    validate_vector_field(name, x)
    return promote_tensors(x)[0]


def _differentiate_component(v: Tensor, component: int, axis: int) -> Tensor:
    """As `torch.gradient`, which would make `torch.compile` specialise on the shape."""
    x = v[:, component : component + 1].movedim(2 + axis, -1)
    differences = x[..., 1:2] - x[..., :1], (x[..., 2:] - x[..., :-2]) / 2, x[..., -1:] - x[..., -2:-1]
    return torch.cat([difference.movedim(-1, 2 + axis) for difference in differences], 2 + axis)
