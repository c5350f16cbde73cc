from pkgutil import resolve_name

import pytest
import torch

from mmreg.config.registry import CUSTOM_LOSS, LOSSES, METHODS
from mmreg.config.resolved import LossConfig
from mmreg.config.settings import Settings
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice
from mmreg.solver.problem import Method
from mmreg.solver.resolve import resolve_settings


@pytest.mark.parametrize("name", LOSSES)
def test_loss_entry_resolves_to_a_loss_factory(name):
    lattice = Lattice((8, 9), (1.0, 1.0))
    images = torch.rand(3, 2, *lattice.shape, generator=torch.Generator().manual_seed(0))
    make_loss = resolve_name(LOSSES[name])
    loss = make_loss(ImagePairs(images, torch.ones_like(images[:, :1]), lattice), LossConfig(window_sigma=2))
    identity = torch.zeros(3, 4, *lattice.shape)
    assert loss.compute_initial_value().shape == (3,)
    torch.testing.assert_close(loss.compute_value(identity), loss.compute_initial_value())
    assert loss.make_gradient(lattice)(identity).shape == identity.shape


@pytest.mark.parametrize("name", METHODS)
def test_method_entry_resolves_to_a_method_that_accepts_its_defaults(name):
    method_type = resolve_name(METHODS[name])
    assert issubclass(method_type, Method)
    assert type(resolve_settings(Settings(method=name), 2).moving_mesh.method) is method_type


def test_name_recorded_for_a_callable_is_not_a_registered_loss():
    assert CUSTOM_LOSS not in LOSSES
