"""Linear interpolation through `grid_sample`, in voxel coordinates."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sample_voxels(image: Tensor, positions: Tensor, mode: str = "bilinear") -> Tensor:
    """Sample at `positions`, `(B, *grid, D)`, in voxels."""
    return sample_normalized(image, positions.flip(-1) * compute_normalized_voxel_size(image) - 1, mode)


def sample_normalized(image: Tensor, positions: Tensor, mode: str) -> Tensor:
    return F.grid_sample(image, positions, mode, padding_mode="border", align_corners=True)


def make_node_coordinates(like: Tensor) -> Tensor:
    """Return `(1, *grid, D)`, in voxels."""
    axes = [torch.arange(size, dtype=like.dtype, device=like.device) for size in like.shape[2:]]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)[None]


def compute_normalized_voxel_size(like: Tensor) -> Tensor:
    """Return `(D,)`: a voxel in `grid_sample`'s units, with the last axis first."""
    return torch.stack([like.new_full((), 2 / (size - 1)) for size in reversed(like.shape[2:])])
