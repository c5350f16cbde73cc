"""Calls a fused operator and its reference, and measures the error between them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import mmkernels
from mmkernels import reference
from mmkernels.ops import (  # noqa: F401  # importing a module registers its kernels
    block_match,
    channel_error,
    convolution,
    incompressibility,
    iteration,
    mutual_information,
    similarity,
    statistics,
)
from mmkernels.testing.cases import (
    ITERATION_KERNELS,
    LOSS_KERNELS,
    OPTIONAL_KERNELS,
    STATISTICS_KERNELS,
    Options,
    Size,
    make_arguments,
)

# Of values and of gradients. In float32 a few particles round into the next cell, where the gradient jumps.
TOLERANCE = {torch.float32: (5e-5, 5e-3), torch.float64: (1e-10, 1e-10)}


class RelativeErrors(NamedTuple):
    """Rms errors, relative to the rms of the reference.

    Attributes:
        values: The largest of any output.
        gradients: The largest of any gradient, or 0 for an operator that has none.
    """

    values: float
    gradients: float

    def is_acceptable(self, dtype: torch.dtype) -> bool:
        """Return whether both errors are within the `TOLERANCE` of `dtype`. NaN is not."""
        return all(error <= limit for error, limit in zip(self, TOLERANCE[dtype], strict=True))


def measure_errors(
    operator: str, options: Options, size: Size, dtype: torch.dtype, device: torch.device
) -> RelativeErrors:
    """Compare one operator with its reference in float64 on the CPU.

    Args:
        operator: A name in `CASES`.
        options: Keyword arguments, which replace those of `make_arguments`.
        size: `(batch, *grid)`.
        dtype: The type that the operator computes in.
        device: The device that it runs on.

    Returns:
        The errors of its outputs and of its gradients.
    """
    tensors, default_options = make_arguments(operator, size, "cpu")
    options = default_options | options
    module = (
        similarity if operator in LOSS_KERNELS else iteration if operator in ITERATION_KERNELS else mmkernels
    )
    if operator in (
        *STATISTICS_KERNELS,
        *OPTIONAL_KERNELS,
        "match_blocks",
        "convolve_features",
        "make_image_texels",
    ):
        module = torch.ops.mmkernels  # unlike the functions of `ops`, these take keywords
    backward = module is mmkernels and operator != "count_folds"
    fused_function, reference_function = (getattr(x, operator) for x in (module, reference))
    if operator == "step_adam":
        fused_function, reference_function = map(_return_adam_state, (fused_function, reference_function))
    actual = make_call(fused_function, [x.to(device, dtype) for x in tensors], options, backward)()
    expected = make_call(reference_function, [x.double() for x in tensors], options, backward)()
    return RelativeErrors(*map(_compute_relative_error, actual, expected))


def _return_adam_state(step_adam: Callable[..., None]) -> Callable[..., tuple[Tensor, ...]]:
    """Make `step_adam` a function that returns the step and the new moments, and changes no argument."""

    def compute_state(*tensors: Tensor, is_shared: bool) -> tuple[Tensor, ...]:
        parameters, grad, first_moment, second_moment, hyperparameters = (x.clone() for x in tensors)
        if is_shared:
            second_moment = second_moment[:, :1].repeat(1, iteration.count_partial_sums(grad[0].numel()))
        step_adam(parameters.zero_(), grad, first_moment, second_moment, hyperparameters, is_shared)
        return parameters, first_moment, second_moment.sum(1) if is_shared else second_moment

    return compute_state


def make_call(
    function: Callable[..., Any], tensors: Sequence[Tensor], options: Options, backward: bool
) -> Callable[[], tuple[tuple[Tensor, ...], tuple[Tensor, ...]]]:
    """Bind a function to its arguments, for timing or comparison.

    Args:
        function: An operator or its reference.
        tensors: Its positional arguments.
        options: Its keyword arguments.
        backward: Whether each call also backpropagates fixed random gradients of the outputs.

    Returns:
        A function that returns the outputs and, with `backward`, the gradient of each tensor.
    """
    tensors = [tensor.detach().contiguous().requires_grad_(backward) for tensor in tensors]
    grad_outputs: list[Tensor] = []

    def call_function() -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        outputs = function(*tensors, **options)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if backward and not grad_outputs:  # made in the warm-up, outside the timing
            generator = torch.Generator().manual_seed(4)
            grad_outputs.extend(
                torch.rand(output.shape, generator=generator).to(output) for output in outputs
            )
        return outputs, torch.autograd.grad(outputs, tensors, grad_outputs) if backward else ()

    return call_function


def _compute_relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = [(x.detach().cpu().double(), y.detach().double()) for x, y in zip(actual, expected, strict=True)]
    errors = [float((x - y).norm() / y.norm().clamp(min=1e-30)) for x, y in pairs]
    return float(np.max(errors, initial=0))  # unlike Python's max, it propagates NaN
