"""A weighted sum of losses."""

from collections.abc import Sequence
from functools import reduce

from torch import Tensor

from mmkernels import lowlevel
from mmreg.core.lattice import Lattice
from mmreg.losses.base import GradientFunction, Loss


class WeightedSumLoss:
    """Σ weight × loss over `terms`, whose losses are of the same pairs. `like` is a batch of those."""

    def __init__(self, terms: Sequence[tuple[float, Loss]], like: Tensor) -> None:
        self.terms = terms
        self.like = like
        self.is_fused = all(loss.is_fused for _, loss in terms)

    def compute_initial_value(self) -> Tensor:
        return reduce(Tensor.add, [weight * loss.compute_initial_value() for weight, loss in self.terms])

    def compute_value(self, displacement: Tensor) -> Tensor:
        return reduce(Tensor.add, [weight * loss.compute_value(displacement) for weight, loss in self.terms])

    def make_gradient(self, mesh: Lattice) -> GradientFunction:
        functions = [self._make_term_gradient(weight, loss, mesh) for weight, loss in self.terms]
        return lambda displacement: reduce(add_gradients, [function(displacement) for function in functions])

    def _make_term_gradient(self, weight: float, loss: Loss, mesh: Lattice) -> GradientFunction:
        compute_gradient = loss.make_gradient(mesh)
        if weight == 1:
            return compute_gradient
        factors = self.like.new_full((len(self.like), 2 * len(mesh.shape), *mesh.shape), weight)
        return lambda displacement: lowlevel.multiply_elements(compute_gradient(displacement), factors)


def add_gradients(first: Tensor, second: Tensor) -> Tensor:
    """Return the sum of two gradients of one shape, in a kernel that an iteration can replay."""
    one_channel_shape = len(first), 1, -1, *first.shape[3:]
    total = lowlevel.add_to_first_channel(first.view(one_channel_shape), second.view(one_channel_shape))
    return total.view_as(first)
