import torch

from mmkernels import lowlevel, testing


def test_channel_error_adjoint_of_a_shifted_ramp_is_twice_the_error_times_its_slope(
    grid, device, make_node_coordinates, assert_close_to_scale
):
    weights = testing.make_arguments("compute_histogram", (1, *grid), device)[0][2].double()
    nodes = make_node_coordinates(grid, device)  # channel k is a ramp along axis k
    pairs = torch.cat([nodes, nodes + 0.25], 1)
    scales = nodes.new_full((1, len(grid)), 3)
    texels = lowlevel.make_image_texels(pairs, None)
    actual = lowlevel.compute_channel_error_adjoint(pairs, texels, weights, torch.zeros_like(pairs), scales)
    errors = torch.cat([torch.full_like(nodes, 0.25), torch.full_like(nodes, -0.25)], 1)
    interior = ..., *[slice(1, -1)] * len(grid)
    assert_close_to_scale(actual[interior], (2 * 3 * weights * errors)[interior])
