"""What every operator does with unusual tensors, and under torch's global settings."""

import math

import pytest
import torch

from mmkernels.linalg import interpolation, spectral_systems
from mmkernels.runtime import plans

LAYOUTS = {
    "channels-last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "transposed": lambda x: x.mT.contiguous().mT,
    "strided": lambda x: torch.stack([x, -x], -1)[..., 0],
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_are_independent_of_argument_layout(operator, layout, grid, device, assert_close_to_scale):
    tensors = [LAYOUTS[layout](x) for x in operator.make_arguments(device, grid)]
    assert_close_to_scale(
        operator.run_with_gradients(tensors),
        operator.run_with_gradients([x.clone(memory_format=torch.contiguous_format) for x in tensors]),
    )


def test_gradients_are_independent_of_output_gradient_layout(
    differentiable_operator, device, assert_close_to_scale
):
    tensors = [x.requires_grad_() for x in differentiable_operator.make_arguments(device)]
    result = differentiable_operator(*tensors)
    for layout in LAYOUTS.values():
        grad = layout(result.detach())
        contiguous_grad = grad.clone(memory_format=torch.contiguous_format)
        assert_close_to_scale(
            *(torch.autograd.grad(result, tensors, x, retain_graph=True) for x in (grad, contiguous_grad))
        )


def test_empty_batch_gives_empty_result(operator, grid, device):
    tensors = operator.make_arguments(device, grid)
    torch.testing.assert_close(
        operator.run_with_gradients([x[:0] for x in tensors]),
        [x[:0] for x in operator.run_with_gradients(tensors)],
    )


def test_one_float64_argument_makes_computation_float64(
    differentiable_operator, device, assert_close_to_scale
):
    tensors = differentiable_operator.make_arguments(device)
    expected = differentiable_operator(*(x.double() for x in tensors))
    for i in range(len(tensors)):
        actual = differentiable_operator(*(x.double() if k == i else x for k, x in enumerate(tensors)))
        assert actual.dtype == torch.float64
        assert_close_to_scale(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_are_computed_in_float32(differentiable_operator, dtype, device, assert_close_to_scale):
    tensors = differentiable_operator.make_arguments(device, dtype=dtype)
    result, *grads = differentiable_operator.run_with_gradients(tensors)
    expected, *expected_grads = differentiable_operator.run_with_gradients([x.float() for x in tensors])
    assert (result.dtype, {grad.dtype for grad in grads}) == (torch.float32, {dtype})
    assert_close_to_scale(result, expected)
    assert_close_to_scale(grads, expected_grads, torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["solve_poisson", "warp-linear", "blur", "lncc", "jacobian_determinant"])
def test_integers_are_computed_in_float32(name, device, operators):
    tensors = [(5 * x).short() for x in operators[name].make_arguments(device)]
    torch.testing.assert_close(operators[name](*tensors), operators[name](*(x.float() for x in tensors)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_results_are_independent_of_autocast(operator, dtype, solve_method, device, assert_close_to_scale):
    tensors = operator.make_arguments(device)
    with torch.autocast(device, dtype):
        actual = operator.run_with_gradients(tensors)
    expected = operator.run_with_gradients(tensors)
    assert actual[0].dtype == expected[0].dtype
    assert_close_to_scale(actual, expected)


@pytest.fixture
def set_matmul_precision():
    before = torch.get_float32_matmul_precision()
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("precision", ["high", "medium"])
@pytest.mark.parametrize("name", ["solve_poisson", "solve_div_curl-slide", "blur"])
def test_results_are_independent_of_matmul_precision(
    name, precision, device, operators, set_matmul_precision, assert_close_to_scale
):
    tensors = operators[name].make_arguments(device, (64, 64))
    expected = operators[name].reference.run_with_gradients([x.double() for x in tensors])
    set_matmul_precision(precision)
    assert_close_to_scale(operators[name].run_with_gradients(tensors), expected)


def test_results_are_independent_of_default_dtype_and_device(operator, solve_method, grid, device):
    tensors = operator.make_arguments(device, grid)
    clear_caches()
    expected = operator.run_with_gradients(tensors)
    clear_caches()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            actual = operator.run_with_gradients(tensors)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(operator.run_with_gradients(tensors), expected)  # from the same caches


def clear_caches():
    for module in (plans, interpolation, spectral_systems):
        for function in vars(module).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()


class TensorWithMetadata(torch.Tensor):
    """Like MONAI's `MetaTensor`: every result has this type, and an attribute that each operation copies."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, cls):
                x.affine = torch.eye(4, dtype=torch.float64)
        return result


def test_tensor_subclass_gives_same_results(operator, solve_method, grid, device):
    tensors = operator.make_arguments(device, grid)
    for subclass_indices in {operator.argnums, *((index,) for index in operator.argnums)}:
        clear_caches()
        actual = operator.run_with_gradients(
            [x.as_subclass(TensorWithMetadata) if i in subclass_indices else x for i, x in enumerate(tensors)]
        )
        expected = operator.run_with_gradients(tensors)
        assert {type(x) for x in expected} == {torch.Tensor}
        torch.testing.assert_close([x.as_subclass(torch.Tensor) for x in actual], expected)


def test_gradients_are_correct_after_first_call_in_inference_mode(
    fused_operator, solve_method, device, assert_close_to_scale
):
    tensors = fused_operator.make_arguments(device, dtype=torch.float64)
    with torch.inference_mode():
        actual = fused_operator(*tensors)
    assert_close_to_scale(
        [actual, *fused_operator.run_with_gradients(tensors)[1:]],
        fused_operator.reference.run_with_gradients(tensors),
    )


def test_nan_propagates_only_within_its_item(differentiable_operator, grid, solve_method, device):
    for i in range(len(differentiable_operator.argument_types)):
        tensors = differentiable_operator.make_arguments(device, grid, 3)
        tensors[i][1, 0, *([0] if tensors[i].ndim == 3 else [2] * len(grid))] = math.nan
        if "points" in differentiable_operator.argument_types:
            tensors[2][:, 1] = 2.25  # so that some point reads it
        elif differentiable_operator.name == "warp" and i == 0:
            tensors[1] *= 0.01  # so that some voxel reads it
        result, *grads = differentiable_operator.run_with_gradients(tensors)
        assert result.isnan().flatten(1).any(1).tolist() == [False, True, False]
        assert all(grad[[0, 2]].isfinite().all() for grad in grads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_extreme_values_affect_only_their_item(fused_operator, dtype, grid, device, assert_close_to_scale):
    """An index outside its grid would access the adjacent items, or crash."""
    tensors = fused_operator.make_arguments(device, grid, 3, dtype)
    expected = [x[[0, 2]] for x in fused_operator.run_with_gradients(tensors)]
    for value in (math.nan, math.inf, -math.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 1e5, 0, -1):
        for i in range(len(tensors)):
            extreme = [x.clone() for x in tensors]
            extreme[i][1] = value
            assert_close_to_scale([x[[0, 2]] for x in fused_operator.run_with_gradients(extreme)], expected)


def test_flow_with_zero_mu_is_not_finite(grid, device, operators):
    v, mu = operators["flow-rk4"].make_arguments(device, grid)
    assert not operators["flow-rk4"](v, torch.zeros_like(mu)).isfinite().any()


@pytest.fixture
def deterministic_mode():
    torch.use_deterministic_algorithms(True)  # which also fills uninitialised memory with NaN
    yield
    torch.use_deterministic_algorithms(False)


def test_deterministic_mode_is_reproducible_or_raises(operator, grid, device, deterministic_mode):
    tensors = operator.make_arguments(device, grid)
    try:
        first = operator.run_with_gradients(tensors)
        second = operator.run_with_gradients(tensors)
    except RuntimeError as error:
        if device == "cpu" or "deterministic" not in str(error):
            raise
    else:
        assert all(map(torch.equal, first, second))


def test_call_changes_no_argument_setting_or_random_state(operator, grid, solve_method, device):
    def get_global_state():
        smallest_normal = torch.tensor(torch.finfo(torch.float32).tiny)
        return (
            torch.get_rng_state().tolist(),
            torch.cuda.get_rng_state().tolist() if device == "cuda" else None,
            torch.get_num_threads(),
            torch.get_default_dtype(),
            torch.get_float32_matmul_precision(),
            torch.is_grad_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            (smallest_normal / 8).view(torch.int32).item(),  # zero if denormals are flushed
        )

    tensors = operator.make_arguments(device, grid)
    before = get_global_state()
    operator.run_with_gradients(tensors)
    assert get_global_state() == before
    assert all(map(torch.equal, tensors, operator.make_arguments(device, grid)))


def test_backward_leaves_its_gradient_unchanged(differentiable_operator, solve_method, device):
    result = differentiable_operator(
        *(x.requires_grad_() for x in differentiable_operator.make_arguments(device))
    )
    grad = result.detach().clone()
    result.backward(grad)
    assert torch.equal(grad, result)


@pytest.fixture
def set_thread_count():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("batch_size", "shape"), [(1, (131, 127)), (5, (61, 67)), (2, (7, 37, 41))], ids=str)
@pytest.mark.parametrize(
    "fused_operator",
    ["solve_poisson", "flow-points", "moving_mesh", "warp-linear", "blur", "count_folds"],
    indirect=True,
)
def test_partitioning_items_between_threads_changes_only_rounding(
    fused_operator, batch_size, shape, set_thread_count, make_node_coordinates, assert_close_to_scale
):
    tensors = fused_operator.make_arguments("cpu", shape, batch_size)
    if "points" in fused_operator.argument_types:
        tensors[2] = (make_node_coordinates(shape, "cpu") + tensors[0]).float().flatten(2).mT
    set_thread_count(1)
    expected = fused_operator.run_with_gradients(tensors)
    for thread_count in (2, 3, 7):
        set_thread_count(thread_count)
        actual = fused_operator.run_with_gradients(tensors)
        assert_close_to_scale(actual, expected)
        assert all(map(torch.equal, actual, fused_operator.run_with_gradients(tensors)))
