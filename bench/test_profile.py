"""The profile of a call: the time in each kernel on a GPU, or in each of torch's operators on a CPU."""

import pytest
from torch.profiler import ProfilerActivity, profile

import mmkernels
from mmkernels.testing import format_size, make_arguments, make_call
from mmreg.diagnostics.timing import measure_seconds

from .test_operators import SIZES
from .test_registration import make_batch_call, parametrize_batch_methods

MAX_LISTED_KERNELS = 20


def record_profile(harness, name, function):
    """Add a row with the total time in kernels. Its JSON lists the slowest under `kernels`."""
    is_gpu = harness.device == "cuda"
    measure_seconds(function, harness.device)  # compiles the kernels
    with profile(activities=[ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU]) as profiler:
        harness.benchmark.pedantic(measure_seconds, (function, harness.device))
    kernels = [
        {"name": event.key[:160], "calls": event.count, "ms": microseconds / 1e3}
        for event in profiler.key_averages()
        if (microseconds := event.self_device_time_total if is_gpu else event.self_cpu_time_total)
    ]
    kernels.sort(key=lambda kernel: -kernel["ms"])
    total_ms = sum(kernel["ms"] for kernel in kernels)
    launch_count = sum(kernel["calls"] for kernel in kernels)
    note = f"{launch_count} launches, {kernels[0]['ms'] / total_ms:.0%} in {kernels[0]['name'][:40]}"
    harness.record_row(f"in kernels: {name}", "ms", total_ms, note=note)
    harness.benchmark.extra_info.update(launches=launch_count, kernels=kernels[:MAX_LISTED_KERNELS])


@pytest.mark.parametrize("size_name", ["2d-large", "3d-large"])
@pytest.mark.parametrize("operator", ["solve_poisson", "moving_mesh", "warp", "lncc"])
def test_operator_profile(harness, operator, size_name):
    size = SIZES[size_name][harness.device]
    tensors, options = make_arguments(operator, size, harness.device)
    function = make_call(getattr(mmkernels, operator), tensors, options, backward=True)
    record_profile(harness, f"{operator}, forward+backward, {format_size(size)}", function)


@parametrize_batch_methods
def test_register_batch_profile(harness, name, dimension, settings):
    register, shape = make_batch_call(harness.device, dimension, settings)
    record_profile(harness, f"register_batch, {name}, {format_size(shape)}", register)
