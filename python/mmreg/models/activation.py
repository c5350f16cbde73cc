"""From raw fields (raw μ, then γ) to fields (μ − 1, then γ), differentiably."""

import torch
from torch import Tensor

from mmkernels import monitor
from mmreg.config.resolved import DeformationConfig


def compute_mu(raw_mu: Tensor, config: DeformationConfig) -> Tensor:
    """Apply the monitor function of `config` to `(B, 1, *grid)`."""
    return monitor(raw_mu, bounds=config.bounds, scaling=config.scaling, activation=config.activation)


def activate_fields(raw: Tensor, config: DeformationConfig) -> Tensor:
    """Return (μ − 1, γ) from raw fields."""
    return torch.cat([compute_mu(raw[:, :1], config) - 1, raw[:, 1:]], 1)
