"""The flow dφ/dt = V(φ) / (t + (1 − t) μ(φ)), which turns a velocity into a displacement."""

import math
from typing import Any

import torch
from torch import Tensor

from mmkernels.backends import Backend
from mmkernels.backends.kernel_arguments import KernelArguments, Launch
from mmkernels.backends.replay import allocate_tensor
from mmkernels.ops.validation import (
    INTEGRATORS,
    promote_tensors,
    validate_choice,
    validate_field,
    validate_points,
    validate_step_count,
    validate_vector_field,
)
from mmkernels.runtime.dispatch import apply_operator, register_kernel
from mmkernels.runtime.operator import Operator, call_once_differentiable

Directions = tuple[bool, bool]  # whether to integrate φ, and whether to integrate φ⁻¹
FORWARD: Directions = True, False
INVERSE: Directions = False, True
BOTH_DIRECTIONS: Directions = True, True

_TABLEAUS = {"rk4": "rk4", "euler": "euler", "graded-rk4": "rk4", "graded-rk2": "rk2"}


def flow(
    v: Tensor,
    mu: Tensor,
    *,
    steps: int = 10,
    integrator: str = "rk4",
    inverse: bool = False,
    points: Tensor | None = None,
) -> Tensor:
    """Integrate dφ/dt = V(φ) / (t + (1 − t) μ(φ)) from t = 0 to 1.

    V and μ are interpolated linearly, and beyond the grid their edge repeats. The gradient is the exact
    adjoint of the discrete steps, and cannot be differentiated again.

    Args:
        v: The velocity V in voxels, `(B, D, *grid)`.
        mu: The monitor function μ, `(B, 1, *grid)`. It must be positive, which is not checked.
        steps: The number of time steps.
        integrator: `"rk4"`, which is Kutta's 3/8 rule; `"euler"`; `"graded-rk4"`, whose steps are shorter
            near t = 0, where a small μ makes the flow fast; or `"graded-rk2"`, the midpoint rule with those
            steps.
        inverse: Whether to integrate from t = 1 to 0, which gives φ⁻¹.
        points: Start positions in voxels, `(B, N, D)`. None means every node.

    Returns:
        The displacement φ(x) − x in voxels: `(B, D, *grid)`, or `(B, N, D)` with `points`.

    Raises:
        ValueError: The shapes or devices disagree, `steps` is not a positive integer, or `integrator` is
            unknown.
    """
    _validate_tensors(v, mu, points)
    step_count = validate_flow_options(steps, integrator)
    directions = INVERSE if inverse else FORWARD
    return apply_operator(IntegrateFlow, v, mu, step_count, integrator, directions, points)[0]


def validate_flow_options(steps: int, integrator: str) -> int:
    """Return `steps` as an int."""
    validate_choice("integrator", integrator, INTEGRATORS)
    return validate_step_count(steps)


