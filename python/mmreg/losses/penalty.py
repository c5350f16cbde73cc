"""A user's penalty on the displacement, added to another loss."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice, resize_displacement
from mmreg.losses.autograd import differentiate_function, evaluate_function, validate_values
from mmreg.losses.base import GradientFunction, Loss

PenaltyFunction = Callable[[Tensor], Tensor]  # (displacement) to (B,)


class PenalizedLoss:
    """`loss` + `penalty(forward)`.

    Args:
        loss: A loss of `pairs`.
        penalty: On every level, it takes `(B, D, *image_lattice.shape)` in that lattice's voxels.
        pairs: The images at the resolution of the current level.
        image_lattice: The lattice of the images at full resolution.
    """

    is_fused = False

    def __init__(
        self, loss: Loss, penalty: PenaltyFunction, pairs: ImagePairs, image_lattice: Lattice
    ) -> None:
        self.loss = loss
        self.penalty = penalty
        self.pairs = pairs
        self.image_lattice = image_lattice

    def compute_initial_value(self) -> Tensor:
        shape = self.pairs.lattice.shape
        identity = self.pairs.images.new_zeros(len(self.pairs.images), 2 * len(shape), *shape)
        return self.loss.compute_initial_value() + self._evaluate_penalty(identity)

    def compute_value(self, displacement: Tensor) -> Tensor:
        return self.loss.compute_value(displacement) + self._evaluate_penalty(displacement)

    def make_gradient(self, mesh: Lattice) -> GradientFunction:
        compute_gradient = self.loss.make_gradient(mesh)
        apply_penalty = partial(self._apply_penalty, mesh)
        return lambda x: compute_gradient(x) + differentiate_function("penalty", apply_penalty, x)

    def _evaluate_penalty(self, displacement: Tensor) -> Tensor:
        return evaluate_function("penalty", partial(self._apply_penalty, self.pairs.lattice), displacement)

    def _apply_penalty(self, lattice: Lattice, displacement: Tensor) -> Tensor:
        forward = resize_displacement(displacement[:, : len(lattice.shape)], lattice, self.image_lattice)
        return validate_values("penalty", self.penalty(forward), forward)
