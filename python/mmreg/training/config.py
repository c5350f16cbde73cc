"""The options of a training: as users give them, their defaults, and with every default filled in."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

from mmreg.config.settings import Preset, SolverKeywords
from mmreg.core.errors import InputError
from mmreg.core.validators import (
    make_option,
    validate_count,
    validate_fields,
    validate_non_negative,
    validate_positive,
)

OptimizerName = Literal["muon", "adam"]
Augmentation = Literal["all", "none"]
NetworkName = Literal["small", "segmentation", "published"]
Task = Literal["registration", "segmentation"]

MAX_FILTER_FACTOR = 32  # a hidden layer of a 3D network then has 10⁸ weights
MAX_PHANTOMS = 10_000  # each takes about 1 MB

COMMON_DEFAULTS: dict[str, Any] = {
    "roughness_weight": 0.3,
    "learning_rate": 3e-3,
    "optimiser": "muon",
    "augmentation": "all",
    "network": "small",
    "voxel": 1.5,
}
DIMENSION_DEFAULTS: dict[int, dict[str, Any]] = {
    2: {"updates": 12_000, "batch": 8, "crop": 132.0, "validate_every": 500},
    3: {"updates": 4_000, "batch": 2, "crop": 120.0, "validate_every": 200},
}
SEGMENTATION_DEFAULTS: dict[str, Any] = {
    "updates": 10_000,
    "network": "segmentation",
    "voxel": 1.4,
    "crop": 134.4,
    "validate_every": 1000,
}
PUBLISHED_DEFAULTS: dict[str, Any] = {
    "updates": 50_000,
    "batch": 1,
    "roughness_weight": 0.0,
    "optimiser": "adam",
    "augmentation": "none",
    "network": "published",
    "voxel": 1.25,
    "crop": 160.0,
    "validate_every": 1000,
}
PUBLISHED_LEARNING_RATES = {"paper": 5e-4, "thesis": 1e-4}


def _validate_fraction(name: str, value: Any) -> float:
    fraction = validate_positive(name, value)
    if fraction >= 1:
        raise InputError(f"{name} must be a fraction below 1, not {value!r}")
    return fraction


# The names of these fields are flags of `mmreg train`, and are stored in weights files and checkpoints.
@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """How a U-Net is trained.

    Lengths are millimetres. None selects the value of the preset, or else the default for the dimension.

    Raises:
        InputError: A value is out of range.
    """

    task: Task = make_option(
        "What the network does: register a pair, or segment a short-axis slice.",
        get_args(Task),
        "registration",
    )
    updates: int | None = make_option("The number of optimiser steps.", validate_count)
    batch: int | None = make_option("The number of patches in an update, for each process.", validate_count)
    learning_rate: float | None = make_option(
        "The peak learning rate. It warms up and then decays to zero, but is constant under a preset.",
        validate_positive,
    )
    optimiser: OptimizerName | None = make_option(
        "The optimiser of the hidden layers' weights. All other parameters use Adam.", get_args(OptimizerName)
    )
    label_weight: float = make_option(
        "The weight of a soft Dice loss on the labels, such as 0.4; 0 trains without labels.",
        validate_non_negative,
        0.0,
    )
    roughness_weight: float | None = make_option(
        "The weight of a penalty on the mean squared spatial gradient of raw μ and γ. Rough fields fold.",
        validate_non_negative,
    )
    augmentation: Augmentation | None = make_option(
        "Random rotation, flip, zoom, shift, smooth warps, contrast, and order of the two images.",
        get_args(Augmentation),
    )
    network: NetworkName | None = make_option("The U-Net's architecture.", get_args(NetworkName))
    filters: float = make_option(
        "A factor on the number of filters in each layer.",
        partial(validate_positive, maximum=MAX_FILTER_FACTOR),
        1.0,
    )
    voxel: float | None = make_option("The in-plane voxel size of the network's input.", validate_positive)
    crop: float | None = make_option(
        "The in-plane side length of the training patches, which are centred on each pair's motion.",
        validate_positive,
    )
    held_out: float = make_option(
        "The fraction of the patients that are held out for validation. At least one patient is.",
        _validate_fraction,
        0.1,
    )
    validate_every: int | None = make_option(
        "The number of updates from one validation and checkpoint to the next.", validate_count
    )
    phantoms: int = make_option(
        "The number of synthetic hearts to add to the training data.",
        partial(validate_count, minimum=0, maximum=MAX_PHANTOMS),
        0,
    )
    seed: int = make_option(
        "The seed of the initial weights, the held-out patients and the batches.",
        partial(validate_count, minimum=0, maximum=2**64 - 1),
        0,
    )

    def __post_init__(self) -> None:
        validate_fields(self)


@dataclass(frozen=True, kw_only=True)
class ResolvedTrainingConfig:
    """A `TrainingConfig` with a value in every field. Weights files and checkpoints store it as `recipe`."""

    task: Task
    updates: int
    batch: int
    learning_rate: float
    optimiser: OptimizerName
    label_weight: float
    roughness_weight: float
    augmentation: Augmentation
    network: NetworkName
    filters: float
    voxel: float
    crop: float
    held_out: float
    validate_every: int
    phantoms: int
    seed: int


class TrainingKeywords(SolverKeywords, total=False):
    """The fields of `TrainingConfig`, and those of `Settings` other than `method`, as keyword arguments."""

    loss: str | None
    task: Task
    updates: int | None
    batch: int | None
    learning_rate: float | None
    optimiser: OptimizerName | None
    label_weight: float
    roughness_weight: float | None
    augmentation: Augmentation | None
    network: NetworkName | None
    filters: float
    voxel: float | None
    crop: float | None
    held_out: float
    validate_every: int | None
    phantoms: int
    seed: int


def get_training_defaults(dimension: int, preset: Preset | None = None) -> dict[str, Any]:
    """Return the value that None selects for each optional field of `TrainingConfig`."""
    if preset is None:
        return COMMON_DEFAULTS | DIMENSION_DEFAULTS[dimension]
    return PUBLISHED_DEFAULTS | {"learning_rate": PUBLISHED_LEARNING_RATES[preset]}


def resolve_training_config(
    config: TrainingConfig, dimension: int, preset: Preset | None = None
) -> ResolvedTrainingConfig:
    """Fill each None of `config` from `preset`, or else from the defaults for its task and `dimension`."""
    overrides = {name: value for name, value in vars(config).items() if value is not None}
    task_defaults = SEGMENTATION_DEFAULTS if config.task == "segmentation" else {}
    return ResolvedTrainingConfig(**get_training_defaults(dimension, preset) | task_defaults | overrides)
