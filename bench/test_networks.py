"""The networks: whole registrations against demons, and one training step against the reference operators."""

from functools import partial

import numpy as np
import pytest
import torch

import mmkernels
from mmreg.config.settings import Settings
from mmreg.core.lattice import Lattice, resize_displacement
from mmreg.core.normalization import normalize_pairs
from mmreg.models.activation import compute_mu
from mmreg.models.output_head import compute_raw_fields, count_output_channels
from mmreg.models.siren import SirenModel, initialize_siren_parameters
from mmreg.models.unet import UNet, run_network
from mmreg.models.weights import load_weights
from mmreg.solver.resolve import resolve_settings
from mmreg.training.architectures import make_architecture
from mmreg.training.config import TrainingConfig, resolve_training_config

from .test_registration import compare_with_demons, load_scan_pairs, make_phantom_pairs


@pytest.mark.parametrize("refine", [0, None], ids=["one_pass", "refined"])
@pytest.mark.parametrize("dataset_name", ["acdc", "sunnybrook"])
def test_unet_scans(harness, register_with_demons, data_directory, pytestconfig, dataset_name, refine):
    weights = pytestconfig.getoption("--weights", None)
    dimension = len(load_weights(weights).network.architecture.voxel)
    if dataset_name == "sunnybrook" and dimension == 3:
        pytest.skip("Sunnybrook's stacks hold only the contoured slices, and so are not volumes")
    title, pairs = load_scan_pairs(data_directory, pytestconfig, dataset_name, dimension)
    title = f"U-Net {'in one pass' if refine == 0 else 'refined'}, {title}"
    compare_with_demons(
        harness, register_with_demons, title, pairs, method="unet", weights=weights, refine=refine
    )


@pytest.mark.parametrize("dataset_name", ["acdc", "sunnybrook"])
def test_refinement_from_identity(harness, register_with_demons, data_directory, pytestconfig, dataset_name):
    """The shipped weights' refinement without the network, at the direct method's learning rate."""
    settings = resolve_settings(Settings(method="unet"), 2).settings
    level = settings.levels[-1]._replace(iterations=settings.refine)
    title, pairs = load_scan_pairs(data_directory, pytestconfig, dataset_name, 2)
    compare_with_demons(
        harness, register_with_demons, f"{level.iterations} iterations alone, {title}", pairs, levels=[level]
    )


def make_unet_model(images, lattice, mesh, config, training_config):
    """Return the parameters of a new U-Net, and the function that computes its raw fields on `mesh`."""
    head = config.method.head
    architecture = make_architecture(training_config, lattice.spacing, count_output_channels(2, head.output))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = UNet(architecture).to(images.device)

    def compute_unet_fields():
        output = run_network(network, images, lattice)
        return compute_raw_fields(output, lattice, mesh, head, config.deformation)

    return list(network.parameters()), compute_unet_fields


def make_siren_model(images, mesh, config):
    """Return the parameters of a new SIREN, and the function that computes its raw fields on `mesh`."""
    parameters = initialize_siren_parameters(images, config.method.network).requires_grad_()
    model = SirenModel(mesh, config.method.network, config.deformation, parameters)
    return [parameters], partial(model.compute_raw_fields, parameters, mesh)


@pytest.mark.parametrize("preset", [None, "thesis"])
@pytest.mark.parametrize("method", ["unet", "siren"])
def test_training_step(harness, method, preset):
    """The network, the moving mesh, both warps, squared error, the backward pass and Adam, at 128²."""
    config = resolve_settings(Settings(method=method, preset=preset), 2, read_stored=False).moving_mesh
    training_config = resolve_training_config(TrainingConfig(), 2, preset)
    pairs = make_phantom_pairs(2, training_config.batch if method == "unet" else 1)
    fixed = torch.tensor(np.stack([pair.fixed for pair in pairs]))
    moving = torch.tensor(np.stack([pair.moving for pair in pairs]))
    images = normalize_pairs(fixed, moving, None)[0].to(harness.device)
    lattice = Lattice(tuple(images.shape[2:]), (training_config.voxel,) * 2)
    level = config.optimizer.levels[-1]
    mesh = lattice.with_voxel_size(level.voxel)
    flow_options = {"spacing": mesh.spacing, "steps": level.steps, "boundary": config.deformation.boundary}

    def make_step(operators):
        if method == "unet":
            parameters, compute_fields = make_unet_model(images, lattice, mesh, config, training_config)
        else:
            parameters, compute_fields = make_siren_model(images, mesh, config)
        optimizer = torch.optim.Adam(parameters, 1e-4)

        def run_step():
            raw_mu, gamma = compute_fields().split(1, 1)
            forward, inverse = operators.moving_mesh(
                compute_mu(raw_mu, config.deformation), gamma, **flow_options
            )
            displacement = resize_displacement(torch.cat([forward, inverse], 1), mesh, lattice)
            sources = images.flip(1).flatten(0, 1)[:, None]  # moving, then fixed
            warped = operators.warp(sources, displacement.view(-1, 2, *lattice.shape)).view_as(images)
            optimizer.zero_grad()
            (warped - images).square().mean().backward()
            optimizer.step()

        return run_step

    title = f"training step, {preset or 'default'} {method}, batch {len(pairs)}"
    harness.time_repeatedly(title, make_step(mmkernels), make_step(mmkernels.reference))
