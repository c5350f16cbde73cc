"""Separable products in float32, on tensor cores: one pass for each axis.

A pass multiplies along the last axis and writes its result as the first. So both operands are contiguous
along the sum, one kernel serves every axis, and after all passes the axes are back in their order.
"""

import math
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from mmkernels.linalg.separable import Matrix, SeparableProduct


class Tile(NamedTuple):
    rows: int
    columns: int  # results along the axis
    depth: int  # terms in one step of the sum


NARROW_TILE = Tile(64, 16, 16)
WIDE_TILE = Tile(64, 64, 16)
MAX_NARROW_LENGTH = 48  # results along the axis
OPTIONS = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True}


class Variant(NamedTuple):
    """All that a compiled kernel depends on, besides the precision of its products."""

    tile: Tile
    term_count: int  # sources summed into each plane on load, or 0 without gains
    alignment: int  # 4 if that divides the sizes, which allows 16-byte loads and stores, and otherwise 1


ChoosePrecision = Callable[[Variant], str]  # returns an `input_precision` of `tl.dot`


@triton.jit(do_not_specialize=["row_count", "n", "m", "group_count", "slice_count", "source_count"])
def multiply_axis(
    x: tl.tensor,  # (planes, row_count, n); with gains, `source_count` planes per `group_count` of `out`
    out: tl.tensor,  # (planes, m, row_count)
    matrices: tl.tensor,  # (group_count, m, n), padded to whole tiles
    bands: tl.tensor,  # (group_count, tiles along m, 2): the range of steps in which the matrix is not zero
    term_sources: tl.tensor,  # (group_count, TERM_COUNT): the source of each term
    row_gains: tl.tensor,  # (group_count × TERM_COUNT + 1, row_count), padded; the eigenvalues come last
    axis_gains: tl.tensor,  # (group_count × TERM_COUNT + 1, n), likewise
    row_count: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    group_count: tl.tensor,
    slice_count: tl.tensor,  # consecutive planes that belong to one channel
    source_count: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TERM_COUNT: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program owns a tile of ROWS × COLUMNS in one plane of `out`."""
    # These two lines change no value, but show the compiler the factor.
    row_count = row_count // ALIGNMENT * ALIGNMENT
    n = n // ALIGNMENT * ALIGNMENT
    column_tile_count = (m + COLUMNS - 1) // COLUMNS
    row_tile_count = (row_count + ROWS - 1) // ROWS
    step_count = (n + DEPTH - 1) // DEPTH
    program = tl.program_id(0)
    plane = program // (column_tile_count * row_tile_count)
    group = plane // slice_count % group_count
    matrix_tile = group * column_tile_count + program % column_tile_count
    r = program // column_tile_count % row_tile_count * ROWS + tl.arange(0, ROWS)
    j = tl.arange(0, COLUMNS)

    plane_size = row_count.to(tl.int64) * n
    plane_offset = plane // group_count * plane_size * source_count if TERM_COUNT else plane * plane_size
    x += plane_offset + r.to(tl.int64)[:, None] * n
    matrices += (matrix_tile.to(tl.int64) * COLUMNS + j)[None, :] * (step_count * DEPTH)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for step in range(tl.load(bands + 2 * matrix_tile), tl.load(bands + 2 * matrix_tile + 1)):
        k = step * DEPTH + tl.arange(0, DEPTH)
        mask = (r < row_count)[:, None] & (k < n)[None, :]
        if TERM_COUNT:
            values = tl.full((ROWS, DEPTH), 0, tl.float32)
            for t in tl.static_range(TERM_COUNT):
                term = group * TERM_COUNT + t
                source = tl.load(x + tl.load(term_sources + term) * plane_size + k[None, :], mask, 0)
                row_gain = tl.load(row_gains + term * (row_tile_count * ROWS) + r)
                scaled = source * row_gain[:, None]
                values += scaled * tl.load(axis_gains + term * (step_count * DEPTH) + k)[None, :]
            row_eigenvalue = tl.load(row_gains + group_count * TERM_COUNT * (row_tile_count * ROWS) + r)
            values /= (
                row_eigenvalue[:, None]
                + tl.load(axis_gains + group_count * TERM_COUNT * (step_count * DEPTH) + k)[None, :]
            )
        else:
            values = tl.load(x + k[None, :], mask, 0)
        total = tl.dot(values, tl.load(matrices + k[:, None]), total, input_precision=PRECISION)

    j += program % column_tile_count * COLUMNS
    out += (plane.to(tl.int64) * m + j)[None, :] * row_count + r[:, None]
    tl.store(out, total, (r < row_count)[:, None] & (j < m)[None, :])


class MatrixPass:
    """One axis of a product. The pass of the last axis comes first, and also applies the gains."""

    def __init__(
        self,
        product: SeparableProduct,
        axis: int,
        slice_count: int,
        row_count: int,
        device: torch.device,
        choose_precision: ChoosePrecision,
    ) -> None:
        n = product.source_shape[axis]
        m = product.target_shape[axis]
        tile = NARROW_TILE if m <= MAX_NARROW_LENGTH else WIDE_TILE
        has_gains = bool(product.gains) and axis == len(product.source_shape) - 1
        gain_tables = _make_gain_tables(product, tile) if has_gains else ()
        term_count = gain_tables[0].shape[1] if gain_tables else 0
        source_count = product.gains[0].shape[1] if gain_tables else 0
        alignment = 1 if row_count % 4 or n % 4 else 4
        self.variant = Variant(tile, term_count, alignment)
        self.channel_size = slice_count * row_count * m
        self.programs_per_channel = (
            slice_count * math.ceil(row_count / tile.rows) * math.ceil(m / tile.columns)
        )
        self.arguments = (  # those of `multiply_axis` after `out`; a compiled kernel takes no keywords
            *_make_matrix_tables(tuple(group[axis] for group in product.matrices), tile),
            *([table.to(device) for table in gain_tables] if gain_tables else [None] * 3),
            *(row_count, n, m, product.group_count, slice_count, source_count),
            *(*tile, term_count, alignment, choose_precision(self.variant)),
        )
        self.compiled_kernel: Any = None

    def __call__(self, x: Tensor, out: Tensor, channel_count: int) -> None:
        # The JIT specialises on each call, which takes longer than the kernel. Here it need do so only once.
        grid = channel_count * self.programs_per_channel, 1, 1
        if self.compiled_kernel is None:
            self.compiled_kernel = multiply_axis[grid](x, out, *self.arguments, **OPTIONS)
        else:
            self.compiled_kernel[grid](x, out, *self.arguments)


class TransposePass(NamedTuple):
    """The pass of an axis that has no matrix."""

    row_count: int
    n: int
    channel_size: int

    def __call__(self, x: Tensor, out: Tensor, channel_count: int) -> None:
        out.view(-1, self.n, self.row_count).copy_(x.view(-1, self.row_count, self.n).mT)


Pass = MatrixPass | TransposePass


def make_passes(
    product: SeparableProduct, device: torch.device, choose_precision: ChoosePrecision
) -> list[Pass]:
    """Upload a product's tables. If a volume's first axis has no matrix, its slices are separate planes."""
    dimension = len(product.source_shape)
    first_axis = 1 if dimension == 3 and product.matrices[0][0] is None else 0
    assert not product.gains or (first_axis == 0 and product.matrices[0][-1])
    slice_count = math.prod(product.source_shape[:first_axis])
    passes: list[Pass] = []
    for axis in reversed(range(first_axis, dimension)):
        row_count = math.prod((*product.source_shape[first_axis:axis], *product.target_shape[axis + 1 :]))
        if product.matrices[0][axis] is None:
            n = product.source_shape[axis]
            passes.append(TransposePass(row_count, n, slice_count * row_count * n))
        else:
            passes.append(MatrixPass(product, axis, slice_count, row_count, device, choose_precision))
    return passes


def run_passes(passes: list[Pass], x: Tensor, out: Tensor) -> None:
    channel_count = out.shape[0] * out.shape[1]
    if x.data_ptr() % 16:  # a view into a larger tensor; the kernels are compiled for aligned addresses
        x = x.clone()
    for axis_pass in passes:
        result = out if axis_pass is passes[-1] else x.new_empty(channel_count * axis_pass.channel_size)
        axis_pass(x, result, channel_count)
        x = result


@lru_cache(maxsize=128)
def _make_matrix_tables(group_matrices: tuple[Matrix, ...], tile: Tile) -> tuple[Tensor, Tensor]:
    """Return `matrices` and `bands`. They are computed on the host, so every stream can read them at once."""
    assert not any(matrix.even_odd_step for matrix in group_matrices)
    rows = torch.stack([matrix.rows for matrix in group_matrices])
    row_bands = torch.stack([matrix.band for matrix in group_matrices]).cpu()
    _, m, n = rows.shape
    first_rows = torch.arange(0, m, tile.columns, device="cpu")
    last_rows = (first_rows + tile.columns).clamp(max=m) - 1
    begin = row_bands[:, first_rows, 0]
    end = row_bands[:, last_rows, 1]
    bands = torch.stack([begin, end + tile.depth - 1], -1) // tile.depth
    matrices = pad(rows.cpu(), (0, -n % tile.depth, 0, -m % tile.columns))
    return matrices.to(rows.device), bands.to(rows.device)


def _make_gain_tables(product: SeparableProduct, tile: Tile) -> tuple[Tensor, Tensor, Tensor]:
    """Return `term_sources`, `row_gains` and `axis_gains`. Groups with fewer terms are padded with zeros."""
    gains = [gain.cpu() for gain in product.gains]
    eigenvalues = [eigenvalue.cpu() for eigenvalue in product.eigenvalues]
    is_used = reduce(torch.logical_and, (gain.any(-1) for gain in gains))  # (group_count, source_count)
    term_count = max(int(is_used.sum(1).max()), 1)
    term_sources = is_used.int().argsort(dim=1, descending=True, stable=True)[:, :term_count]
    *leading_gains, axis_gains = (
        gain.take_along_dim(term_sources[..., None], 1).flatten(0, 1) for gain in gains
    )
    # A row runs over every axis but the last: their gains multiply, and their eigenvalues add.
    row_gains = reduce(lambda a, b: (a[:, :, None] * b[:, None]).flatten(1), leading_gains)
    row_eigenvalues = reduce(lambda a, b: (a[:, None] + b).flatten(), eigenvalues[:-1])
    return (
        term_sources.int().contiguous(),
        _append_eigenvalues(row_gains, row_eigenvalues, tile.rows),
        _append_eigenvalues(axis_gains, eigenvalues[-1], tile.depth),
    )


def _append_eigenvalues(gains: Tensor, eigenvalues: Tensor, tile_size: int) -> Tensor:
    """Return both in one table, padded to a multiple of `tile_size` with ones, which are safe divisors."""
    return pad(torch.cat([gains, eigenvalues[None]]), (0, -len(eigenvalues) % tile_size), value=1)
