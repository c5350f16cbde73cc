"""Resolves a user's `Settings` into the configuration of each stage."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pkgutil import resolve_name
from typing import Any

from mmkernels.lowlevel import validate_monitor_options
from mmreg.config.defaults import (
    COMMON_DEFAULTS,
    LABEL_WEIGHT,
    LABEL_WEIGHT_BESIDE_MSE,
    MIN_HEART_EXTENT,
    VARIANCE_DAMPING,
    get_defaults,
    get_guided_defaults,
)
from mmreg.config.length_scale import estimate_length_scale, scale_lengths
from mmreg.config.presets import apply_preset
from mmreg.config.registry import CROSS_CONTRAST_LOSSES, CUSTOM_LOSS, LOSSES, METHODS, MIXED_GEOMETRY_LOSSES
from mmreg.config.resolved import (
    LABELED_THICK_SLICES,
    DeformationConfig,
    LossConfig,
    OptimizerConfig,
    ThickSliceConfig,
)
from mmreg.config.settings import FIELDS_DISABLING_FALLBACK, Settings, fill_settings
from mmreg.core.errors import InputError, prefix_errors
from mmreg.core.lattice import Lattice
from mmreg.losses.autograd import LossFunction, make_callable_loss_factory
from mmreg.losses.base import LossFactory
from mmreg.losses.penalty import PenaltyFunction
from mmreg.models.weights import LOCKED_SETTINGS
from mmreg.solver.identity_stage import IdentityStage
from mmreg.solver.moving_mesh_stage import MovingMeshStage
from mmreg.solver.problem import MovingMeshConfig
from mmreg.solver.stage import Stage

_import_object = cache(resolve_name)


@dataclass(frozen=True)
class RegistrationConfig:
    """A resolved registration.

    Attributes:
        settings: What a result records: every default filled in, and no directory, which may name a person.
        moving_mesh: The configuration of the deformable stage.
        is_loss_provisional: Whether the loss is the default, which evidence of another contrast may replace.
    """

    settings: Settings
    moving_mesh: MovingMeshConfig
    is_loss_provisional: bool = False

    @property
    def supports_mixed_geometry(self) -> bool:
        """Whether every stage can fit a batch of several geometries."""
        config = self.moving_mesh
        return (
            config.method.supports_mixed_geometry
            and self.settings.loss in MIXED_GEOMETRY_LOSSES
            and not config.penalties
            and config.deformation.has_fused_monitor
            and config.deformation.boundary == "slide"
        )

    def make_stages(self) -> list[Stage]:
        """Return the stages in the order in which they run, after any global alignment."""
        stage_type = MovingMeshStage if self.settings.deformable else IdentityStage
        return [stage_type(self.moving_mesh)]

    def make_lattice(self, shape: Sequence[int], spacing: Sequence[float]) -> Lattice:
        """Return the lattice on which an image of this shape and physical spacing is fitted."""
        deformation = self.moving_mesh.deformation
        scaled_spacing = [h / deformation.length_scale for h in spacing]
        return Lattice.from_image(shape, scaled_spacing, deformation.thick_slices.spacing_scale)


def resolve_settings(
    settings: Settings,
    dimension: int,
    extent: float = math.inf,
    *,
    spacing: Sequence[float] | None = None,
    length_scale: float | None = None,
    defaults: Mapping[str, Any] | None = None,
    has_labels: bool = False,
    is_incompressible: bool = False,
    read_stored: bool = True,
    loss_function: LossFunction | None = None,
    penalty: PenaltyFunction | None = None,
) -> RegistrationConfig:
    """Fill each None of `settings` from its preset, the method's stored settings, or else the defaults.

    Args:
        settings: The user's settings.
        dimension: 2 or 3.
        extent: The length of the image's longest side in millimetres. Default lengths shrink for a small one.
        spacing: The image's voxel size in millimetres, which with `extent` identifies a small animal. Its
            images are solved as if enlarged to a human's scale. None assumes a human.
        length_scale: The heart's size relative to an adult human's, if it is known without `spacing`.
        defaults: Values by field name that replace the method's defaults.
        has_labels: Whether label maps guide the fit, which changes some defaults.
        is_incompressible: Whether the fit has an incompressible region, likewise.
        read_stored: False for a network that is yet to be trained.
        loss_function: The user's callable, if `settings.loss` is `CUSTOM_LOSS`.
        penalty: The user's penalty on the displacement.

    Raises:
        InputError: The settings contradict each other or the U-Net's weights.
    """
    settings = apply_preset(settings, dimension)
    method_type = _import_object(METHODS[settings.method])
    stored = method_type.read_stored_settings(settings, dimension) if read_stored else {}
    is_loss_provisional = settings.loss is None and "loss" not in stored
    if length_scale is None:
        length_scale = 1.0 if spacing is None else estimate_length_scale(spacing, extent)
    if length_scale < 1 and not method_type.expects_human_scale(settings):
        length_scale = 1.0
    # These describe the network's output, so they have the same value at any scale.
    locked = {name: stored[name] for name in LOCKED_SETTINGS if name in stored}
    guided_defaults = get_guided_defaults(settings.method, dimension, has_labels, is_incompressible)
    settings, has_default_schedule = _fill_defaults(
        settings,
        dimension,
        min(extent / MIN_HEART_EXTENT, length_scale),
        tuple((scale_lengths(stored, length_scale) | locked).items()),
        tuple((guided_defaults | dict(defaults or {})).items()),
    )
    values = scale_lengths(vars(settings), 1 / length_scale) | locked
    if has_default_schedule and settings.loss == COMMON_DEFAULTS["loss"]:
        values["variance_damping"] = VARIANCE_DAMPING[dimension]
        values["has_descent_prior"] = True
    with prefix_errors("invalid settings", ValueError):
        validate_monitor_options(values["bounds"], values["scaling"], values["activation"])
    moving_mesh = MovingMeshConfig(
        method=method_type.from_settings(values),
        make_loss=_choose_loss_factory(values["loss"], loss_function),
        loss=LossConfig(
            window_sigma=values["window"],
            is_cross_contrast=values["loss"] in CROSS_CONTRAST_LOSSES,
            label_weight=LABEL_WEIGHT_BESIDE_MSE if "mse" in values["loss"] else LABEL_WEIGHT,
        ),
        deformation=DeformationConfig(
            smoothness=values["smoothness"],
            wavelength=values["wavelength"],
            rotation_weight=values["rotation"],
            bounds=values["bounds"],
            activation=values["activation"],
            scaling=values["scaling"],
            boundary=values["boundary"],
            integrator=values["integrator"],
            step_count=values["steps"],
            thick_slices=LABELED_THICK_SLICES if has_labels else ThickSliceConfig(),
            length_scale=length_scale,
        ),
        optimizer=OptimizerConfig(learning_rate=values["rate"], levels=values["levels"]),
        penalties=() if penalty is None else (penalty,),
    )
    if settings.weights:
        settings = replace(settings, weights=os.path.basename(settings.weights))
    return RegistrationConfig(settings, moving_mesh, is_loss_provisional)


@lru_cache(maxsize=32)  # validating the settings again would take 5% of a U-Net's pass
def _fill_defaults(
    settings: Settings,
    dimension: int,
    scale: float,
    stored: tuple[tuple[str, Any], ...],
    overrides: tuple[tuple[str, Any], ...],
) -> tuple[Settings, bool]:
    """Return the filled settings, and whether the schedule is the method's default."""
    values = scale_lengths(get_defaults(settings.method, dimension) | dict(overrides), scale)
    is_tuned = any(getattr(settings, x) not in (None, values.get(x)) for x in FIELDS_DISABLING_FALLBACK)
    if is_tuned:
        values["refit"] = "never"
    return fill_settings(fill_settings(settings, dict(stored)), values), not is_tuned and not overrides


def _choose_loss_factory(name: str, loss_function: LossFunction | None) -> LossFactory:
    if name != CUSTOM_LOSS:
        return _import_object(LOSSES[name])
    if loss_function is None:
        raise InputError(
            f"loss={name!r} records that a callable was used; pass that callable to register as loss="
        )
    return make_callable_loss_factory(loss_function)
