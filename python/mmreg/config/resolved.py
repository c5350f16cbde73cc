"""The settings as the solver takes them: grouped by component, and with a value in every field.

`mmreg.solver.resolve` builds them from `Settings`, whose fields describe those of the same name here.
Lengths are millimetres at a human's scale: a small animal's are divided by `DeformationConfig.length_scale`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from mmreg.config.settings import Activation, Boundary, Integrator, Level, Output, Scaling

if TYPE_CHECKING:
    from mmkernels.lowlevel import PerItem


@dataclass(frozen=True, kw_only=True)
class ThickSliceConfig:
    """How a stack whose slices are over twice as far apart as its pixels is fitted.

    Attributes:
        margin: The number of slices added beyond each end, into which the heart's base can move.
        spacing_scale: A factor on the slice distance, which lets neighbouring slices deform more differently.
        gradient_gain: A factor on the loss's gradient across the slices, where they blur every edge.
        tilt_weight: The weight of rotation about the in-plane axes, relative to that about the slice axis.
        local_repair_attempts: How often folds are repaired in their neighbourhood, before everywhere.
    """

    margin: int = 4
    spacing_scale: float = 1.4
    gradient_gain: float = 3.0
    tilt_weight: float = 0.25
    local_repair_attempts: int = 4


# Labels that differ between adjacent slices shear them apart. The resulting folds survive every blur, and
# scaling the fields down throughout the stack would discard the fit.
LABELED_THICK_SLICES = ThickSliceConfig(gradient_gain=0.6, local_repair_attempts=9)


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    """The parameters that every loss receives.

    Attributes:
        window_sigma: σ of a local window, in millimetres: the setting `window`.
        variance_epsilon: Added to each local variance, so that noise in flat regions is not correlated.
        window_stride: The distance between the centres of the windows, in σ.
        label_weight: The factor on the squared error of label maps, if the pairs have them.
        is_cross_contrast: Whether the loss is one for images of different contrast.
    """

    window_sigma: float
    variance_epsilon: float = 1e-4
    window_stride: "float | PerItem[float]" = 1.0
    label_weight: float = 1.0
    is_cross_contrast: bool = False


@dataclass(frozen=True, kw_only=True)
class DeformationConfig:
    """How raw μ and γ are regularised and integrated. `step_count` is for the final fields.

    `length_scale` is the true size in millimetres of one unit of the solver's lengths and lattices.
    """

    smoothness: float
    wavelength: float
    rotation_weight: float
    bounds: tuple[float, float]
    activation: Activation
    scaling: Scaling
    boundary: Boundary
    integrator: Integrator
    step_count: int
    thick_slices: ThickSliceConfig = ThickSliceConfig()
    length_scale: float = 1.0

    @property
    def has_fused_monitor(self) -> bool:
        """Whether `lowlevel.apply_monitor` implements this activation and scaling."""
        return (self.scaling, self.activation) == ("once", "sigmoid")


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The setting `rate`, and the pyramid from coarse to fine."""

    learning_rate: float
    levels: tuple[Level, ...]


@dataclass(frozen=True, kw_only=True)
class OutputHeadConfig:
    """How a network's output becomes raw μ and γ. A `max_velocity` or `smoothing_sigma` of 0 means none."""

    output: Output
    max_velocity: float
    smoothing_sigma: float

    @classmethod
    def from_settings(cls, values: Mapping[str, Any]) -> Self:
        """Build it from the fields of `Settings`, with every default filled in."""
        return cls(output=values["output"], max_velocity=values["limit"], smoothing_sigma=values["smoothing"])


@dataclass(frozen=True, kw_only=True)
class SirenConfig:
    """The shape of a SIREN, and the conversion of its output."""

    width: int
    depth: int
    frequency: float
    head: OutputHeadConfig
