from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import mmkernels
from mmreg.config.settings import Settings
from mmreg.core.grid import Grid
from mmreg.core.interpolation import make_grid_points
from mmreg.phantom import Phantom
from mmreg.registration.result import Result
from mmreg.solver.pipeline import register_tensors, stack_displacements
from mmreg.solver.resolve import resolve_settings
from mmreg.solver.stage import StageResult


def make_images(shape, spacing, frames):
    """Return frame 0 of the phantom as the fixed image of each of `frames`, and those frames."""
    phantom = Phantom(shape, spacing, noise=0.02)
    moving = torch.from_numpy(np.stack([phantom.image(frame) for frame in frames]))
    return torch.from_numpy(phantom.image(0)).expand_as(moving), moving


def fit_images(fixed, moving, spacing, settings=None, extent=np.inf, **options):
    config = resolve_settings(settings or Settings(), len(spacing), extent)
    lattice = config.make_lattice(fixed.shape[1:], spacing)
    return register_tensors(fixed, moving, lattice, config.make_stages(), **options)


def compute_max_rms(difference):
    return difference.square().sum(1).flatten(1).mean(1).sqrt().max()


@pytest.mark.parametrize(("shape", "spacing"), [((64, 72), (2.0, 2.0)), ((8, 40, 40), (10.0, 3.0, 3.0))])
def test_split_batch_on_a_device_equals_unsplit_batch_on_the_cpu(device, shape, spacing, monkeypatch):
    images = make_images(shape, spacing, [3, 5, 7])
    unsplit = fit_images(*images, spacing)
    monkeypatch.setattr("mmreg.solver.batching._choose_batch_size", lambda *_: 2)
    fractions = []
    split = fit_images(*images, spacing, progress=fractions.append, device=torch.device(device))
    for inverse in False, True:
        difference = stack_displacements(split, inverse=inverse) - stack_displacements(
            unsplit, inverse=inverse
        )
        assert compute_max_rms(difference) < (0.01 if device == "cpu" else 0.05)
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "mse"},
        {"loss": "lncc"},
        {"scaling": "balanced"},
        {"scaling": "iterative"},
        {"scaling": "none"},
        {"boundary": "dirichlet"},
        {"integrator": "euler"},
    ],
    ids=str,
)
def test_every_option_matches_the_images_without_folds(device, options):
    fixed, moving = (x.to(device) for x in make_images((80, 80), (2.0, 2.0), [4]))
    (fit,) = fit_images(fixed, moving, (2.0, 2.0), Settings(**options))
    warped = mmkernels.warp(moving[:, None], fit.transform.forward)[:, 0]
    assert (warped - fixed).square().mean() < (moving - fixed).square().mean() / 4
    assert fit.loss_after < fit.loss_before
    assert not mmkernels.count_folds(torch.cat([fit.transform.forward, fit.transform.inverse])).any()


def test_concurrent_fits_match_sequential_ones(device):
    images = make_images((64, 72), (2.0, 2.0), [5])

    def compute_forward(index):
        spacing = 2.0, 2.0 + 0.01 * index  # so that each call builds new plans
        return stack_displacements(fit_images(*images, spacing, device=torch.device(device)))

    with ThreadPoolExecutor(4) as pool:
        fields = list(pool.map(compute_forward, range(8)))
    assert max(compute_max_rms(field - compute_forward(index)) for index, field in enumerate(fields)) < 0.05


def test_image_smaller_than_a_heart_is_registered_alike_at_any_scale():
    images = make_images((64, 64), (2.0, 2.0), [7])
    small, smaller = (stack_displacements(fit_images(*images, (h, h), extent=64 * h)) for h in (0.5, 0.001))
    assert compute_max_rms(small) > 0.5
    assert compute_max_rms(small - smaller) < 0.01


@dataclass
class Translation:
    """A `Transform` that is not a dense field, and moves the border."""

    shift: torch.Tensor  # (B, D)
    shape: tuple

    def map_points(self, points, *, inverse=False):
        shift = -self.shift if inverse else self.shift
        return points + shift.view(*shift.shape, *[1] * (points.ndim - 2))

    def compute_displacement(self, *, inverse=False):
        return self.map_points(self.shift.new_zeros(*self.shift.shape, *self.shape), inverse=inverse)

    def map_tensors(self, function):
        return Translation(function(self.shift), self.shape)


class CentroidStage:
    """A global `Stage` that aligns the centroids of the images."""

    def count_iterations(self):
        return 0

    def estimate_pair_bytes(self, lattice):
        return 0

    def run(self, pairs, initial_parameters, report_iteration):
        nodes = make_grid_points(pairs.lattice.shape, pairs.images.device).flatten(1)
        masses = pairs.images.flatten(2)
        centroids = masses @ nodes.T / masses.sum(2, keepdim=True)
        shift = centroids[:, 1] - centroids[:, 0]
        losses = shift.new_zeros(len(shift))
        transform = Translation(shift, pairs.lattice.shape)
        return StageResult(
            transform=transform,
            loss_before=losses,
            loss_after=losses,
            repairs=[None] * len(shift),
            parameters=shift,
        )


def test_global_stage_composes_with_the_moving_mesh_in_a_result(device):
    phantom = Phantom((64, 64), (2.0, 2.0), noise=0.02)
    shift = np.array([22, -18])
    fixed, moving = (np.pad(phantom.image(frame), 32) for frame in (0, phantom.es_frame))
    moving = np.roll(moving, shift, (0, 1))
    config = resolve_settings(Settings(), 2)
    stages = [CentroidStage(), *config.make_stages()]
    images = (torch.from_numpy(image)[None] for image in (fixed, moving))
    (fit,) = register_tensors(
        *images, config.make_lattice((128, 128), (2.0, 2.0)), stages, device=torch.device(device)
    )

    grid = Grid((128, 128), (2.0, 2.0))
    metadata = {"loss_before": 0, "loss_after": 0, "non_finite_voxels": 0, "seconds": 0, "device": device}
    result = Result(
        transform=fit.transform,
        fixed_grid=grid,
        moving_grid=grid,
        settings=config.settings,
        repairs=(None,),
        **metadata,
    )
    is_myocardium = phantom.labels(0) == 2
    expected = phantom.displacement(0, phantom.es_frame)[:, is_myocardium].T + shift
    actual = result.forward.numpy()[:, 32:-32, 32:-32][:, is_myocardium].T
    assert np.linalg.norm(actual - expected, axis=1).mean() < 1.5  # voxels, of 29
    assert np.square(result.warp(moving) - fixed).mean() < np.square(moving - fixed).mean() / 30

    points = np.array([[64.0, 60.0], [-40.0, 150.0]])  # the second lies beyond the grid
    moved = result.warp_points(points, inverse=True)
    np.testing.assert_allclose(moved[1] - points[1], fit.transform.second.shift[0], atol=1e-3)
    np.testing.assert_allclose(result.warp_points(moved), points, atol=0.1)
