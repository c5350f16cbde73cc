"""Separable products as launches of `csrc/kernels/product.h`, with one product for each geometry of a batch.

Unlike a backend's own products, these launches can be steps of a CUDA program.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from mmkernels.backends.kernel_arguments import KernelArguments, Launch
from mmkernels.backends.replay import allocate_tensor
from mmkernels.linalg.separable import Matrix, SeparableProduct, Shape

TILE_SIZE = 4  # product_tile_size of the kernel


class AxisProductArguments(KernelArguments):
    x: Tensor
    out: Tensor
    columns: Tensor
    bands: Tensor
    matrix_indices: Tensor
    geometries: Tensor | None
    group_count: int
    outer_count: int
    n: int
    m: int
    inner_count: int


class GainArguments(KernelArguments):
    x: Tensor
    out: Tensor
    gains: Tensor
    geometries: Tensor | None
    source_count: int


class _AxisTables(NamedTuple):
    columns: Tensor
    bands: Tensor
    matrix_indices: Tensor


class ProductTables:
    """The tables of `products`, which differ only in their grids and values, padded to the largest grids."""

    def __init__(
        self, products: Sequence[SeparableProduct], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.source_shape = get_padded_shape([product.source_shape for product in products])
        self.target_shape = get_padded_shape([product.target_shape for product in products])
        self.group_count = products[0].group_count
        self.gains = _pack_gains(products, self.source_shape).to(device, dtype) if products[0].gains else None
        axes = range(len(self.source_shape))
        # The last axis is kept in any case, so that an identity also writes its result.
        used_axes = [k for k in axes if any(product.matrices[0][k] for product in products)] or axes[-1:]
        self.axes = {  # those that shrink the data come first
            axis: _pack_axis(products, axis, dtype, device)
            for axis in sorted(used_axes, key=lambda k: self.target_shape[k] / self.source_shape[k])
        }

    def launch_kernels(
        self,
        launch_kernel: Callable[[Launch], None],
        x: Tensor,
        out: Tensor,
        geometries: Tensor | None = None,
    ) -> None:
        """Write the product of `x` to `out`. `geometries`, `(B,)` in int32, selects each item's product."""
        batch_size, channel_count = out.shape[:2]
        shape = list(self.source_shape)
        if self.gains is not None:
            scaled = allocate_tensor(x, (batch_size, channel_count, *shape))
            gain_arguments = GainArguments(
                x=x, out=scaled, gains=self.gains, geometries=geometries, source_count=x.shape[1]
            )
            launch_kernel(Launch("gains", gain_arguments, like=scaled, pass_count=channel_count))
            x = scaled
        for number, (axis, tables) in enumerate(self.axes.items(), 1):
            m = shape[axis] = self.target_shape[axis]
            outer_count = math.prod(shape[:axis])
            inner_count = math.prod(shape[axis + 1 :])
            result = out if number == len(self.axes) else allocate_tensor(x, (*out.shape[:2], *shape))
            arguments = AxisProductArguments(
                x=x,
                out=result,
                **tables._asdict(),
                geometries=geometries,
                group_count=self.group_count,
                outer_count=outer_count,
                n=self.source_shape[axis],
                m=m,
                inner_count=inner_count,
            )
            if inner_count == 1:
                tile_count = math.ceil(outer_count / TILE_SIZE) * m
            else:
                tile_count = outer_count * math.ceil(m / TILE_SIZE) * inner_count
            launch_kernel(
                Launch("axis_product", arguments, result, pass_count=channel_count, element_count=tile_count)
            )
            x = result


def get_padded_shape(shapes: Sequence[Shape]) -> Shape:
    """Return the shape of a batch of several geometries.

    Args:
        shapes: Those of its items, each with as many axes.

    Returns:
        The smallest shape that contains each of them.
    """
    return tuple(map(max, zip(*shapes, strict=True)))


def _pack_axis(
    products: Sequence[SeparableProduct], axis: int, dtype: torch.dtype, device: torch.device
) -> _AxisTables:
    indices: dict[Matrix | int, int] = {}  # an int is the size of an identity
    matrix_indices = [
        [
            indices.setdefault(group[axis] or product.source_shape[axis], len(indices))
            for group in product.matrices
        ]
        for product in products
    ]
    n = max(product.source_shape[axis] for product in products)
    padded_m = TILE_SIZE * math.ceil(max(product.target_shape[axis] for product in products) / TILE_SIZE)
    columns = torch.zeros(len(indices), n, padded_m, dtype=dtype, device="cpu")
    bands = torch.empty(len(indices), padded_m, 2, dtype=torch.int32, device="cpu")
    for key, index in indices.items():
        matrix = _make_plain_matrix(key, dtype)
        row_count, column_count = matrix.rows.shape
        columns[index, :column_count, :row_count] = matrix.columns
        bands[index, :row_count] = matrix.band
        bands[index, row_count:] = bands[index, row_count - 1, 1]  # empty ranges
    return _AxisTables(
        columns.to(device), bands.to(device), torch.tensor(matrix_indices, dtype=torch.int32, device=device)
    )


@lru_cache(maxsize=128)
def _make_plain_matrix(matrix: Matrix | int, dtype: torch.dtype) -> Matrix:
    """Return `matrix` with any even/odd decomposition multiplied out, or the identity of that size."""
    if isinstance(matrix, int):
        values = torch.eye(matrix, device="cpu")
    elif matrix.even_odd_step:
        is_first = matrix.even_odd_step < 0
        size = matrix.rows.shape[int(is_first)]
        side = torch.sign((size - 1) / 2 - torch.arange(size, dtype=dtype, device="cpu"))
        decomposition = torch.diag(matrix.even_odd_sign * side) + torch.diag(torch.ones_like(side)).flip(0)
        values = matrix.rows @ decomposition if is_first else decomposition @ matrix.rows
    else:
        return matrix
    return Matrix.from_values(values, dtype, torch.device("cpu"))


def _pack_gains(products: Sequence[SeparableProduct], shape: Shape) -> Tensor:
    term_count = products[0].gains[0].shape[:2].numel()
    table = torch.zeros(len(products), term_count + 1, sum(shape), dtype=torch.float64, device="cpu")
    table[:, -1] = 1  # a safe divisor in the padding
    for rows, product in zip(table, products, strict=True):
        for axis, size in enumerate(product.source_shape):
            start = sum(shape[:axis])
            rows[:-1, start : start + size] = product.gains[axis].flatten(0, 1)
            rows[-1, start : start + size] = product.eigenvalues[axis]
    return table
