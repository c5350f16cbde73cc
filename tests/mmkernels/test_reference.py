"""The fused operators against their reference implementations, and both against finite differences."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mmkernels
from mmkernels import reference

sizes = st.sampled_from([3, 4, 5, 7, 8, 13, 16, 17, 31, 33, 49, 67])
grids = st.tuples(sizes, sizes) | st.tuples(st.integers(3, 9), st.integers(3, 13), st.integers(3, 19))


def test_reference_has_same_signature(fused_operator):
    assert inspect.signature(getattr(reference, fused_operator.name)) == inspect.signature(
        getattr(mmkernels, fused_operator.name)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_values_and_gradients_equal_reference(fused_operator, dtype, grid, device, assert_close_to_scale):
    tensors = fused_operator.make_arguments(device, grid, dtype=dtype)
    assert_close_to_scale(
        fused_operator.run_with_gradients(tensors),
        fused_operator.reference.run_with_gradients([x.double() for x in tensors]),
    )


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(shape=grids, batch_size=st.integers(1, 3), seed=st.integers(0, 1000))
def test_any_shape_equals_reference(fused_operator, device, assert_close_to_scale, shape, batch_size, seed):
    tensors = fused_operator.make_arguments(device, shape, batch_size, torch.float64, seed)
    assert_close_to_scale(
        fused_operator.run_with_gradients(tensors), fused_operator.reference.run_with_gradients(tensors)
    )


@pytest.mark.parametrize("shape", [(101, 131), (5, 37, 53)], ids=str)
def test_float32_values_equal_reference_on_prime_sizes(fused_operator, shape, device, assert_close_to_scale):
    tensors = fused_operator.make_arguments(device, shape, 1)
    if fused_operator.options.get("mode") == "nearest":
        tensors[1] = tensors[1].round() + 0.25  # away from ties, which rounding decides
    assert_close_to_scale(
        fused_operator(*tensors), fused_operator.reference(*(x.double() for x in tensors)), 1e-4
    )


def test_gradients_equal_finite_differences(differentiable_operator, grid, device):
    tensors = [
        x.requires_grad_() for x in differentiable_operator.make_arguments(device, grid, dtype=torch.float64)
    ]
    assert torch.autograd.gradcheck(differentiable_operator, tensors, fast_mode=True, nondet_tol=1e-10)


@pytest.mark.parametrize("name", ["solve_div_curl-slide", "flow-points", "moving_mesh", "warp-linear"])
def test_every_entry_of_jacobian_equals_finite_differences(name, device, operators):
    tensors = [x.requires_grad_() for x in operators[name].make_arguments(device, (4, 5), 1, torch.float64)]
    assert torch.autograd.gradcheck(operators[name], tensors, nondet_tol=1e-10)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_reference_computes_half_types_in_float32(fused_operator, dtype, device, assert_close_to_scale):
    tensors = fused_operator.make_arguments(device, dtype=dtype)
    with torch.autocast(device, dtype):
        actual = fused_operator.reference(*tensors)
    expected = fused_operator.reference(*(x.float() for x in tensors))
    assert actual.dtype == expected.dtype == fused_operator(*tensors).dtype
    assert_close_to_scale(actual, expected)


def test_empty_batch_equals_reference(fused_operator, grid, device):
    tensors = [x[:0] for x in fused_operator.make_arguments(device, grid)]
    torch.testing.assert_close(
        fused_operator.run_with_gradients(tensors), fused_operator.reference.run_with_gradients(tensors)
    )
