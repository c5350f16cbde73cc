"""From a network's output to the loss of a batch: that of registration, and optionally one on the labels.

A displacement here is `(B, 2D, *lattice.shape)` in voxels of the patches' `lattice`: forward, then inverse.
"""

import torch
from torch import Tensor

from mmkernels import moving_mesh
from mmreg.config.resolved import OutputHeadConfig
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice, resize_displacement
from mmreg.losses.dice import compute_dice_loss
from mmreg.models.activation import compute_mu
from mmreg.models.output_head import compute_raw_fields
from mmreg.solver.problem import MovingMeshConfig
from mmreg.training.patches import Batch


def compute_displacement(
    output: Tensor, lattice: Lattice, head: OutputHeadConfig, config: MovingMeshConfig
) -> tuple[Tensor, Tensor]:
    """Return the displacement of a network's `output`, and the roughness of its raw fields.

    The flow is integrated on the last level's mesh.
    """
    level = config.optimizer.levels[-1]
    mesh = lattice.with_voxel_size(level.voxel)
    raw = compute_raw_fields(output, lattice, mesh, head, config.deformation)
    roughness = _compute_roughness(raw, mesh)
    displacements = moving_mesh(
        compute_mu(raw[:, :1], config.deformation),
        raw[:, 1:],
        spacing=mesh.spacing,
        steps=level.steps,
        integrator=config.deformation.integrator,
        boundary=config.deformation.boundary,
    )
    return resize_displacement(torch.cat(displacements, 1), mesh, lattice), roughness


class BatchLoss:
    """The registration loss of `config` + `label_weight` × the soft Dice loss."""

    def __init__(self, batch: Batch, lattice: Lattice, config: MovingMeshConfig, label_weight: float) -> None:
        self.batch = batch
        self.lattice = lattice
        self.label_weight = label_weight
        self.image_loss = config.make_loss(ImagePairs(batch.images, batch.weights, lattice), config.loss)

    def compute_value(self, displacement: Tensor) -> Tensor:
        """Return `(B,)`: the loss of each pair, detached from the autograd graph."""
        displacement = displacement.detach()
        losses = self.image_loss.compute_value(displacement)
        return losses + self._compute_label_term(displacement) if self.label_weight else losses

    def compute_gradient(self, displacement: Tensor) -> Tensor:
        """Return the gradient of the batch-mean loss with respect to `displacement`."""
        grad = self.image_loss.make_gradient(self.lattice)(displacement.detach())
        if self.label_weight:
            leaf = displacement.detach().requires_grad_()
            grad += torch.autograd.grad(self._compute_label_term(leaf).sum(), leaf)[0]
        return grad / len(grad)

    def _compute_label_term(self, displacement: Tensor) -> Tensor:
        return self.label_weight * compute_dice_loss(self.batch.masks, self.batch.weights, displacement)


def _compute_roughness(raw: Tensor, mesh: Lattice) -> Tensor:
    """Return the mean squared spatial gradient of `raw`, `(B, C, *mesh.shape)`, summed over its channels."""
    mean_axes = 0, *range(2, raw.ndim)
    terms = [
        raw.diff(dim=2 + axis).square().mean(mean_axes).sum() / spacing**2
        for axis, spacing in enumerate(mesh.spacing)
    ]
    return torch.stack(terms).sum()
