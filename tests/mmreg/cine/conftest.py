from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

import mmreg
from mmreg.cine.computed import ComputedTracking
from mmreg.cine.measurements import Measurements
from mmreg.cine.motion import Motion
from mmreg.cine.segmentation import Segmentation
from mmreg.cine.stack_geometry import Crop
from mmreg.cine.strain import measure_strain
from mmreg.cine.study import Study
from mmreg.cine.volumes import PropagatedMasks
from mmreg.core.grid import Grid
from mmreg.core.image import Cine
from mmreg.core.labels import STRUCTURES
from mmreg.phantom import Heart, Phantom


class TrackedPhantom(NamedTuple):
    """A phantom, its frames, and their tracking from the end-diastolic labels."""

    phantom: Phantom
    frames: np.ndarray
    tracking: mmreg.Tracking


def track_phantom(phantom, frames):
    return TrackedPhantom(phantom, frames, mmreg.track(frames, phantom.labels(0), spacing=phantom.spacing))


@pytest.fixture(scope="session")
def tracked_stack(make_phantom_cine):
    return track_phantom(*make_phantom_cine((12, 56, 64), (10.0, 2.0, 2.0), frames=6))


@pytest.fixture(scope="session")
def tracked_slice(make_phantom_cine):
    return track_phantom(*make_phantom_cine())


@dataclass(frozen=True, kw_only=True)
class ExactBeat:
    """A phantom's exact labels and displacements, with which measures are tested apart from the tracker."""

    phantom: Phantom
    grid: Grid
    times: tuple[float, ...] | None
    image: np.ndarray  # of frame 0
    labels: np.ndarray
    forward: np.ndarray
    inverse: np.ndarray

    def reorder_axes(self, flipped_axes, is_transposed):
        """Return the same beat in the same world after reversing `flipped_axes`, and exchanging y and x."""
        axes = [0, 2, 1] if is_transposed else [0, 1, 2]
        signs = np.where(np.isin(range(3), flipped_axes), -1, 1).astype(np.float32)

        def reorder_array(array):
            array = np.flip(array, [axis - 3 for axis in flipped_axes])
            return (array.swapaxes(-1, -2) if is_transposed else array).copy()

        steps, _ = self.grid.get_world_axes()
        origin = self.grid.to_world((signs < 0) * (np.array(self.grid.shape) - 1))
        affine = np.column_stack([(steps * signs)[:, axes[::-1]], origin])
        return replace(
            self,
            grid=Grid(np.take(self.grid.shape, axes), np.take(self.grid.spacing, axes), affine),
            image=reorder_array(self.image),
            labels=reorder_array(self.labels),
            forward=reorder_array(signs[:, None, None, None] * self.forward)[:, axes],
            inverse=reorder_array(signs[:, None, None, None] * self.inverse)[:, axes],
        )

    def make_tracking(self, names=("lv", "myocardium", "rv"), long_axis=None):
        """Return the result of a perfect tracker for the labels of the structures `names`."""
        study = Study(Cine(np.broadcast_to(self.image, self.labels.shape), self.grid, times=self.times))
        crop = Crop(*(slice(0, size) for size in self.grid.shape[1:]))
        motion = Motion(
            forward=torch.from_numpy(self.forward),
            inverse=torch.from_numpy(self.inverse),
            crop=crop,
            grid=study.crop_grid(crop),
            reference_frame=0,
            settings=mmreg.Settings(),
            seconds=0.0,
            device="cpu",
        )
        structures = {name: STRUCTURES[name] for name in names}
        fractions = {value: (self.labels == value).astype(np.float32) for value in structures.values()}
        masks = PropagatedMasks(
            in_plane_masks=fractions,
            slice_occupancy={value: np.ones(self.labels.shape[:2]) for value in fractions},
            structures=structures,
            spacing=self.grid.spacing,
            is_long_axis=False,
            labeled_frames=(0, self.phantom.es_frame),
        )
        measurements = Measurements(
            segmentation=Segmentation({0: {value: x[0] for value, x in fractions.items()}}, structures, ()),
            masks=masks,
            strain=measure_strain(masks, motion, study),
            systole_slices=None,
            long_axis=long_axis,
        )
        return ComputedTracking(study, motion, measurements, ())


def make_exact_beat(phantom):
    frames = range(phantom.frames)
    return ExactBeat(
        phantom=phantom,
        grid=phantom.grid,
        times=tuple(10.0 + 45 * frame for frame in frames),
        image=phantom.image(0),
        labels=np.array([phantom.labels(frame) for frame in frames]),
        forward=np.array([phantom.displacement(0, frame) for frame in frames]),
        inverse=np.array([phantom.displacement(frame, 0) for frame in frames]),
    )


@pytest.fixture(scope="session")
def exact_beat():
    return make_exact_beat(Phantom((10, 40, 48), (10.0, 2.2, 2.2), frames=20, noise=0.03))


@pytest.fixture(scope="session")
def fine_exact_beat():
    """One slice of small pixels. The exact field has a kink at the endocardium, which large pixels smooth."""
    return make_exact_beat(Phantom((1, 120, 120), (10.0, 0.6, 0.6), frames=20, heart=Heart(rv_width=4)))


@pytest.fixture(scope="session")
def exact_tracking(exact_beat):
    return exact_beat.make_tracking()
