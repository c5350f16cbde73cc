import math
import re

import numpy as np
import pytest
import torch

import mmkernels
from mmkernels import MovingMesh


def get_error_message(operator, tensors, i, invalid, error_type=ValueError):
    """Return the message of the error when `invalid` replaces the tensor at index `i`."""
    with pytest.raises(error_type) as raised:
        operator(*tensors[:i], invalid, *tensors[i + 1 :])
    return str(raised.value)


def test_wrong_rank_raises_with_name_and_shape(operator, device):
    tensors = operator.make_arguments(device)
    for i, (name, x) in enumerate(zip(operator.argument_types, tensors, strict=True)):
        for invalid in (x[0], x[None, None]):
            assert re.match(
                f"{name} .*{re.escape(str(tuple(invalid.shape)))}",
                get_error_message(operator, tensors, i, invalid),
            )


def test_axis_under_three_nodes_raises_with_shape(operator, grid, device):
    tensors = operator.make_arguments(device, (2, *grid[1:]))
    assert re.search(
        rf"at least 3 nodes.*\(2, \d, 2, {grid[1]}", get_error_message(operator, tensors, 0, tensors[0])
    )


def test_wrong_channel_count_raises_with_shape(operator, grid, device):
    tensors = operator.make_arguments(device, grid)
    for i, (name, argument_type) in enumerate(operator.argument_types.items()):
        if argument_type != "image" or i:
            invalid = torch.cat([tensors[i]] * 2, 2 if argument_type == "points" else 1)
            message = get_error_message(operator, tensors, i, invalid)
            assert message.startswith(name)
            assert str(tuple(invalid.shape)) in message


@pytest.mark.parametrize(
    "operator",
    ["solve_div_curl-slide", "flow-rk4", "flow-points", "moving_mesh", "warp-linear", "lncc", "compose"],
    indirect=True,
)
def test_mismatched_batch_grid_or_device_raises_with_both_shapes(operator, device):
    tensors = operator.make_arguments(device)
    last = tensors[-1]
    for invalid in (last[:1], last[..., :-1], last.to("meta")):
        message = get_error_message(operator, tensors, len(tensors) - 1, invalid)
        assert str(tuple(invalid.shape)) in message
        assert str(tuple(tensors[0].shape)) in message


def test_arrays_and_complex_tensors_raise_type_error(operator, device):
    tensors = operator.make_arguments(device)
    for i, (name, x) in enumerate(zip(operator.argument_types, tensors, strict=True)):
        assert re.match(
            f"{name} must be .*ndarray", get_error_message(operator, tensors, i, x.cpu().numpy(), TypeError)
        )
        assert re.match(
            f"{name} must be .*complex", get_error_message(operator, tensors, i, x.cfloat(), TypeError)
        )


@pytest.mark.parametrize("grid", [(2**15, 2**14), (3, 2**24)])
def test_grid_over_size_limit_raises(grid, device):
    with pytest.raises(ValueError, match="over 536870911 nodes"):
        mmkernels.count_folds(torch.zeros((), device=device).expand(1, 2, *grid))


@pytest.mark.parametrize(
    ("name", "option", "values"),
    [
        ("solve_poisson", "spacing", [0, -1, math.nan, math.inf, (1, 2, 3), (1, 0), "12", (1, None)]),
        ("solve_div_curl-slide", "boundary", ["periodic", None]),
        ("flow-rk4", "steps", [0, -1, 2.5, 2**31, None]),
        ("flow-rk4", "integrator", ["rk2"]),
        ("warp-linear", "mode", ["bilinear"]),
        ("blur", "sigma", [-1, math.nan, math.inf, (1, 2, 3), None]),
        ("monitor", "bounds", [(0, 8), (1, 8), (0.2, 1), (0.2, math.inf), (math.nan, 2), (0.2,)]),
        ("monitor", "scaling", ["twice"]),
        ("monitor", "activation", ["relu"]),
    ],
)
def test_invalid_option_raises_with_its_name(name, option, values, device, operators):
    for value in values:
        with pytest.raises(ValueError, match=f"^{option} must be"):
            operators[name].with_options(**{option: value})(*operators[name].make_arguments(device))


@pytest.mark.parametrize(
    "options",
    [
        {"rotation": "twist"},
        {"rotation": "shared", "scaling": "once"},
        {"scaling": "twice"},
        {"limit": 10.0},
        {"limit": 0.0, "rotation": "velocity"},
        {"smoothing": -1},
        {"steps": 0},
        {"integrator": "rk2"},
        {"boundary": "periodic"},
        {"bounds": (0.05, 8.0), "activation": "cubic"},
    ],
    ids=str,
)
def test_module_constructor_rejects_invalid_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        MovingMesh(**options)


@pytest.mark.parametrize(
    "spacing", [2, np.float32(2), np.array([2, 2]), torch.tensor(2.0), torch.tensor([2, 2])]
)
def test_options_can_be_numpy_or_torch_numbers(spacing, device, operators, assert_close_to_scale):
    operator = operators["moving_mesh"]
    tensors = operator.make_arguments(device)
    actual = operator.with_options(spacing=spacing, steps=np.int64(2)).run_with_gradients(tensors)
    assert_close_to_scale(
        actual, operator.with_options(spacing=(2.0, 2.0), steps=2).run_with_gradients(tensors)
    )


@pytest.mark.parametrize(
    ("function", "name", "options", "message"),
    [
        ("SolvePoisson", "solve_poisson", [0], "spacing must be"),
        ("SolveDivCurl", "solve_div_curl-slide", [None, "periodic"], "boundary must be"),
        ("Flow", "flow-rk4", [0], "steps must be"),
    ],
)
def test_autograd_function_validates_its_arguments(function, name, options, message, device, operators):
    apply = getattr(mmkernels, function).apply
    first, *others = operators[name].make_arguments(device)
    with pytest.raises(ValueError, match=message):
        apply(first, *others, *options)
    with pytest.raises(ValueError, match="grid of 2 or 3 axes"):
        apply(first[0], *others)
