"""CUDA graph capture needs an iteration that never synchronises and launches the same kernels each time."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from mmreg.config.settings import Settings
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice
from mmreg.models.spectral import SpectralModel, make_identity_coefficients
from mmreg.solver.objective import make_field_gradient
from mmreg.solver.optimizer import Adam, run_optimizer
from mmreg.solver.resolve import resolve_settings

each_lattice = pytest.mark.parametrize(
    "lattice", [Lattice((30, 37), (2.0, 2.0)), Lattice((6, 20, 23), (8.0, 2.0, 2.0), 0)], ids=["2d", "3d"]
)


def make_model_and_gradient(lattice, device, **options):
    """Return a model for a batch of noise images, and the gradient function of its fields."""
    config = resolve_settings(Settings(**options), len(lattice.shape)).moving_mesh
    images = torch.rand(2, 2, *lattice.shape, generator=torch.Generator().manual_seed(0)).to(device)
    loss = config.make_loss(ImagePairs(images, torch.ones_like(images[:, :1]), lattice), config.loss)
    mesh = lattice.with_voxel_size(4)
    model = SpectralModel(mesh, config.deformation, make_identity_coefficients(images))
    return model, make_field_gradient(loss, lattice, mesh, 2, config.deformation, like=images)


@each_lattice
@pytest.mark.parametrize("options", [{}, {"scaling": "balanced", "boundary": "dirichlet"}], ids=str)
def test_iterations_run_on_meta_tensors(lattice, options):
    model, compute_gradient = make_model_and_gradient(lattice, "meta", **options)
    device_types = []

    def record_device_type():
        device_types.append(model.parameters.device.type)

    run_optimizer(Adam(model, compute_gradient), 3, 1.0, record_device_type, is_loss_fused=True)
    assert device_types == ["meta"] * 3


@each_lattice
def test_trace_replayed_five_times_equals_five_eager_iterations(lattice, monkeypatch):
    eager = Adam(*make_model_and_gradient(lattice, "cpu"))
    schedule = eager.make_schedule(5, 1.0)
    for hyperparameters in schedule:
        eager(hyperparameters)

    # As on a GPU, every kernel then goes through torch's dispatcher.
    monkeypatch.setattr("mmkernels.lowlevel.make_replayable", lambda function: function)
    traced = Adam(*make_model_and_gradient(lattice, "cpu"))
    trace = make_fx(lambda hyperparameters: traced(hyperparameters))(schedule[0] / 2)
    for state in traced.model.parameters, traced.first_moment, traced.second_moment:
        state.zero_()
    for hyperparameters in schedule:
        trace(hyperparameters)
    assert eager.model.parameters.any()
    assert torch.equal(traced.model.parameters, eager.model.parameters)


@each_lattice
def test_replay_equals_eager_iterations(device, lattice):
    models = []
    for is_loss_fused in True, False:
        model, compute_gradient = make_model_and_gradient(lattice, device)
        run_optimizer(Adam(model, compute_gradient), 6, 0.5, lambda: None, is_loss_fused=is_loss_fused)
        models.append(model)
    torch.testing.assert_close(*(model.parameters for model in models), rtol=0, atol=1e-3)
