"""The Poisson and div-curl systems, each as a transform, a gain on every mode, and an inverse transform."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from mmkernels.linalg import spectral
from mmkernels.linalg.fast_transform import make_fast_transform
from mmkernels.linalg.separable import Matrix, SeparableProduct, Shape
from mmkernels.linalg.spectral import Parities, Parity

# For each boundary condition, the parity of a component of V along the axes other than its own.
TANGENTIAL_PARITY: dict[str, Parity] = {"slide": "even", "dirichlet": "odd"}
MIN_SYMMETRIC_SIZE = 56  # nodes; below this the even/odd decomposition costs more than it saves


@dataclass(frozen=True)
class SpectralSystem:
    """A linear solve. Its gains and eigenvalues are those of `SeparableProduct`, in float64 on the CPU.

    A source is one channel of the input, transformed with given parities. Sources are sorted by channel.
    """

    grid: Shape
    source_channels: list[int]
    source_parities: list[Parities]
    result_parities: list[Parities]
    gains: list[Tensor]  # (results, sources, modes) per axis
    eigenvalues: list[Tensor]  # of −Δ, (modes,) per axis

    @property
    def cell_counts(self) -> Shape:
        return tuple(map(spectral.count_cells, self.result_parities[0], self.grid))


class _Derivative(NamedTuple):
    """One term of ∇μ − curl γ: `sign` times the derivative of `channel` along `axis`, in `component` of V."""

    component: int
    channel: int
    axis: int
    sign: int


def make_poisson_system(grid: Shape, spacing: Sequence[float]) -> SpectralSystem:
    """Return the solve of Δu = f, with u = 0 just outside the grid."""
    inner: Parities = tuple("inner" for _ in grid)
    gains = [torch.ones(1, 1, n, dtype=torch.float64, device="cpu") for n in grid]
    return _append_inverse_laplacian(grid, spacing, [(0, inner)], [inner], gains)


def make_div_curl_system(grid: Shape, spacing: Sequence[float], boundary: str) -> SpectralSystem:
    """Return the solve of ΔV = ∇μ − curl γ, from the channels (μ − 1, γ) to V in voxels.

    A central difference turns cos θi into −sin θ sin θi, and sin θi into sin θ cos θi. So it swaps its axis's
    parity and is otherwise only a gain.
    """
    axes = range(len(grid))
    results: list[Parities] = [
        tuple("odd" if axis == component else TANGENTIAL_PARITY[boundary] for axis in axes)
        for component in axes
    ]
    term_sources = {
        term: (term.channel, _swap_parity(results[term.component], term.axis))
        for term in _list_derivatives(len(grid))
    }
    sources = sorted(set(term_sources.values()))
    difference_gains = [
        torch.sin(spectral.compute_phase_steps("even", n)) / h for n, h in zip(grid, spacing, strict=True)
    ]
    gains = [torch.zeros(len(grid), len(sources), n, dtype=torch.float64, device="cpu") for n in grid]
    for term, source in term_sources.items():
        is_cosine = results[term.component][term.axis] == "odd"
        factor = (-term.sign if is_cosine else term.sign) / spacing[term.component]
        for axis in axes:
            gain = factor * difference_gains[axis] if axis == term.axis else 1
            gains[axis][term.component, sources.index(source)] = gain
    return _append_inverse_laplacian(grid, spacing, sources, results, gains)


def _list_derivatives(dimension: int) -> list[_Derivative]:
    terms = [_Derivative(k, channel=0, axis=k, sign=1) for k in range(dimension)]
    if dimension == 2:
        return [*terms, _Derivative(0, channel=1, axis=1, sign=-1), _Derivative(1, channel=1, axis=0, sign=1)]
    for i, j, k in (0, 1, 2), (1, 2, 0), (2, 0, 1):  # (curl γ)ᵢ = ∂ⱼγₖ − ∂ₖγⱼ
        terms.append(_Derivative(i, channel=1 + k, axis=j, sign=-1))
        terms.append(_Derivative(i, channel=1 + j, axis=k, sign=1))
    return terms


def _swap_parity(parities: Parities, axis: int) -> Parities:
    return (*parities[:axis], "even" if parities[axis] == "odd" else "odd", *parities[axis + 1 :])


def _append_inverse_laplacian(
    grid: Shape,
    spacing: Sequence[float],
    sources: list[tuple[int, Parities]],
    results: list[Parities],
    gains: list[Tensor],
) -> SpectralSystem:
    """Return the system that solves for the right-hand side that `gains` compute from `sources`."""
    eigenvalues = []
    normalized_gains = []
    for parity, n, h, gain in zip(results[0], grid, spacing, gains, strict=True):
        eigenvalues.append((2 * torch.sin(spectral.compute_phase_steps(parity, n) / 2) / h) ** 2)
        normalized_gains.append(gain * (2 / spectral.count_cells(parity, n)))
    eigenvalues[0].clamp_(min=1e-36)  # the constant mode has no gain, and must not become 0 / 0
    normalized_gains[0].neg_()  # the eigenvalues are those of −Δ
    return SpectralSystem(
        grid=grid,
        source_channels=[channel for channel, _ in sources],
        source_parities=[parities for _, parities in sources],
        result_parities=results,
        gains=normalized_gains,
        eigenvalues=eigenvalues,
    )


def make_products(
    system: SpectralSystem,
    is_adjoint: bool,
    dtype: torch.dtype,
    device: torch.device,
    fft_axes: Collection[int] = (),
) -> tuple[SeparableProduct, SeparableProduct]:
    """Return the system, or its transpose, as a product to the modes and a product back to the nodes.

    Each of `fft_axes` gets a `FastTransform` instead of a matrix, and keeps its modes in ascending order.
    """
    grid = system.grid

    def make_transform(fields: list[Parities], to_modes: bool) -> SeparableProduct:
        matrices = tuple(
            tuple(
                None if axis in fft_axes else _make_matrix(parity, grid[axis], to_modes, dtype, device)
                for axis, parity in enumerate(field)
            )
            for field in fields
        )
        transforms = tuple(
            tuple(
                make_fast_transform(parity, grid[axis], dtype) if axis in fft_axes else None
                for axis, parity in enumerate(field)
            )
            for field in fields
        )
        return SeparableProduct(grid, grid, matrices, fast_transforms=transforms if fft_axes else ())

    def upload_in_mode_order(tables: list[Tensor]) -> tuple[Tensor, ...]:
        ordered = [
            table if axis in fft_axes else table[..., _make_mode_order(grid[axis], device)]
            for axis, table in enumerate(tables)
        ]
        return tuple(table.contiguous().to(device, dtype) for table in ordered)

    first = make_transform(system.source_parities, to_modes=True)
    second = make_transform(system.result_parities, to_modes=False)
    if is_adjoint:
        first, second = second.transposed, first.transposed
    gains = upload_in_mode_order([gain.transpose(0, 1) if is_adjoint else gain for gain in system.gains])
    return first, replace(second, gains=gains, eigenvalues=upload_in_mode_order(system.eigenvalues))


def _should_use_symmetry(size: int, device: torch.device) -> bool:
    """Return whether to use the even/odd decomposition, which only the CPU's product implements."""
    return device.type == "cpu" and size >= MIN_SYMMETRIC_SIZE


@lru_cache(maxsize=128)
def _make_mode_order(size: int, device: torch.device) -> Tensor:
    """Modes run from high to low, so that sums take their small terms first and lose less to rounding."""
    order = torch.arange(size - 1, -1, -1, device="cpu")
    return order[(order % 2).argsort(stable=True)] if _should_use_symmetry(size, device) else order


@lru_cache(maxsize=128)
def _make_matrix(
    parity: Parity, size: int, to_modes: bool, dtype: torch.dtype, device: torch.device
) -> Matrix:
    values = spectral.make_transform_matrix(parity, size)
    values = (values if to_modes else values.T)[_make_mode_order(size, device)]  # (modes, nodes)
    if _should_use_symmetry(size, device):
        matrix = Matrix.from_symmetric_rows(values, -1 if parity == "odd" else 1, dtype, device)
    else:
        matrix = Matrix.from_values(values, dtype, device)
    return matrix if to_modes else matrix.transposed
