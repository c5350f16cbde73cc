"""Runs the kernels of `csrc/cpu/launch.cpp`, in the build for this processor's instruction set."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import byref, c_int, c_longlong, c_size_t, c_void_p
from functools import cache, partial
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mmkernels.backends.kernel_arguments import SCALAR_NAMES, Extent, Launch, get_field_layout
from mmkernels.backends.replay import Replay, is_recording, record_step, suspend_recording
from mmkernels.linalg.fast_transform import FastTransform, estimate_transform_cost
from mmkernels.linalg.separable import Matrix, SeparableProduct, Shape

_NO_DEVICE_CONTEXT = nullcontext()

type _Call = tuple[Callable[..., int], tuple[Any, ...], object]  # an entry point, its arguments, their owner


class _MatrixStruct(ctypes.Structure):
    _fields_ = (
        ("rows", c_void_p),
        ("columns", c_void_p),
        ("band", c_void_p),
        ("even_odd_step", c_int),
        ("even_odd_sign", c_int),
    )


class _FastTransformStruct(ctypes.Structure):
    _fields_ = (
        ("radices", c_void_p),
        ("output_indices", c_void_p),
        ("roots", c_void_p),
        ("half_roots", c_void_p),
        ("chirp", c_void_p),
        ("chirp_spectrum", c_void_p),
        ("fft_length", c_int),
        ("cell_count", c_int),
        ("is_cosine", c_int),
        ("is_transposed", c_int),
    )


class _ProductStruct(ctypes.Structure):
    _fields_ = (
        ("matrices", ctypes.POINTER(_MatrixStruct)),
        ("fast_transforms", ctypes.POINTER(_FastTransformStruct)),
        ("gains", c_void_p * 3),
        ("eigenvalues", c_void_p * 3),
        ("group_count", c_int),
        ("source_count", c_int),
        ("source_shape", c_int * 3),
        ("target_shape", c_int * 3),
    )


_packed_products: WeakKeyDictionary[SeparableProduct, Any] = WeakKeyDictionary()


def select_device(x: Tensor) -> AbstractContextManager:
    return _NO_DEVICE_CONTEXT


def launch_kernel(launch: Launch) -> None:
    packed = launch.pack_struct()
    if packed.batch_size and packed.element_count:
        _call_entry_point(_load_entry_point(launch.symbol, type(packed)), byref(packed), owner=launch)


def apply_product(product: SeparableProduct, x: Tensor, out: Tensor) -> None:
    entry_point = _load_entry_point(f"multiply_{SCALAR_NAMES[x.dtype]}", _ProductStruct)
    packed = _packed_products.get(product) or _packed_products.setdefault(product, _pack_product(product))
    plane_count = c_longlong(out.shape[0] * out.shape[1])
    arguments = packed, c_void_p(x.data_ptr()), c_void_p(out.data_ptr()), plane_count
    _call_entry_point(entry_point, *arguments, owner=(product, x, out))


def should_use_fft(cell_counts: Shape, dtype: torch.dtype) -> bool:
    """A product along an axis of n nodes takes n / 2 multiply-adds for each node."""
    return sum(map(estimate_transform_cost, cell_counts)) < sum(cell_counts) / 2


def retain_plan(plan: Hashable, x: Tensor) -> None:
    """Do nothing, since a CPU kernel has finished with `plan` when its call returns."""


def get_instruction_set() -> str:
    """Return the name of the build in use. It follows torch's choice, which ATEN_CPU_CAPABILITY can lower."""
    return {"AVX2": "avx2", "AVX512": "avx512"}.get(torch.backends.cpu.get_cpu_capability(), "baseline")


def _call_entry_point(entry_point: Callable[..., int], *arguments: Any, owner: object) -> None:
    """`owner` holds the memory that `arguments` point to, for as long as this call may be replayed."""
    call = entry_point, (*arguments, torch.get_num_threads()), owner
    if is_recording():
        record_step(_join_calls, call)
    else:
        _run_calls([call])


def _join_calls(calls: Sequence[_Call]) -> Replay:
    return partial(_run_calls, calls)


def _run_calls(calls: Sequence[_Call]) -> None:
    for entry_point, arguments, _ in calls:
        if not entry_point(*arguments):
            raise MemoryError(f"{entry_point.__name__} could not allocate its scratch memory")


