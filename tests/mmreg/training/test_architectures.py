import torch

from mmreg.models.unet import UNet
from mmreg.training.architectures import make_architecture
from mmreg.training.config import TrainingConfig, resolve_training_config


def test_published_network_has_published_filter_counts():
    config = resolve_training_config(TrainingConfig(), 2, "paper")
    network = UNet(make_architecture(config, (1.25, 1.25), 3))
    widths = [len(layer.weight) for layer in network.get_layers()]
    assert widths == [16, 32, 64, 64, 64, 64, 32, 32, 32, 16, 3]
    assert torch.equal(network(torch.ones(1, 2, 21, 30)), torch.zeros(1, 3, 21, 30))
