import pytest
import torch

from mmkernels import lowlevel, reference, testing


def test_find_quantiles_rounds_away_from_the_median_and_finds_the_spike(device):
    values = torch.tensor([[[1, 2, 2, 2, 2, 2, 2, 3, 4, 5, torch.inf, torch.inf]]], device=device)
    numerators = torch.tensor([[0.0, 1, 3, 4]], device=device)
    actual = lowlevel.find_quantiles(values, numerators, 4, 1, 5)
    assert actual.tolist() == [[[[1, 2, 3, 5], [1, 2, 2, 5], [0, 1, 1, 0]]]]


@pytest.mark.parametrize("valid_count", [0, 1, 50, 99])
def test_find_quantiles_ignores_infinite_values(device, valid_count):
    (values, numerators), options = testing.make_arguments("find_quantiles", (2, 9, 11), device)
    values[..., valid_count:] = torch.inf
    expected = reference.find_quantiles(values, numerators, **options)
    assert torch.equal(lowlevel.find_quantiles(values, numerators, **options), expected)


@pytest.mark.parametrize("bin_size", [2, 3])
@pytest.mark.parametrize(
    ("grid", "slice_axis"), [((37, 3), 0), ((4, 19, 23), 0), ((19, 4, 23), 1), ((19, 23, 4), 2)]
)
def test_correlate_blocks_equals_reference_with_partial_blocks(
    device, assert_close_to_scale, grid, slice_axis, bin_size
):
    tensors, _ = testing.make_arguments("correlate_blocks", (2, *grid), device)
    pairs, warped, weights = (x.double() for x in tensors)
    weights[0] = 0
    arguments = pairs, warped, weights, slice_axis, bin_size, 4
    assert_close_to_scale(lowlevel.correlate_blocks(*arguments), reference.correlate_blocks(*arguments))
