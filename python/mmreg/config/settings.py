"""The settings of a registration as users give them: flat, validated, and None for a default."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from mmreg.config.registry import CUSTOM_LOSS, LOSSES, METHODS
from mmreg.core.errors import InputError
from mmreg.core.validators import (
    make_option,
    validate_choice,
    validate_count,
    validate_fields,
    validate_flag,
    validate_non_negative,
    validate_non_negative_count,
    validate_option_names,
    validate_path,
    validate_positive,
)

Preset = Literal["paper", "thesis"]
Activation = Literal["sigmoid", "cubic"]
Scaling = Literal["once", "balanced", "iterative", "none"]
Boundary = Literal["slide", "dirichlet"]
Integrator = Literal["rk4", "euler", "graded-rk4"]
TransformType = Literal["none", "translation", "rigid", "affine"]
Alignment = Literal["auto", TransformType]
Schedule = Literal["none", "cardiac", "scale-free"]
Refit = Literal["auto", "never"]
Output = Literal["velocity", "mu+velocity"]

UNET = ("unet",)
SIREN = ("siren",)

MAX_STEP_COUNT = 10_000  # the error of the flow reaches that of rounding with far fewer


class Level(NamedTuple):
    """One level of the pyramid.

    Attributes:
        voxel: The voxel size of the deformation's mesh, in millimetres.
        iterations: The number of optimiser iterations.
        steps: The number of time steps of the flow.
        detail: The voxel size of the images in the loss, in millimetres.
    """

    voxel: float
    iterations: int
    steps: int
    detail: float


def _validate_loss(name: str, value: Any) -> str:
    return value if value == CUSTOM_LOSS else validate_choice(name, value, LOSSES)


def _validate_bounds(name: str, value: Any) -> tuple[float, float]:
    message = f"{name} must be (low, high) with 0 < low < 1 < high, not {value!r}"
    try:
        low, high = (validate_positive(name, bound) for bound in value)
    except (TypeError, ValueError):
        raise InputError(message) from None
    if not low < 1 < high:
        raise InputError(message)
    return low, high


def _validate_step_count(name: str, value: Any) -> int:
    return validate_count(name, value, maximum=MAX_STEP_COUNT)


def _validate_levels(name: str, value: Any) -> tuple[Level, ...]:
    try:
        levels = [Level(*level) for level in value]
    except TypeError:
        levels = []
    if not levels:
        raise InputError(f"{name} must be one or more of (voxel, iterations, steps, detail), not {value!r}")
    return tuple(
        Level(
            validate_positive("a level's voxel", level.voxel),
            validate_count("a level's iterations", level.iterations),
            _validate_step_count("a level's steps", level.steps),
            validate_positive("a level's detail", level.detail),
        )
        for level in levels
    )


# The names of these fields are stored in results and weights files, and are part of a cohort's digest.
# In their metadata, `methods` lists the methods that a field applies to where that is not all of them, and
# `disables_fallback` marks the fields that the fallback registration would override.
@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a pair is registered.

    Lengths are millimetres. None selects the value of the preset, of the U-Net's weights, or the default for
    the method and the image's dimension, in that order.

    Raises:
        InputError: A value is out of range, or does not apply to `method`.
    """

    method: str = make_option("The model that produces μ and γ.", METHODS, "direct")
    preset: Preset | None = make_option(
        "The settings of a publication. Other settings override it.", get_args(Preset), disables_fallback=True
    )
    slices: bool = make_option("Register a volume slice by slice, in 2D.", validate_flag, False)
    loss: str | None = make_option(
        "The dissimilarity to minimise: mse is squared error, lncc local and ncc global correlation, "
        "mi mutual information, and mind the error of self-similarity descriptors.",
        _validate_loss,
        listed_choices=LOSSES,
    )
    window: float | None = make_option(
        "σ of the local correlation's Gaussian window.", validate_positive, disables_fallback=True
    )
    smoothness: float | None = make_option(
        "The length below which detail in the deformation is damped.",
        validate_positive,
        disables_fallback=True,
    )
    wavelength: float | None = make_option(
        "The shortest wavelength that μ and γ contain.", validate_positive, disables_fallback=True
    )
    rotation: float | None = make_option(
        "The weight of rotation, γ, relative to volume change, μ.", validate_positive, disables_fallback=True
    )
    bounds: tuple[float, float] | None = make_option(
        "The range of the local volume change μ, before it is scaled to mean 1.", _validate_bounds
    )
    activation: Activation | None = make_option(
        "The function that maps raw μ into its bounds. cubic requires the bounds (0.2, 8).",
        get_args(Activation),
    )
    scaling: Scaling | None = make_option("How μ is scaled to mean 1.", get_args(Scaling))
    boundary: Boundary | None = make_option(
        "Whether points on the image's boundary slide along it or stay fixed.", get_args(Boundary)
    )
    integrator: Integrator | None = make_option("The rule for a time step of the flow.", get_args(Integrator))
    steps: int | None = make_option(
        "The number of time steps of the flow for the final fields.", _validate_step_count
    )
    rate: float | None = make_option(
        "The optimiser's learning rate.", validate_positive, disables_fallback=True
    )
    levels: tuple[Level, ...] | None = make_option(
        "The pyramid, from coarse to fine. The U-Net is trained on the last level, and refined on all.",
        _validate_levels,
        disables_fallback=True,
    )
    refit: Refit | None = make_option(
        "Direct: also run the scale-free schedule if a smooth deformation explains the motion. A preset, or "
        "changing window, smoothness, wavelength, rotation, rate or levels, makes the default never.",
        get_args(Refit),
        methods=("direct",),
    )
    weights: str | None = make_option(
        "U-Net: a file from mmreg train, instead of the shipped 2D cardiac weights.",
        validate_path,
        methods=UNET,
    )
    refine: int | None = make_option(
        "U-Net: iterations of the direct method after the network's pass.",
        validate_non_negative_count,
        methods=UNET,
    )
    output: Output | None = make_option(
        "Networks: output a velocity whose divergence is raw μ and whose curl is γ, or raw μ and a velocity.",
        get_args(Output),
        methods=UNET + SIREN,
    )
    limit: float | None = make_option(
        "Networks: a soft bound on that velocity, in voxels; 0 for none.",
        validate_non_negative,
        methods=UNET + SIREN,
    )
    smoothing: float | None = make_option(
        "Networks: σ of a blur on raw μ and γ, which are also band-limited to the wavelength; 0 for neither.",
        validate_non_negative,
        methods=UNET + SIREN,
    )
    width: int | None = make_option("SIREN: the number of units in a layer.", validate_count, methods=SIREN)
    depth: int | None = make_option("SIREN: the number of sine layers.", validate_count, methods=SIREN)
    frequency: float | None = make_option(
        "SIREN: the frequency of the first layer, in radians per 80 mm.", validate_positive, methods=SIREN
    )
    alignment: Alignment | None = make_option(
        "The global stage before the deformation. auto takes a rigid or an affine map if that improves the "
        "match by a margin. A preset makes the default none.",
        get_args(Alignment),
    )
    deformable: bool | None = make_option("Fit a deformation after the global stage.", validate_flag)

    def __post_init__(self) -> None:
        validate_fields(self)
        for name, methods in METHOD_SPECIFIC_FIELDS.items():
            if getattr(self, name) is not None and self.method not in methods:
                raise InputError(f"{name} is a setting of {' and '.join(methods)}, not of {self.method}")


