"""The fused operators that have a reference, and reproducible arguments for each."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import mmkernels
from mmkernels import reference
from mmkernels.ops import convolution

Size = tuple[int, ...]  # (batch, *grid)
Options = dict[str, Any]

LOSS_KERNELS = (
    "compute_warped_moments",
    "make_windows",
    "compute_correlation",
    "compute_moments",
    "compute_correlation_adjoint",
    "compute_moments_adjoint",
)
ITERATION_KERNELS = (
    "apply_monitor",
    "apply_monitor_adjoint",
    "multiply_elements",
    "add_to_first_channel",
    "step_adam",
)
STATISTICS_KERNELS = ("find_quantiles", "correlate_blocks")
# Those of the other losses and of the constraint on μ.
OPTIONAL_KERNELS = (
    "compute_histogram",
    "compute_information_adjoint",
    "compute_histogram_adjoint",
    "compute_channel_error_adjoint",
    "constrain_mu",
    "constrain_mu_adjoint",
)
# Each operator that has a reference, with the options that select each of its kernels.
CASES: list[tuple[str, Options]] = [
    ("solve_poisson", {}),
    ("solve_div_curl", {"boundary": "slide"}),
    ("solve_div_curl", {"boundary": "dirichlet"}),
    ("flow", {"integrator": "rk4"}),
    ("flow", {"integrator": "euler", "inverse": True}),
    ("flow", {"integrator": "graded-rk4"}),
    ("flow", {"integrator": "graded-rk2"}),
    ("moving_mesh", {}),
    ("warp", {"mode": "linear"}),
    ("warp", {"mode": "nearest"}),
    ("blur", {}),
    ("lncc", {}),
    ("count_folds", {}),
    ("make_image_texels", {"slice_axis": None}),
    ("make_image_texels", {"slice_axis": 0}),
    ("match_blocks", {}),
    *((kernel, {}) for kernel in LOSS_KERNELS),
    *((kernel, {}) for kernel in STATISTICS_KERNELS),
    *((kernel, {}) for kernel in OPTIONAL_KERNELS),
    ("convolve_features", {}),
    ("apply_monitor", {}),
    ("apply_monitor_adjoint", {}),
    ("multiply_elements", {}),
    ("add_to_first_channel", {}),
    ("step_adam", {"is_shared": True}),
    ("step_adam", {"is_shared": False}),
]


def make_arguments(operator: str, size: Size, device: torch.device | str) -> tuple[list[Tensor], Options]:
    """Make reproducible arguments for an operator, with a deformation of a few voxels, like a heart's.

    Args:
        operator: A name in `CASES`.
        size: `(batch, *grid)`.
        device: The device of the tensors.

    Returns:
        The positional arguments, which are float32 tensors, and the keyword arguments.
    """
    dimension = len(size) - 1
    spacing = (10.0, 1.5, 1.5)[-dimension:]
    images = [_make_smooth_noise(size, 1, seed) for seed in (0, 1)]
    mu = mmkernels.monitor(0.5 * _make_smooth_noise(size, 1, seed=2))
    gamma = 0.3 * _make_smooth_noise(size, 1 if dimension == 2 else 3, seed=3)
    # Odd multiples of 2⁻¹⁰ move no voxel onto a node or the boundary, where a gradient has two values.
    v = (reference.solve_div_curl(mu, gamma, spacing=spacing).mul(512).floor() + 0.5) / 512
    flow_options = {"steps": 10, "integrator": "rk4"}
    window_options = {"sigma": tuple(6 / h for h in spacing)}
    calls: dict[str, tuple[list[Tensor], Options]] = {
        "solve_poisson": (images[:1], {}),
        "solve_div_curl": ([mu, gamma], {"spacing": spacing}),
        "flow": ([v, mu], flow_options),
        "moving_mesh": ([mu, gamma], {"spacing": spacing, **flow_options}),
        "warp": ([images[0], v], {}),
        "blur": (images[:1], window_options),
        "lncc": (images, window_options),
        "count_folds": ([4 * v], {}),
        "make_image_texels": ([torch.cat(images, 1)], {}),
    }
    if operator in LOSS_KERNELS:
        calls = {name: (tensors, {}) for name, tensors in _make_loss_arguments(size, images).items()}
    if operator in ITERATION_KERNELS:
        calls = {name: (tensors, {}) for name, tensors in _make_iteration_arguments(size).items()}
    if operator in STATISTICS_KERNELS:
        calls = _make_statistics_arguments(size, torch.cat(images, 1))
    if operator in OPTIONAL_KERNELS:
        calls = _make_optional_arguments(size, images)
    if operator == "match_blocks":
        calls = {operator: _make_block_arguments(size)}
    if operator == "convolve_features":
        calls = {operator: _make_convolution_arguments(size)}
    tensors, options = calls[operator]
    return [tensor.to(device) for tensor in tensors], options


def _make_loss_arguments(size: Size, images: list[Tensor]) -> dict[str, list[Tensor]]:
    """Return the tensors of each loss kernel. Some voxels move more than a cell beyond the grid."""
    batch_size, *grid = size
    pairs = torch.cat(images, 1)
    weights = _make_smooth_noise(size, 1, seed=5).sigmoid()
    displacement = 2 * _make_smooth_noise(size, 2 * len(grid), seed=6)
    factors = torch.linspace(0.5, 1.5, batch_size * (len(grid) + 1)).view(batch_size, -1)
    moment_arguments = [pairs, reference.make_image_texels(pairs, None), weights, displacement, factors]

    sigma = 2.0
    window_moments = reference.blur(reference.compute_moments(*moment_arguments), sigma)
    inverse_weight = 1 / reference.blur(weights, sigma)
    target_mean = reference.blur(weights * pairs, sigma) * inverse_weight
    coefficient = _make_smooth_noise(size, 2, seed=7)
    epsilon = torch.tensor(0.1)  # far above the rounding error of a variance in float32
    windows = torch.stack(torch.broadcast_tensors(inverse_weight, target_mean, coefficient, epsilon), 2)
    return {
        "compute_moments": moment_arguments,
        "compute_warped_moments": [_make_smooth_noise(size, 2, seed=9), pairs, weights],
        "make_windows": [
            window_moments,
            1 / inverse_weight,
            torch.tensor([-0.3, 0.1, 0.01]).repeat(batch_size, 1),
        ],
        "compute_correlation": [window_moments, windows],
        "compute_correlation_adjoint": [window_moments, windows],
        "compute_moments_adjoint": [*moment_arguments, _make_smooth_noise(size, 6, seed=8)],
    }


def _make_block_arguments(size: Size) -> tuple[list[Tensor], Options]:
    """Return the arguments of `match_blocks`. The grids differ, and some samples fall outside or on a NaN."""
    batch_size, *grid = size
    generator = torch.Generator().manual_seed(12)
    moving = torch.rand(batch_size, 1, *(n + 2 for n in grid), generator=generator)
    fixed = F.pad(moving, [-1, -1] * len(grid)).square()
    fixed.view(-1)[::101] = torch.nan
    matrices = torch.eye(len(grid), len(grid) + 1).repeat(batch_size, 1, 1)
    matrices += torch.rand(matrices.shape, generator=generator) / max(grid)
    matrices[:, :, -1] += 0.7
    matrices[:, -1, -1] += 1
    return [fixed, moving, matrices], {"block_size": 4, "block_counts": [(n + 2) // 3 for n in grid]}


def _make_iteration_arguments(size: Size) -> dict[str, list[Tensor]]:
    """Return the tensors of the monitor function's and the optimiser's kernels."""
    raw, grad, first_moment = (2 * _make_smooth_noise(size, 2 * len(size) - 4, seed) for seed in (9, 10, 11))
    bounds = torch.tensor([0.02, 4.0]).repeat(len(raw), 1)
    hyperparameters = torch.tensor([3.0, 0.85, 0.99, 1e-20]).repeat(len(raw), 1)
    return {
        "apply_monitor": [raw, bounds],
        "apply_monitor_adjoint": [grad, *reference.apply_monitor(raw, bounds)],
        "multiply_elements": [raw, grad],
        "add_to_first_channel": [raw, grad[:, 1:2]],
        "step_adam": [raw, grad, first_moment, first_moment.flatten(1).square(), hyperparameters],
    }


def _make_statistics_arguments(size: Size, pairs: Tensor) -> dict[str, tuple[list[Tensor], Options]]:
    """Return the call of each statistics kernel. The sorted values have ties, and a spike at 0."""
    values = pairs.clamp(min=0).mul(64).round().flatten(2).sort().values
    numerators = torch.arange(11.0).repeat(len(pairs), 1)
    spike_options = {"denominator": 10, "min_spike_numerator": 1, "min_spike_ratio": 5}
    warped, weights = _make_smooth_noise(size, 2, seed=12).sigmoid().chunk(2, 1)
    return {
        "find_quantiles": ([values, numerators], spike_options),
        "correlate_blocks": ([pairs, warped, weights], {"slice_axis": 0, "bin_size": 2, "block_size": 4}),
    }


def _make_optional_arguments(size: Size, images: list[Tensor]) -> dict[str, tuple[list[Tensor], Options]]:
    """Return the arguments of each of `OPTIONAL_KERNELS`."""
    pairs, _, weights, displacement, factors = _make_loss_arguments(size, images)["compute_moments"]

    def make_sample_arguments(channels: Tensor) -> list[Tensor]:
        return [channels, reference.make_image_texels(channels, None), weights, displacement, factors[:, 1:]]

    sample_arguments = make_sample_arguments((0.5 + 0.4 * pairs).clamp(0, 1))
    histogram = _make_smooth_noise((size[0], 7, 7), 2, seed=12).exp()
    fields, grad = (_make_smooth_noise(size, 2 * len(size) - 4, seed).tanh() for seed in (13, 14))
    constraint = torch.cat([weights, weights / weights[0].sum()], 1)
    return {
        "compute_histogram": (sample_arguments, {"bin_count": 7}),
        "compute_information_adjoint": ([histogram, factors[:, :2]], {}),
        "compute_histogram_adjoint": ([*sample_arguments, histogram], {}),
        "compute_channel_error_adjoint": (make_sample_arguments(_make_smooth_noise(size, 6, seed=15)), {}),
        "constrain_mu": ([fields / 2, constraint], {}),
        "constrain_mu_adjoint": ([grad, fields / 2, constraint], {}),
    }


def _make_convolution_arguments(size: Size) -> tuple[list[Tensor], Options]:
    """Return a decoder's layer on the last two axes of `size`, whose channels end within a block."""
    generator = torch.Generator().manual_seed(13)
    x = torch.randn(size[0], *size[-2:], 5, generator=generator)
    weight = torch.randn(35, 8, 3, 3, generator=generator)
    filters = convolution.pack_filters(weight, torch.randn(35, generator=generator), 0.2)
    return [x, filters, -x[:, ::2, ::2, :3]], {"out_channel_count": 35, "stride": 1}


def format_size(size: Size) -> str:
    """Format `(2, 64, 48)` as `2 of 64×48`."""
    return f"{size[0]} of {'×'.join(map(str, size[1:]))}"


def _make_smooth_noise(size: Size, channel_count: int, seed: int) -> Tensor:
    """Return noise of about unit magnitude, with detail down to 8 voxels."""
    batch_size, *grid = size
    coarse_grid = [max(3, n // 8) for n in grid]
    noise = torch.randn(
        batch_size, channel_count, *coarse_grid, generator=torch.Generator().manual_seed(seed)
    )
    return F.interpolate(noise, grid, mode="bilinear" if len(grid) == 2 else "trilinear", align_corners=True)
