"""The default settings of tracking, tuned for motion and volumes. Those of a pair are tuned for overlap."""

from typing import Any

from mmreg.config.defaults import get_defaults
from mmreg.config.resolved import ThickSliceConfig
from mmreg.config.settings import Level

TRACKING_DEFAULTS: dict[int, dict[str, Any]] = {  # by dimension
    2: get_defaults("direct", 2) | {"bounds": (0.02, 8.0)},
    3: get_defaults("direct", 3) | {"bounds": (0.1, 4.0), "window": 5.0, "smoothness": 12.0, "rate": 20.0},
}
# Only fine texture shows the rotation of a short-axis slice. With fewer frames the steps are too large to
# follow it, and its weight would only make the fit unstable.
ROTATION_DEFAULTS: dict[int, dict[str, Any]] = {
    2: {"rotation": 1.0, "window": 4.0, "levels": (Level(5, 12, 1, 3), Level(4, 36, 2, 1.5))},
    3: {"rotation": 0.35},
}
MIN_FRAMES_FOR_ROTATION = 6
# The annulus moves because the ventricle empties and the atrium fills, so rotation counts little. Blood
# changes its brightness as it flows, which the squared error would take for motion.
LONG_AXIS_DEFAULTS = {"loss": "lncc", "window": 7.0, "smoothness": 8.0, "rotation": 0.15}
# The shortening of the long axis carries the base through the slices, so the moving mesh need not.
TRACKING_THICK_SLICES = ThickSliceConfig(margin=2, gradient_gain=1.0, local_repair_attempts=9)


def get_tracking_defaults(dimension: int, frame_count: int, *, is_long_axis: bool) -> dict[str, Any]:
    """Return the default settings for a human heart, by field name."""
    if is_long_axis:
        return TRACKING_DEFAULTS[dimension] | LONG_AXIS_DEFAULTS
    follows_rotation = frame_count >= MIN_FRAMES_FOR_ROTATION
    return TRACKING_DEFAULTS[dimension] | (ROTATION_DEFAULTS[dimension] if follows_rotation else {})
