"""Locates the septum of a short-axis study in its images, for labels without a right ventricle.

The right ventricle is the broad region just outside the myocardium that has the intensity of the left
ventricle's blood.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from mmreg.cine.aha_segments import get_plane_directions
from mmreg.cine.spokes import SPOKE_COUNT, SPOKE_DIRECTIONS, SliceContours
from mmreg.cine.study import Study
from mmreg.core.orientation import TYPICAL_APEX_DIRECTION, compute_typical_wall_directions

CAVITY_RADIUS_FRACTIONS = np.linspace(0.2, 0.9, 8)  # at which a spoke samples the left ventricle's blood
MYOCARDIUM_DEPTH_MM = 3.0  # from the endocardium, at which a spoke samples the myocardium
BAND_STEP_MM = 1.5  # between the samples of a spoke
BAND_WIDTH_MM = 15.0  # outside the epicardium, in which the right ventricle is sought
UNLABELED_BAND_WIDTH_MM = 24.0  # without a myocardium label, since the myocardium may be thicker than assumed
BLOOD_SIGMA = 0.4  # of the range from black to blood. It allows for a surface coil's gradient.
OPENING_SIZE = 5  # samples and spokes. It removes thinner regions, such as epicardial fat.
SEPTUM_HALF_ANGLE = np.radians(75)
# With an oriented header, the local maxima are ranked by their angle from this direction too.
EXPECTED_DIRECTION, _ = compute_typical_wall_directions(TYPICAL_APEX_DIRECTION)
PRIOR_CONCENTRATION = 0.5  # of a von Mises distribution; the opposite direction needs 2.7 times the score


def estimate_septum_direction(
    contours: Sequence[SliceContours], image: np.ndarray, study: Study
) -> np.ndarray | None:
    """Return a vector (row, column) from the cavity toward the septum, or None if `image` is uniform.

    `image` is (slices, rows, columns), on the grid of `contours`.
    """
    scores = sum(
        contour.mean_radius_pixels * _score_spokes(contour, image[contour.slice_index])
        for contour in contours
    )
    angles = np.arccos((SPOKE_DIRECTIONS @ SPOKE_DIRECTIONS.T).clip(-1, 1))
    window_scores = np.cos(np.pi / 2 * np.minimum(angles / SEPTUM_HALF_ANGLE, 1)) @ scores
    if not window_scores.any():
        return None
    maxima = window_scores * (window_scores == ndimage.maximum_filter1d(window_scores, 3, mode="wrap"))
    if study.has_orientation:
        cosines = SPOKE_DIRECTIONS @ get_plane_directions(study).T @ EXPECTED_DIRECTION
        maxima *= np.exp(PRIOR_CONCENTRATION * cosines)
    return SPOKE_DIRECTIONS[maxima.argmax()]


def _score_spokes(contour: SliceContours, image: np.ndarray) -> np.ndarray:
    """Return the fraction of each spoke's band that resembles blood, (spokes,)."""
    image = image.astype(np.float32)

    def sample_image(radii: np.ndarray) -> np.ndarray:
        values = ndimage.map_coordinates(image, contour.compute_pixels(radii), order=1, cval=np.nan)
        return np.where(np.isfinite(values), values, np.nan)

    cavity = sample_image(CAVITY_RADIUS_FRACTIONS[:, None] * contour.endocardial_radii)
    myocardium = sample_image(contour.endocardial_radii[None] + contour.length_scale * MYOCARDIUM_DEPTH_MM)
    band_width = BAND_WIDTH_MM if contour.has_myocardium.any() else UNLABELED_BAND_WIDTH_MM
    margin = OPENING_SIZE // 2  # samples at each end, which only the opening uses
    sample_indices = np.arange(1 - margin, band_width / BAND_STEP_MM + margin)
    band = sample_image(contour.outer_radii + contour.length_scale * BAND_STEP_MM * sample_indices[:, None])
    if any(np.isnan(values).all() for values in (cavity, myocardium, band)):
        return np.zeros(SPOKE_COUNT)
    blood = np.nanmedian(cavity)
    is_blood_bright = blood >= np.nanmedian(myocardium)
    black = np.percentile(image[np.isfinite(image)], 1 if is_blood_bright else 99)
    if blood == black:
        return np.zeros(SPOKE_COUNT)
    similarity = np.nan_to_num(np.exp(-(((band - blood) / (BLOOD_SIGMA * (blood - black))) ** 2) / 2))
    similarity = ndimage.grey_opening(similarity, OPENING_SIZE, mode="wrap")
    return similarity[margin:-margin].mean(0)
