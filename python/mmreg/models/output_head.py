"""Converts a network's output to raw fields (raw μ, then γ), and those to spectral coefficients."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from mmkernels import curl, divergence, lowlevel
from mmreg.config.resolved import DeformationConfig, OutputHeadConfig
from mmreg.config.settings import Output
from mmreg.core.lattice import Lattice, resize
from mmreg.models.spectral import compute_spectral_weights, divide_by_weights


def count_output_channels(dimension: int, output: Output | None) -> int:
    """Return how many channels a network must output for the setting `output`."""
    return dimension + (output == "mu+velocity")


def compute_raw_fields(
    output: Tensor, domain: Lattice, mesh: Lattice, head: OutputHeadConfig, deformation: DeformationConfig
) -> Tensor:
    """Return raw μ and γ on `mesh`, from a network's `output` at any resolution over `domain`.

    The last D channels of `output` are a velocity in voxels of the output's grid.
    """
    raw, lattice = _convert_output(output, domain, head, deformation)
    if not head.smoothing_sigma:
        return resize(raw, mesh.shape)
    return lowlevel.evaluate_series(_smooth_fields(raw, lattice, mesh, head, deformation), mesh.shape)


def compute_coefficients(
    output: Tensor, domain: Lattice, mesh: Lattice, head: OutputHeadConfig, deformation: DeformationConfig
) -> Tensor:
    """Return `project_to_coefficients` of `compute_raw_fields`, without evaluating a series."""
    raw, lattice = _convert_output(output, domain, head, deformation)
    if not head.smoothing_sigma:
        return project_to_coefficients(resize(raw, mesh.shape), mesh, deformation)
    amplitudes = _smooth_fields(raw, lattice, mesh, head, deformation)
    return divide_by_weights(amplitudes, compute_spectral_weights(mesh, deformation, raw.device))


def project_to_coefficients(raw: Tensor, mesh: Lattice, config: DeformationConfig) -> Tensor:
    """Return the `SpectralModel` coefficients nearest to `raw` on `mesh`: exact if that was smoothed."""
    weights = compute_spectral_weights(mesh, config, raw.device)
    return divide_by_weights(_compute_amplitudes(raw, mesh, weights.shape[1:], 0.0), weights)


def _convert_output(
    output: Tensor, domain: Lattice, head: OutputHeadConfig, deformation: DeformationConfig
) -> tuple[Tensor, Lattice]:
    """Return the raw fields at the resolution of `output`, and their lattice."""
    lattice = domain if output.shape[2:] == domain.shape else domain.with_shape(output.shape[2:])
    velocity = lowlevel.limit_velocity(output[:, -len(lattice.shape) :], head.max_velocity)
    mu = divergence(velocity) if head.output == "velocity" else output[:, :1]
    if deformation.scaling == "balanced":  # it maps a raw μ of one sign to 1, with a gradient of zero
        mu = mu - lowlevel.compute_mean(mu)
    return torch.cat([mu, curl(velocity, spacing=lattice.spacing)], 1), lattice


def _smooth_fields(
    raw: Tensor, lattice: Lattice, mesh: Lattice, head: OutputHeadConfig, deformation: DeformationConfig
) -> Tensor:
    """Return the amplitudes of blurred `raw`, of the modes that both its `lattice` and `mesh` have."""
    available = (compute_spectral_weights(x, deformation, raw.device).shape[1:] for x in (lattice, mesh))
    return _compute_amplitudes(raw, lattice, tuple(map(min, *available)), head.smoothing_sigma)


def _compute_amplitudes(raw: Tensor, lattice: Lattice, mode_counts: tuple[int, ...], sigma: float) -> Tensor:
    """Return the amplitudes of the lowest modes but the constant one, after a Gaussian blur of `sigma`."""
    node_weights, mode_gains = _make_quadrature(lattice, mode_counts, sigma, raw.device)
    return lowlevel.evaluate_series_adjoint(raw * node_weights, mode_counts) * mode_gains


@lru_cache(maxsize=16)
def _make_quadrature(
    lattice: Lattice, mode_counts: tuple[int, ...], sigma: float, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the weight of each node and the gain of each mode.

    They are computed on the CPU, because a copy is complete for every CUDA stream when it returns.
    """
    with torch.inference_mode(False):  # training may reuse what a registration has cached
        gains = torch.ones((), dtype=torch.float32, device="cpu")
        for size, mode_count, length in zip(lattice.shape, mode_counts, lattice.lengths, strict=True):
            modes = torch.arange(mode_count, dtype=torch.float32, device="cpu")
            inverse_norms = 1 + (modes % (size - 1) != 0)  # 1 for the constant and Nyquist modes, otherwise 2
            gains = gains[..., None] * (
                inverse_norms * torch.exp(-0.5 * (sigma * (modes * (math.pi / length))) ** 2)
            )
        gains.view(-1)[0] = 0
        return lowlevel.make_mean_weights(lattice.shape, torch.float32, "cpu").to(device), gains.to(device)
