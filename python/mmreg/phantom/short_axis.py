"""A synthetic short-axis cine of a beating heart, whose motion and volumes are known in closed form.

The heart is a set of concentric layers about the left ventricle's long axis: cavity, myocardium, right
ventricle and surrounding tissue. Three maps deform it. Each changes one cylindrical coordinate, so each has
an exact inverse:

1. r² is scaled by one factor in each layer, which is that layer's change of area.
2. Each slice rotates about the axis, the base and the apex in opposite directions.
3. The long axis shortens toward the apex, so the base moves through the slices.

Lengths are millimetres. `depth` runs along the axis from the base, and a 2D phantom is the slice at depth 0.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Cine
from mmreg.core.labels import LV, MYOCARDIUM, RV
from mmreg.core.orientation import TYPICAL_APEX_DIRECTION, compute_typical_wall_directions
from mmreg.core.validators import validate_count, validate_non_negative, validate_positive

RV_HALF_ANGLE = 1.45  # radians; half the angle over which the right ventricle surrounds the left
RV_LENGTH_FRACTION = 0.85  # of the left ventricle's length
SYSTOLE_FRACTION = 0.35  # of the cardiac cycle
FIELD_OF_VIEW_MM = 192  # in plane, for the default spacing
STACK_HEIGHT_MM = 120  # across the slices, for the default spacing
MAX_FRACTIONS = {"ejection_fraction": 0.9, "rv_ejection_fraction": 0.9, "shortening": 0.3}  # of `Heart`


class _Cylindrical(NamedTuple):
    """Positions about the left ventricle's long axis."""

    depth: np.ndarray
    r: np.ndarray
    theta: np.ndarray  # radians; 0 points at the right ventricle


@dataclass(frozen=True, kw_only=True)
class Heart:
    """The phantom's anatomy at end diastole and its motion up to end systole.

    The defaults are those of a healthy adult. Lengths are millimetres, and must be positive.

    Attributes:
        radius: The radius of the left ventricle's cavity at the base.
        length: The distance from the base to the apex of that cavity, which is half an ellipsoid.
        wall: The thickness of the myocardium.
        rv_width: The largest radial width of the right ventricle's cavity.
        ejection_fraction: The fraction of its volume, or of its area in 2D, that the left ventricle ejects,
            from 0 to 0.9.
        rv_ejection_fraction: The same for the right ventricle.
        shortening: The fraction by which the long axis shortens, from 0 to 0.3. It has no effect in 2D.
        twist: The rotation of the base and of the apex, in degrees from the x axis toward the y axis.
        orientation: The direction from the left ventricle to the right one, in the same convention.

    Raises:
        InputError: A length or a fraction is out of range.
    """

    radius: float = 26.0
    length: float = 80.0
    wall: float = 9.0
    rv_width: float = 24.0
    ejection_fraction: float = 0.6
    rv_ejection_fraction: float = 0.5
    shortening: float = 0.14
    twist: tuple[float, float] = (-6.0, 10.0)
    orientation: float = 190.0

    def __post_init__(self) -> None:
        for name in ("radius", "length", "wall", "rv_width"):
            validate_positive(name, getattr(self, name))
        for name, maximum in MAX_FRACTIONS.items():
            fraction = validate_non_negative(name, getattr(self, name))
            if fraction > maximum:
                raise InputError(f"{name} must be between 0 and {maximum}, not {fraction:g}")


