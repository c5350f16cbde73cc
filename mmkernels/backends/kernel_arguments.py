"""The arguments of a kernel launch, and how they are packed into the C++ struct for either device."""

import ctypes
from collections.abc import Mapping
from ctypes import c_int, c_longlong, c_void_p
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, dataclass_transform

import torch
from torch import Tensor

SCALAR_NAMES = {torch.float32: "float", torch.float64: "double"}
_C_TYPES: dict[Any, type] = {Tensor: c_void_p, Tensor | None: c_void_p, int: c_int, bool: c_int}


class Extent(ctypes.Structure):
    """The first field of every kernel's arguments, as in `csrc/kernels/task.h`."""

    _fields_ = (
        ("batch_size", c_longlong),
        ("accumulator_stride", c_longlong),
        ("accumulator", c_void_p),
        ("item_shapes", c_void_p),
        ("pass_count", c_int),
        ("element_count", c_int),
        ("grid_shape", c_int * 3),
        ("item_shape", c_int * 3),
    )


@dataclass_transform(kw_only_default=True, eq_default=False)
@dataclass(eq=False)
class KernelArguments:
    """The base of the keyword-only dataclasses that mirror the argument structs of `csrc/kernels/`.

    A subclass has the name of its struct, and declares the fields after `extent` in the same order: `Tensor`
    or `Tensor | None` for a pointer, and `int` or `bool` for an int. Both backends verify the layout.
    `self_test_integers` has the fields whose small values in the self-test would not exercise the kernel.
    """

    struct: ClassVar[type[Extent]]
    self_test_integers: ClassVar[Mapping[str, int]] = {}

    def __init_subclass__(cls) -> None:
        dataclass(cls, kw_only=True, eq=False)
        c_fields = [(field.name, _C_TYPES[field.type]) for field in fields(cls)]
        cls.struct = type(cls.__name__, (Extent,), {"_fields_": c_fields})


class Launch(NamedTuple):
    """One run of a kernel over batch × passes × elements. Its tensors are contiguous."""

    kernel: str  # a symbol of `csrc/kernels/registry.h`, without the type and the dimension
    arguments: KernelArguments
    like: Tensor  # gives the batch size, the grid, the type and the device, as (B, C, *grid)
    accumulator: Tensor | None = None  # zeros for the kernel to add into
    pass_count: int = 1
    element_count: int | None = None  # of one pass, if that is not the number of nodes
    item_shapes: Tensor | None = None  # (B, 3) in int32: each item's own grid, where `like` is padded

    @property
    def symbol(self) -> str:
        return f"{self.kernel}_{SCALAR_NAMES[self.like.dtype]}_{self.like.ndim - 2}d"

    def count_elements(self) -> int:
        """Return the number of elements in one pass over the whole batch."""
        shape = self.like.shape
        return shape[0] * (shape[2:].numel() if self.element_count is None else self.element_count)

    def pack_struct(self) -> Extent:
        """Return the C++ struct. An empty tensor becomes a null pointer."""
        shape = self.like.shape
        grid = shape[2:]
        accumulator = self.accumulator
        return self.arguments.struct(
            shape[0],
            0 if accumulator is None else accumulator.shape[1:].numel(),
            None if accumulator is None else accumulator.data_ptr(),
            None if self.item_shapes is None else self.item_shapes.data_ptr(),
            self.pass_count,
            grid.numel() if self.element_count is None else self.element_count,
            tuple(grid),
            (),  # the launcher fills it in for each item
            # A dataclass assigns its attributes in the order of its fields.
            *[x.data_ptr() if isinstance(x, Tensor) else x for x in vars(self.arguments).values()],
        )


def get_field_layout(struct: type[ctypes.Structure]) -> dict[str, tuple[int, int]]:
    """Return the offset and size in bytes of each field that `struct` declares, without inherited ones."""
    return {name: (getattr(struct, name).offset, getattr(struct, name).size) for name, *_ in struct._fields_}
