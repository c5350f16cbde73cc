import pytest
import torch

from mmreg.config.resolved import OutputHeadConfig
from mmreg.config.settings import Settings
from mmreg.core.lattice import Lattice
from mmreg.models.activation import activate_fields
from mmreg.models.output_head import compute_coefficients, compute_raw_fields, project_to_coefficients
from mmreg.models.spectral import SpectralModel
from mmreg.solver.resolve import resolve_settings

LATTICES = [Lattice((31, 40), (3.0, 2.5)), Lattice((5, 21, 24), (10.0, 3.0, 3.0), 0)]


def resolve_configs(dimension, **options):
    config = resolve_settings(Settings(**options), dimension, read_stored=False)
    return OutputHeadConfig.from_settings(vars(config.settings)), config.moving_mesh.deformation


@pytest.mark.parametrize("lattice", LATTICES, ids=["2D", "3D"])
def test_projected_coefficients_reproduce_network_fields(lattice):
    dimension = len(lattice.shape)
    head, config = resolve_configs(dimension, method="unet")
    mesh = lattice.with_voxel_size(5)
    output = torch.randn(2, 1 + dimension, *lattice.shape, generator=torch.Generator().manual_seed(0))
    raw = compute_raw_fields(output, lattice, mesh, head, config)
    assert raw.std() > 0.1
    for coefficients in (
        project_to_coefficients(raw, mesh, config),
        compute_coefficients(output, lattice, mesh, head, config),
    ):
        fields, _ = SpectralModel(mesh, config, coefficients).compute_fields()
        torch.testing.assert_close(fields, activate_fields(raw, config), atol=1e-4, rtol=0)


def test_paper_preset_bounds_velocity():
    lattice = Lattice((9, 9), (1.0, 1.0))
    head, config = resolve_configs(2, method="siren", preset="paper")
    output = torch.zeros(1, 3, 9, 9)
    output[0, 2, :4] = -1e3
    output[0, 2, 5:] = 1e3
    gamma = compute_raw_fields(output, lattice, lattice, head, config)[0, 1]
    assert gamma.max().item() == pytest.approx(10)


def test_positive_output_changes_mu_under_balanced_scaling():
    lattice = Lattice((9, 9), (1.0, 1.0))
    head, config = resolve_configs(2, method="siren", preset="thesis")
    output = 1 + torch.rand(1, 3, 9, 9, generator=torch.Generator().manual_seed(0))
    fields = activate_fields(compute_raw_fields(output, lattice, lattice, head, config), config)
    assert fields[:, 0].std() > 0.1
