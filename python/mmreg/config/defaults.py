"""The default of each setting, by method and dimension. They were tuned on training patients."""

from typing import Any

from mmreg.config.settings import Level

MIN_HEART_EXTENT = 60.0  # mm at a human's scale; the default lengths shrink in proportion for a smaller image

COMMON_DEFAULTS: dict[str, Any] = {
    "loss": "mse+lncc",
    "bounds": (0.02, 4.0),
    "activation": "sigmoid",
    "scaling": "once",
    "boundary": "slide",
    "integrator": "rk4",
    "steps": 6,
    "refit": "auto",
    "alignment": "auto",
    "deformable": True,
}
DIMENSION_DEFAULTS: dict[int, dict[str, Any]] = {
    2: {
        "window": 5.0,
        "smoothness": 6.0,
        "wavelength": 12.0,
        "rotation": 0.2,
        "rate": 4.0,
        "levels": (Level(6, 15, 1, 4), Level(4, 20, 2, 3), Level(4, 12, 2, 1.5)),
    },
    3: {
        "window": 3.5,
        "smoothness": 9.5,
        "wavelength": 16.0,
        "rotation": 0.3,
        "rate": 26.0,
        "levels": (Level(6, 15, 1, 4.5), Level(6, 20, 1, 3), Level(6, 8, 1, 1.5)),
    },
}

_DIRECT = {"integrator": "graded-rk4", "steps": 4}
_NETWORK = {"limit": 0.0, "smoothing": 2.0}
_UNET = _NETWORK | {"output": "mu+velocity"}
_SIREN = _NETWORK | {"output": "velocity", "width": 48, "depth": 2, "frequency": 20.0, "rate": 0.012}
# By method and dimension, where they differ from those above.
METHOD_DEFAULTS: dict[tuple[str, int], dict[str, Any]] = {
    ("direct", 2): _DIRECT
    | {
        "bounds": (0.03, 4.0),
        "rate": 6.0,
        "levels": (Level(6, 12, 1, 4.5), Level(5, 12, 1, 3), Level(4, 12, 2, 2)),
    },
    ("direct", 3): _DIRECT
    | {
        "bounds": (0.05, 4.0),
        "rate": 24.0,
        "levels": (Level(8, 18, 1, 4.5), Level(7, 15, 2, 3), Level(6, 9, 1, 2.2)),
    },
    ("unet", 2): _UNET
    | {"bounds": (0.08, 4.0), "refine": 10, "rate": 1.0, "levels": (Level(4, 10, 2, 1.5),)},
    ("unet", 3): _UNET
    | {"rotation": 0.45, "refine": 28, "rate": 20.0, "levels": (Level(6, 20, 2, 3), Level(6, 8, 2, 1.5))},
    ("siren", 2): _SIREN | {"levels": (Level(6, 40, 1, 4), Level(4, 80, 2, 3), Level(4, 60, 2, 1.5))},
    ("siren", 3): _SIREN | {"levels": (Level(6, 40, 1, 4.5), Level(6, 40, 1, 3), Level(6, 10, 1, 1.5))},
}
# The direct method's, by dimension, for pairs with label maps: they resolve more detail than images do.
LABEL_DEFAULTS: dict[int, dict[str, Any]] = {
    2: {
        "rotation": 0.6,
        "rate": 5.0,
        "levels": (Level(6, 20, 1, 4.5), Level(4, 20, 2, 3), Level(3, 20, 2, 1.5)),
    },
    3: {
        "rotation": 0.6,
        "wavelength": 12.0,
        "rate": 16.0,
        "levels": (Level(7, 20, 1, 4.5), Level(6, 20, 2, 3), Level(4, 20, 3, 1.5)),
    },
}
# Likewise for pairs with an incompressible region, which the mesh has to resolve.
INCOMPRESSIBLE_DEFAULTS: dict[int, dict[str, Any]] = {
    2: {"levels": (Level(6, 14, 1, 4.5), Level(4, 14, 2, 3), Level(3, 14, 2, 2))},
    3: {
        "bounds": (0.1, 4.0),
        "rate": 26.0,
        "levels": (Level(7, 18, 1, 4.5), Level(5, 16, 2, 3), Level(4, 11, 2, 2.2)),
    },
}
# By dimension: the argument of `damp_strong_edges`, for the direct method's default loss and schedule.
VARIANCE_DAMPING = {2: 50.0, 3: 0.0}
# The factor on the error of label maps. Losses without a squared error have about ten times its gradient.
LABEL_WEIGHT = 30.0
LABEL_WEIGHT_BESIDE_MSE = 3.0


def get_defaults(method: str, dimension: int) -> dict[str, Any]:
    """Return the default settings of `method` for a human heart, by field name."""
    return COMMON_DEFAULTS | DIMENSION_DEFAULTS[dimension] | METHOD_DEFAULTS.get((method, dimension), {})


def get_guided_defaults(
    method: str, dimension: int, has_labels: bool, is_incompressible: bool
) -> dict[str, Any]:
    """Return the defaults that change for a pair with label maps or an incompressible region."""
    if method != "direct":
        return {}
    overrides = INCOMPRESSIBLE_DEFAULTS[dimension] if is_incompressible else {}
    return overrides | (LABEL_DEFAULTS[dimension] if has_labels else {})
