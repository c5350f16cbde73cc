"""The registered kernels under torch's dispatcher: `opcheck`, meta tensors and `vmap`."""

import pytest
import torch
from torch.func import vmap

from mmkernels import lowlevel


def test_every_kernel_passes_opcheck(grid, device, make_kernel_calls):
    calls = make_kernel_calls(device, grid)
    assert {f"mmkernels::{kernel.__name__}" for kernel in calls} == {
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("mmkernels::")
    }
    for kernel, argument_lists in calls.items():
        for arguments in argument_lists:
            torch.library.opcheck(getattr(torch.ops.mmkernels, kernel.__name__).default, arguments)


def test_fused_operators_run_their_kernels(fused_operator, device):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fused_operator.run_with_gradients(fused_operator.make_arguments(device))
    names = " ".join(event.name for event in profile.events())
    assert "mmkernels::" in names
    assert not [name for name in ("grid_sampler", "fft", "convolution") if name in names]


def test_meta_tensors_give_shapes_and_types(operator, grid, device):
    actual, expected = (
        operator.run_with_gradients(operator.make_arguments(target_device, grid))
        for target_device in ("meta", device)
    )
    assert [(x.shape, x.dtype, x.is_meta) for x in actual] == [(x.shape, x.dtype, True) for x in expected]


def test_vmap_and_backward_through_it_equal_larger_batch(operator, grid, device, assert_close_to_scale):
    def call_with_vmap(*tensors):
        stacked = [x.unflatten(0, (3, 2)).transpose(0, 1) for x in tensors]
        return vmap(operator, in_dims=1)(*stacked).flatten(0, 1)

    tensors = operator.make_arguments(device, grid, 6)
    assert_close_to_scale(
        operator.run_with_gradients(tensors, call_with_vmap), operator.run_with_gradients(tensors)
    )


def test_vmap_over_one_argument_equals_loop(operator, device, assert_close_to_scale):
    def call_in_loop(*tensors):
        return torch.stack([operator(*tensors[:-1], last) for last in tensors[-1]])

    *unmapped, last = operator.make_arguments(device)
    tensors = [*unmapped, torch.stack([last, 0.9 * last, 1.1 * last])]
    assert_close_to_scale(
        operator.run_with_gradients(tensors, vmap(operator, (*[None] * len(unmapped), 0))),
        operator.run_with_gradients(tensors, call_in_loop),
    )


@pytest.mark.parametrize("is_inference", [False, True])
def test_skip_dispatcher_hides_kernels_only_in_inference_mode(is_inference):
    x = torch.rand(1, 1, 4, 5)
    with torch.profiler.profile() as profiler, lowlevel.skip_dispatcher(), torch.inference_mode(is_inference):
        actual = lowlevel.resample(x, (3, 3))
    assert torch.equal(actual, lowlevel.resample(x, (3, 3)))
    assert ("mmkernels::resample" in {event.name for event in profiler.events()}) != is_inference
