"""The optimiser and its loop."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from mmkernels import lowlevel
from mmreg.losses.base import GradientFunction
from mmreg.models.base import Model

BETA1 = 0.85
BETA2 = 0.99


class Adam:
    """Adam with Nesterov's momentum, independent for each pair.

    A call is one iteration. It changes only tensors, in place, and never waits for the device.
    """

    def __init__(self, model: Model, compute_field_gradient: GradientFunction) -> None:
        self.model = model
        self.compute_field_gradient = compute_field_gradient
        x = model.parameters
        parameter_count = math.prod(x.shape[1:])
        moment_count = (
            lowlevel.count_partial_sums(parameter_count) if model.is_preconditioned else parameter_count
        )
        self.first_moment = torch.zeros_like(x)
        self.second_moment = x.new_zeros(len(x), moment_count)

    def __call__(self, hyperparameters: Tensor) -> None:
        """Take a step with one entry of `make_schedule`."""
        fields, pull_back = self.model.compute_fields()
        lowlevel.step_adam(
            self.model.parameters,
            pull_back(self.compute_field_gradient(fields)),
            self.first_moment,
            self.second_moment,
            hyperparameters,
            is_shared=self.model.is_preconditioned,
        )

    def make_schedule(self, iteration_count: int, learning_rate: float) -> Tensor:
        """Return the hyperparameters of each iteration, `(iterations, B, 4)`, with Adam's bias correction."""
        epsilon = 1e-30 if self.model.is_preconditioned else 1e-20
        rows = [
            (learning_rate * math.sqrt(1 - BETA2**t) / (1 - BETA1**t), BETA1, BETA2, epsilon)
            for t in range(1, iteration_count + 1)
        ]
        return self.first_moment.new_tensor(rows)[:, None].expand(-1, len(self.first_moment), 4).contiguous()


def run_optimizer(
    optimizer: Adam,
    iteration_count: int,
    learning_rate: float,
    report_iteration: Callable[[], None],
    *,
    is_loss_fused: bool,
) -> None:
    """Run the iterations, and call `report_iteration` after each. Those with a fused loss are replayed."""
    run_iteration: Callable[[Tensor], None] = optimizer
    if is_loss_fused:
        wrap = lowlevel.make_replayable if optimizer.model.is_fused else lowlevel.wrap_in_cuda_graph
        run_iteration = wrap(run_iteration)
    for hyperparameters in optimizer.make_schedule(iteration_count, learning_rate):
        run_iteration(hyperparameters)
        report_iteration()
