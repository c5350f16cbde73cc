"""The settings of Sheikhjafari et al. (2022), "paper", and of Buhr (2024), "thesis"."""

from typing import Any

from mmreg.config.settings import Level, Settings, fill_settings

# Lattices are never refined, so a level with this voxel size, in millimetres, keeps an image's grid.
FULL_RESOLUTION = 1e-3
NETWORK_ITERATIONS = 500
SIREN_LEARNING_RATE = 5e-4

PUBLISHED_SETTINGS: dict[str, Any] = {
    "alignment": "none",
    "boundary": "dirichlet",
    "bounds": (0.2, 8.0),
    "activation": "cubic",
    "steps": 10,
    "refine": 0,
    "output": "mu+velocity",
    "smoothing": 0.0,
    "width": 512,
    "depth": 5,
    "frequency": 10.0,
}
PRESETS: dict[str, dict[str, Any]] = {
    "paper": PUBLISHED_SETTINGS | {"integrator": "euler", "scaling": "once", "limit": 10.0},
    "thesis": PUBLISHED_SETTINGS | {"integrator": "rk4", "scaling": "balanced", "limit": 0.0},
}


def apply_preset(settings: Settings, dimension: int) -> Settings:
    """Return `settings` with each None replaced by the value of its preset, if that has one."""
    if settings.preset is None:
        return settings
    values: dict[str, Any] = PRESETS[settings.preset] | {"loss": "mse" if dimension == 2 else "ncc"}
    if settings.method != "direct":
        step_count = settings.steps or values["steps"]
        values["levels"] = (Level(FULL_RESOLUTION, NETWORK_ITERATIONS, step_count, FULL_RESOLUTION),)
    if settings.method == "siren":
        values["rate"] = SIREN_LEARNING_RATE
    return fill_settings(settings, values)
