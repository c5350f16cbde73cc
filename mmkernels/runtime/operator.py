"""The base class of the autograd functions, and the registry of its subclasses."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

OPERATORS: list[type["Operator"]] = []


class _CompleteArguments(NamedTuple):
    """`inspect.BoundArguments` of a call that passes every parameter by position."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def apply_defaults(self) -> None:
        """Do nothing, since no argument is missing."""


class _FastSignature(inspect.Signature):
    """A signature that binds a complete list of positional arguments without examining each parameter."""

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self.parameters):
            return super().bind(*args, **kwargs)
        return _CompleteArguments(args, kwargs)


class Operator(torch.autograd.Function):
    """An autograd function that works under `vmap` and, through `compile_support`, `torch.compile`."""

    generate_vmap_rule = True

    def __init_subclass__(cls) -> None:
        # `apply` calls `inspect.signature(forward).bind` every time, which takes longer than a small kernel.
        # `signature` returns `__signature__` at once if it is set, and the result is the same without it.
        vars(cls.forward)["__signature__"] = _FastSignature.from_callable(cls.forward)
        OPERATORS.append(cls)
        if "mmkernels.runtime.compile_support" in sys.modules:  # which has read the registry already
            torch.compiler.allow_in_graph(cls)


class _OnceDifferentiable(Operator):
    @staticmethod
    def forward(kernel: Callable[..., Any], *arguments: Any) -> Any:
        return kernel(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.kernel_name = inputs[0].__name__

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"{ctx.kernel_name} has no derivative: flow and warp can be differentiated only once"
        )


def call_once_differentiable(kernel: Callable[..., Any], grad: Tensor, *arguments: Any) -> Any:
    """Run an adjoint kernel such that differentiating it is an error, where it would give silent zeros."""
    if torch.is_grad_enabled() or unpack_dual(grad).tangent is not None:
        return _OnceDifferentiable.apply(kernel, grad, *arguments)
    return kernel(grad, *arguments)  # an ordinary backward pass, which saves the overhead of `apply`
