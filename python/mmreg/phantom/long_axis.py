"""Long-axis cines of the heart of a `Phantom`, in the same world coordinates as its short-axis stack."""

import math
from collections.abc import Sequence

import numpy as np

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Cine
from mmreg.core.labels import LV
from mmreg.core.orientation import TYPICAL_APEX_DIRECTION, VIEW_ANGLES, compute_typical_wall_directions
from mmreg.core.validators import validate_choice, validate_positive
from mmreg.phantom.short_axis import FIELD_OF_VIEW_MM, Phantom

SLICE_THICKNESS_MM = 6.0
MERIDIAN_POINT_COUNT = 500


class LongAxisPhantom:
    """One long-axis cine of a phantom's beat. The base is at the top, and the plane contains the long axis.

    Args:
        phantom: A 3D phantom, which provides the heart, the texture and the level of the noise.
        view: "two_chamber", "three_chamber" or "four_chamber".
        spacing: The pixel size in millimetres. The default is the phantom's.
        frames: The number of frames. The default is the phantom's.
        shift: The heart's translation since the stack's breath-hold, in LPS millimetres.

    Attributes:
        grid: The position of the slice in the world of `phantom.grid`. Its shape is `(1, y, x)`.
        frames: The number of frames.
        es_frame: The index of end systole.

    Raises:
        InputError: `phantom` is 2D, or another argument is invalid.
    """

    def __init__(
        self,
        phantom: Phantom,
        view: str,
        spacing: float | None = None,
        *,
        frames: int | None = None,
        shift: Sequence[float] = (0.0, 0.0, 0.0),
    ) -> None:
        if len(phantom.shape) != 3:
            raise InputError(f"phantom must be 3D to have a long axis, but its shape is {phantom.shape}")
        validate_choice("view", view, tuple(VIEW_ANGLES))
        if np.shape(shift) != (3,):
            raise InputError(f"shift must have 3 entries, not {shift!r}")
        spacing = phantom.spacing[-1] if spacing is None else validate_positive("spacing", spacing)
        self._phantom = Phantom(
            phantom.shape,
            (phantom.spacing[0], spacing, spacing),
            frames=phantom.frames if frames is None else frames,
            noise=phantom.noise,
            seed=phantom.seed,
            heart=phantom.heart,
        )
        self.frames: int = self._phantom.frames
        self.es_frame: int = self._phantom.es_frame
        self._shift = np.array(shift, float)
        self._noise_stream = 1 + list(VIEW_ANGLES).index(view)
        angle = math.radians(VIEW_ANGLES[view])
        septal, anterior = compute_typical_wall_directions(TYPICAL_APEX_DIRECTION)
        self._radial_direction = math.cos(angle) * septal + math.sin(angle) * anterior
        size = math.ceil(FIELD_OF_VIEW_MM / spacing)
        column_step = -spacing * self._radial_direction
        row_step = spacing * TYPICAL_APEX_DIRECTION
        normal = np.cross(column_step, row_step) / spacing**2
        center = phantom.heart.length / 3 * TYPICAL_APEX_DIRECTION
        origin = center - (size - 1) / 2 * (row_step + column_step)
        affine = np.column_stack([column_step, row_step, SLICE_THICKNESS_MM * normal, origin])
        self.grid: Grid = Grid((1, size, size), (SLICE_THICKNESS_MM, spacing, spacing), tuple(affine))

    def image(self, frame: int) -> np.ndarray:
        """Return the magnitude image of a frame, a float32 array `(y, x)`."""
        signal = self._phantom.sample_signal(self._get_stack_points(), frame)
        return self._phantom.add_noise(signal, [frame, self._noise_stream])

    def labels(self, frame: int) -> np.ndarray:
        """Return the label map of a frame, `(y, x)`, with the values of `Phantom.labels`."""
        return self._phantom.sample_labels(self._get_stack_points(), frame)

    def make_cine(self) -> Cine:
        """Return all frames on `grid`, as `track` accepts them for `study` or `long_axis`."""
        return Cine(np.stack([self.image(frame)[None] for frame in range(self.frames)]), self.grid)

    def displacement(self, fixed: int, moving: int) -> np.ndarray:
        """Return the motion between two frames, `(2, y, x)` in pixels, without the twist out of the slice."""
        grid = self._phantom.grid
        voxels = self._get_stack_points()
        source, target = (grid.to_world(x) for x in (voxels, self._phantom.map_points(voxels, fixed, moving)))
        source_radii, target_radii = (
            np.linalg.norm(np.cross(x, TYPICAL_APEX_DIRECTION), axis=-1).clip(1e-9) for x in (source, target)
        )
        rows = (target - source) @ TYPICAL_APEX_DIRECTION
        columns = source @ self._radial_direction * (1 - target_radii / source_radii)
        return (np.array([rows, columns]) / self.grid.spacing[-1]).astype(np.float32)

    def strains(self, frame: int) -> dict[str, float]:
        """Return the exact engineering strains of a frame, in percent of end diastole.

        "longitudinal_endocardial" and "longitudinal_epicardial" are the strains of the two contours' lengths
        from the annulus to the apex, and "longitudinal" is that of their mean length.
        """
        heart = self._phantom.heart
        angles = np.linspace(0, math.pi / 2, MERIDIAN_POINT_COUNT)
        meridians = np.array(
            [
                [(heart.length + offset) * np.sin(angles), (heart.radius + offset) * np.cos(angles)]
                for offset in (0, heart.wall)
            ]
        ).swapaxes(1, 2)
        diastolic_lengths, lengths = (
            np.linalg.norm(np.diff(self._map_meridian(meridians, index), axis=1), axis=-1).sum(1)
            for index in (0, frame)
        )
        endocardial, epicardial = 100 * (lengths / diastolic_lengths - 1)
        return {
            "longitudinal": float(100 * (lengths.sum() / diastolic_lengths.sum() - 1)),
            "longitudinal_endocardial": float(endocardial),
            "longitudinal_epicardial": float(epicardial),
        }

    def compute_annulus_points(self, frame: int) -> np.ndarray:
        """Return where the mitral annulus meets the slice, `(2, 2)` in pixels (y, x)."""
        depth, radius = self._map_meridian(np.array([0, self._phantom.heart.radius]), frame)
        points = depth * TYPICAL_APEX_DIRECTION + np.outer([radius, -radius], self._radial_direction)
        return self.grid.to_voxels(points + self._shift)[:, 1:]

    def compute_excursion(self, frame: int) -> float:
        """Return the displacement of the mitral and the tricuspid annulus toward the apex, in millimetres."""
        return float(self._map_meridian(np.array([0, self._phantom.heart.radius]), frame)[0])

    def compute_biplane_volume(self, frame: int) -> float:
        """Return the cavity's area-length volume in mL. It is the true one, as for any half ellipsoid."""
        return self._phantom.volumes(frame)[LV]

    def _map_meridian(self, points: np.ndarray, frame: int) -> np.ndarray:
        """Map end-diastolic (depth, radius) pairs, `(..., 2)` in millimetres, to `frame`."""
        grid = self._phantom.grid
        world_points = points @ np.array([TYPICAL_APEX_DIRECTION, self._radial_direction])
        mapped = grid.to_world(self._phantom.map_points(grid.to_voxels(world_points), 0, frame))
        depths = mapped @ TYPICAL_APEX_DIRECTION
        radii = np.linalg.norm(np.cross(mapped, TYPICAL_APEX_DIRECTION), axis=-1)
        return np.stack([depths, radii], -1)

    def _get_stack_points(self) -> np.ndarray:
        """Return the pixels as voxel coordinates of the stack, `(y, x, 3)`."""
        pixels = np.moveaxis(np.indices(self.grid.shape), 0, -1)[0]
        return self._phantom.grid.to_voxels(self.grid.to_world(pixels) - self._shift)
