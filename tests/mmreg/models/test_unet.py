from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mmreg.core.lattice import Lattice
from mmreg.models.unet import UNet, run_network
from mmreg.models.weights import load_weights
from mmreg.training.architectures import make_architecture
from mmreg.training.config import TrainingConfig, resolve_training_config


def make_3d_network(voxel_size, filters):
    config = resolve_training_config(TrainingConfig(filters=filters), 3)
    return UNet(make_architecture(config, voxel_size, 4))


@pytest.mark.parametrize("axis_order", [(1, 0, 2), (1, 2, 0)])
def test_run_network_is_independent_of_slice_axis(axis_order):
    generator = torch.Generator().manual_seed(0)
    network = make_3d_network((10.0, 3.0, 3.0), filters=0.2).requires_grad_(False)
    network.last.weight.normal_(generator=generator)
    images = torch.rand(1, 2, 5, 20, 26, generator=generator)
    spacing = 9.0, 2.0, 2.5
    output = run_network(network, images, Lattice((5, 20, 26), spacing, 0))
    tensor_axes = 0, 1, *(2 + axis for axis in axis_order)
    channels = [0, *(1 + axis for axis in axis_order)]
    expected = output[:, channels].permute(tensor_axes)

    permuted_images = images.permute(tensor_axes)
    permuted_spacing = tuple(spacing[axis] for axis in axis_order)
    lattice = Lattice(permuted_images.shape[2:], permuted_spacing, axis_order.index(0))
    torch.testing.assert_close(run_network(network, permuted_images, lattice), expected)


def test_run_network_does_not_resample_stack_at_trained_voxel_size():
    voxel_size = 4.0, 1.5, 1.5
    network = make_3d_network(voxel_size, filters=0.1)
    shape = network.get_input_shape((80, 60, 60))
    input_shapes = []
    network.register_forward_pre_hook(lambda _, inputs: input_shapes.append(inputs[0].shape[2:]))
    run_network(network, torch.zeros(1, 2, *shape), Lattice.from_image(shape, voxel_size, 1.4))
    assert input_shapes == [shape]


@pytest.mark.parametrize("size", [(1, 9, 9), (2, 45, 62), (17, 64, 64)], ids=["tiny", "replayed", "large"])
def test_loaded_network_runs_kernels_and_equals_torch_convolutions(size):
    loaded = load_weights().network
    unpacked = UNet(loaded.architecture).requires_grad_(False)
    unpacked.load_state_dict(loaded.state_dict())
    inputs = torch.rand(3, size[0], 2, *size[1:], generator=torch.Generator().manual_seed(0))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with torch.inference_mode():
            outputs = [loaded(inputs[0])]
        outputs += map(loaded, inputs[1:])
    assert "aten::convolution" not in {event.name for event in profile.events()}
    torch.testing.assert_close(outputs, list(map(unpacked, inputs)), atol=1e-4, rtol=1e-4)


def test_threads_do_not_share_the_buffers_of_a_loaded_network():
    network = load_weights().network
    inputs = torch.rand(16, 1, 2, 65, 65, generator=torch.Generator().manual_seed(0))
    with ThreadPoolExecutor(4) as executor:
        outputs = list(executor.map(network, inputs))
    torch.testing.assert_close(outputs, list(map(network, inputs)), atol=0, rtol=0)
