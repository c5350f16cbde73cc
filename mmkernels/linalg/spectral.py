"""The sine and cosine bases of one axis, as matrices and as FFTs, and the parity of each field.

An even field is a sum of cosines and an odd one of sines, with the boundary on the outermost nodes. An inner
field is odd about a boundary one node outside them. Each has as many modes as nodes.
"""

import math
from typing import Literal

import torch
from torch import Tensor

Parity = Literal["even", "odd", "inner"]
Parities = tuple[Parity, ...]  # of one field, along each axis
FFT_GAIN = {"even": 2, "odd": -1, "inner": -1}


def get_field_parities(dimension: int) -> list[Parities]:
    """Return the parities of μ, then of each component of γ, under the free-slip boundary condition."""
    if dimension == 2:
        return [("even", "even"), ("odd", "odd")]
    return [("even",) * 3, ("even", "odd", "odd"), ("odd", "even", "odd"), ("odd", "odd", "even")]


def count_cells(parity: Parity, size: int) -> int:
    """Return the number of cells between the boundaries of an axis of `size` nodes."""
    return size + 1 if parity == "inner" else size - 1


def compute_phase_steps(parity: Parity, size: int) -> Tensor:
    """Return θ of each mode: its phase from one node to the next."""
    return _make_indices(parity, size) * (math.pi / count_cells(parity, size))


def make_trapezoid_weights(size: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Return `(size,)`: 1/2 at both ends, and 1 between them."""
    return 1 - 0.5 * (torch.arange(size, device=device) % (size - 1) == 0).to(dtype)


def make_basis(parity: Parity, size: int, mode_count: int) -> Tensor:
    """Return `(mode_count, size)`: the lowest modes at the nodes. Sines are exactly zero on the boundary."""
    cell_count = count_cells(parity, size)
    # In units of π / cell_count, which are whole numbers.
    phases = torch.outer(_make_indices(parity, mode_count), _make_indices(parity, size)) % (2 * cell_count)
    if parity == "even":
        return torch.cos(phases * (math.pi / cell_count))
    return torch.sin(phases * (math.pi / cell_count)) * (phases % cell_count != 0)


def make_transform_matrix(parity: Parity, size: int) -> Tensor:
    """Return the DCT-I or DST-I. Applied twice, it multiplies by `count_cells` / 2."""
    basis = make_basis(parity, size, size)
    return basis if parity == "inner" else basis * make_trapezoid_weights(size, basis.dtype, "cpu")


def transform_by_fft(parity: Parity, x: Tensor) -> Tensor:
    """Return `FFT_GAIN` times the transform of `make_transform_matrix`, along the last axis."""
    size = x.shape[-1]
    if parity == "even":
        return torch.fft.rfft(torch.cat([x, x[..., 1:-1].flip(-1)], -1)).real
    # Only the sines reach the imaginary part, so zeros can replace the mirror image.
    if parity == "odd":
        result = torch.fft.rfft(torch.nn.functional.pad(x[..., 1:-1], (1, size - 1))).imag
        result[..., :: size - 1].zero_()  # cuFFT can leave rounding errors at frequency 0 and at Nyquist
        return result
    return torch.fft.rfft(torch.nn.functional.pad(x, (1, size + 1))).imag[..., 1:-1]


def _make_indices(parity: Parity, count: int) -> Tensor:
    """Return the indices of the first `count` modes or nodes. Those of an inner field start at 1."""
    return torch.arange(count, dtype=torch.float64, device="cpu") + (parity == "inner")
