"""The weights that damp strong edges, and when the direct method uses them."""

import pytest
import torch

from mmreg.config.settings import Settings
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice
from mmreg.losses.edge_weights import damp_strong_edges
from mmreg.solver.resolve import resolve_settings


def test_weight_follows_the_local_variance_of_the_unmasked_voxels(device):
    images = torch.full((1, 2, 20, 60), 0.5, device=device)
    images[..., :20:2] += 0.2  # a variance of 0.01
    images[..., 50::2] = 1
    weights = torch.ones_like(images[:, :1])
    weights[..., 50:] = 0
    actual = damp_strong_edges(ImagePairs(images, weights, Lattice((20, 60), (1.0, 1.0))), 50, 2.0).weights
    assert actual[0, 0, 10, [10, 35, 49, 55]].tolist() == pytest.approx([1 / 1.5, 1, 1, 0], abs=1e-3)


@pytest.mark.parametrize(
    ("options", "is_expected"),
    [({}, True), ({"loss": "mse+lncc", "rate": 6}, True), ({"rate": 3}, False), ({"loss": "mi"}, False)],
)
def test_only_the_default_loss_and_schedule_damp_edges(options, is_expected):
    assert bool(resolve_settings(Settings(**options), 2).moving_mesh.method.variance_damping) == is_expected
