import torch

from mmreg.training.muon import Muon


def test_muon_update_has_nearly_equal_singular_values():
    weight = torch.zeros(4, 4, 3, 3, requires_grad=True)
    row_scales = torch.tensor([30.0, 5, 1, 0.5]).view(4, 1, 1, 1)
    weight.grad = row_scales * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    Muon([weight], 1.0).step()
    singular_values = torch.linalg.svdvals(weight.detach().flatten(1))
    assert singular_values.max() < 2 * singular_values.min()
    assert (weight * weight.grad).sum() < 0