@cache
def _load_library() -> ctypes.CDLL:
    spec = find_spec(f"mmkernels.backends._{get_instruction_set()}")
    if spec is None:
        raise ImportError(
            "mmkernels was imported from a source directory, where its kernels are not built. "
            "Run from another directory, or install it with `pip install -e .`"
        )
    library = ctypes.CDLL(spec.origin)
    _check_layout(library, "extent", Extent)
    for scalar_name in SCALAR_NAMES.values():
        _check_layout(library, f"matrix_{scalar_name}", _MatrixStruct)
        _check_layout(library, f"fast_transform_{scalar_name}", _FastTransformStruct)
    return library


@cache
def _load_entry_point(symbol: str, struct: type[ctypes.Structure]) -> Callable[..., int]:
    """Return the function `symbol`, after checking that its first argument has the layout of `struct`."""
    library = _load_library()
    _check_layout(library, symbol, struct)
    return library[symbol]


def _check_layout(library: ctypes.CDLL, symbol: str, struct: type[ctypes.Structure]) -> None:
    """Compare the size and the fields of `struct` with the description of `csrc/cpu/layout.h`."""
    advice = "After changing csrc/, rebuild with `pip install -e .`"
    describe_layout = getattr(library, f"{symbol}_layout", None)
    if describe_layout is None:
        raise ImportError(f"the compiled CPU kernels have no symbol {symbol}_layout. {advice}")
    description = ctypes.create_string_buffer(4096)
    describe_layout(description, c_size_t(len(description)))
    names, size, offsets_and_sizes = description.value.decode().split(";")
    numbers = list(map(int, offsets_and_sizes.split()))
    spans = zip(numbers[::2], numbers[1::2], strict=True)
    compiled = int(size), dict(zip(map(str.strip, names.split(",")), spans, strict=True))
    declared = ctypes.sizeof(struct), get_field_layout(struct)
    if compiled != declared:
        raise ImportError(
            f"{struct.__name__} does not match the compiled struct of {symbol}. As (size, {{field: (offset, "
            f"size)}}), it is {declared} in Python and {compiled} in C++. {advice}"
        )


@suspend_recording()
def _pack_product(product: SeparableProduct) -> Any:
    """Return a pointer to the C++ struct of `product`, in which a 2D grid has a first axis of one node."""
    matrices = [_pack_matrix(matrix) for group in product.matrices for matrix in _pad_to_3d(group, None)]
    packed = _ProductStruct(
        matrices=(_MatrixStruct * len(matrices))(*matrices),
        group_count=product.group_count,
        source_shape=_pad_to_3d(product.source_shape, 1),
        target_shape=_pad_to_3d(product.target_shape, 1),
    )
    if product.fast_transforms:
        transforms = [
            _pack_transform(x) for group in product.fast_transforms for x in _pad_to_3d(group, None)
        ]
        packed.fast_transforms = (_FastTransformStruct * len(transforms))(*transforms)
    if product.gains:
        first_gains = product.gains[0]
        gains = _pad_to_3d(product.gains, first_gains.new_ones(first_gains.shape[:2]))
        eigenvalues = _pad_to_3d(product.eigenvalues, first_gains.new_zeros(1))
        packed.source_count = first_gains.shape[1]
        packed.gains = tuple(x.data_ptr() for x in gains)
        packed.eigenvalues = tuple(x.data_ptr() for x in eigenvalues)
        packed.tensors = gains, eigenvalues  # not a field: it keeps the padding alive
    return ctypes.pointer(packed)


def _pack_matrix(matrix: Matrix | None) -> _MatrixStruct:
    if matrix is None:
        return _MatrixStruct()
    return _MatrixStruct(
        rows=matrix.rows.data_ptr(),
        columns=matrix.columns.data_ptr(),
        band=matrix.band.data_ptr(),
        even_odd_step=matrix.even_odd_step,
        even_odd_sign=matrix.even_odd_sign,
    )


def _pack_transform(transform: FastTransform | None) -> _FastTransformStruct:
    if transform is None:
        return _FastTransformStruct()
    values = [getattr(transform, name) for name, *_ in _FastTransformStruct._fields_]
    return _FastTransformStruct(*[x.data_ptr() if isinstance(x, Tensor) else x for x in values])


def _pad_to_3d[T](per_axis: Sequence[T], padding: T) -> tuple[T, ...]:
    return (*[padding] * (3 - len(per_axis)), *per_axis)
