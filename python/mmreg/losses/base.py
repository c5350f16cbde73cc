"""The interface of a loss: ½ L(moving ∘ φ, fixed) + ½ L(fixed ∘ φ⁻¹, moving), for each pair of a batch.

A displacement here is `(B, 2D, *grid)`: the D components of φ − x, then those of φ⁻¹ − x.
"""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from mmreg.config.resolved import LossConfig
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice

GradientFunction = Callable[[Tensor], Tensor]


class Loss(Protocol):
    """The loss of a batch of pairs at one resolution.

    Attributes:
        is_fused: Whether the gradient function computes through `mmkernels.lowlevel` kernels alone. Only then
            is an iteration replayed on a CPU, and captured in a graph on a GPU.
    """

    is_fused: bool

    def compute_initial_value(self) -> Tensor:
        """Return `(B,)`: the loss of the unregistered pairs."""

    def compute_value(self, displacement: Tensor) -> Tensor:
        """Return `(B,)`: the loss under a displacement on the lattice of the pairs, in its voxels."""

    def make_gradient(self, mesh: Lattice) -> GradientFunction:
        """Return the function from a displacement on `mesh`, in its voxels, to the gradient of the loss."""


LossFactory = Callable[[ImagePairs, LossConfig], Loss]
