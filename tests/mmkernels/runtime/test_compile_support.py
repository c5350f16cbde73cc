"""The operators under `torch.compile`."""

import pytest
import torch
from torch.func import grad, vmap

import mmkernels
from mmkernels import lowlevel


@pytest.fixture
def compile_fullgraph():
    """`torch.compile` of a whole graph, from a clean state."""
    torch.compiler.reset()
    return lambda function, **options: torch.compile(
        function, fullgraph=True, **{"backend": "aot_eager"} | options
    )


def test_compiled_operators_equal_eager_ones(operator, device, compile_fullgraph, assert_close_to_scale):
    tensors = operator.make_arguments(device)
    assert_close_to_scale(
        operator.run_with_gradients(tensors, compile_fullgraph(operator)),
        operator.run_with_gradients(tensors),
    )


@pytest.mark.parametrize(
    "operator", ["solve_poisson", "solve_div_curl-slide", "flow-points", "warp-linear", "blur"], indirect=True
)
def test_transforms_keep_their_derivatives_when_compiled(
    operator, device, compile_fullgraph, assert_close_to_scale
):
    tensors = operator.make_arguments(device)
    compute_gradients = grad(operator.sum_sines, operator.argnums)
    assert_close_to_scale(compile_fullgraph(compute_gradients)(*tensors), compute_gradients(*tensors))
    stacked = [x[:, None] for x in tensors]
    assert_close_to_scale(
        operator.run_with_gradients(stacked, compile_fullgraph(vmap(lambda *x: operator(*x)))),
        operator.run_with_gradients(stacked, vmap(operator)),
    )
    with pytest.raises(RuntimeError, match="jvp"):
        compile_fullgraph(lambda *x: torch.func.jvp(operator, x, x))(*tensors)


def test_compiled_operators_take_one_tensor_twice(
    device, compile_fullgraph, operators, assert_close_to_scale
):
    def use_tensor_twice(u):
        mu = u[:, :1].exp()
        return mmkernels.warp(u, u) + mmkernels.solve_div_curl(mu, mu)

    operator = operators["curl"]
    tensors = operator.make_arguments(device)
    assert_close_to_scale(
        operator.run_with_gradients(tensors, compile_fullgraph(use_tensor_twice)),
        operator.run_with_gradients(tensors, use_tensor_twice),
    )


def test_compiled_options_can_change_between_calls(
    device, compile_fullgraph, operators, assert_close_to_scale
):
    operator = operators["moving_mesh"]
    tensors = operator.make_arguments(device)
    function = compile_fullgraph(mmkernels.moving_mesh)
    for options in ({"spacing": (1.0, 2.0), "steps": 2}, {"spacing": (1.5, 1.0), "steps": 3}):
        assert_close_to_scale(function(*tensors, **options), mmkernels.moving_mesh(*tensors, **options))


def test_compiled_nearest_keeps_integers(device, compile_fullgraph, operators):
    image, u = operators["warp-nearest"].make_arguments(device)
    labels = (5 * image).short()
    assert torch.equal(
        compile_fullgraph(operators["warp-nearest"])(labels, u), operators["warp-nearest"](labels, u)
    )


class Loss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mesh = mmkernels.MovingMesh(spacing=1.5, steps=2)

    def forward(self, raw):
        forward, inverse = self.mesh(raw)
        return mmkernels.lncc(mmkernels.warp(raw, forward), mmkernels.warp(raw, inverse), 2.0)


def test_inductor_compiles_whole_loss(device, compile_fullgraph, operators, assert_close_to_scale):
    operator = operators["MovingMesh"]
    tensors = operator.make_arguments(device, dtype=torch.float64)
    assert_close_to_scale(
        operator.run_with_gradients(tensors, compile_fullgraph(Loss(), backend="inductor")),
        operator.run_with_gradients(tensors, Loss()),
    )


def test_dynamic_graph_handles_other_sizes_without_recompiling(
    device, compile_fullgraph, operators, assert_close_to_scale
):
    operator = operators["MovingMesh"]
    loss = compile_fullgraph(Loss(), dynamic=True)
    for stance, batch_size, grid in [("default", 3, (5, 7, 9)), ("fail_on_recompile", 2, (6, 11, 8))]:
        tensors = operator.make_arguments(device, grid, batch_size, torch.float64)
        with torch.compiler.set_stance(stance):
            assert_close_to_scale(
                operator.run_with_gradients(tensors, loss), operator.run_with_gradients(tensors, Loss())
            )


@pytest.mark.parametrize("call", ["flow(v, mu)", "Flow.apply(v, mu)[0]"])
def test_first_compiled_call_of_process_keeps_its_derivative(call, run_python):
    script = f"""
import torch, mmkernels
v, mu = torch.rand(1, 2, 5, 6), torch.ones(1, 1, 5, 6)
gradient = torch.func.grad(lambda v: mmkernels.{call}.sum())
print(torch.compile(gradient, fullgraph=True, backend="aot_eager")(v).sum().item(), gradient(v).sum().item())
"""
    compiled, eager = map(float, run_python(script))
    assert compiled == pytest.approx(eager)
    assert eager > 1


def test_operator_defined_after_compile_support_keeps_its_derivative(run_python):
    script = """
import torch
import mmkernels.runtime.compile_support
from mmkernels.runtime.dispatch import apply_operator
from mmkernels.runtime.operator import Operator

class TripleGradient(Operator):
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: 3 * grad)

gradient = torch.func.grad(lambda x: apply_operator(TripleGradient, x).sum())
print(torch.compile(gradient, fullgraph=True, backend="aot_eager")(torch.ones(1)).item())
"""
    assert run_python(script) == ["3.0"]


def test_compiled_lowlevel_kernels_equal_eager_ones(
    device, compile_fullgraph, operators, assert_close_to_scale
):
    def shrink_and_mark(u):
        return lowlevel.mark_folds(lowlevel.resample(3 * u, (5, 6)))

    (u,) = operators["count_folds"].make_arguments(device)
    assert_close_to_scale(compile_fullgraph(shrink_and_mark)(u), shrink_and_mark(u))