class Phantom:
    """One cardiac cycle of a synthetic heart, sampled on a grid.

    Frame 0 is end diastole. Every method raises `InputError` for a frame index outside `range(frames)`.

    Args:
        shape: `(y, x)` for one basal slice, or `(z, y, x)` for a short-axis stack with the base at low z.
        spacing: The voxel size along each axis in millimetres. By default the grid spans at least 192 mm in
            plane and 120 mm across the slices, which contains the default heart.
        frames: The number of frames, at least 2.
        noise: The standard deviation of the Rician noise. Blood has an intensity near 0.9.
        seed: The seed of the texture and the noise.
        heart: The anatomy and the motion. The default is `Heart()`.

    Attributes:
        shape: The shape of the grid.
        spacing: The voxel size along each axis in millimetres.
        frames: The number of frames.
        noise: The standard deviation of the noise.
        seed: The seed of the texture and the noise.
        heart: The anatomy and the motion.
        es_frame: The index of end systole, at 35% of the cycle.

    Raises:
        InputError: `shape`, `spacing`, `frames` or `noise` is invalid.
    """

    def __init__(
        self,
        shape: Sequence[int] = (128, 128),
        spacing: Sequence[float] | None = None,
        *,
        frames: int = 20,
        noise: float = 0.0,
        seed: int = 0,
        heart: Heart | None = None,
    ) -> None:
        if len(shape) not in (2, 3):
            raise InputError(f"shape must have 2 or 3 entries, not {shape!r}")
        self.shape: tuple[int, ...] = tuple(
            validate_count(f"shape[{axis}]", size) for axis, size in enumerate(shape)
        )
        if spacing is None:
            spacing = [STACK_HEIGHT_MM / size for size in shape[:-2]]
            spacing += [FIELD_OF_VIEW_MM / min(shape[-2:])] * 2
        if len(spacing) != len(shape):
            raise InputError(f"spacing must have {len(shape)} entries, as shape does, not {spacing!r}")
        self.spacing: tuple[float, ...] = tuple(
            validate_positive(f"spacing[{axis}]", length) for axis, length in enumerate(spacing)
        )
        self.frames: int = validate_count("frames", frames, minimum=2)
        self.noise: float = validate_non_negative("noise", noise)
        self.seed: int = seed
        self.heart: Heart = heart or Heart()
        self.es_frame: int = round(SYSTOLE_FRACTION * self.frames)

    def image(self, frame: int) -> np.ndarray:
        """Return the magnitude image of a frame. In 3D, each slice is averaged over its thickness.

        Args:
            frame: The frame's index.

        Returns:
            A float32 array of `shape`. Repeated calls give the same noise, and different frames do not.
        """
        voxels = self._make_voxel_indices()
        offsets = [(dz, 0, 0) for dz in (-1 / 3, 0, 1 / 3)] if self._is_3d else [(0, 0)]
        signal = np.mean([self.sample_signal(voxels + offset, frame) for offset in offsets], axis=0)
        return self.add_noise(signal, [frame])

    def labels(self, frame: int) -> np.ndarray:
        """Return the label map of a frame.

        It has ACDC's values: 1 in the right ventricle, 2 in the myocardium, 3 in the left ventricle and 0
        elsewhere.

        Args:
            frame: The frame's index.

        Returns:
            A uint8 array of `shape`.
        """
        return self.sample_labels(self._make_voxel_indices(), frame)

    @cached_property
    def grid(self) -> Grid:
        """The voxels in the patient, with a typical heart axis. The centre of the base is the origin."""
        septal, anterior = compute_typical_wall_directions(TYPICAL_APEX_DIRECTION)
        angle = math.radians(self.heart.orientation)
        x_axis = math.cos(angle) * septal - math.sin(angle) * anterior
        y_axis = math.sin(angle) * septal + math.cos(angle) * anterior
        steps = np.column_stack([x_axis, y_axis, TYPICAL_APEX_DIRECTION]) * [*self.spacing[::-1], 1][:3]
        origin = -steps[:, : len(self.shape)] @ self._origin[::-1]
        return Grid(self.shape, self.spacing, tuple(np.column_stack([steps, origin])))

    def make_cine(self) -> Cine:
        """Return all frames on `grid`, as `track` accepts them."""
        return Cine(np.stack([self.image(frame) for frame in range(self.frames)]), self.grid)

    def sample_signal(self, points: np.ndarray, frame: int) -> np.ndarray:
        """Return the noise-free intensity of a frame at `points`, `(..., D)` in voxels."""
        return self._compute_intensity(self._map_to_diastole(points, frame))

    def add_noise(self, signal: np.ndarray, stream: Sequence[int]) -> np.ndarray:
        """Return `signal` with Rician noise, as float32. `stream` and `seed` determine the noise."""
        real, imaginary = np.random.default_rng([self.seed, *stream]).normal(
            0, self.noise, (2, *signal.shape)
        )
        return np.hypot(signal + real, imaginary).astype(np.float32)

    def sample_labels(self, points: np.ndarray, frame: int) -> np.ndarray:
        """Return the labels of a frame at `points`, `(..., D)` in voxels."""
        depth, r, theta = self._map_to_diastole(points, frame)
        squared_radii = np.cumsum(self._compute_layer_extents(depth, theta), axis=0)
        is_inside = (r**2 < squared_radii) & (depth >= 0)
        return np.select(list(is_inside), [LV, MYOCARDIUM, RV]).astype(np.uint8)

    def map_points(self, points: ArrayLike, source: int, target: int) -> np.ndarray:
        """Return the exact positions in one frame of the tissue at `points` in another.

        Args:
            points: `(..., D)` in voxels, in array axis order. They may lie outside the grid.
            source: The index of the frame in which `points` are defined.
            target: The index of the frame to map them to.

        Returns:
            The positions `(..., D)` in voxels.

        Raises:
            InputError: The last axis of `points` does not have one entry for each axis of the grid.
        """
        points = np.asarray(points, dtype=float)
        if points.shape[-1:] != (len(self.shape),):
            raise InputError(f"points must have the shape (..., {len(self.shape)}), not {points.shape}")
        return self._map_from_diastole(self._map_to_diastole(points, source), target)

    def displacement(self, fixed: int, moving: int) -> np.ndarray:
        """Return the exact displacement field of a pair of frames, the ground truth of `Result.forward`.

        Args:
            fixed: The index of the fixed frame.
            moving: The index of the moving frame.

        Returns:
            A float32 array `(D, *shape)` in voxels.
        """
        voxels = self._make_voxel_indices()
        displacement = self.map_points(voxels, fixed, moving) - voxels
        return np.moveaxis(displacement, -1, 0).astype(np.float32, order="C")

    def volumes(self, frame: int) -> dict[int, float]:
        """Return the exact size of each structure, including any part that lies outside the grid.

        Args:
            frame: The frame's index.

        Returns:
            By label value, the volume in mL, or the area in cm² in 2D.
        """
        heart = self.heart
        basal_extents = self._compute_layer_extents(np.zeros(()), np.zeros(()))
        cavity_extent, myocardium_extent, rv_extent = map(float, basal_extents)
        cavity_size = math.pi * cavity_extent  # mm², and then mm³ in 3D
        epicardial_size = math.pi * (cavity_extent + myocardium_extent)
        rv_size = 2 / 3 * RV_HALF_ANGLE * rv_extent
        if self._is_3d:  # a cross-section's area falls off as a parabola, whose mean is 2/3
            cavity_size *= 2 / 3 * heart.length
            epicardial_size *= 2 / 3 * (heart.length + heart.wall)
            rv_size *= 2 / 3 * heart.length * RV_LENGTH_FRACTION
        diastolic_sizes = {LV: cavity_size, MYOCARDIUM: epicardial_size - cavity_size, RV: rv_size}
        area_factors = self._compute_area_factors(frame)
        axial_stretch = self._compute_axial_stretch(frame)
        return {
            label: size * area_factor * axial_stretch / 10 ** len(self.shape)
            for (label, size), area_factor in zip(diastolic_sizes.items(), area_factors, strict=True)
        }

    def strains(self, frame: int) -> dict[str, float]:
        """Return the exact global strains, over the slices that contain the cavity at end diastole.

        "circumferential_endocardial" and "circumferential_epicardial" are the strains of the two contours'
        lengths, "circumferential" is that of their mean length, and "radial" that of their distance.

        Args:
            frame: The frame's index.

        Returns:
            By these names, the engineering strains in percent of end diastole.
        """
        depths = self._to_cylindrical(self._make_voxel_indices()[..., 0, 0, :]).depth.reshape(-1)
        depths = depths[(depths >= 0) & (depths < self.heart.length)]
        diastolic_lengths = self._measure_myocardium(depths, 0)
        return {
            name: float(100 * (length / diastolic_lengths[name] - 1))
            for name, length in self._measure_myocardium(depths, frame).items()
        }

    def _measure_myocardium(self, depths: np.ndarray, frame: int) -> dict[str, float]:
        """Return, up to a constant factor, the length whose change each strain is."""
        cavity_extent, myocardium_extent, _ = self._compute_layer_extents(depths, np.zeros(()))
        cavity_factor, myocardium_factor, _ = self._compute_area_factors(frame)
        inner_radii = np.sqrt(cavity_extent * cavity_factor)
        outer_radii = np.sqrt(cavity_extent * cavity_factor + myocardium_extent * myocardium_factor)
        mean_length = (inner_radii + outer_radii).sum()
        return {
            "circumferential": mean_length,
            "radial": (outer_radii**2 - inner_radii**2).sum() / mean_length,
            "circumferential_endocardial": inner_radii.sum(),
            "circumferential_epicardial": outer_radii.sum(),
        }

    def _compute_layer_extents(self, depth: np.ndarray, theta: np.ndarray) -> list[np.ndarray]:
        """Return the extent in r² of the cavity, the myocardium and the right ventricle at end diastole."""
        heart = self.heart
        epicardial_radius = heart.radius + heart.wall
        cavity = heart.radius**2 * _evaluate_parabola(depth / heart.length)
        myocardium = epicardial_radius**2 * _evaluate_parabola(depth / (heart.length + heart.wall)) - cavity
        angular_profile = _evaluate_parabola(_wrap_angle(theta) / RV_HALF_ANGLE)
        axial_profile = _evaluate_parabola(depth / (RV_LENGTH_FRACTION * heart.length))
        max_rv_extent = (epicardial_radius + heart.rv_width) ** 2 - epicardial_radius**2
        return [cavity, myocardium, max_rv_extent * (angular_profile * axial_profile)]

    def _compute_contraction(self, frame: int) -> float:
        """Return 0 at end diastole and 1 at end systole, with a smooth and periodic transition."""
        if validate_count("frame", frame, minimum=0) >= self.frames:
            raise InputError(f"frame must be from 0 to {self.frames - 1}, not {frame!r}")
        return math.sin(np.interp(frame, [0, self.es_frame, self.frames], [0, math.pi / 2, math.pi])) ** 2

    def _compute_axial_stretch(self, frame: int) -> float:
        return 1 - self.heart.shortening * self._compute_contraction(frame) if self._is_3d else 1.0

    def _compute_area_factors(self, frame: int) -> list[float]:
        """Return the change of area of each layer. The myocardium is incompressible."""
        contraction = self._compute_contraction(frame)
        axial_stretch = self._compute_axial_stretch(frame)
        ejection_fractions = self.heart.ejection_fraction, 0.0, self.heart.rv_ejection_fraction
        return [(1 - fraction * contraction) / axial_stretch for fraction in ejection_fractions]

    def _map_from_diastole(self, position: _Cylindrical, frame: int) -> np.ndarray:
        """Return the voxel coordinates `(..., D)` in `frame` of the tissue at an end-diastolic position."""
        r = self._scale_radius(position, frame, inverse=False)
        theta = position.theta + self._compute_rotation(position.depth, r, frame)
        depth = self._scale_depth(position.depth, r, frame, inverse=False)
        return self._to_voxels(_Cylindrical(depth, r, theta))

    def _map_to_diastole(self, points: np.ndarray, frame: int) -> _Cylindrical:
        """Invert `_map_from_diastole`."""
        depth, r, theta = self._to_cylindrical(points)
        depth = self._scale_depth(depth, r, frame, inverse=True)
        theta = theta - self._compute_rotation(depth, r, frame)
        r = self._scale_radius(_Cylindrical(depth, r, theta), frame, inverse=True)
        return _Cylindrical(depth, r, theta)

    def _scale_radius(self, position: _Cylindrical, frame: int, *, inverse: bool) -> np.ndarray:
        """Return r after the first map, which is piecewise linear in r², or after its inverse."""
        extents = self._compute_layer_extents(position.depth, position.theta)
        factors = self._compute_area_factors(frame)
        diastolic_extent = sum(extents)
        contracted_extent = sum(extent * factor for extent, factor in zip(extents, factors, strict=True))
        # The surrounding tissue absorbs the heart's change of area, so that r is unchanged beyond it.
        static_squared_radius = (1.2 * np.sqrt(diastolic_extent) + 20) ** 2
        surrounding_extent = static_squared_radius - diastolic_extent
        surrounding_factor = (static_squared_radius - contracted_extent) / surrounding_extent
        layers: list[tuple[np.ndarray | float, np.ndarray | float]] = [
            *zip(extents, factors, strict=True),
            (surrounding_extent, surrounding_factor),
        ]
        if inverse:
            layers = [(extent * factor, 1 / factor) for extent, factor in layers]
        remainder = position.r**2
        scaled = np.zeros_like(position.r)
        for extent, factor in layers:
            extent_in_layer = np.minimum(remainder, extent)
            remainder = remainder - extent_in_layer
            scaled = scaled + factor * extent_in_layer
        return np.sqrt(scaled + remainder)

    def _compute_rotation(self, depth: np.ndarray, r: np.ndarray, frame: int) -> np.ndarray:
        """Return the angle of the second map in radians. It decays to 0 outside the myocardium."""
        heart = self.heart
        systolic_angle = np.interp(depth, [0, heart.length], np.radians(heart.twist))
        falloff = _evaluate_smoothstep(heart.radius + heart.wall + 20 - r, 40)
        return systolic_angle * self._compute_contraction(frame) * falloff

    def _scale_depth(self, depth: np.ndarray, r: np.ndarray, frame: int, *, inverse: bool) -> np.ndarray:
        """Return the depth after the third map, which decays outside the heart, or after its inverse."""
        heart = self.heart
        axial_stretch = self._compute_axial_stretch(frame)
        max_heart_radius = (heart.radius + heart.wall + heart.rv_width) / math.sqrt(axial_stretch)
        local_stretch = 1 + (axial_stretch - 1) * _evaluate_smoothstep(max_heart_radius + 12 - r, 24)
        if inverse:
            local_stretch = 1 / local_stretch
        apex_depth = heart.length + heart.wall
        return depth + (depth - apex_depth) * (local_stretch - 1)

    def _compute_intensity(self, position: _Cylindrical) -> np.ndarray:
        """Return the noise-free intensity of the tissue at an end-diastolic position."""
        depth, r, theta = position
        radii = np.sqrt(np.cumsum(self._compute_layer_extents(depth, theta), axis=0))
        endocardium, epicardium, rv_border = radii
        u = r * np.cos(theta)  # toward the right ventricle
        v = r * np.sin(theta)  # toward the head
        fine, coarse = (
            ndimage.map_coordinates(self._texture, np.stack([depth, u, v]) / size, order=1, mode="grid-wrap")
            for size in (2.0, 7.0)
        )
        edge_width = max(2.5, 1.5 * self.spacing[-1])
        is_ventricular = _evaluate_smoothstep(depth, 4) if self._is_3d else 1.0  # the atria have depth < 0
        muscle = 0.22 + 0.035 * fine
        blood = 0.88 + 0.03 * fine + 0.03 * coarse
        chest_distance = np.hypot(u + 35, v + 25) + 0.8 * coarse
        papillary_distance = np.hypot(u + 0.45 * endocardium, np.abs(v) - 0.52 * endocardium)
        rv_thickness = np.minimum(3, rv_border - epicardium)
        rv_distance = np.min([rv_border - r, r - epicardium, rv_border - epicardium - edge_width / 2], axis=0)
        # (Signed distance to the tissue's border, positive inside; intensity). Later entries are on top.
        tissues = [
            (68 - np.hypot(0.8 * u - 20, v + 92) + coarse, 0.36 + 0.04 * fine + 0.03 * coarse),  # liver
            (chest_distance - 112, 0.27 + 0.04 * fine + 0.05 * coarse),  # chest muscle
            (chest_distance - 128, 0.7 + 0.06 * fine),  # subcutaneous fat
            (chest_distance - 137, 0.02),  # air
            (1.1 * rv_border + rv_thickness - r + 1.2 * coarse, 0.55 + 0.07 * fine),  # epicardial fat
            (rv_border + rv_thickness - r, muscle + 0.3 * (1 - is_ventricular)),  # myocardium
            (rv_distance, 0.92 * blood),  # right ventricle
            (endocardium - r, blood),  # left ventricle
            (0.16 * endocardium - papillary_distance, blood + (muscle - blood) * 0.8 * is_ventricular),
        ]
        signal = 0.07 + 0.05 * np.maximum(fine + 0.5 * coarse - 0.5, 0) ** 2  # lung, with its vessels
        for signed_distance, intensity in tissues:
            signal += (intensity - signal) * _evaluate_smoothstep(signed_distance, edge_width)
        return signal

    @property
    def _is_3d(self) -> bool:
        return len(self.shape) == 3

    @cached_property
    def _texture(self) -> np.ndarray:
        """Periodic smooth noise with unit variance, elongated along the long axis."""
        white_noise = np.random.default_rng(self.seed).standard_normal((24, 64, 64))
        smooth_noise = ndimage.gaussian_filter(white_noise, (2.5, 1, 1), mode="wrap")
        return smooth_noise / smooth_noise.std()

    @cached_property
    def _origin(self) -> np.ndarray:
        """The centre of the left ventricle's base in voxels, such that the heart is centred in the grid."""
        heart = self.heart
        angle = math.radians(heart.orientation)
        offset = np.array([heart.length, heart.rv_width * math.sin(angle), heart.rv_width * math.cos(angle)])
        return (np.array(self.shape) - 1 - offset[-len(self.shape) :] / self.spacing) / 2

    def _make_voxel_indices(self) -> np.ndarray:
        return np.moveaxis(np.indices(self.shape), 0, -1)  # (*shape, D)

    def _to_cylindrical(self, points: np.ndarray) -> _Cylindrical:
        coordinates = np.moveaxis((points - self._origin) * self.spacing, -1, 0)
        y, x = coordinates[-2:]
        return _Cylindrical(
            depth=coordinates[0] if self._is_3d else np.zeros_like(x),
            r=np.sqrt(x**2 + y**2),
            theta=np.arctan2(y, x) - math.radians(self.heart.orientation),
        )

    def _to_voxels(self, position: _Cylindrical) -> np.ndarray:
        angle = position.theta + math.radians(self.heart.orientation)
        coordinates = [position.depth, position.r * np.sin(angle), position.r * np.cos(angle)]
        return np.stack(coordinates[-len(self.shape) :], axis=-1) / self.spacing + self._origin


def _evaluate_parabola(x: np.ndarray) -> np.ndarray:
    return np.maximum(1 - x**2, 0)


def _wrap_angle(angle: np.ndarray) -> np.ndarray:
    """Return the equivalent angle in [−π, π]."""
    return angle - math.tau * np.round(angle / math.tau)


def _evaluate_smoothstep(x: np.ndarray, width: float) -> np.ndarray:
    """Return a cubic transition from 0 to 1 over `width`, centred on x = 0."""
    t = np.clip(x / width + 0.5, 0, 1)
    return t * t * (3 - 2 * t)
