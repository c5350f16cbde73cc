"""The fallback registration, with which smooth motion of non-cardiac images is recovered as by demons."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import color, data

import mmreg
from mmreg.metrics import endpoint_error
from mmreg.registration import groups
from mmreg.solver import moving_mesh_stage
from mmreg.solver.resolve import resolve_settings

register_with_demons = pytest.importorskip(
    "bench.demons", reason="needs SimpleITK and an editable install"
).register_with_demons


def make_noise_volume(size):
    return ndimage.gaussian_filter(np.random.default_rng(0).normal(size=[size] * 3), 2) + 1


IMAGES = {
    "cat": lambda: color.rgb2gray(data.cat())[::2, ::2],
    "gravel": lambda: data.gravel()[:200, :240] / 255,
    "volume": lambda: make_noise_volume(48),
}


def deform_image(image, motion):
    """Return `image` warped by a displacement that maps the boundary onto itself, and that displacement."""
    x = np.stack(np.meshgrid(*(np.linspace(0, 1, n) for n in image.shape), indexing="ij"))
    axes = range(image.ndim)
    amplitude = min(image.shape) / 30
    if motion == "waves":
        components = [np.sin(np.pi * x[k]) * np.cos(2 * np.pi * x[k - 1] + k) for k in axes]
    else:
        components = [(-1) ** k * np.exp(-30 * ((x - 0.5) ** 2).sum(0)) for k in axes]
    displacement = amplitude * np.stack(components)
    points = np.indices(image.shape) + displacement
    return ndimage.map_coordinates(image, points, mode="nearest"), displacement


def measure_endpoint_errors(moving, motion, device):
    """Return the mean endpoint error of `register`, and that of demons."""
    fixed, expected = deform_image(moving, motion)
    spacing = (1.0,) * fixed.ndim
    fields = (
        mmreg.register(fixed, moving, device=device).forward.numpy(),
        register_with_demons(fixed, moving, spacing),
    )
    return (endpoint_error(field, expected, spacing).mean() for field in fields)


@pytest.mark.parametrize("motion", ["waves", "bump"])
@pytest.mark.parametrize("name", IMAGES)
def test_smooth_motion_is_recovered_as_well_as_by_demons(device, name, motion):
    error, demons_error = measure_endpoint_errors(IMAGES[name](), motion, device)
    assert error <= demons_error


@pytest.mark.parametrize(
    "make_image",
    [
        pytest.param(lambda: make_noise_volume(64), id="diverges"),
        pytest.param(lambda: data.brick() / 255, id="widespread motion in a wide image"),
        pytest.param(lambda: data.grass()[::2, ::2] / 255, id="net translation"),
    ],
)
def test_fallback_recovers_motion_on_which_the_default_schedule_fails(device, make_image):
    error, demons_error = measure_endpoint_errors(make_image(), "bump", device)
    assert error <= demons_error


def test_texture_has_one_result_at_any_spacing_and_may_cross_its_border():
    moving = IMAGES["gravel"]()[:72, :80]
    rows, columns = np.indices(moving.shape)
    expected = 2 * np.stack([np.cos(columns / 12), np.cos(rows / 11)])
    fixed = ndimage.map_coordinates(
        data.gravel() / 255, np.add([rows, columns], expected), order=1, mode="mirror"
    )
    results = [mmreg.register(fixed, moving, h, alignment="none") for h in (0.1, 1, 1.001, 3)]
    for result in results:
        assert result.schedules == ("scale-free",)
        assert (result.forward - results[0].forward).abs().mean() < 0.01
        assert (
            np.abs(result.forward.numpy() - expected)[0, 0, 30:45].mean() < 0.5 < -expected[0, 0, 30:45].max()
        )


def test_fallback_keeps_a_dirichlet_boundary_fixed():
    gravel = IMAGES["gravel"]()[:64, :64]
    result = mmreg.register(
        deform_image(gravel, "bump")[0], gravel, 3, boundary="dirichlet", alignment="none"
    )
    assert result.schedules == ("scale-free",)
    assert result.forward[:, [0, -1]].abs().max() < 1e-4 < 1 < result.forward.abs().max()


def test_mixed_batch_selects_and_fits_the_fallback_as_separate_fits_do(make_heart_pair, monkeypatch):
    monkeypatch.setattr(groups, "should_mix_geometries", lambda lattice, device: True)
    heart = make_heart_pair()
    textures = [IMAGES["gravel"]()[:rows, :columns] for rows, columns in ((50, 52), (46, 58))]
    fixed = [heart.fixed, *(deform_image(x, "waves")[0] for x in textures)]
    arguments = fixed, [heart.moving, *textures], [(3.0, 3.0), (2.5, 2.5), (2.8, 2.8)]
    results = mmreg.register_batch(*arguments, device="cpu")
    assert [result.schedules[0] for result in results] == ["cardiac", "scale-free", "scale-free"]
    for result, *pair in zip(results, *arguments, strict=True):
        assert (result.forward - mmreg.register(*pair, device="cpu").forward).abs().mean() < 0.01


def test_passing_a_default_value_does_not_disable_the_fallback():
    defaults = resolve_settings(mmreg.Settings(), 2).settings
    assert resolve_settings(replace(defaults, refit=None), 2).settings == defaults


def test_fallback_is_selected_for_each_pair_of_a_batch_independently(make_heart_pair):
    pair = make_heart_pair((96, 96), (1.5, 1.5))
    gravel = IMAGES["gravel"]()[:96, :96]
    fixed = [pair.fixed, deform_image(gravel, "waves")[0], gravel]
    moving = [pair.moving, gravel, gravel]
    with_fallback, without_fallback = (
        mmreg.register_batch(fixed, moving, 1.5, refit=refit) for refit in ("auto", "never")
    )
    torch.testing.assert_close(with_fallback[0].forward, without_fallback[0].forward, rtol=0, atol=0.05)
    assert with_fallback[1].loss_after < without_fallback[1].loss_after
    assert with_fallback[2].forward.abs().max() < 1e-3
    single = mmreg.register(fixed[1], gravel, 1.5)
    assert (with_fallback[1].forward - single.forward).square().mean().sqrt() < 0.01


@pytest.mark.parametrize("shape", [(128, 128), (217, 255)])
def test_cardiac_motion_does_not_trigger_the_fallback(make_heart_pair, monkeypatch, shape):
    monkeypatch.setattr(moving_mesh_stage, "fit_fallback", lambda *_: pytest.fail("the fallback ran"))
    pair = make_heart_pair(shape, (1.5, 1.5))
    assert mmreg.register(pair.fixed, pair.moving, pair.spacing).schedules == ("cardiac",)


@pytest.mark.parametrize("settings", [{"smoothness": 3}, {"levels": [(4, 5, 1, 4)]}, {"preset": "paper"}])
def test_tuning_a_setting_disables_the_fallback_unless_refit_is_auto(settings):
    assert resolve_settings(mmreg.Settings(**settings), 2).settings.refit == "never"
    assert resolve_settings(mmreg.Settings(**settings, refit="auto"), 2).settings.refit == "auto"
