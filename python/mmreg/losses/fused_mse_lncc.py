"""Mean squared error minus local normalised cross-correlation, with a gradient in fused kernels."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from mmkernels import lowlevel
from mmreg.config.resolved import LossConfig
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice, map_geometries
from mmreg.core.padding import repeat_constants
from mmreg.losses.base import GradientFunction
from mmreg.losses.moments import chain_through_moments
from mmreg.losses.sampling import MIN_WEIGHT_SUM


class FusedMseLnccLoss:
    """`mse_weight` × the mean squared error − `lncc_weight` × the mean correlation in Gaussian windows."""

    is_fused = True

    def __init__(
        self, pairs: ImagePairs, config: LossConfig, *, mse_weight: float, lncc_weight: float
    ) -> None:
        self.pairs = pairs
        self.sigma = map_geometries(_compute_window_sigma, pairs.lattice, config.window_sigma)
        self.window_grids = map_geometries(
            _compute_window_shape, pairs.lattice, self.sigma, config.window_sigma, config.window_stride
        )

        window_weights = self._sum_windows(pairs.weights)
        weight_sums = torch.stack([_sum_per_pair(pairs.weights), _sum_per_pair(window_weights)], 1)
        inverse_sums = 0.5 / weight_sums.clamp_(min=MIN_WEIGHT_SUM)  # with the mean over the two directions
        self.squared_error_factor = mse_weight * inverse_sums[:, 0]
        factors = repeat_constants(
            (-lncc_weight, config.variance_epsilon, MIN_WEIGHT_SUM), inverse_sums
        ).clone()
        factors[:, 0].mul_(inverse_sums[:, 1])
        self.initial_sums = self._compute_sums(pairs.images.flip(1))
        self.windows = lowlevel.make_windows(self.initial_sums[0], window_weights, factors)

    def compute_initial_value(self) -> Tensor:
        return self._add_terms(*self.initial_sums)

    def compute_value(self, displacement: Tensor) -> Tensor:
        return self._add_terms(*self._compute_sums(self.pairs.warp_onto_each_other(displacement)))

    def make_gradient(self, mesh: Lattice) -> GradientFunction:
        def compute_grad_moments(moments: Tensor) -> Tensor:
            grad = lowlevel.compute_correlation_adjoint(self._sum_windows(moments), self.windows)
            return lowlevel.resample_adjoint(
                grad, self.pairs.lattice.grids, self.sigma, grids=self.window_grids
            )

        return chain_through_moments(
            compute_grad_moments, self.pairs, mesh, self.squared_error_factor[:, None]
        )

    def _sum_windows(self, x: Tensor) -> Tensor:
        return lowlevel.resample(x, self.window_grids, self.sigma, grids=self.pairs.lattice.grids)

    def _compute_sums(self, warped: Tensor) -> tuple[Tensor, Tensor]:
        """Return the moments of each window, and the squared error of each pair."""
        moments, squared_errors = lowlevel.compute_warped_moments(
            warped, self.pairs.images, self.pairs.weights
        )
        return self._sum_windows(moments), _sum_per_pair(squared_errors)

    def _add_terms(self, window_moments: Tensor, squared_error: Tensor) -> Tensor:
        correlation_term = _sum_per_pair(lowlevel.compute_correlation(window_moments, self.windows))
        return correlation_term.addcmul_(self.squared_error_factor, squared_error)


make_mse_lncc_loss = partial(FusedMseLnccLoss, mse_weight=1.0, lncc_weight=0.05)
make_mse_loss = partial(FusedMseLnccLoss, mse_weight=1.0, lncc_weight=0.0)
make_lncc_loss = partial(FusedMseLnccLoss, mse_weight=0.0, lncc_weight=1.0)


def make_ncc_loss(pairs: ImagePairs, config: LossConfig) -> FusedMseLnccLoss:
    """Return global correlation, which is local correlation in an infinite window."""
    return make_lncc_loss(pairs, replace(config, window_sigma=math.inf))


def _compute_window_sigma(lattice: Lattice, sigma_mm: float) -> tuple[float, ...]:
    """Return σ in voxels. An infinite window extends across the slices too."""
    return (math.inf,) * len(lattice.shape) if sigma_mm == math.inf else lattice.to_in_plane_voxels(sigma_mm)


def _compute_window_shape(
    lattice: Lattice, sigma: tuple[float, ...], sigma_mm: float, stride: float
) -> tuple[int, ...]:
    coarse_shape = lattice.with_voxel_size(stride * sigma_mm).shape
    return tuple(m if s else n for n, m, s in zip(lattice.shape, coarse_shape, sigma, strict=True))


def _sum_per_pair(x: Tensor) -> Tensor:
    return x.flatten(1).sum(1)
