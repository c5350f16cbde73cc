"""The tables with which the CPU applies a DCT-I or DST-I by FFT, in `csrc/cpu/fast_transform.h`."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from mmkernels.linalg import spectral

# Costs are in multiply-adds of a matrix product, for each value of a line. They are fitted to the timings of
# bench/test_fft_threshold.py.
_LINE_COST = 15  # loading, mirroring, separating the modes and storing
_CHIRP_COST = 12  # the elementwise steps of Bluestein's algorithm
_UNROLLED_STAGE_COSTS = {2: 4, 3: 5, 4: 6, 5: 8, 7: 11}  # by radix


@dataclass(frozen=True, eq=False)
class FastTransform:
    """The transform of `spectral.make_transform_matrix`. The C++ struct of this name describes the fields."""

    radices: Tensor
    output_indices: Tensor
    roots: Tensor
    half_roots: Tensor
    chirp: Tensor | None
    chirp_spectrum: Tensor | None
    fft_length: int
    cell_count: int
    is_cosine: bool
    is_transposed: bool = False

    @cached_property
    def transposed(self) -> "FastTransform":
        return replace(self, is_transposed=not self.is_transposed)


@lru_cache(maxsize=128)
def make_fast_transform(parity: spectral.Parity, size: int, dtype: torch.dtype) -> FastTransform:
    """Return the transform of an axis of `size` nodes, with its tables on the CPU."""
    cell_count = spectral.count_cells(parity, size)
    length = _choose_fft_length(cell_count)
    radices = _list_radices(length)
    indices = torch.arange(length, device="cpu")
    chirp = None
    chirp_spectrum = None
    if length != cell_count:
        chirp = _compute_roots(indices[:cell_count].square(), 2 * cell_count)
        padding = chirp.new_zeros(length - 2 * cell_count + 1)
        chirp_spectrum = torch.fft.fft(torch.cat([chirp, padding, chirp[1:].flip(0)]).conj(), norm="forward")
    complex_dtype = dtype.to_complex()
    return FastTransform(
        radices=torch.tensor(radices, dtype=torch.int32, device="cpu"),
        output_indices=indices.view(radices).permute(*reversed(range(len(radices)))).flatten().int(),
        roots=_compute_roots(indices, length).to(complex_dtype),
        half_roots=_compute_roots(indices[: cell_count // 2 + 1], 2 * cell_count).to(complex_dtype),
        chirp=None if chirp is None else chirp.to(complex_dtype),
        chirp_spectrum=None if chirp_spectrum is None else chirp_spectrum.to(complex_dtype),
        fft_length=length,
        cell_count=cell_count,
        is_cosine=parity == "even",
    )


def estimate_transform_cost(cell_count: int) -> float:
    """Return the time of a transform for each node, in multiply-adds of a matrix product."""
    return _LINE_COST + _estimate_dft_cost(cell_count, _choose_fft_length(cell_count))


def _choose_fft_length(cell_count: int) -> int:
    """Return `cell_count`, or the length of Bluestein's convolution if a large prime makes that faster."""
    min_length = 2 * cell_count - 1
    padded_lengths = [odd << ((min_length - 1) // odd).bit_length() for odd in (1, 3, 5, 7, 9, 15)]
    return min([cell_count, *padded_lengths], key=lambda length: _estimate_dft_cost(cell_count, length))


def _estimate_dft_cost(cell_count: int, length: int) -> float:
    fft_cost = sum(_UNROLLED_STAGE_COSTS.get(radix, 10 + 1.3 * radix) for radix in _list_radices(length))
    return fft_cost if length == cell_count else (2 * fft_cost + _CHIRP_COST) * length / cell_count


def _list_radices(length: int) -> list[int]:
    """Return the factors of `length`: each 4, then the remaining primes in ascending order."""
    radices = []
    for radix in 4, 2, *range(3, math.isqrt(length) + 1, 2):
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices if length == 1 else [*radices, length]


def _compute_roots(exponents: Tensor, order: int) -> Tensor:
    """Return exp(−2πi `exponents` / `order`) in complex128, for integer `exponents`."""
    return torch.exp((exponents % order).double() * (-2j * math.pi / order))
