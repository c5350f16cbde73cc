"""The interface of a model: parameters from which (μ, γ) follow on a mesh.

`fields` are `(B, C, *mesh.shape)`: μ − 1, then γ, which has one channel in 2D and three in 3D.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

Pullback = Callable[[Tensor], Tensor]  # from the gradient of the fields to that of the parameters


class Model(Protocol):
    """A batch of parameter vectors, which the optimiser updates in place.

    Attributes:
        parameters: `(B, ...)`, contiguous.
        is_preconditioned: Whether the parameters are already scaled relative to each other. Adam then keeps
            one second moment for each pair, since one for each parameter would undo that scaling.
        is_fused: Whether `compute_fields` and its pullback can be recorded by `lowlevel.make_replayable`.
    """

    parameters: Tensor
    is_preconditioned: bool
    is_fused: bool

    def compute_fields(self) -> tuple[Tensor, Pullback]:
        """Return the fields of the current parameters, and their pullback. Neither may wait for a GPU."""


def compute_fields_by_autograd(
    function: Callable[[Tensor], Tensor], parameters: Tensor
) -> tuple[Tensor, Pullback]:
    """Implement `Model.compute_fields` for a torch `function` from `parameters` to the fields."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = parameters.clone().requires_grad_()
        fields = function(leaf)
    return fields.detach(), lambda grad: torch.autograd.grad(fields, leaf, grad)[0]
