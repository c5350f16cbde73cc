"""Runs the kernels of `csrc/cuda/launch.cu` through CuPy, and separable products through Triton.

Work goes to torch's current stream on the tensor's device. Only the first use of a kernel or of a shape makes
the host wait, so after one eager call everything can be captured in a CUDA graph.
"""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mmkernels.backends import self_test, triton_separable
from mmkernels.backends.cuda_kernels import (
    Stream,
    check_not_capturing,
    enqueue_kernel,
    get_current_stream,
    get_kernel,
)
from mmkernels.backends.cuda_program import Program
from mmkernels.backends.kernel_arguments import Launch
from mmkernels.backends.kernel_products import ProductTables
from mmkernels.backends.replay import is_recording, record_step, suspend_recording
from mmkernels.linalg.separable import SeparableProduct, Shape

# A product costs n per node and an FFT log n. This limit is estimated from a GPU's peak rates.
MAX_PRODUCT_LENGTH = 512
MAX_RECENT_PLANS = 256  # on each stream


_product_passes: WeakKeyDictionary[SeparableProduct, list[triton_separable.Pass]] = WeakKeyDictionary()
_product_tables: WeakKeyDictionary[SeparableProduct, ProductTables] = WeakKeyDictionary()
_recent_plans: defaultdict[tuple[int, Stream], set[Hashable]] = defaultdict(set)  # by device and stream
_graph_plans: WeakKeyDictionary[torch.cuda.CUDAGraph, set[Hashable]] = WeakKeyDictionary()
_capturing_plans: dict[Stream, set[Hashable]] = {}  # the set of the graph that each stream captures
_permanent_plans: set[Hashable] = set()  # captured outside `kept_by`


def select_device(x: Tensor) -> AbstractContextManager:
    return torch.cuda.device(x.get_device())


def launch_kernel(launch: Launch) -> None:
    if launch.accumulator is not None and torch.are_deterministic_algorithms_enabled():
        _report_nondeterminism(launch.kernel)
    if not launch.count_elements():
        return
    if is_recording():
        record_step(Program, launch)
    else:
        enqueue_kernel(get_kernel(launch), launch.like.get_device(), launch.pack_struct())


def apply_product(product: SeparableProduct, x: Tensor, out: Tensor) -> None:
    if is_recording():
        (_product_tables.get(product) or _upload_tables(product, x)).launch_kernels(launch_kernel, x, out)
    elif x.dtype == torch.float64:
        out.copy_(_multiply_by_matmul(product, x))
    else:
        triton_separable.run_passes(
            _product_passes.get(product) or _upload_product(product, x.device), x, out
        )


def should_use_fft(cell_counts: Shape, dtype: torch.dtype) -> bool:
    return dtype == torch.float64 or max(cell_counts) > MAX_PRODUCT_LENGTH


def retain_plan(plan: Hashable, x: Tensor) -> None:
    """Keep the buffers of `plan` alive until the current stream, or the graph that it captures, is done.

    Only that stream is ever synchronised, because a device-wide wait invalidates other threads' captures.
    """
    device_index = x.get_device()
    stream = get_current_stream(device_index)
    if torch.cuda.is_current_stream_capturing():
        _capturing_plans.get(stream, _permanent_plans).add(plan)
        return
    plans = _recent_plans[device_index, stream]
    plans.add(plan)
    if len(plans) > MAX_RECENT_PLANS:
        # Other threads on this stream add to a new set from here on, and `plans` outlives the wait.
        _recent_plans.pop((device_index, stream), None)
        torch.cuda.current_stream(device_index).synchronize()


@contextmanager
def kept_by(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Free the tables that the current stream captures in this block together with `graph`.

    A graph holds pointers into the tables of the solves and blurs. Those captured outside such a block are
    never freed.

    Args:
        graph: The graph that is being captured.
    """
    stream = get_current_stream(torch.cuda.current_device())
    _capturing_plans[stream] = _graph_plans.setdefault(graph, set())
    try:
        yield
    finally:
        del _capturing_plans[stream]


@cache
def _choose_precision(variant: triton_separable.Variant, device: torch.device) -> str:
    """Return the `input_precision` of `tl.dot` with which `variant` passes its self-test on `device`."""
    try:
        self_test.verify_triton_variant(variant, "tf32x3", device)
    except self_test.SelfTestError:  # ptxas 12.8 and 12.9 can miscompile it for Hopper
        self_test.verify_triton_variant(variant, "ieee", device)
        warnings.warn(
            f"tf32x3 products are wrong on {device} with this Triton, so slower float32 products are used",
            stacklevel=1,
        )
        return "ieee"
    return "tf32x3"


def _upload_product(product: SeparableProduct, device: torch.device) -> list[triton_separable.Pass]:
    check_not_capturing(f"a transform from {product.source_shape} to {product.target_shape}")
    passes = triton_separable.make_passes(product, device, partial(_choose_precision, device=device))
    return _product_passes.setdefault(product, passes)


@suspend_recording()
def _upload_tables(product: SeparableProduct, like: Tensor) -> ProductTables:
    return _product_tables.setdefault(product, ProductTables([product], like.dtype, like.device))


def _multiply_by_matmul(product: SeparableProduct, x: Tensor) -> Tensor:
    """Return a float64 product, which TF32 does not affect. Only solves have gains, and they use the FFT."""
    assert not product.gains
    groups = []
    for group, matrices in enumerate(product.matrices):
        channels = x[:, group :: product.group_count]
        for matrix in reversed(matrices):
            channels = (channels if matrix is None else channels @ matrix.columns).movedim(-1, 2)
        groups.append(channels)
    return torch.stack(groups, 2).flatten(1, 2)


def _report_nondeterminism(kernel: str) -> None:
    message = (
        f"mmkernels' {kernel} does not have a deterministic implementation on CUDA, but you set "
        "'torch.use_deterministic_algorithms(True)'. Pass warn_only=True, or run it on the CPU"
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)