class IntegrateFlow(Operator):
    """The displacement and the trajectory, for validated arguments."""

    @staticmethod
    def forward(
        v: Tensor, mu: Tensor, step_count: int, integrator: str, directions: Directions, points: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        keep_trajectory = v.requires_grad or mu.requires_grad or (points is not None and points.requires_grad)
        displacement, trajectory = integrate_flow(
            *_convert_tensors(v, mu, points), step_count, integrator, *directions, keep_trajectory
        )
        if points is not None:  # always a copy: autograd forbids changing a view in place
            displacement = displacement.mT.clone(memory_format=torch.contiguous_format)
        return displacement, trajectory

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        v, mu, step_count, integrator, directions, points = inputs
        _, trajectory = output
        ctx.options = step_count, integrator, *directions
        ctx.save_for_backward(v, mu, points, trajectory)
        ctx.mark_non_differentiable(trajectory)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        v, mu, points, trajectory = ctx.saved_tensors
        grad = grad if points is None else grad.mT
        grad_v, grad_mu, grad_points = call_once_differentiable(
            integrate_flow_adjoint, grad, trajectory, *_convert_tensors(v, mu, points), *ctx.options
        )
        return grad_v, grad_mu, None, None, None, None if points is None else grad_points.sum(1).mT


class Flow(Operator):
    """`flow` as a `torch.autograd.Function`, with a first derivative.

    `Flow.apply(v, mu, steps, integrator, inverse, points)` takes the arguments of that function by position,
    and returns `(displacement, trajectory)`. The trajectory is what the backward pass reads: the displacement
    after each step but the last. It is empty if no argument requires a gradient.

    With `inverse=None` one call integrates both directions. The displacement then has the D forward
    components followed by the D inverse ones: `(B, 2D, *grid)`, or `(B, N, 2D)` with `points`.
    """

    backward = staticmethod(IntegrateFlow.backward)

    @staticmethod
    def forward(
        v: Tensor,
        mu: Tensor,
        steps: int = 10,
        integrator: str = "rk4",
        inverse: bool | None = False,
        points: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        _validate_tensors(v, mu, points)
        return IntegrateFlow.forward(v, mu, *_convert_options(steps, integrator, inverse), points)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        v, mu, *options, points = inputs
        IntegrateFlow.setup_context(ctx, (v, mu, *_convert_options(*options), points), output)


def _validate_tensors(v: Tensor, mu: Tensor, points: Tensor | None) -> None:
    validate_vector_field("v", v)
    validate_field("mu", mu, 1, like=v)
    if points is not None:
        validate_points(points, like=v)


def _convert_options(steps: int, integrator: str, inverse: bool | None) -> tuple[int, str, Directions]:
    """Return the options of `Flow` as `IntegrateFlow` takes them."""
    directions = BOTH_DIRECTIONS if inverse is None else INVERSE if inverse else FORWARD
    return validate_flow_options(steps, integrator), integrator, directions


def _convert_tensors(v: Tensor, mu: Tensor, points: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the tensors as the kernels take them: of one type, with points as `(B, D, N)`."""
    if points is None:
        v, mu = promote_tensors(v, mu)
        return v, mu, None
    v, mu, points = promote_tensors(v, mu, points)
    return v, mu, points.mT


class TexelArguments(KernelArguments):
    v: Tensor
    mu: Tensor
    texels: Tensor
    zero_texels: Tensor | None = None
    is_fields: bool = False


class FlowArguments(KernelArguments):
    texels: Tensor
    points: Tensor | None
    displacement: Tensor
    trajectory: Tensor
    grad_points: Tensor | None = None
    step_count: int
    is_first_pass_inverse: bool
    is_graded: bool


_FLOW_SCHEMA = (
    "Tensor v, Tensor mu, Tensor? points, int step_count, str integrator, bool forward, bool inverse"
)


@register_kernel(f"({_FLOW_SCHEMA}, bool keep_trajectory) -> (Tensor, Tensor)")
def integrate_flow(
    backend: Backend,
    v: Tensor,
    mu: Tensor,
    points: Tensor | None,
    step_count: int,
    integrator: str,
    forward: bool,
    inverse: bool,
    keep_trajectory: bool,
) -> tuple[Tensor, Tensor]:
    """Return the displacement in each direction, and the trajectory. `points` are `(B, D, *particles)`."""
    batch_size, dimension, *grid = v.shape
    pass_count = 2 if forward and inverse else 1
    particle_shape = grid if points is None else points.shape[2:]
    particle_count = math.prod(particle_shape)
    displacement = allocate_tensor(v, (batch_size, pass_count * dimension, *particle_shape))
    kept_step_count = step_count - 1 if keep_trajectory else 0
    trajectory = allocate_tensor(v, (batch_size, pass_count, kept_step_count, dimension, particle_count))
    arguments = FlowArguments(
        texels=_pack_texels(backend, v, mu),
        points=points,
        displacement=displacement,
        trajectory=trajectory,
        step_count=step_count,
        is_first_pass_inverse=not forward,
        is_graded=integrator.startswith("graded"),
    )
    backend.launch_kernel(
        Launch(
            f"flow_{_TABLEAUS[integrator]}",
            arguments,
            like=v,
            pass_count=pass_count,
            element_count=particle_count,
        )
    )
    return displacement, trajectory


@register_kernel(f"(Tensor grad, Tensor trajectory, {_FLOW_SCHEMA}) -> (Tensor, Tensor, Tensor)")
def integrate_flow_adjoint(
    backend: Backend,
    grad: Tensor,
    trajectory: Tensor,
    v: Tensor,
    mu: Tensor,
    points: Tensor | None,
    step_count: int,
    integrator: str,
    forward: bool,
    inverse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `v`, `mu` and, for each direction, any `points`."""
    if trajectory.shape[2] < step_count - 1:  # under torch.func, the forward pass sees no `requires_grad`
        _, trajectory = integrate_flow(v, mu, points, step_count, integrator, forward, inverse, True)
    batch_size, pass_count, _, dimension, particle_count = trajectory.shape
    grad_texels = _allocate_texels(v)
    texels = _pack_texels(backend, v, mu, zero_texels=grad_texels)
    point_count = 0 if points is None else particle_count
    grad_points = allocate_tensor(v, (batch_size, pass_count, dimension, point_count))
    arguments = FlowArguments(
        texels=texels,
        points=points,
        displacement=grad,
        trajectory=trajectory,
        grad_points=grad_points,
        step_count=step_count,
        is_first_pass_inverse=not forward,
        is_graded=integrator.startswith("graded"),
    )
    backend.launch_kernel(
        Launch(
            f"flow_adjoint_{_TABLEAUS[integrator]}",
            arguments,
            like=v,
            accumulator=grad_texels,
            pass_count=pass_count,
            element_count=particle_count,
        )
    )
    grad_v = allocate_tensor(v, v.shape)
    grad_mu = allocate_tensor(v, (batch_size, 1, *v.shape[2:]))
    backend.launch_kernel(Launch("unpack", TexelArguments(v=grad_v, mu=grad_mu, texels=grad_texels), like=v))
    return grad_v, grad_mu, grad_points


def _allocate_texels(v: Tensor) -> Tensor:
    return allocate_tensor(v, (v.shape[0], *v.shape[2:], 4))


def _pack_texels(backend: Backend, v: Tensor, mu: Tensor, zero_texels: Tensor | None = None) -> Tensor:
    """Return the texels of V and μ, and fill `zero_texels` with zeros. `mu` may be the fields (μ − 1, γ)."""
    arguments = TexelArguments(
        v=v, mu=mu, texels=_allocate_texels(v), zero_texels=zero_texels, is_fields=bool(mu.shape[1] > 1)
    )
    backend.launch_kernel(Launch("pack", arguments, like=v))
    return arguments.texels
