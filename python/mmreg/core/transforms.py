"""Batches of invertible maps between voxel coordinates of the fixed grid.

The forward direction sends a point of the fixed image to its match: moving(T(x)) ≈ fixed(x).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from mmreg.core.interpolation import interpolate_linear, make_grid_points


class Transform(Protocol):
    """The map that a stage returns. A `Result` holds one with a batch size of 1."""

    def map_points(self, points: Tensor, *, inverse: bool = False) -> Tensor:
        """Map `(B, D, ...)` voxel coordinates, which may lie beyond the grid."""

    def compute_displacement(self, *, inverse: bool = False) -> Tensor:
        """Return T(x) − x at every node x of the grid, `(B, D, *grid)`."""

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Transform":
        """Return a copy with `function` applied to each tensor, whose first axis is the batch."""


@dataclass(frozen=True, eq=False)
class DisplacementTransform:
    """Dense fields, each `(B, D, *grid)` in voxels. Beyond the grid their edge repeats."""

    forward: Tensor
    inverse: Tensor

    def map_points(self, points: Tensor, *, inverse: bool = False) -> Tensor:
        fields = self.compute_displacement(inverse=inverse)
        return points + torch.stack([interpolate_linear(u, x) for u, x in zip(fields, points, strict=True)])

    def compute_displacement(self, *, inverse: bool = False) -> Tensor:
        return self.inverse if inverse else self.forward

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "DisplacementTransform":
        return DisplacementTransform(function(self.forward), function(self.inverse))


@dataclass(frozen=True, eq=False)
class AffineTransform:
    """Homogeneous matrices, `(B, D + 1, D + 1)` in float64, on a grid of `shape`. They hold beyond it too."""

    matrices: Tensor
    shape: tuple[int, ...]

    def map_points(self, points: Tensor, *, inverse: bool = False) -> Tensor:
        matrices = torch.linalg.inv_ex(self.matrices).inverse if inverse else self.matrices
        mapped = torch.baddbmm(matrices[:, :-1, -1:], matrices[:, :-1, :-1], points.flatten(2).double())
        return mapped.to(points.dtype).view(points.shape)

    def compute_displacement(self, *, inverse: bool = False) -> Tensor:
        nodes = make_grid_points(self.shape, self.matrices.device).expand(len(self.matrices), -1, *self.shape)
        return self.map_points(nodes, inverse=inverse) - nodes

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "AffineTransform":
        return AffineTransform(function(self.matrices), self.shape)


@dataclass(frozen=True, eq=False)
class CompositeTransform:
    """The map that applies `first` to a point, and then `second`."""

    first: Transform
    second: Transform

    def map_points(self, points: Tensor, *, inverse: bool = False) -> Tensor:
        first, second = self._get_order(inverse)
        return second.map_points(first.map_points(points, inverse=inverse), inverse=inverse)

    def compute_displacement(self, *, inverse: bool = False) -> Tensor:
        first, second = self._get_order(inverse)
        displacement = first.compute_displacement(inverse=inverse)
        nodes = make_grid_points(displacement.shape[2:], displacement.device)
        return second.map_points(nodes + displacement, inverse=inverse) - nodes

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "CompositeTransform":
        return CompositeTransform(self.first.map_tensors(function), self.second.map_tensors(function))

    def _get_order(self, inverse: bool) -> tuple[Transform, Transform]:
        return (self.second, self.first) if inverse else (self.first, self.second)


def split_affine(transform: Transform) -> tuple[Transform, AffineTransform | None]:
    """Return the part of `transform` before a final affine map, and that map, if there is one."""
    if isinstance(transform, CompositeTransform) and isinstance(transform.second, AffineTransform):
        return transform.first, transform.second
    return transform, None
