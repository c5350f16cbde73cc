import pytest
import torch

from mmkernels.backends.kernel_arguments import Launch
from mmkernels.ops.warp import WarpArguments


@pytest.fixture
def warp_values():
    return {
        "is_nearest": True,
        "warped": torch.empty(2, 3, 4, 5),
        "channel_count": 3,
        "displacement": torch.empty(2, 2, 4, 5),
        "image": torch.empty(2, 3, 4, 5),
    }


def test_pack_struct_assigns_fields_by_name_in_any_keyword_order(warp_values):
    accumulator = torch.empty(2, 7)
    launch = Launch("warp", WarpArguments(**warp_values), warp_values["image"], accumulator, pass_count=2)
    packed = launch.pack_struct()
    assert launch.symbol == "warp_float_2d"
    for name, value in warp_values.items():
        assert getattr(packed, name) == (value.data_ptr() if isinstance(value, torch.Tensor) else value)
    assert packed.grad_displacement is None
    assert (packed.batch_size, packed.pass_count, packed.element_count) == (2, 2, 20)
    assert (packed.accumulator, packed.accumulator_stride) == (accumulator.data_ptr(), 7)
    assert list(packed.grid_shape) == [4, 5, 0]


def test_kernel_arguments_reject_positional_unknown_and_missing_values(warp_values):
    with pytest.raises(TypeError, match="positional"):
        WarpArguments(*warp_values.values())
    with pytest.raises(TypeError, match="unexpected keyword argument 'output'"):
        WarpArguments(**warp_values, output=warp_values["warped"])
    del warp_values["warped"]
    with pytest.raises(TypeError, match="missing 1 required keyword-only argument: 'warped'"):
        WarpArguments(**warp_values)
