"""The model's and the optimiser's steps of an iteration."""

import torch
from torch import Tensor

from mmkernels.ops.monitor import compute_mean, make_mean_weights


def apply_monitor(raw: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `mmkernels.lowlevel.apply_monitor` from a shifted sigmoid.

    Args:
        raw: `(B, C, *grid)`: raw μ, then γ.
        bounds: `(B, 2)`: the range of the activation.

    Returns:
        μ − 1 and γ, and the activation's derivative divided by its mean.
    """
    low, high = bounds.T.reshape(2, -1, *[1] * (raw.ndim - 1))
    sigmoid = torch.sigmoid(raw[:, :1] + torch.log((1 - low) / (high - 1)))
    activation = low + (high - low) * sigmoid
    mean = compute_mean(activation)
    return torch.cat([activation / mean - 1, raw[:, 1:]], 1), (high - low) * sigmoid * (1 - sigmoid) / mean


def apply_monitor_adjoint(grad_fields: Tensor, fields: Tensor, derivative: Tensor) -> Tensor:
    """Compute `mmkernels.lowlevel.apply_monitor_adjoint` by the chain rule.

    Args:
        grad_fields: The gradient of `fields`.
        fields: The first result of `apply_monitor`.
        derivative: The second.

    Returns:
        The gradient of `raw`.
    """
    grad_mu = grad_fields[:, :1]
    weights = make_mean_weights(fields.shape[2:], fields.dtype, fields.device)
    grad_dot_mu = (grad_mu * (fields[:, :1] + 1)).sum(tuple(range(2, fields.ndim)), keepdim=True)
    return torch.cat([(grad_mu - weights * grad_dot_mu) * derivative, grad_fields[:, 1:]], 1)


def multiply_elements(x: Tensor, factors: Tensor) -> Tensor:
    """Compute `mmkernels.lowlevel.multiply_elements`.

    Args:
        x: `(B, C, *grid)`.
        factors: Likewise.

    Returns:
        Their product.
    """
    return x * factors


def add_to_first_channel(x: Tensor, addend: Tensor) -> Tensor:
    """Compute `mmkernels.lowlevel.add_to_first_channel`.

    Args:
        x: `(B, C, *grid)`.
        addend: `(B, 1, *grid)`.

    Returns:
        `x` with `addend` added to its first channel.
    """
    return torch.cat([x[:, :1] + addend, x[:, 1:]], 1)


def step_adam(
    parameters: Tensor,
    grad: Tensor,
    first_moment: Tensor,
    second_moment: Tensor,
    hyperparameters: Tensor,
    is_shared: bool,
) -> None:
    """Compute `mmkernels.lowlevel.step_adam`, in place.

    Args:
        parameters: `(B, ...)`.
        grad: Their gradient.
        first_moment: Its running mean.
        second_moment: That of its square. If it is shared, only the sum of each row matches the kernel's.
        hyperparameters: `(B, 4)`: the learning rate, β₁, β₂ and ε.
        is_shared: Whether an item's parameters share one second moment.
    """
    parameters, grad, first_moment = (x.flatten(1) for x in (parameters, grad, first_moment))
    rate, beta1, beta2, epsilon = hyperparameters.split(1, 1)
    squares = grad.square().sum(1, keepdim=True) / second_moment.shape[1] if is_shared else grad.square()
    first_moment.lerp_(grad, 1 - beta1)
    second_moment.lerp_(squares, 1 - beta2)
    variance = second_moment.sum(1, keepdim=True) if is_shared else second_moment
    parameters -= rate * first_moment.lerp(grad, 1 - beta1) / (variance + epsilon).sqrt()


def constrain_mu(fields: Tensor, constraint: Tensor) -> Tensor:
    """Compute `mmkernels.lowlevel.constrain_mu`.

    Args:
        fields: `(B, C, *grid)`: μ − 1, then γ. C is 2 in 2D and 4 in 3D.
        constraint: `(B, 2, *grid)`: 1 − mask, then that times the weights of the mean, scaled to a sum of 1.

    Returns:
        The fields with mask + (1 − mask) × μ / its weighted mean in place of μ.
    """
    freedom, weights = constraint.split(1, 1)
    mean = (weights * fields[:, :1]).sum(tuple(range(1, fields.ndim)), keepdim=True)
    return torch.cat([freedom * (fields[:, :1] - mean) / (1 + mean), fields[:, 1:]], 1)


def constrain_mu_adjoint(grad: Tensor, fields: Tensor, constraint: Tensor) -> Tensor:
    """Compute `mmkernels.lowlevel.constrain_mu_adjoint`.

    Args:
        grad: The gradient of its result.
        fields: As in that call.
        constraint: As in that call.

    Returns:
        The gradient of `fields`.
    """
    return torch.func.vjp(lambda x: constrain_mu(x, constraint), fields)[1](grad)[0]
