"""The typical orientation of the left ventricle in the patient, and of the standard long-axis views."""

import numpy as np

TYPICAL_APEX_DIRECTION = np.array([0.66, -0.58, -0.48]) / np.linalg.norm([0.66, -0.58, -0.48])  # LPS
# Degrees about the long axis, from the middle of the septum toward the anterior wall.
VIEW_ANGLES = {"two_chamber": 90.0, "three_chamber": 30.0, "four_chamber": -30.0}


def compute_typical_wall_directions(apex_direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the LPS unit vectors from the long axis toward the septum and toward the anterior wall.

    The anterior wall is the one toward the head, and the septum is on the patient's right.
    """
    septal = np.cross(apex_direction, [0, 0, 1])
    septal /= np.linalg.norm(septal)
    return septal, np.cross(septal, apex_direction)
