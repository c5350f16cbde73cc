"""Validation at the operators' public edge. The kernels trust what has passed through here."""

import math
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

Spacing = float | Sequence[float] | None

# The kernels address one grid's texels with 32 bits, and hold coordinates in float32.
MAX_NODE_COUNT = 2**29 - 1
MAX_AXIS_SIZE = 2**24 - 32

BOUNDARIES = ("slide", "dirichlet")
INTEGRATORS = ("rk4", "euler", "graded-rk4", "graded-rk2")
MODES = ("linear", "nearest")


def validate_field(name: str, x: Tensor, channel_count: int | None = None, like: Tensor | None = None) -> int:
    """Check a `(B, C, *grid)` tensor, with the batch, grid and device of `like`, and return its dimension."""
    validate_real_tensor(name, x, like)
    shape = x.shape
    if len(shape) not in (4, 5):
        raise ValueError(f"{name} must be (B, C, *grid) with a grid of 2 or 3 axes, not {tuple(shape)}")
    grid = shape[2:]
    node_count = math.prod(grid)
    for size in grid:
        if size < 3:
            raise ValueError(f"{name} needs at least 3 nodes along each axis, but is {tuple(shape)}")
        if size > MAX_AXIS_SIZE or node_count > MAX_NODE_COUNT:
            raise ValueError(
                f"{name} is {tuple(shape)}: over {MAX_NODE_COUNT} nodes, or {MAX_AXIS_SIZE} along an axis"
            )
    if like is not None and (shape[0] != like.shape[0] or grid != like.shape[2:]):
        raise ValueError(f"{name} is {tuple(shape)}, but needs the batch and grid of {tuple(like.shape)}")
    if channel_count is not None:
        validate_channel_count(name, x, channel_count)
    return len(grid)


def validate_channel_count(name: str, x: Tensor, channel_count: int) -> None:
    if x.shape[1] != channel_count:
        raise ValueError(f"{name} must have {channel_count} channel(s), but is {tuple(x.shape)}")


def validate_vector_field(name: str, x: Tensor, like: Tensor | None = None) -> None:
    """Check a field with one channel per grid axis."""
    validate_channel_count(name, x, validate_field(name, x, like=like))


def validate_points(x: Tensor, like: Tensor) -> None:
    validate_real_tensor("points", x, like)
    if (
        x.ndim != 3
        or x.shape[0] != like.shape[0]
        or x.shape[2] != like.ndim - 2
        or x.shape[1] > MAX_NODE_COUNT
    ):
        raise ValueError(f"points must be (B, N, D) for a field of {tuple(like.shape)}, not {tuple(x.shape)}")


def validate_real_tensor(name: str, x: Tensor, like: Tensor | None) -> None:
    if not isinstance(x, Tensor) or x.is_complex():
        actual_type = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a real tensor, not {actual_type}")
    if like is not None and x.device != like.device:
        raise ValueError(
            f"{name} {tuple(x.shape)} is on {x.device}, but {tuple(like.shape)} is on {like.device}"
        )


def validate_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, not {value!r}")


def validate_step_count(value: int) -> int:
    """Return `value`, which may be a NumPy or torch integer, as an int."""
    if not (isinstance(value, int) or hasattr(value, "__index__")) or not 1 <= value < 2**31:
        raise ValueError(f"steps must be a whole number of at least 1, not {value!r}")
    return operator.index(value)


def validate_per_axis(name: str, value: float | Sequence[float], dimension: int) -> tuple[float, ...]:
    """Return one finite, non-negative float per axis, from a sequence or from one number for all."""
    is_scalar = not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0
    entries: Any = [value] * dimension if is_scalar else value
    values = [
        float(x) if isinstance(x, (int, float)) or hasattr(x, "__float__") else math.nan for x in entries
    ]
    if len(values) != dimension or not all(0 <= x < math.inf for x in values):
        raise ValueError(f"{name} must be {dimension} finite numbers, none negative, not {value!r}")
    return tuple(values)


def validate_spacing(value: Spacing, dimension: int) -> tuple[float, ...]:
    """Return one positive float per axis. None means 1."""
    if value is None:
        return (1.0,) * dimension
    values = validate_per_axis("spacing", value, dimension)
    if not all(h > 0 for h in values):
        raise ValueError(f"spacing must be positive, not {value!r}")
    return values


def promote_tensors(*tensors: Tensor) -> Sequence[Tensor]:
    """Return the tensors in float64 if any has that type, and otherwise in float32."""
    dtypes = [x.dtype for x in tensors]
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    return tensors if dtypes == [dtype] * len(tensors) else [x.to(dtype) for x in tensors]
