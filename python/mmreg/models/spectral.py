"""The direct method's model: weighted cosine and sine coefficients of raw μ and of γ."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from mmkernels import lowlevel
from mmreg.config.resolved import DeformationConfig
from mmreg.core.lattice import Lattice, map_geometries
from mmreg.core.padding import make_item_tensor, pad_to_shape, repeat_constants
from mmreg.models.activation import activate_fields
from mmreg.models.base import Pullback, compute_fields_by_autograd

PEAK_SQUARED_WAVE_NUMBER = 0.5  # (ℓk)² of the largest spectral weight
_HOST = torch.device("cpu")


@lru_cache(maxsize=256)
def compute_spectral_weights(
    mesh: Lattice, config: DeformationConfig, device: torch.device, exponent_offset: float = 0.0
) -> Tensor:
    """Return `(C, *modes)`: the weight of each coefficient that `config.wavelength` and `mesh` allow.

    It is ℓ|k| (1 + ℓ²|k|²)^−1.5 for wave number k and ℓ = `config.smoothness`, times a factor that makes the
    fields' variance independent of the domain's size. These weights are the only regulariser.
    `exponent_offset` is added to the exponent −1.5, and leaves the weight at the peak unchanged.
    """
    squared_wave_numbers = torch.zeros((), device="cpu")  # (ℓk)²
    density = torch.ones((), device="cpu")
    for size, length in zip(mesh.shape, mesh.lengths, strict=True):
        modes = torch.arange(min(int(2 * length / config.wavelength + 1e-6) + 1, size), device="cpu")
        squared_wave_numbers = (
            squared_wave_numbers[..., None] + (modes * (math.pi * config.smoothness / length)) ** 2
        )
        density = density[..., None] * ((1 + (modes > 0)) * (config.smoothness / length)).sqrt()
    mu_weights = squared_wave_numbers.sqrt() * (1 + squared_wave_numbers) ** -1.5 * density
    mu_weights *= ((1 + squared_wave_numbers) / (1 + PEAK_SQUARED_WAVE_NUMBER)) ** exponent_offset
    gamma_factors = [
        config.rotation_weight * (1 if mesh.slice_axis in (None, axis) else config.thick_slices.tilt_weight)
        for axis in range(2 * len(mesh.shape) - 3)
    ]
    return torch.stack([mu_weights, *(x * mu_weights for x in gamma_factors)]).to(device, torch.float32)


def divide_by_weights(amplitudes: Tensor, weights: Tensor) -> Tensor:
    """Return the coefficients of `amplitudes`, which may have fewer modes than the spectral `weights`."""
    weights = pad_to_shape(weights, amplitudes.shape[2:])
    return torch.where(weights > 0, amplitudes / weights, 0)


def make_identity_coefficients(images: Tensor) -> Tensor:
    """Return the coefficients of the identity for a batch of pairs, `(B, 2, *grid)`."""
    dimension = images.ndim - 2
    return images.new_zeros(len(images), 2 * dimension - 2, *[1] * dimension)


class SpectralModel:
    """A `Model` that starts from `coefficients` of any mesh, padded or truncated to the modes of `mesh`.

    A positive `exponent_offset` gives short wavelengths more weight, so that the optimiser changes them
    faster. The parameters are scaled to compensate, so the initial fields do not depend on it.
    """

    is_preconditioned = True

    def __init__(
        self, mesh: Lattice, config: DeformationConfig, coefficients: Tensor, exponent_offset: float = 0.0
    ) -> None:
        self.mesh = mesh
        self.config = config
        self.is_fused = config.has_fused_monitor
        weights = map_geometries(compute_spectral_weights, mesh, config, _HOST, exponent_offset)
        self._mode_counts = map_geometries(lambda x: tuple(x.shape[1:]), weights)
        self.weights = make_item_tensor(weights, coefficients)
        self._weight_ratios: Tensor | float = 1.0
        if exponent_offset:
            standard_weights = map_geometries(compute_spectral_weights, mesh, config, _HOST, 0.0)
            self._weight_ratios = (
                self.weights / make_item_tensor(standard_weights, coefficients)
            ).nan_to_num_(1)
        parameters = pad_to_shape(coefficients, self.weights.shape[2:]) / self._weight_ratios
        self.parameters = torch.where(self.weights > 0, parameters, 0).contiguous()
        self._bounds = repeat_constants(config.bounds, coefficients)

    @staticmethod
    def from_amplitudes(mesh: Lattice, config: DeformationConfig, amplitudes: Tensor) -> "SpectralModel":
        """Start from coefficients that include their weights, and so mean the same under any `config`."""
        model = SpectralModel(mesh, config, amplitudes)
        model.parameters = divide_by_weights(model.parameters, model.weights)
        return model

    def compute_coefficients(self) -> Tensor:
        """Return the coefficients that give the current fields without an `exponent_offset`."""
        return self.parameters * self._weight_ratios

    def compute_fields(self) -> tuple[Tensor, Pullback]:
        if not self.is_fused:
            return compute_fields_by_autograd(self._evaluate_fields, self.parameters)
        grids = self.mesh.grids
        amplitudes = lowlevel.multiply_elements(self.parameters, self.weights)
        raw = lowlevel.evaluate_series(amplitudes, grids, grids=self._mode_counts)
        fields, derivative = lowlevel.apply_monitor(raw, self._bounds, grids=grids)

        def pull_back(grad_fields: Tensor) -> Tensor:
            grad_raw = lowlevel.apply_monitor_adjoint(grad_fields, fields, derivative, grids=grids)
            grad = lowlevel.evaluate_series_adjoint(grad_raw, self._mode_counts, grids=grids)
            return lowlevel.multiply_elements(grad, self.weights)

        return fields, pull_back

    def _evaluate_fields(self, parameters: Tensor) -> Tensor:
        amplitudes = parameters * self.weights.clone()  # autograd cannot save a tensor from inference mode
        return activate_fields(lowlevel.evaluate_series(amplitudes, self.mesh.shape), self.config)
