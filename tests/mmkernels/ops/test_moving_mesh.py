import math

import pytest
import torch

from mmkernels import compose, count_folds, jacobian_determinant, monitor, moving_mesh, reference

GRIDS = {
    "2d": ((96, 128), (1.0, 1.0)),
    "2d-anisotropic": ((64, 128), (2.0, 1.25)),
    "3d": ((40, 44, 48), (2.5, 2.5, 2.5)),
    "3d-anisotropic": ((24, 64, 56), (5.0, 1.5, 1.75)),
}


@pytest.fixture(scope="module", params=GRIDS)
def smooth_fields(request, device, make_node_coordinates):
    """(μ, γ) from the lowest few modes, with μ from about 0.4 to 2, and their spacing."""
    grid, spacing = GRIDS[request.param]
    angles = [
        x.float() * math.pi / (n - 1)
        for x, n in zip(make_node_coordinates(grid, device)[0], grid, strict=True)
    ]

    def make_wave(wave_numbers, cosine_axes):
        return math.prod(
            (torch.cos if k in cosine_axes else torch.sin)(wave_numbers[k] * x) for k, x in enumerate(angles)
        )

    raw = 0.8 * make_wave((2, 3, 2), range(3)) + 0.5 * make_wave((1, 0, 3), range(3))
    gamma = [
        0.4 * make_wave((2, 1, 2), cosine_axes)
        for cosine_axes in ([()] if len(grid) == 2 else [(0,), (1,), (2,)])
    ]
    return monitor(raw[None, None]), torch.stack(gamma)[None], spacing


def compute_rms(x):
    return x.square().mean().sqrt().item()


def test_moving_mesh_jacobian_equals_mu(smooth_fields, record_property):
    mu, gamma, spacing = smooth_fields
    error = compute_rms(jacobian_determinant(moving_mesh(mu, gamma, spacing=spacing)[0]) - mu)
    record_property("rms", error)
    assert compute_rms(mu - 1) > 0.15
    assert error < 0.02


def test_moving_mesh_jacobian_differs_from_mu_with_dirichlet_boundary(smooth_fields, record_property):
    mu, gamma, spacing = smooth_fields
    error = compute_rms(
        jacobian_determinant(moving_mesh(mu, gamma, spacing=spacing, boundary="dirichlet")[0]) - mu
    )
    record_property("rms", error)
    assert error > 0.02


@pytest.mark.parametrize("boundary", ["slide", "dirichlet"])
def test_moving_mesh_is_inverse_consistent_without_folds(smooth_fields, boundary, record_property):
    mu, gamma, spacing = smooth_fields
    forward, inverse = moving_mesh(mu, gamma, spacing=spacing, boundary=boundary)
    error = torch.cat([compose(forward, inverse), compose(inverse, forward)]).norm(dim=1).max().item()
    record_property("largest", error)
    assert forward.abs().max() > 1
    assert error < 0.1
    assert not count_folds(torch.cat([forward, inverse])).any()


def test_moving_mesh_maps_domain_onto_itself(smooth_fields, make_node_coordinates):
    mu, gamma, spacing = smooth_fields
    x = make_node_coordinates(mu.shape[2:], mu.device)
    last_node = x.amax(tuple(range(2, x.ndim)), keepdim=True)
    for u in moving_mesh(mu, gamma, spacing=spacing):
        assert ((x + u >= 0) & (x + u <= last_node)).all()
        assert not u[(x == 0) | (x == last_node)].any()


@pytest.mark.parametrize("grid", [(64, 64), (10, 24, 24)], ids=["2d", "3d"])
def test_moving_mesh_saves_under_tenth_of_reference_memory_for_backward(
    grid, device, operators, record_property
):
    def count_saved_bytes(function):
        storages = {}  # held, so that no address is used twice

        def record_storage(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
            return x.detach()

        with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda x: x):
            function(*(x.requires_grad_() for x in operators["moving_mesh"].make_arguments(device, grid)))
        return sum(storage.nbytes() for storage in storages.values())

    fused_bytes = count_saved_bytes(moving_mesh)
    reference_bytes = count_saved_bytes(reference.moving_mesh)
    record_property("ratio", reference_bytes / fused_bytes)
    assert 0 < 10 * fused_bytes <= reference_bytes