METHOD_SPECIFIC_FIELDS = {x.name: x.metadata["methods"] for x in fields(Settings) if "methods" in x.metadata}
GLOBAL_STAGE_FIELDS = "alignment", "deformable"
FIELDS_DISABLING_FALLBACK = [x.name for x in fields(Settings) if "disables_fallback" in x.metadata]


class SolverKeywords(TypedDict, total=False):
    """The fields of `Settings` other than `method` and `loss`, as keyword arguments."""

    preset: Preset | None
    slices: bool
    window: float | None
    smoothness: float | None
    wavelength: float | None
    rotation: float | None
    bounds: tuple[float, float] | None
    activation: Activation | None
    scaling: Scaling | None
    boundary: Boundary | None
    integrator: Integrator | None
    steps: int | None
    rate: float | None
    levels: Iterable[Sequence[float]] | None
    refit: Refit | None
    weights: str | os.PathLike | None
    refine: int | None
    output: Output | None
    limit: float | None
    smoothing: float | None
    width: int | None
    depth: int | None
    frequency: float | None
    alignment: Alignment | None
    deformable: bool | None


class SettingsKeywords(SolverKeywords, total=False):
    """All fields of `Settings`, as keyword arguments."""

    method: str
    loss: str | None


def make_settings(keywords: Mapping[str, Any], base: Settings | None = None) -> Settings:
    """Return `base`, or the default settings, with the fields named in `keywords` replaced.

    Raises:
        InputError: A keyword is not a field, or its value is invalid.
    """
    validate_option_names(keywords, Settings)
    if base is None:
        return Settings(**keywords)
    if not isinstance(base, Settings):
        raise InputError(f"settings must be a mmreg.Settings, not {type(base).__name__}")
    return replace(base, **keywords)


def check_no_global_stage(settings: Settings, task: str) -> None:
    """Raise `InputError` if `settings` ask for a global stage, which `task` does not have."""
    if settings.alignment not in (None, "auto", "none") or settings.deformable is False:
        raise InputError(f"alignment and deformable apply to the registration of a pair, not to {task}")


def fill_settings(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """Return `settings` with each None replaced by its entry in `values`, if that applies to the method."""
    missing = {
        name: value
        for name, value in values.items()
        if getattr(settings, name) is None and settings.method in METHOD_SPECIFIC_FIELDS.get(name, METHODS)
    }
    return replace(settings, **missing) if missing else settings
