"""Solves a spectral system by `torch.fft`, which on a GPU is faster than matrix products along long axes."""

import math
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from mmkernels.linalg import spectral
from mmkernels.linalg.spectral import Parities
from mmkernels.linalg.spectral_systems import SpectralSystem


class _Term(NamedTuple):
    """The contribution of one input channel to one output channel."""

    channel: int
    gains: list[Tensor]  # one per axis, which broadcast against each other

    def scale_modes(self, modes: list[Tensor]) -> Tensor:
        scaled = self.gains[0] * modes[self.channel]
        for gain in self.gains[1:]:
            scaled.mul_(gain)
        return scaled


class FftSolver:
    """A system, or its transpose, as a function that reads `x` and writes `out`."""

    def __init__(
        self, system: SpectralSystem, is_adjoint: bool, dtype: torch.dtype, device: torch.device
    ) -> None:
        def upload_along_axes(tables: list[Tensor]) -> list[Tensor]:
            """Return one vector per axis on the device, each shaped to broadcast along its axis."""
            return [
                table.to(device, dtype).view(-1, *[1] * (len(tables) - 1 - axis))
                for axis, table in enumerate(tables)
            ]

        self.input_parities = system.result_parities if is_adjoint else system.source_parities
        self.output_parities = system.source_parities if is_adjoint else system.result_parities
        gains = [gain.transpose(0, 1) if is_adjoint else gain for gain in system.gains]
        fft_gains = [
            [_get_fft_gain(source) * _get_fft_gain(target) for source in self.input_parities]
            for target in self.output_parities
        ]
        gains[0] = gains[0] / gains[0].new_tensor(fft_gains)[..., None]
        self.terms: list[list[_Term]] = [[] for _ in self.output_parities]
        for output_channel, input_channel in gains[0].any(-1).nonzero().tolist():
            term_gains = upload_along_axes([gain[output_channel, input_channel] for gain in gains])
            self.terms[output_channel].append(_Term(input_channel, term_gains))
        self.eigenvalues = upload_along_axes(system.eigenvalues)
        # A transform T is a symmetric matrix times the trapezoid weights W, so its transpose is W T / W.
        self.weights = []
        if is_adjoint and "inner" not in system.result_parities[0]:
            self.weights = upload_along_axes(
                [spectral.make_trapezoid_weights(n, dtype, "cpu") for n in system.grid]
            )

    def __call__(self, x: Tensor, out: Tensor) -> None:
        grid = x.shape[2:]
        inputs = x.view(-1, len(self.input_parities), *grid)
        outputs = out.view(-1, len(self.output_parities), *grid)
        eigenvalues = reduce(torch.add, self.eigenvalues)
        weights = reduce(torch.mul, self.weights) if self.weights else None
        inputs = inputs if weights is None else inputs / weights
        modes = [_transform_grid(parities, inputs[:, c]) for c, parities in enumerate(self.input_parities)]
        for c, parities in enumerate(self.output_parities):
            right_hand_side = reduce(Tensor.add_, (term.scale_modes(modes) for term in self.terms[c]))
            outputs[:, c] = _transform_grid(parities, right_hand_side.div_(eigenvalues))
        if weights is not None:
            out *= weights


def _get_fft_gain(parities: Parities) -> int:
    return math.prod(spectral.FFT_GAIN[parity] for parity in parities)


def _transform_grid(parities: Parities, x: Tensor) -> Tensor:
    """Transform `(B, *grid)` along each axis. A pass reads the last axis and writes it as the first."""
    for parity in reversed(parities):
        x = spectral.transform_by_fft(parity, x).movedim(-1, 1).contiguous()
    return x
