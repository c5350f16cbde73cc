"""A prior for a thick short-axis stack: in systole, the base of the heart descends toward the apex.

The images alone hide that motion, since a ventricle that moves toward its apex looks like one that narrows
less. The heart is located where bright blood is displaced between the two images. Every decision is a
continuous function of the images, so rounding errors cannot switch the prior on or off.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import starmap

import torch
from torch import Tensor

from mmkernels.lowlevel import multiply_elements, resample
from mmreg.config.resolved import LossConfig
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice, map_geometries
from mmreg.core.padding import make_item_tensor
from mmreg.losses.base import GradientFunction, Loss, LossFactory
from mmreg.losses.sampling import MIN_WEIGHT_SUM
from mmreg.losses.weighted_sum import add_gradients

# Lengths are millimetres at a human's scale.
VOXEL_SIZE = 7.0  # of the copy on which the heart is located
POOL_SIGMA = 11.5  # of the blur that merges the displaced blood into one peak
REGION_SIGMA = 30.0  # of the blur that extends that peak over both ventricles
REGION_GAIN = 4.0  # the region is 1 where the blurred peak exceeds 1 / REGION_GAIN of its maximum
DESCENT = 8.0  # where the prior has its minimum; without one, it overshoots and folds
SLOPE = 1.1e-3  # of the loss at the identity in the basal slice, for each millimetre of the solver's lattice
OUTSIDE_WEIGHT = 0.1  # of the images' term outside the region
PROFILE_EXPONENT = 2  # of the slope's decay from the basal end of the stack to the apical one

# Each is (value at which the prior is off, value from which it has full strength).
PEAK_RAMP = 0.025, 0.05  # the intensity difference at the peak
OPPOSITE_PEAK_RAMP = 0.5, 0.38  # relative to the peak; a translation gives equal peaks of both signs
AREA_RAMP = 5000.0, 3500.0  # in mm², above half the peak
MIN_LENGTH_RAMP = 25.0, 40.0  # of the difference across the slices
MAX_LENGTH_RAMP = 140.0, 110.0
TAPER_RAMP = 0.02, 0.05  # the offset of the blood's centroid toward the base, in half lengths of the stack
EPSILON = 1e-12


@dataclass(frozen=True, eq=False)
class DescentPrior:
    """A term of the loss that is quadratic in the displacement across the slices, in both directions.

    Attributes:
        slopes: `(B, 1, *lattice.shape)`: the term's derivative by the forward displacement at the identity,
            times the number of voxels. It is 0 for a pair that shows no contracting heart.
        weights: Likewise: the factor on each voxel's weight, which is 1 at the heart and for such a pair.
        strength: `(B,)` in [0, 1]: how clearly each pair shows a contracting heart.
        lattice: A coarse lattice over the images.
    """

    slopes: Tensor
    weights: Tensor
    strength: Tensor
    lattice: Lattice

    def add_to_loss(self, make_loss: LossFactory) -> LossFactory:
        """Return a factory of the losses of `make_loss` plus this term."""

        def make_loss_with_prior(pairs: ImagePairs, config: LossConfig) -> Loss:
            # Interpolating the difference from 1 leaves the weights of other pairs exactly unchanged.
            factors = 1 + resample(self.weights - 1, pairs.lattice.grids, grids=self.lattice.grids)
            loss = make_loss(replace(pairs, weights=pairs.weights * factors), config)
            return _LossWithPrior(loss, self, pairs.lattice, loss.is_fused)

        return make_loss_with_prior

    def compute_derivatives(self, mesh: Lattice) -> tuple[Tensor, Tensor]:
        """Return the gradient at the identity and the curvature, `(B, 6, *mesh.shape)` in its voxels."""
        axis = self.lattice.slice_axis
        assert axis is not None
        factors = map_geometries(lambda x: _make_scalar(x.spacing[axis] / math.prod(x.shape)), mesh)
        slopes = resample(self.slopes, mesh.grids, grids=self.lattice.grids)[:, 0]
        gradient = slopes.new_zeros(len(slopes), 6, *mesh.shape)
        gradient[:, axis] = slopes * make_item_tensor(factors, slopes)
        gradient[:, 3 + axis] = -gradient[:, axis]
        inverse_descents = map_geometries(
            lambda x: _make_scalar(x.with_physical_spacing().spacing[axis] / DESCENT)[None], mesh
        )
        return gradient, gradient.abs() * make_item_tensor(inverse_descents, slopes)


@dataclass(eq=False)
class _LossWithPrior:
    loss: Loss
    prior: DescentPrior
    lattice: Lattice
    is_fused: bool

    def compute_initial_value(self) -> Tensor:
        return self.loss.compute_initial_value()

    def compute_value(self, displacement: Tensor) -> Tensor:
        gradient, curvature = self.prior.compute_derivatives(self.lattice)
        prior_term = ((gradient + curvature * displacement / 2) * displacement).flatten(1).sum(1)
        return self.loss.compute_value(displacement) + prior_term

    def make_gradient(self, mesh: Lattice) -> GradientFunction:
        compute_image_gradient = self.loss.make_gradient(mesh)
        initial_gradient, curvature = self.prior.compute_derivatives(mesh)

        def compute_gradient(displacement: Tensor) -> Tensor:
            prior_gradient = add_gradients(initial_gradient, multiply_elements(displacement, curvature))
            return add_gradients(compute_image_gradient(displacement), prior_gradient)

        return compute_gradient


def estimate_descent_prior(pairs: ImagePairs) -> DescentPrior:
    """Return the prior of thick stacks. Either image may be diastolic, and either end may be the base."""
    lattice = pairs.lattice.with_voxel_size(VOXEL_SIZE)
    axis = lattice.slice_axis
    assert axis is not None
    coarse = pairs.downsample_to_lattice(lattice)
    fixed, moving = (coarse.images * coarse.weights).chunk(2, 1)

    def blur_projection(x: Tensor, sigma_mm: float) -> Tensor:
        """Average `x` across the slices, and blur it in plane."""
        sigma = map_geometries(
            lambda item: tuple(s or math.inf for s in item.to_in_plane_voxels(sigma_mm)), lattice
        )
        return resample(x, lattice.grids, sigma, grids=lattice.grids)

    def make_geometry_tensor(function: Callable[[Lattice], Tensor]) -> Tensor:
        return make_item_tensor(map_geometries(function, lattice), fixed)

    difference = blur_projection(fixed - moving, POOL_SIGMA)
    positive_peak, negative_peak = _compute_maximum(difference), _compute_maximum(-difference)
    phase_sign = (positive_peak - negative_peak).sign()  # 1 if the fixed image is diastolic
    peak = torch.maximum(positive_peak, negative_peak).clamp(min=EPSILON)
    pool = (difference * phase_sign / peak).clamp(min=0)

    plane_axes = [2 + k for k in range(3) if k != axis]
    displaced_profile = ((fixed - moving) * phase_sign * pool**2).sum(plane_axes, keepdim=True).clamp(min=0)
    # Blood is relative to its brightest voxel in each slice, because the coil's gain varies along the stack.
    diastole = torch.where(phase_sign > 0, fixed, moving)
    blood_levels = (diastole * (2 * pool).clamp(max=1)).amax(plane_axes, keepdim=True)
    blood_profile = (diastole * pool**4).sum(plane_axes, keepdim=True) / (blood_levels + EPSILON)
    positions = make_geometry_tensor(_make_slice_positions)
    taper = _compute_sum(blood_profile * positions) / (_compute_sum(blood_profile) + EPSILON)
    base_sign = taper.sign()  # 1 if the base is at the last slice

    slice_count = _compute_sum(displaced_profile).square() / (_compute_sum(displaced_profile**2) + EPSILON)
    slice_distance = make_geometry_tensor(
        lambda x: _make_scalar(x.with_physical_spacing().spacing[axis])[None]
    )
    voxel_fraction = make_geometry_tensor(lambda x: _make_scalar(1 / math.prod(x.shape))[None])
    plane_area = make_geometry_tensor(lambda x: _make_scalar(math.prod(x.lengths) / x.lengths[axis])[None])
    area = _compute_sum(_apply_ramp(pool, (0.4, 0.6))) * voxel_fraction * plane_area
    evidence = (
        (peak, PEAK_RAMP),
        (torch.minimum(positive_peak, negative_peak) / peak, OPPOSITE_PEAK_RAMP),
        (area, AREA_RAMP),
        (slice_count * slice_distance, MIN_LENGTH_RAMP),
        (slice_count * slice_distance, MAX_LENGTH_RAMP),
        (taper.abs(), TAPER_RAMP),
    )
    strength = reduce(torch.minimum, starmap(_apply_ramp, evidence))

    region = blur_projection(pool**3, REGION_SIGMA)
    region = (REGION_GAIN * region / (_compute_maximum(region) + EPSILON)).clamp(max=1)
    heights = (1 + base_sign * positions) / 2
    # The images' term is a weighted mean, so this keeps its ratio to the prior in any field of view.
    weights = 1 - strength * (1 - OUTSIDE_WEIGHT) * (1 - region)
    mean_weight = (_compute_sum(coarse.weights * weights) * voxel_fraction).clamp(min=MIN_WEIGHT_SUM)
    factor = SLOPE * strength * phase_sign * base_sign / mean_weight
    return DescentPrior(
        factor * heights**PROFILE_EXPONENT * region * coarse.weights, weights, strength.flatten(), lattice
    )


def _make_slice_positions(lattice: Lattice) -> Tensor:
    """Return the position of each slice from −1 to 1, to be broadcast against `(1, *lattice.shape)`."""
    shape = [n if axis == lattice.slice_axis else 1 for axis, n in enumerate(lattice.shape)]
    return torch.linspace(-1, 1, math.prod(shape), device="cpu").view(1, *shape)


def _make_scalar(value: float) -> Tensor:
    return torch.full((1, 1, 1), value, device="cpu")


def _apply_ramp(x: Tensor, limits: tuple[float, float]) -> Tensor:
    """Map `limits` linearly onto 0 and 1, and clamp."""
    start, end = limits
    return ((x - start) / (end - start)).clamp(0, 1)


def _compute_maximum(x: Tensor) -> Tensor:
    """Return each pair's maximum, or 0 if that is larger, so that the padding of a batch has no effect."""
    return x.amax((2, 3, 4), keepdim=True).clamp(min=0)


def _compute_sum(x: Tensor) -> Tensor:
    return x.sum((2, 3, 4), keepdim=True)
