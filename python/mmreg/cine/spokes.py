"""Samples the endocardium and the epicardium of a slice along spokes, rays from the cavity's centroid."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from mmreg.cine.volumes import find_principal_axis

SPOKE_COUNT = 120
SPOKE_ANGLES = (np.arange(SPOKE_COUNT) + 0.5) * 2 * np.pi / SPOKE_COUNT  # clockwise on a screen
SPOKE_DIRECTIONS = np.stack([np.sin(SPOKE_ANGLES), np.cos(SPOKE_ANGLES)], 1)  # (row, column)
SAMPLE_STEP_PIXELS = 0.25  # along a spoke
MASK_SIGMA_PIXELS = 0.7
RADIUS_SIGMA_SPOKES = 1.5  # without smoothing, the pixels' corners would lengthen a contour
ASSUMED_THICKNESS_MM = 8.0  # of a myocardium that is not labelled
MAX_RV_GAP_PIXELS = 4  # between the epicardium and the right ventricle, on a septal spoke
VALVE_MARGIN_SPOKES = 3  # excluded on each side of a gap in the myocardium
END_LENGTH_FRACTION = 0.2  # of a long-axis cavity, at each end, over which the end's width is measured
VALVE_LENGTH_FRACTION = 0.1  # of a long-axis cavity, at its wider end, that counts as the valve


@dataclass(frozen=True, eq=False, kw_only=True)
class SliceContours:
    """The contours of one slice in polar form. Lengths are millimetres, and arrays have one entry per spoke.

    Attributes:
        slice_index: The slice's index in the stack.
        spacing: The pixel size (row, column).
        center: The cavity's centroid (row, column).
        major_axis: The unit vector (row, column) along which the cavity is longest.
        endocardial_radii: The distance from `center` to the endocardium.
        epicardial_radii: The distance to the epicardium, which is the endocardium where no myocardium is.
        has_myocardium: Whether the spoke crosses the myocardium.
        is_septal: Whether the spoke enters the right ventricle just outside the epicardium.
        length_scale: The size of the heart relative to an adult human's.
    """

    slice_index: int
    spacing: np.ndarray
    center: np.ndarray
    major_axis: np.ndarray
    endocardial_radii: np.ndarray
    epicardial_radii: np.ndarray
    has_myocardium: np.ndarray
    is_septal: np.ndarray
    length_scale: float

    @property
    def mean_radius_pixels(self) -> float:
        return self.endocardial_radii.mean() / self.spacing.min()

    @property
    def outer_radii(self) -> np.ndarray:
        """`epicardial_radii` or, if the slice has no myocardium, those of a typical one."""
        return self.epicardial_radii + (
            0 if self.has_myocardium.any() else self.length_scale * ASSUMED_THICKNESS_MM
        )

    def compute_points(self) -> np.ndarray:
        """Return the endocardium and the epicardium, (2, spokes, 3) in voxels of the stack."""
        pixels = self.compute_pixels(np.array([self.endocardial_radii, self.epicardial_radii]))
        return np.insert(np.moveaxis(pixels, 0, -1), 0, self.slice_index, axis=-1)

    def compute_pixels(self, radii: np.ndarray) -> np.ndarray:
        """Return the points at `radii` (..., spokes) along the spokes, (2, ..., spokes) in pixels."""
        return np.moveaxis((self.center + radii[..., None] * SPOKE_DIRECTIONS) / self.spacing, -1, 0)

    def find_non_valve_spokes(self) -> np.ndarray:
        """Return whether each spoke of a long-axis view misses the mitral valve.

        The valve is the gap in the myocardium or, if there is no myocardium, the cavity's wider end.
        """
        if self.has_myocardium.any():
            return ndimage.minimum_filter1d(self.has_myocardium, 2 * VALVE_MARGIN_SPOKES + 1, mode="wrap")
        minor_axis = self.major_axis[::-1] * [1, -1]
        axial = self.endocardial_radii * (SPOKE_DIRECTIONS @ self.major_axis)
        transverse = self.endocardial_radii * (SPOKE_DIRECTIONS @ minor_axis)
        end_distances = (axial - axial.min()) / np.ptp(axial), (axial.max() - axial) / np.ptp(axial)
        end_widths = [np.ptp(transverse[distances < END_LENGTH_FRACTION]) for distances in end_distances]
        return end_distances[np.argmax(end_widths)] > VALVE_LENGTH_FRACTION


def extract_contours(
    masks: dict[str, np.ndarray], slice_index: int, spacing: tuple[float, ...], length_scale: float = 1.0
) -> SliceContours:
    """Return the contours of one slice of `masks`, which are (slices, rows, columns) by structure."""
    pixel_spacing = np.array(spacing[1:])
    pixel_size = pixel_spacing.min()
    cavity = masks["lv"][slice_index]
    # Fill holes such as papillary muscles. The erosion keeps the fractional values at the border.
    cavity = np.maximum(cavity, ndimage.binary_erosion(ndimage.binary_fill_holes(cavity > 0.5)))
    myocardium = masks["myocardium"][slice_index] if "myocardium" in masks else 0
    center = np.array(ndimage.center_of_mass(cavity)) * pixel_spacing
    diagonal_pixels = np.hypot(*(cavity.shape * pixel_spacing)) / pixel_size
    sample_radii = np.arange(SAMPLE_STEP_PIXELS / 2, diagonal_pixels, SAMPLE_STEP_PIXELS) * pixel_size
    points = np.moveaxis((center + sample_radii[:, None, None] * SPOKE_DIRECTIONS) / pixel_spacing, -1, 0)

    # A mask's integral along a spoke is its radius, to a fraction of a pixel.
    step_length = SAMPLE_STEP_PIXELS * pixel_size
    inner_radii = _sample_mask(cavity, points).sum(0) * step_length
    outer_radii = _sample_mask(np.minimum(cavity + myocardium, 1), points).sum(0) * step_length
    contours = SliceContours(
        slice_index=slice_index,
        spacing=pixel_spacing,
        center=center,
        major_axis=find_principal_axis(cavity > 0.5, spacing[1:]).direction,
        endocardial_radii=ndimage.gaussian_filter1d(inner_radii, RADIUS_SIGMA_SPOKES, mode="wrap"),
        epicardial_radii=ndimage.gaussian_filter1d(outer_radii, RADIUS_SIGMA_SPOKES, mode="wrap"),
        has_myocardium=outer_radii - inner_radii > pixel_size / 2,
        is_septal=np.zeros(SPOKE_COUNT, bool),
        length_scale=length_scale,
    )
    if "rv" not in masks:
        return contours
    is_near = sample_radii[:, None] < contours.outer_radii + MAX_RV_GAP_PIXELS * pixel_size
    is_rv = _sample_mask(masks["rv"][slice_index], points) > 0.5
    return replace(contours, is_septal=(is_near & is_rv).any(0))


def _sample_mask(mask: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return a blurred 2D mask at `points` (2, samples, spokes), which are in pixels."""
    blurred = ndimage.gaussian_filter(mask.astype(float), MASK_SIGMA_PIXELS)
    return ndimage.map_coordinates(blurred, points, order=1)
