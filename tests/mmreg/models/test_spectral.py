import pytest
import torch

import mmkernels
from mmkernels.lowlevel import evaluate_series
from mmreg.config.settings import Settings
from mmreg.core.lattice import Lattice
from mmreg.models.spectral import SpectralModel, make_identity_coefficients
from mmreg.solver.resolve import resolve_settings

MESHES = [Lattice((21, 30), (4.0, 3.0)), Lattice((7, 15, 18), (10.0, 4.0, 4.0), 0)]


def make_random_model(mesh, device, **options):
    config = resolve_settings(Settings(**options), len(mesh.shape)).moving_mesh.deformation
    images = torch.empty(2, 2, *mesh.shape, device=device)
    model = SpectralModel(mesh, config, make_identity_coefficients(images))
    model.parameters.copy_(torch.randn(model.parameters.shape, generator=torch.Generator().manual_seed(0)))
    return model, config


@pytest.mark.parametrize("mesh", MESHES, ids=["2d", "3d"])
@pytest.mark.parametrize("scaling", ["once", "balanced", "iterative", "none"])
def test_fields_and_pullback_match_autograd_through_monitor(device, mesh, scaling):
    model, config = make_random_model(mesh, device, scaling=scaling)
    leaf = model.parameters.clone().requires_grad_()
    raw = evaluate_series(leaf * model.weights, mesh.shape)
    mu = mmkernels.monitor(raw[:, :1], bounds=config.bounds, scaling=scaling)
    expected_fields = torch.cat([mu - 1, raw[:, 1:]], 1)
    grad_fields = torch.randn(expected_fields.shape, generator=torch.Generator().manual_seed(1)).to(device)
    (expected_grad,) = torch.autograd.grad(expected_fields, leaf, grad_fields)
    with torch.inference_mode():
        fields, pull_back = model.compute_fields()
        grad = pull_back(grad_fields.clone())
    torch.testing.assert_close(fields, expected_fields.detach())
    torch.testing.assert_close(grad, expected_grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mesh", MESHES, ids=["2d", "3d"])
def test_exponent_offset_changes_weights_but_not_fields(device, mesh):
    standard, config = make_random_model(mesh, device)
    model = SpectralModel(mesh, config, standard.parameters, exponent_offset=0.3)
    ratios = (model.weights / standard.weights)[0, 0].flatten()
    assert ratios[1] < 1 < ratios[-1]
    torch.testing.assert_close(model.compute_fields()[0], standard.compute_fields()[0])
    torch.testing.assert_close(model.compute_coefficients(), standard.parameters * (standard.weights > 0))


def test_coefficients_give_same_fields_on_finer_mesh(device):
    coarse, config = make_random_model(MESHES[0], device, scaling="none")
    fine = SpectralModel(Lattice((41, 59), (2.0, 1.5)), config, coarse.parameters)
    torch.testing.assert_close(fine.compute_fields()[0][..., ::2, ::2], coarse.compute_fields()[0])
