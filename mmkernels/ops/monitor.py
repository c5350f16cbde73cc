"""The monitor function μ: inside positive bounds, and of mean 1."""

import math

import torch
from torch import Tensor

from mmkernels.linalg.spectral import make_trapezoid_weights
from mmkernels.ops.validation import promote_tensors, validate_choice, validate_field

Bounds = tuple[float, float]
SCALINGS = ("centered", "balanced", "once", "iterative", "none")
SCALING_ITERATION_COUNT = 25  # as in Buhr (2024)


def monitor(
    raw: Tensor, *, bounds: Bounds = (0.2, 8.0), scaling: str = "centered", activation: str = "sigmoid"
) -> Tensor:
    """Compute μ: a smooth activation onto `bounds` that maps 0 to 1, then a scaling to a mean of 1.

    The mean has trapezoid weights.

    Args:
        raw: Unconstrained values, `(B, 1, *grid)`.
        bounds: The range `(low, high)` of μ, with 0 < low < 1 < high.
        scaling: `"balanced"` shrinks the larger of the excess over 1 and the shortfall, which keeps the
            bounds, but maps a `raw` of one sign to 1 with a gradient of zero. `"centered"` avoids that by
            subtracting the mean of `raw` first. `"once"` divides by the mean, which can exceed the bounds.
            `"iterative"` divides and clamps 25 times. `"none"` leaves the mean as it is.
        activation: A shifted `"sigmoid"`; the `"cubic"` of a sigmoid from Buhr (2024), equation 4.10, which
            holds for the bounds (0.2, 8) only; or `"elu"`, which is 1 + `raw` from 0 to the upper bound,
            and decays exponentially to the lower one.

    Returns:
        μ, `(B, 1, *grid)`.

    Raises:
        ValueError: `raw` has a wrong shape, or an option is invalid.
    """
    validate_field("raw", raw, 1)
    validate_monitor_options(bounds, scaling, activation)
    (raw,) = promote_tensors(raw)
    low, high = bounds
    if scaling == "centered":
        raw = raw - compute_mean(raw.nan_to_num(0, 0, 0))
    mu = _apply_activation(raw, bounds, activation)
    if scaling == "none":
        return mu.clamp(low, high)
    weights = make_mean_weights(mu.shape[2:], mu.dtype, mu.device)
    if scaling == "once":
        return _divide_by_mean(mu.clamp(low, high), weights)
    if scaling in ("centered", "balanced"):
        return balance_about_one(mu, weights).clamp(low, high)
    for _ in range(SCALING_ITERATION_COUNT):
        mu = _divide_by_mean(mu.clamp(low, high), weights)
    return mu.clamp(low, high)


def _apply_activation(raw: Tensor, bounds: Bounds, activation: str) -> Tensor:
    low, high = bounds
    if activation == "elu":
        return (1 + (1 - low) * torch.nn.functional.elu(raw / (1 - low))).clamp(max=high)
    t = torch.tanh(raw / 2)  # in this variable, zero gives exactly 1
    if activation == "cubic":
        return 1 + t * (79 / 30 + t * (31 / 10 + t * (19 / 15)))
    return 1 + 2 * (1 - low) * (high - 1) * t / ((high - 1) * (1 - t) + (1 - low) * (1 + t))


def validate_monitor_options(bounds: Bounds, scaling: str, activation: str) -> None:
    """Check the options of `mmkernels.monitor`.

    Args:
        bounds: `(low, high)`, with 0 < low < 1 < high.
        scaling: `"centered"`, `"balanced"`, `"once"`, `"iterative"` or `"none"`.
        activation: `"sigmoid"`, `"elu"`, or `"cubic"` with the bounds (0.2, 8).

    Raises:
        ValueError: An option is invalid. The message names it.
    """
    validate_choice("scaling", scaling, SCALINGS)
    validate_choice("activation", activation, ("sigmoid", "cubic", "elu"))
    if len(bounds) != 2 or not 0 < bounds[0] < 1 < bounds[1] < math.inf:
        raise ValueError(f"bounds must be (low, high) with 0 < low < 1 < high, not {bounds!r}")
    if activation == "cubic" and tuple(bounds) != (0.2, 8.0):
        raise ValueError(f"the cubic activation holds for the bounds (0.2, 8) only, not {bounds!r}")


def make_mean_weights(grid: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Make the weights of the mean over a grid by the trapezoid rule, in plain torch.

    Args:
        grid: The number of nodes along each axis, at least 2.
        dtype: The type of the result.
        device: Its device.

    Returns:
        A tensor of the shape `grid`, which sums to 1.
    """
    weights = torch.ones((), dtype=dtype, device=device)
    for size in grid:
        weights = weights[..., None] * (make_trapezoid_weights(size, dtype, device) / (size - 1))
    return weights


def compute_mean(x: Tensor) -> Tensor:
    """Compute the mean over the grid by the trapezoid rule, in plain torch.

    Args:
        x: `(B, C, *grid)`.

    Returns:
        `(B, C, 1, 1)` in 2D and `(B, C, 1, 1, 1)` in 3D.
    """
    return _sum_weighted(x, make_mean_weights(x.shape[2:], x.dtype, x.device))


def _sum_weighted(x: Tensor, weights: Tensor) -> Tensor:
    return (x * weights).sum(tuple(range(2, x.ndim)), keepdim=True)


def _divide_by_mean(mu: Tensor, weights: Tensor) -> Tensor:
    return mu / (1 + _sum_weighted(mu - 1, weights))  # exactly 1 where μ ≡ 1, whatever the weights sum to


def balance_about_one(mu: Tensor, weights: Tensor) -> Tensor:
    """Return μ of mean 1, by shrinking the larger of its excess over 1 and its shortfall."""

    def compute_shrink_factor(side: Tensor, other_side: Tensor) -> Tensor:
        is_larger = side > other_side  # neither is at μ ≡ 1, where the ratio would be 0 / 0
        return torch.where(is_larger, other_side / torch.where(is_larger, side, 1), 1)

    change = mu - 1
    excess = _sum_weighted(change.relu(), weights)
    shortfall = _sum_weighted((-change).relu(), weights)
    excess_factor = compute_shrink_factor(excess, shortfall)
    shortfall_factor = compute_shrink_factor(shortfall, excess)
    return 1 + change * torch.where(change >= 0, excess_factor, shortfall_factor)
