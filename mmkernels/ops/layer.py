"""`MovingMesh`: from a network's raw output to a deformation and its inverse."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmkernels.ops import local_fields
from mmkernels.ops.fields import curl, divergence, mark_folds
from mmkernels.ops.filters import blur
from mmkernels.ops.flow import validate_flow_options
from mmkernels.ops.fold_repair import repair_folds
from mmkernels.ops.monitor import SCALINGS, Bounds, monitor, validate_monitor_options
from mmkernels.ops.moving_mesh import moving_mesh
from mmkernels.ops.validation import (
    BOUNDARIES,
    Spacing,
    validate_channel_count,
    validate_choice,
    validate_field,
    validate_per_axis,
    validate_spacing,
)


class _Defaults(NamedTuple):
    smoothing: float | None
    rotation: str
    bounds: Bounds
    activation: str
    steps: int
    repair: bool


_LOCAL_DEFAULTS = _Defaults(None, "shared", (0.03, 8.0), "elu", 6, True)
_GLOBAL_DEFAULTS = _Defaults(2.0, "curl", (0.2, 8.0), "sigmoid", 10, False)
AUTOMATIC_SMOOTHING = 1.5  # in the units of `spacing`
AUTOMATIC_SMOOTHING_RANGE = (0.5, 1.5)  # in voxels of the finest axis, so that any unit of `spacing` works


def limit_velocity(velocity: Tensor, limit: float | None) -> Tensor:
    """Bound each component smoothly, in plain torch.

    Args:
        velocity: A tensor of any shape.
        limit: The bound, in the units of `velocity`. None or 0 means no bound.

    Returns:
        `limit` × tanh(`velocity` / `limit`), or `velocity` itself without a bound.
    """
    return limit * torch.tanh(velocity / limit) if limit else velocity


class MovingMesh(torch.nn.Module):
    """A network's last layer, without parameters. Zeros give the identity.

    It blurs its input, computes (μ, γ), calls `moving_mesh`, and repairs any folds. An option that is None
    takes the default for `scaling`, which is given below as "local / any other".

    Args:
        spacing: The distance between nodes: one number, or one per axis. None means 1.
        smoothing: σ of the Gaussian that blurs every channel, in the units of `spacing`. Default: 1.5, but
            from 0.5 to 1.5 voxels of the finest axis / 2.
        rotation: With `"curl"` the channels are raw μ, then γ: one channel in 2D and three in 3D. With
            `"velocity"` they are raw μ, then the D components of a velocity in voxels, whose curl is γ.
            `"shared"` needs `scaling="local"`, and is `"velocity"` without the channel of raw μ in 2D.
            Default: `"shared"` / `"curl"`.
        limit: With a velocity, bounds its components by `limit` × tanh(x / `limit`). It needs an explicit
            `rotation`.
        bounds: The range of μ, as for `monitor`. Default: (0.03, 8) / (0.2, 8).
        scaling: How μ gets a mean of 1. `"local"` adds the velocity's divergence to raw μ and balances the
            fields in each neighbourhood, which trains fastest. Any other value is passed to `monitor`.
        activation: As for `monitor`. Default: `"elu"` / `"sigmoid"`.
        steps: The number of time steps of the flow. Default: 6 / 10.
        integrator: `"rk4"`, `"euler"`, `"graded-rk4"` or `"graded-rk2"`.
        boundary: `"slide"` or `"dirichlet"`, as for `solve_div_curl`.
        repair: Whether to blur each displacement around its folded cells, so that `count_folds` is 0 for any
            finite input. Default: True / False.

    Raises:
        ValueError: An option is invalid. `spacing` is checked at each call, when the dimension is known.
    """

    # `reference.MovingMesh` replaces these.
    _blur = staticmethod(blur)
    _mark_folds = staticmethod(mark_folds)
    _moving_mesh = staticmethod(moving_mesh)

    def __init__(
        self,
        *,
        spacing: Spacing = None,
        smoothing: float | None = None,
        rotation: str | None = None,
        limit: float | None = None,
        bounds: Bounds | None = None,
        scaling: str = "local",
        activation: str | None = None,
        steps: int | None = None,
        integrator: str = "rk4",
        boundary: str = "slide",
        repair: bool | None = None,
    ) -> None:
        super().__init__()
        validate_choice("scaling", scaling, ("local", *SCALINGS))
        validate_choice("boundary", boundary, BOUNDARIES)
        is_local = scaling == "local"
        defaults = _LOCAL_DEFAULTS if is_local else _GLOBAL_DEFAULTS
        if limit is not None and not (rotation in ("velocity", "shared") and 0 < limit < math.inf):
            raise ValueError(f'limit must be a positive number, with rotation="velocity", not {limit!r}')
        if bounds is None:
            bounds = _GLOBAL_DEFAULTS.bounds if activation == "cubic" else defaults.bounds
        self.spacing = spacing
        self.smoothing = defaults.smoothing
        if smoothing is not None:
            (self.smoothing,) = validate_per_axis("smoothing", smoothing, 1)
        self.rotation = defaults.rotation if rotation is None else rotation
        self.limit = limit
        self.bounds = bounds
        self.scaling = scaling
        self.activation = defaults.activation if activation is None else activation
        self.steps = validate_flow_options(defaults.steps if steps is None else steps, integrator)
        self.integrator = integrator
        self.boundary = boundary
        self.repair = defaults.repair if repair is None else repair
        validate_monitor_options(bounds, "none", self.activation)
        rotations = ("shared", "curl", "velocity") if is_local else ("curl", "velocity")
        validate_choice("rotation", self.rotation, rotations)

    def channels(self, dimension: int) -> int:
        """Count the channels that the network must output.

        Args:
            dimension: 2 or 3.

        Returns:
            4 in 3D. In 2D it is 2, or 3 with `rotation="velocity"`.
        """
        return 2 if dimension == 2 and self.rotation != "velocity" else 1 + dimension

    def fields(self, raw: Tensor, *, spacing: Spacing = None) -> tuple[Tensor, Tensor]:
        """Compute the arguments of `moving_mesh`.

        Args:
            raw: The network's output, `(B, channels(D), *grid)`.
            spacing: Replaces the module's spacing for this call.

        Returns:
            `(mu, gamma)`. μ is `(B, 1, *grid)`, and γ has one channel in 2D and three in 3D.

        Raises:
            ValueError: `raw` has a wrong shape, or the spacing is not positive.
        """
        dimension = validate_field("raw", raw)
        validate_channel_count("raw", raw, self.channels(dimension))
        spacing = validate_spacing(self.spacing if spacing is None else spacing, dimension)
        raw = self._blur(raw, self._compute_sigmas(spacing))
        if self.scaling == "local":
            return self._compute_local_fields(raw, spacing)
        mu = monitor(raw[:, :1], bounds=self.bounds, scaling=self.scaling, activation=self.activation)
        if self.rotation == "curl":
            return mu, raw[:, 1:]
        return mu, curl(limit_velocity(raw[:, 1:], self.limit), spacing=spacing)

    def forward(self, raw: Tensor, *, spacing: Spacing = None) -> tuple[Tensor, Tensor]:
        """Compute the deformation and its inverse.

        Args:
            raw: The network's output, `(B, channels(D), *grid)`.
            spacing: Replaces the module's spacing for this call.

        Returns:
            The displacements `(forward, inverse)` in voxels, each `(B, D, *grid)`.

        Raises:
            ValueError: `raw` has a wrong shape, or the spacing is not positive.
        """
        spacing = self.spacing if spacing is None else spacing
        mu, gamma = self.fields(raw, spacing=spacing)
        displacements = self._moving_mesh(
            mu, gamma, spacing=spacing, steps=self.steps, integrator=self.integrator, boundary=self.boundary
        )
        if not self.repair:
            return displacements
        forward, inverse = (
            repair_folds(u, self.boundary, self._blur, self._mark_folds) for u in displacements
        )
        return forward, inverse

    def _compute_sigmas(self, spacing: Sequence[float]) -> list[float]:
        """Return σ of the input's blur in voxels of each axis."""
        if self.smoothing is not None:
            return [self.smoothing / h for h in spacing]
        low, high = AUTOMATIC_SMOOTHING_RANGE
        return local_fields.convert_length(min(max(AUTOMATIC_SMOOTHING / min(spacing), low), high), spacing)

    def _compute_local_fields(self, raw: Tensor, spacing: Sequence[float]) -> tuple[Tensor, Tensor]:
        if self.rotation == "curl":
            sources = local_fields.apply_high_pass(local_fields.SOURCE_GAIN * raw, spacing, self._blur)
        else:
            velocity = limit_velocity(local_fields.remove_large_offset(raw[:, -len(spacing) :]), self.limit)
            velocity = local_fields.taper_velocity(velocity, spacing)
            volume_change = divergence(velocity)
            if raw.shape[1] > len(spacing):
                raw_mu = local_fields.RAW_MU_WEIGHT * raw[:, :1]
                volume_change = volume_change + local_fields.apply_high_pass(raw_mu, spacing, self._blur)
            sources = torch.cat([volume_change, curl(velocity, spacing=spacing)], 1)
        sources = local_fields.limit_sources(sources)
        mu = local_fields.compute_local_mu(sources[:, :1], spacing, self.bounds, self.activation, self._blur)
        return mu, sources[:, 1:]
