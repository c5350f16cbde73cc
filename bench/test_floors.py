"""Each call against this CPU's roofline bound: its kernels' arithmetic and traffic at measured peak rates.

Arithmetic outside the kernels and the convolutions is not counted, so the true bound is a little higher.
"""

import itertools
import math
import timeit
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import mmkernels
import mmreg
from mmkernels.backends import cpu
from mmkernels.backends.kernel_arguments import Launch
from mmkernels.testing import format_size, make_arguments, make_call

from .test_registration import make_phantom_pairs

ADJOINT_COST_FACTOR = 3  # relative to the forward kernel


class Cost(NamedTuple):
    """Arithmetic and memory traffic, of one kernel or of one second."""

    operation_count: float
    byte_count: float


def measure_min_seconds(function, call_count):
    return min(timeit.repeat(function, number=call_count, repeat=20)) / call_count


@pytest.fixture(scope="module")
def peak_rates():
    """The rates per second of one thread, by a matrix product, a convolution and a copy in cache."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    a, b, c = torch.ones(3, 256, 256)
    image = torch.ones(1, 128, 32, 32).contiguous(memory_format=torch.channels_last)
    kernel = torch.ones(128, 128, 3, 3).contiguous(memory_format=torch.channels_last)
    product_rate = 2 * 256**3 / measure_min_seconds(partial(torch.addmm, c, a, b, out=c), 20)
    convolution_rate = (
        2 * 30**2 * kernel.numel() / measure_min_seconds(partial(torch.conv2d, image, kernel), 5)
    )
    copy_rate = 2 * a.nbytes / measure_min_seconds(partial(a.copy_, b), 20)
    yield Cost(max(product_rate, convolution_rate), copy_rate)
    torch.set_num_threads(thread_count)


def estimate_launch_cost(launch):
    extent = launch.pack_struct()
    d = launch.like.ndim - 2
    interpolation = 3 * (2**d - 1)  # operations per channel
    flow_stage = interpolation * (d + 1) + 8 * d + 3
    step_count = getattr(launch.arguments, "step_count", 0)
    operations_per_element = {
        "flow_euler": step_count * flow_stage,
        "flow_rk2": step_count * 2 * flow_stage,
        "flow_rk4": step_count * 4 * flow_stage,
        "warp": interpolation + 2 * d,
        "moments": interpolation + 3 * d + 3,
        "correlation": 6,
        "folds": 2**d * d * d,
        "monitor_sum": 20,
        "monitor_apply": 6,
        "adam_sum": 4,
        "adam_apply": 5,
        "multiply_elements": 1,
        "add_to_first_channel": 1,
    }.get(launch.kernel.replace("_adjoint", ""), 0)  # any other kernel is bounded by its memory traffic
    if "_adjoint" in launch.kernel:
        operations_per_element *= ADJOINT_COST_FACTOR
    element_count = extent.batch_size * extent.pass_count * extent.element_count
    tensors = [
        x for x in (*vars(launch.arguments).values(), launch.accumulator) if isinstance(x, torch.Tensor)
    ]
    return Cost(element_count * operations_per_element, sum(x.nbytes for x in tensors))


def estimate_product_cost(product, x, out):
    """Count a separable product's non-zero entries, with the axes in the cheapest order."""

    def count_operations(axes):
        shape = list(product.source_shape)
        total = 0
        for axis in axes:
            if matrix := product.matrices[0][axis]:
                total += 2 * int(matrix.rows.count_nonzero()) * math.prod(shape) // shape[axis]
            shape[axis] = product.target_shape[axis]
        return total

    axis_orders = itertools.permutations(range(len(product.source_shape)))
    return Cost(out.shape[:2].numel() * min(map(count_operations, axis_orders)), x.nbytes + out.nbytes)


def collect_costs(function):
    """Return the cost of each kernel that `function` runs or replays, and of all its torch operations."""
    costs = []
    run_calls = cpu._run_calls

    def run_and_count(calls):
        costs.extend(
            estimate_launch_cost(owner) if isinstance(owner, Launch) else estimate_product_cost(*owner)
            for *_, owner in calls
        )
        run_calls(calls)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "_run_calls", run_and_count)
        function()
    with FlopCounterMode(display=False) as counter:
        function()
    return [*costs, Cost(counter.get_total_flops(), 0)]


def compare_with_roofline(harness, peak_rates, name, function):
    if harness.device != "cpu":
        pytest.skip("these roofline bounds are for a CPU")
    row = harness.time_repeatedly(f"roofline bound of {name}", function)
    costs = collect_costs(function)
    row.baseline = 1e3 * sum(
        max(cost.operation_count / peak_rates.operation_count, cost.byte_count / peak_rates.byte_count)
        for cost in costs
    )
    row.ratio = row.baseline / row.ours
    total = Cost(*map(sum, zip(*costs, strict=True)))
    row.note = (
        f"{total.operation_count / 1e6:.0f} M operations at {peak_rates.operation_count / 1e9:.0f} G/s, "
        f"{total.byte_count / 1e6:.1f} MB at {peak_rates.byte_count / 1e9:.0f} GB/s"
    )


@pytest.mark.parametrize(
    ("operator", "size", "backward"),
    [
        ("moving_mesh", (1, 128, 128), True),
        ("moving_mesh", (1, 12, 128, 128), True),
        ("solve_poisson", (16, 128, 128), False),
    ],
)
def test_operator_against_roofline(harness, peak_rates, operator, size, backward):
    function = make_call(getattr(mmkernels, operator), *make_arguments(operator, size, "cpu"), backward)
    compare_with_roofline(harness, peak_rates, f"{operator}, {format_size(size)}", function)


@pytest.mark.parametrize(
    ("name", "dimension", "settings"),
    [
        ("direct", 2, {}),
        ("direct", 3, {}),
        ("U-Net in one pass", 2, {"method": "unet", "refine": 0}),
        ("U-Net refined", 2, {"method": "unet"}),
    ],
)
def test_register_against_roofline(harness, peak_rates, name, dimension, settings):
    (pair,) = make_phantom_pairs(dimension, 1)
    function = partial(mmreg.register, pair.fixed, pair.moving, pair.spacing, device="cpu", **settings)
    compare_with_roofline(harness, peak_rates, f"{name}, {format_size((1, *pair.fixed.shape))}", function)
