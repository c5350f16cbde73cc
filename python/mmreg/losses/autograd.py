"""Losses from plain torch functions, which autograd differentiates."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from mmreg.config.resolved import LossConfig
from mmreg.core.errors import InputError
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice
from mmreg.losses.base import GradientFunction, LossFactory
from mmreg.losses.moments import chain_through_moments

LossFunction = Callable[[Tensor, Tensor], Tensor]  # (warped, target) to (B,)
WeightedLossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # (warped, target, weights) to (B,)


class AutogradLoss:
    """The mean of `function(warped, target, weights)` over both directions of the registration.

    Each argument of `function` is `(B, 1, *pairs.lattice.shape)`, and it returns `(B,)`.
    """

    is_fused = False

    def __init__(self, pairs: ImagePairs, function: WeightedLossFunction) -> None:
        self.pairs = pairs
        self.function = function

    def compute_initial_value(self) -> Tensor:
        return evaluate_function("loss", self._average_directions, self.pairs.images.flip(1))

    def compute_value(self, displacement: Tensor) -> Tensor:
        return evaluate_function(
            "loss", self._average_directions, self.pairs.warp_onto_each_other(displacement)
        )

    def make_gradient(self, mesh: Lattice) -> GradientFunction:
        def compute_grad_moments(moments: Tensor) -> Tensor:
            grad = torch.zeros_like(moments)
            grad[:, ::3] = differentiate_function("loss", self._average_directions, moments[:, ::3])
            return grad

        # With unit weights, the first of each direction's three moments is the warped image itself.
        unweighted = replace(self.pairs, weights=torch.ones_like(self.pairs.weights))
        mse_weight = self.pairs.images.new_zeros(len(self.pairs.images), 1)
        return chain_through_moments(compute_grad_moments, unweighted, mesh, mse_weight)

    def _average_directions(self, warped: Tensor) -> Tensor:
        # The copies are ordinary tensors. Autograd cannot save those made in inference mode.
        values = [
            self.function(image.clone(), target.clone(), self.pairs.weights.clone())
            for image, target in zip(warped.split(1, 1), self.pairs.images.split(1, 1), strict=True)
        ]
        forward_value, inverse_value = (validate_values("loss", value, warped) for value in values)
        return (forward_value + inverse_value) / 2


def make_callable_loss_factory(function: LossFunction) -> LossFactory:
    """Return the factory for a user's `loss=function`. Both of its images are 0 where the weights are."""

    def make_loss(pairs: ImagePairs, config: LossConfig) -> AutogradLoss:
        return AutogradLoss(
            pairs, lambda warped, target, weights: function(warped * weights, target * weights)
        )

    return make_loss


def evaluate_function(name: str, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return `function(x)`, which must be finite. Error messages call the function `name`."""
    with torch.inference_mode(False), torch.no_grad():  # so that tensors which it caches stay usable
        values = function(x.clone())
    if not values.isfinite().all():
        raise FloatingPointError(f"{name} returned a value that is not finite")
    return values


def differentiate_function(name: str, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return the gradient of `function(x).sum()`. Error messages call the function `name`."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = x.clone().requires_grad_()
        total = function(leaf).sum()
        grad = torch.autograd.grad(total, leaf, allow_unused=True)[0] if total.requires_grad else None
    if grad is None:
        raise InputError(f"{name} must be differentiable in its first argument, but has no gradient")
    return grad


def validate_values(name: str, values: object, batch: Tensor) -> Tensor:
    """Check that the user's function `name` returned one value per item of `batch`, and return them."""
    if not isinstance(values, Tensor) or values.shape != batch.shape[:1]:
        actual = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise InputError(
            f"{name} must return one value per pair, a tensor of shape ({len(batch)},), not {actual}"
        )
    if values.is_complex():
        raise InputError(f"{name} must return real numbers, not {values.dtype}")
    # In float32, a large constant term of a float64 loss could round away the improvement.
    return values.to(batch.device, torch.promote_types(values.dtype, batch.dtype))
