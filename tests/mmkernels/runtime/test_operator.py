"""The derivatives of the operators under autograd and `torch.func`."""

import inspect

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, vmap

from mmkernels import SolvePoisson

ONCE_DIFFERENTIABLE = {"flow", "moving_mesh", "MovingMesh", "warp", "compose"}


def test_func_grad_equals_autograd(differentiable_operator, device, assert_close_to_scale):
    tensors = differentiable_operator.make_arguments(device)
    actual = grad(differentiable_operator.sum_sines, differentiable_operator.argnums)(*tensors)
    assert_close_to_scale(
        actual, differentiable_operator.run_with_gradients(tensors, differentiable_operator.sum_sines)[1:]
    )


def test_vmap_of_grad_gives_each_items_gradient(differentiable_operator, device, assert_close_to_scale):
    tensors = differentiable_operator.make_arguments(device, batch_size=3)
    actual = vmap(grad(differentiable_operator.sum_sines, differentiable_operator.argnums))(
        *(x[:, None] for x in tensors)
    )
    assert_close_to_scale(
        [x[:, 0] for x in actual],
        differentiable_operator.run_with_gradients(tensors, differentiable_operator.sum_sines)[1:],
    )


def test_double_backward_is_correct_or_raises(differentiable_operator, device):
    tensors = [
        x.requires_grad_() for x in differentiable_operator.make_arguments(device, dtype=torch.float64)
    ]
    if differentiable_operator.name not in ONCE_DIFFERENTIABLE:
        assert torch.autograd.gradgradcheck(differentiable_operator, tensors, fast_mode=True)
        return
    # The sum's own gradient is constant, which is the case that `once_differentiable` lets through.
    first = torch.autograd.grad(differentiable_operator(*tensors).sum(), tensors, create_graph=True)
    with pytest.raises(NotImplementedError, match="only once"):
        first[-1].square().sum().backward()
    with pytest.raises(NotImplementedError, match="only once"):
        grad(lambda *x: grad(differentiable_operator.sum_sines)(*x).square().sum())(*tensors)


def test_forward_mode_is_correct_or_raises(differentiable_operator, device, assert_close_to_scale):
    tensors = tuple(differentiable_operator.make_arguments(device, dtype=torch.float64))

    def differentiate_by_duals():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(
                differentiable_operator(*map(forward_ad.make_dual, tensors, tensors))
            ).tangent

    for differentiate in (
        differentiate_by_duals,
        lambda: torch.func.jvp(differentiable_operator, tensors, tensors)[1],
    ):
        if differentiable_operator.name in {
            "monitor",
            "to_grid",
            "curl",
            "divergence",
            "jacobian_determinant",
        }:
            assert_close_to_scale(
                differentiate(), torch.autograd.functional.jvp(differentiable_operator, tensors, tensors)[1]
            )
        else:
            with pytest.raises(NotImplementedError, match="jvp"):
                differentiate()


@pytest.mark.parametrize("operator", ["flow-rk4", "warp-linear"], indirect=True)
def test_forward_mode_through_backward_raises(operator, device):
    tensors = [x.requires_grad_() for x in operator.make_arguments(device)]
    result = operator(*tensors)
    ones = torch.ones_like(result)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        torch.autograd.grad(result, tensors, forward_ad.make_dual(ones, ones))


def test_operator_signature_binds_missing_keyword_and_excess_arguments_as_python_does():
    signature = inspect.signature(SolvePoisson.forward)
    for args, kwargs in [(("f", None), {}), (("f",), {}), ((), {"f": "f"})]:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        assert (bound.args, bound.kwargs) == (("f", None), {})
    with pytest.raises(TypeError, match="too many"):
        signature.bind("f", None, None)
