"""The formats of coordinates and colours that the report's figures share."""

import numpy as np

# The strain in percent at which a colour saturates.
SATURATION_STRAINS = {
    "circumferential": -30,
    "longitudinal": -30,
    "radial": 60,
    "circumferential_endocardial": -45,
    "longitudinal_endocardial": -35,
}
# At the saturations −1, 0 and 1. A negative one is a strain of the opposite sign to normal contraction.
SCALE_COLORS = np.array([[200, 80, 20], [244, 244, 240], [23, 92, 160]])


def format_points(points: np.ndarray) -> str:
    """Return the coordinates of `points` (N, 2) as an SVG list."""
    return " ".join(f"{coordinate:.1f}" for coordinate in points.ravel().tolist())


def format_title(name: str) -> str:
    """Return the heading of a strain component or a view."""
    return name.capitalize().replace("_chamber", "-chamber").replace("_axis", "-axis").replace("_", ", ")


def compute_saturation(strain: np.ndarray | float, component: str) -> np.ndarray:
    """Return the position of a strain on the colour scale, from −1 to 1."""
    return np.clip(np.divide(strain, SATURATION_STRAINS[component]), -1, 1)


def compute_colors(saturation: np.ndarray) -> np.ndarray:
    """Return the RGB values (..., 3) of `saturation`, as uint8."""
    channels = [np.interp(saturation, [-1, 0, 1], channel) for channel in SCALE_COLORS.T]
    return np.stack(channels, -1).astype(np.uint8)


def format_color(color: np.ndarray) -> str:
    """Return an RGB value as a CSS colour."""
    return "#{:02x}{:02x}{:02x}".format(*color)
