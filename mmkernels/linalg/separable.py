"""Separable matrix products: the form in which backends take solves, blurs and changes of grid."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from mmkernels.linalg.fast_transform import FastTransform

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Matrix:
    """The matrix of one axis of a product, stored contiguously in both orders."""

    rows: Tensor  # (m, n)
    columns: Tensor  # (n, m)
    band: Tensor  # (m, 2), int32: each row is zero outside this range, whose ends never decrease
    column_band: Tensor  # (n, 2), likewise
    even_odd_step: int = 0  # −1 to apply the even/odd decomposition before the product, 1 after it, or 0
    even_odd_sign: int = 1

    @staticmethod
    def from_values(values: Tensor, dtype: torch.dtype, device: torch.device) -> "Matrix":
        rows = values.to(dtype).contiguous()
        columns = rows.T.contiguous()
        return Matrix(
            rows.to(device), columns.to(device), _find_band(rows).to(device), _find_band(columns).to(device)
        )

    @staticmethod
    def from_symmetric_rows(values: Tensor, sign: int, dtype: torch.dtype, device: torch.device) -> "Matrix":
        """Return the same product at half the cost, where each row is even or odd about its middle.

        The even/odd decomposition takes a node a and its mirror image b to sign × a + b and a − sign × b, of
        which such a row needs only one. The first rows must be the even ones if `sign` is 1, and the odd ones
        if it is −1.
        """
        n = values.shape[1]
        side = torch.sign((n - 1) / 2 - torch.arange(n, device="cpu"))  # 1 before the middle, −1 after it
        decomposed = (values.flip(1) + sign * side * values) / (1 + side.abs())
        matrix = Matrix.from_values(decomposed * (decomposed.abs() > 1e-12), dtype, device)
        return replace(matrix, even_odd_step=-1, even_odd_sign=sign)

    @cached_property
    def transposed(self) -> "Matrix":
        return Matrix(
            self.columns, self.rows, self.column_band, self.band, -self.even_odd_step, self.even_odd_sign
        )


def _find_band(rows: Tensor) -> Tensor:
    """Return `Matrix.band`. Its ends never decrease, so a tile's first and last rows give its range."""
    n = rows.shape[1]
    is_nonzero = rows.ne(0).view(torch.uint8)
    has_nonzero, first_nonzero = is_nonzero.max(1)
    trailing_zero_count = is_nonzero.flip(1).argmax(1)
    begin = first_nonzero.masked_fill(has_nonzero == 0, n)
    end = (n - trailing_zero_count).masked_fill(has_nonzero == 0, 0)
    smallest_later_begin = begin.flip(0).cummin(0).values.flip(0)
    largest_earlier_end = end.cummax(0).values
    return torch.stack([smallest_later_begin, largest_earlier_end], 1).int()


@dataclass(frozen=True, eq=False)
class SeparableProduct:
    """A map from `(B, C, *source_shape)` to `(B, C, *target_shape)`, by one matrix along each axis.

    Channel c of the result takes the matrices of the channel group c % `group_count`. With gains, the input
    has `source_count` channels for every `group_count` of the result, and each node first becomes
    Σ source × Π gains / Σ eigenvalues, where Π and the second Σ run over the axes.
    """

    source_shape: Shape
    target_shape: Shape
    matrices: tuple[tuple[Matrix | None, ...], ...]  # by group and axis; None, in every group, skips an axis
    gains: tuple[Tensor, ...] = ()  # (group_count, source_count, n) per axis
    eigenvalues: tuple[Tensor, ...] = ()  # (n,) per axis
    # By group and axis, for axes without a matrix. Only the CPU's product implements them.
    fast_transforms: tuple[tuple[FastTransform | None, ...], ...] = ()

    @property
    def group_count(self) -> int:
        return len(self.matrices)

    @cached_property
    def transposed(self) -> "SeparableProduct":
        """The transpose of a product without gains."""
        matrices = tuple(tuple(matrix and matrix.transposed for matrix in group) for group in self.matrices)
        transforms = tuple(tuple(x and x.transposed for x in group) for group in self.fast_transforms)
        return SeparableProduct(self.target_shape, self.source_shape, matrices, fast_transforms=transforms)
