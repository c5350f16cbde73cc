"""Muon: momentum whose update is orthogonalised. `torch.optim.Muon` rejects the weights of convolutions."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
WEIGHT_DECAY = 0.05
UPDATE_RMS = 0.2  # that of a typical Adam update, so that one learning rate suits both
NEWTON_SCHULZ_STEPS = 5
# A step maps each singular value s to a s + b s³ + c s⁵, which drives it toward 1.
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315


class Muon(torch.optim.Optimizer):
    """Treats each weight as a matrix with one row for each output channel."""

    def __init__(self, weights: Iterable[Tensor], lr: float) -> None:
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 1 - MOMENTUM)
                nesterov_update = weight.grad.lerp(momentum, MOMENTUM)
                matrix = _orthogonalize_matrix(nesterov_update.flatten(1))
                step_size = UPDATE_RMS * group["lr"] * max(matrix.shape) ** 0.5
                weight.mul_(1 - group["lr"] * WEIGHT_DECAY)
                weight.add_(matrix.view(weight.shape), alpha=-step_size)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and singular values of about 1."""
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-20)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix
