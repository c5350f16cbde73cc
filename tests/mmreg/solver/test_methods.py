import numpy as np
import pytest
import torch

import mmreg
from mmkernels import count_folds
from mmreg.core.labels import LV
from mmreg.metrics import dice
from mmreg.solver.methods import unet
from mmreg.solver.pipeline import register_tensors
from mmreg.solver.resolve import resolve_settings

FAST_SIREN = {"method": "siren", "levels": [(6, 50, 2, 3)]}
NETWORKS = {"one pass": {"method": "unet", "refine": 0}, "refined": {"method": "unet"}, "siren": FAST_SIREN}
each_network = pytest.mark.parametrize("settings", NETWORKS.values(), ids=NETWORKS)


def measure_lv_dice(pair, **settings):
    """Register `pair`, check that it has no folds, and return the Dice of the left ventricle."""
    result = mmreg.register(pair.fixed, pair.moving, pair.spacing, **settings)
    assert not count_folds(torch.stack([result.forward, result.inverse])).any()
    return dice(pair.fixed_labels == LV, result.warp_labels(pair.moving_labels) == LV)


@each_network
@pytest.mark.parametrize("grid", [((48, 56), (3.0, 3.0)), ((211, 97), (0.9, 2.0))])
def test_network_aligns_the_phantom_at_any_size_and_spacing(make_heart_pair, settings, grid):
    assert measure_lv_dice(make_heart_pair(*grid), **settings) > 0.88


def test_siren_registers_a_volume(make_heart_pair):
    pair = make_heart_pair((6, 40, 36), (18.0, 4.0, 4.5))
    assert (
        measure_lv_dice(pair, **FAST_SIREN) > dice(pair.fixed_labels == LV, pair.moving_labels == LV) + 0.15
    )


@each_network
@pytest.mark.parametrize("shape", [(3, 3), (5, 300)])
def test_network_gives_the_identity_for_identical_or_constant_images(settings, shape):
    for image in np.random.default_rng(0).random(shape), np.zeros(shape):
        assert mmreg.register(image, image, **settings).forward.abs().max() < 1e-3  # voxels: rounding


@each_network
def test_network_result_is_independent_of_the_batch(make_heart_pair, settings):
    pair = make_heart_pair()
    single = mmreg.register(pair.fixed, pair.moving, pair.spacing, **settings)
    _, second = mmreg.register_batch(
        [pair.moving, pair.fixed], [pair.fixed, pair.moving], pair.spacing, **settings
    )
    assert (single.forward - second.forward).square().mean().sqrt() < 0.01


@each_network
def test_network_progress_ends_at_one_and_rng_state_is_unchanged(make_heart_pair, settings):
    pair = make_heart_pair()
    fractions = []
    rng_state = torch.get_rng_state()
    with torch.inference_mode():
        mmreg.register(pair.fixed, pair.moving, 3.0, progress=fractions.append, **settings)
    assert fractions[-1] == 1
    assert torch.equal(rng_state, torch.get_rng_state())


def test_refinement_has_a_lower_loss_than_one_pass_or_as_many_direct_iterations(make_heart_pair):
    pair = make_heart_pair()
    one_pass, refined = (
        mmreg.register(pair.fixed, pair.moving, 3.0, method="unet", refine=n) for n in (0, 5)
    )
    schedule = resolve_settings(refined.settings, 2).moving_mesh.schedule
    direct = mmreg.register(pair.fixed, pair.moving, 3.0, levels=schedule, rate=refined.settings.rate)
    assert refined.loss_after < min(one_pass.loss_after, direct.loss_after)


def test_refinement_starts_from_the_identity_where_the_network_raises_the_loss(make_heart_pair, monkeypatch):
    pair = make_heart_pair()
    run_network = unet.run_network

    def register_with_output_scale(scale):
        monkeypatch.setattr(unet, "run_network", lambda *arguments: scale * run_network(*arguments))
        return mmreg.register(pair.fixed, pair.moving, 3.0, method="unet").forward

    assert register_with_output_scale(0).any()
    assert torch.equal(register_with_output_scale(-3), register_with_output_scale(0))
    assert not torch.equal(register_with_output_scale(1), register_with_output_scale(0))


@each_network
def test_direct_method_continues_from_the_coefficients_of_a_network(make_heart_pair, settings):
    pair = make_heart_pair()
    images = [torch.tensor(x)[None] for x in (pair.fixed, pair.moving)]
    config = resolve_settings(mmreg.Settings(**settings), 2)
    lattice = config.make_lattice(images[0].shape[1:], (3.0, 3.0))
    (first,) = register_tensors(*images, lattice, config.make_stages())
    deformation_settings = {
        name: getattr(config.settings, name) for name in ("bounds", "wavelength", "smoothness", "rotation")
    }
    stages = resolve_settings(
        mmreg.Settings(**deformation_settings, levels=[(3, 1, 2, 3)], rate=1e-9), 2
    ).make_stages()
    (second,) = register_tensors(*images, lattice, stages, initial_parameters=first.parameters[None])
    assert second.loss_after == pytest.approx(first.loss_after, rel=0.01)


@pytest.mark.parametrize("preset", ["paper", "thesis"])
def test_siren_preset_lowers_the_loss_with_a_fixed_boundary(make_heart_pair, preset):
    pair = make_heart_pair()
    fast_options = {"width": 32, "levels": [(3, 10, 3, 3)], "rate": 2e-3}
    result = mmreg.register(pair.fixed, pair.moving, 3.0, method="siren", preset=preset, **fast_options)
    assert result.loss_after < 0.9 * result.loss_before
    is_boundary = torch.ones(result.forward.shape[1:], dtype=torch.bool)
    is_boundary[1:-1, 1:-1] = False
    assert result.forward[:, is_boundary].abs().max() < 1e-4
