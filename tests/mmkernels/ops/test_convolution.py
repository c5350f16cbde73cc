import pytest
import torch
import torch.nn.functional as F
from torch.func import vmap

from mmkernels import lowlevel, testing


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("grid", "channel_count", "out_channel_count"), [((1, 2), 1, 1), ((6, 7), 16, 48), ((41, 30), 33, 21)]
)
def test_convolve_features_equals_conv2d(
    device, assert_close_to_scale, grid, channel_count, out_channel_count, stride
):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(3, channel_count, *grid, generator=generator)
    weight = torch.randn(out_channel_count, channel_count, 3, 3, generator=generator)
    bias = torch.randn(out_channel_count, generator=generator)
    filters = lowlevel.pack_filters(weight, bias, 0.3).to(device)
    actual = lowlevel.convolve_features(x.movedim(1, 3).to(device), filters, None, out_channel_count, stride)
    assert_close_to_scale(actual.movedim(3, 1), F.leaky_relu(F.conv2d(x, weight, bias, stride, 1), 0.3))


def test_vmap_over_filters_equals_loop(device, assert_close_to_scale):
    (x, filters, coarse), options = testing.make_arguments("convolve_features", (2, 5, 6), device)

    def apply_layer(filters):
        return lowlevel.convolve_features(x, filters, coarse, **options)

    stacked = torch.stack([filters, -filters])
    assert_close_to_scale(list(vmap(apply_layer)(stacked)), list(map(apply_layer, stacked)))
