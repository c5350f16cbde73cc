"""Kernels for the model and the optimiser of an iteration. `mmkernels.lowlevel` documents their arguments."""

import math

from torch import Tensor

from mmkernels.backends import Backend
from mmkernels.backends.kernel_arguments import KernelArguments, Launch
from mmkernels.backends.replay import allocate_tensor
from mmkernels.runtime.dispatch import register_kernel

PACKET_WIDTH = 16  # the most lanes on any CPU


class MonitorArguments(KernelArguments):
    raw: Tensor
    bounds: Tensor
    fields: Tensor
    derivative: Tensor
    partial_sums: Tensor


class MonitorAdjointArguments(KernelArguments):
    grad_fields: Tensor
    fields: Tensor
    derivative: Tensor
    grad_raw: Tensor
    partial_sums: Tensor


class ElementwiseArguments(KernelArguments):
    x: Tensor
    operand: Tensor
    result: Tensor


class AdamArguments(KernelArguments):
    parameters: Tensor
    grad: Tensor
    first_moment: Tensor
    second_moment: Tensor
    hyperparameters: Tensor
    is_shared: bool


def count_partial_sums(value_count: int) -> int:
    """Count the partial sums of a reduction, so that its two kernels take about equally long.

    Args:
        value_count: The number of values of one item.

    Returns:
        About twice its square root, in whole packets.
    """
    return PACKET_WIDTH * (1 + int(2 * value_count**0.5) // PACKET_WIDTH)


@register_kernel("(Tensor raw, Tensor bounds) -> (Tensor, Tensor)")
def apply_monitor(backend: Backend, raw: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    arguments = MonitorArguments(
        raw=raw,
        bounds=bounds,
        fields=allocate_tensor(raw, raw.shape),
        derivative=allocate_tensor(raw, (raw.shape[0], 1, *raw.shape[2:])),
        partial_sums=_allocate_partial_sums(raw),
    )
    _launch_reduction(backend, "monitor", arguments, raw, arguments.partial_sums)
    return arguments.fields, arguments.derivative


@register_kernel("(Tensor grad_fields, Tensor fields, Tensor derivative) -> Tensor")
def apply_monitor_adjoint(
    backend: Backend, grad_fields: Tensor, fields: Tensor, derivative: Tensor
) -> Tensor:
    arguments = MonitorAdjointArguments(
        grad_fields=grad_fields,
        fields=fields,
        derivative=derivative,
        grad_raw=allocate_tensor(fields, fields.shape),
        partial_sums=_allocate_partial_sums(fields),
    )
    _launch_reduction(backend, "monitor_adjoint", arguments, fields, arguments.partial_sums)
    return arguments.grad_raw


@register_kernel("(Tensor x, Tensor factors) -> Tensor")
def multiply_elements(backend: Backend, x: Tensor, factors: Tensor) -> Tensor:
    return _launch_elementwise(backend, "multiply_elements", x, factors)


@register_kernel("(Tensor x, Tensor addend) -> Tensor")
def add_to_first_channel(backend: Backend, x: Tensor, addend: Tensor) -> Tensor:
    return _launch_elementwise(backend, "add_to_first_channel", x, addend)


@register_kernel(
    "(Tensor(a!) parameters, Tensor grad, Tensor(b!) first_moment, Tensor(c!) second_moment, "
    "Tensor hyperparameters, bool is_shared) -> ()"
)
def step_adam(
    backend: Backend,
    parameters: Tensor,
    grad: Tensor,
    first_moment: Tensor,
    second_moment: Tensor,
    hyperparameters: Tensor,
    is_shared: bool,
) -> None:
    arguments = AdamArguments(
        parameters=parameters,
        grad=grad,
        first_moment=first_moment,
        second_moment=second_moment,
        hyperparameters=hyperparameters,
        is_shared=is_shared,
    )
    like = parameters.view(parameters.shape[0], 1, 1, math.prod(parameters.shape[1:]))
    _launch_reduction(backend, "adam", arguments, like, second_moment)


def _launch_elementwise(backend: Backend, kernel: str, x: Tensor, operand: Tensor) -> Tensor:
    arguments = ElementwiseArguments(x=x, operand=operand, result=allocate_tensor(x, x.shape))
    backend.launch_kernel(Launch(kernel, arguments, like=x, pass_count=x.shape[1]))
    return arguments.result


def _allocate_partial_sums(fields: Tensor) -> Tensor:
    return allocate_tensor(fields, (fields.shape[0], count_partial_sums(math.prod(fields.shape[2:]))))


def _launch_reduction(
    backend: Backend, kernel: str, arguments: KernelArguments, like: Tensor, partial_sums: Tensor
) -> None:
    """Launch the two kernels of `csrc/kernels/reduction.h`."""
    for phase in "sum", "apply":
        backend.launch_kernel(
            Launch(f"{kernel}_{phase}", arguments, like, element_count=partial_sums.shape[1])
        )
