"""Registers kernels with torch's dispatcher, which gives them devices, tracing, meta tensors and vmap.

A registered kernel knows nothing of autograd and validates nothing. It takes and returns tensors of one
floating type, each with the batch first.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mmkernels import backends
from mmkernels.backends.replay import is_recording, make_contiguous
from mmkernels.runtime.operator import Operator
from mmkernels.runtime.padding import Grids, PaddedBackend, PerItem

_library = torch.library.Library("mmkernels", "DEF")
_may_skip_dispatcher = ContextVar("may_skip_dispatcher", default=False)


@contextmanager
def skip_dispatcher() -> Iterator[None]:
    """In inference mode within this block, call kernels without the overhead of torch's dispatcher.

    Tracing, `vmap` and the profiler then do not see them.
    """
    token = _may_skip_dispatcher.set(True)
    try:
        yield
    finally:
        _may_skip_dispatcher.reset(token)


def _should_call_directly() -> bool:
    """The recorder cannot see inside a dispatched operator, and must check the function's body."""
    return is_recording() or (_may_skip_dispatcher.get() and torch.is_inference_mode_enabled())


def register_kernel(schema: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register `function(backend, *arguments)` in `torch.ops.mmkernels`, and replace it by a call of that.

    The function receives contiguous tensors, the first of which selects the backend and the current device.
    It allocates its results with `allocate_tensor`, and fills them through the backend or `run_and_record`.
    `schema` is in torch's notation, without default values or keyword-only arguments.

    The replacement also takes the keyword `grids`, which gives `Grid` in C++ the items of a padded batch.
    """

    def register_function(function: Callable[..., Any]) -> Callable[..., Any]:
        def run_on_backend(*arguments: Any, grids: Grids | None = None) -> Any:
            backend = backends.get_backend(arguments[0])
            with backend.select_device(arguments[0]):
                inputs = [make_contiguous(x) if isinstance(x, Tensor) else x for x in arguments]
                return function(
                    PaddedBackend(backend, grids) if isinstance(grids, PerItem) else backend, *inputs
                )

        name = function.__name__
        _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
        op = getattr(torch.ops.mmkernels, name).default
        _library.impl(name, run_on_backend, "CompositeExplicitAutograd")
        torch.library.register_fake(op, partial(function, backends.meta), lib=_library)
        if not schema.endswith("-> ()"):  # an in-place kernel has no result to map
            torch.library.register_vmap(op, partial(_call_batched, op), lib=_library)

        def call_kernel(*arguments: Any, grids: Grids | None = None) -> Any:
            if isinstance(grids, PerItem) or (not is_compiling() and _should_call_directly()):
                return run_on_backend(*arguments, grids=grids)
            return op(*arguments)

        call_kernel.__name__ = name
        return call_kernel

    return register_function


def _call_batched(op: Callable[..., Any], info: Any, axes: tuple[int | None, ...], *arguments: Any) -> Any:
    """The vmap rule: merge the mapped axis into the batch."""

    def move_mapped_axis_first(x: Tensor, axis: int | None) -> Tensor:
        return x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)

    stacked = [
        move_mapped_axis_first(x, axis) if isinstance(x, Tensor) else x
        for x, axis in zip(arguments, axes, strict=True)
    ]
    leading_shape = stacked[0].shape[:2]
    results = op(*(x.flatten(0, 1) if isinstance(x, Tensor) else x for x in stacked))
    if isinstance(results, Tensor):
        return results.unflatten(0, leading_shape), 0
    return tuple(x.unflatten(0, leading_shape) for x in results), (0,) * len(results)


def apply_operator(operator: type[Operator], *arguments: Any) -> Any:
    """Call `operator.apply`, in a form whose derivative survives `torch.compile`."""
    if is_compiling():
        import mmkernels.runtime.compile_support  # noqa: F401
    return operator.apply(*arguments)
