"""Kernels that prescribe μ = 1 inside a mask. `mmkernels.lowlevel` documents their arguments."""

from torch import Tensor

from mmkernels.backends import Backend
from mmkernels.backends.kernel_arguments import KernelArguments
from mmkernels.backends.replay import allocate_tensor
from mmkernels.ops.iteration import _allocate_partial_sums, _launch_reduction
from mmkernels.runtime.dispatch import register_kernel


class ConstraintArguments(KernelArguments):
    fields: Tensor
    constraint: Tensor
    grad_result: Tensor | None = None
    result: Tensor
    mean_sums: Tensor
    grad_sums: Tensor | None = None


@register_kernel("(Tensor fields, Tensor constraint) -> Tensor")
def constrain_mu(backend: Backend, fields: Tensor, constraint: Tensor) -> Tensor:
    arguments = ConstraintArguments(
        fields=fields,
        constraint=constraint,
        result=allocate_tensor(fields, fields.shape),
        mean_sums=_allocate_partial_sums(fields),
    )
    _launch_reduction(backend, "constraint", arguments, fields, arguments.mean_sums)
    return arguments.result


@register_kernel("(Tensor grad, Tensor fields, Tensor constraint) -> Tensor")
def constrain_mu_adjoint(backend: Backend, grad: Tensor, fields: Tensor, constraint: Tensor) -> Tensor:
    arguments = ConstraintArguments(
        fields=fields,
        constraint=constraint,
        grad_result=grad,
        result=allocate_tensor(fields, fields.shape),
        mean_sums=_allocate_partial_sums(fields),
        grad_sums=_allocate_partial_sums(fields),
    )
    _launch_reduction(backend, "constraint_adjoint", arguments, fields, arguments.mean_sums)
    return arguments.result
