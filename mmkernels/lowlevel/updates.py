"""The model's and the optimiser's steps of an iteration."""

from torch import Tensor

from mmkernels.ops import (
    incompressibility,
    iteration,
)
from mmkernels.runtime.padding import Grids


def apply_monitor(raw: Tensor, bounds: Tensor, *, grids: Grids | None = None) -> tuple[Tensor, Tensor]:
    """Compute `mmkernels.monitor` of raw μ, with `scaling="once"` and the sigmoid, and subtract 1.

    Args:
        raw: `(B, C, *grid)`: raw μ, then γ. C is 2 in 2D and 4 in 3D.
        bounds: `(B, 2)`: the lowest and the highest μ before its scaling.
        grids: Those of the items, in a batch of several geometries.

    Returns:
        `(fields, derivative)`. The fields are μ − 1, then γ. The derivative, `(B, 1, *grid)`, is that of the
            activation divided by its mean, for `apply_monitor_adjoint`.
    """
    return iteration.apply_monitor(raw, bounds, grids=grids)


def apply_monitor_adjoint(
    grad_fields: Tensor, fields: Tensor, derivative: Tensor, *, grids: Grids | None = None
) -> Tensor:
    """Apply the adjoint of `apply_monitor`.

    Args:
        grad_fields: The gradient of `fields`.
        fields: As that call returned it.
        derivative: Likewise.
        grids: Those of the items, in a batch of several geometries.

    Returns:
        The gradient of `raw`.
    """
    return iteration.apply_monitor_adjoint(grad_fields, fields, derivative, grids=grids)


def constrain_mu(fields: Tensor, constraint: Tensor) -> Tensor:
    """Blend μ toward 1 inside a mask, and scale it outside, so that its mean is 1 again.

    Args:
        fields: `(B, C, *grid)`: μ − 1, then γ. C is 2 in 2D and 4 in 3D.
        constraint: `(B, 2, *grid)`: 1 − mask, then that times the weights of the mean, scaled to a sum of 1.

    Returns:
        The fields with mask + (1 − mask) × μ / its weighted mean in place of μ.
    """
    return incompressibility.constrain_mu(fields, constraint)


def constrain_mu_adjoint(grad: Tensor, fields: Tensor, constraint: Tensor) -> Tensor:
    """Apply the adjoint of `constrain_mu`.

    Args:
        grad: The gradient of its result.
        fields: As in that call.
        constraint: As in that call.

    Returns:
        The gradient of `fields`.
    """
    return incompressibility.constrain_mu_adjoint(grad, fields, constraint)


def multiply_elements(x: Tensor, factors: Tensor) -> Tensor:
    """Multiply two tensors of one shape, in a kernel that a recorded iteration can contain.

    Args:
        x: `(B, C, *grid)`.
        factors: Likewise.

    Returns:
        A new tensor, `(B, C, *grid)`.
    """
    return iteration.multiply_elements(x, factors)


def add_to_first_channel(x: Tensor, addend: Tensor) -> Tensor:
    """Add to the first channel of a copy of `x`, in a kernel that a recorded iteration can contain.

    Args:
        x: `(B, C, *grid)`.
        addend: `(B, 1, *grid)`.

    Returns:
        A new tensor, `(B, C, *grid)`.
    """
    return iteration.add_to_first_channel(x, addend)


def step_adam(
    parameters: Tensor,
    grad: Tensor,
    first_moment: Tensor,
    second_moment: Tensor,
    hyperparameters: Tensor,
    is_shared: bool,
) -> None:
    """Take a step of Adam with Nesterov's momentum and without bias correction, in place.

    Args:
        parameters: `(B, ...)` with N values for each item, contiguous.
        grad: Their gradient.
        first_moment: Its running mean, contiguous.
        second_moment: The running mean of its square, `(B, N)` and contiguous. If it is shared, it is that of
            the squared norm, as `(B, count_partial_sums(N))` terms.
        hyperparameters: `(B, 4)`: the learning rate, β₁, β₂, and the ε that is added to the second moment.
        is_shared: Whether an item's parameters share one second moment.
    """
    iteration.step_adam(parameters, grad, first_moment, second_moment, hyperparameters, is_shared)
