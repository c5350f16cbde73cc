"""The task `segmentation`: its batches and its loss, for the trainer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn.functional import interpolate

from mmreg.models.weights import Weights
from mmreg.training.architectures import make_architecture
from mmreg.training.config import ResolvedTrainingConfig
from mmreg.training.slice_data import LabeledSlice, SliceData
from mmreg.training.slice_patches import SliceBatch, sample_slice_patches
from mmreg.training.trainer import BaseTrainer, check_batch_size

CROSS_ENTROPY_WEIGHT = 3.0  # relative to the Dice loss; most pixels are background, and add nothing to it
DICE_SMOOTHING = 20.0  # pixels, added to both sides of the ratio


class SegmentationTrainer(BaseTrainer[LabeledSlice, SliceBatch]):
    """Trains a U-Net that outputs a logit for the background and for each structure of `data`."""

    def __init__(self, data: SliceData, config: ResolvedTrainingConfig, device: torch.device) -> None:
        self.structures = data.structures
        voxel_size = config.voxel, config.voxel
        lengths = config.crop, config.crop
        check_batch_size(config, voxel_size, lengths)
        architecture = make_architecture(config, voxel_size, 1 + len(data.structures))
        super().__init__(data, architecture, config, device)
        self.patch_shape = self.network.get_input_shape(lengths)
        self.sampling_weights = torch.tensor([x.weight for x in data.training])

    def describe_task(self) -> dict[str, Any]:
        return {"labels": self.structures}

    def get_checked_tensors(self, example: LabeledSlice) -> Tensor:
        return torch.stack([example.image, example.labels])

    def make_weights(self, provenance: dict[str, Any]) -> Weights:
        return Weights(self.network, {}, provenance, self.structures)

    def _draw_indices(self, generator: Generator) -> Tensor:
        return torch.multinomial(self.sampling_weights, self.config.batch, True, generator=generator)

    def _make_batch(self, examples: Sequence[LabeledSlice], generator: Generator | None) -> SliceBatch:
        batch = sample_slice_patches(
            examples, self.structures, self.patch_shape, self.config.voxel, generator
        )
        return batch.to(self.device)

    def _backpropagate(self, batch: SliceBatch, measure_loss: bool) -> float | None:
        loss = compute_segmentation_loss(self.parallel_network(batch.images), batch)
        loss.backward()
        return loss.item() if measure_loss else None

    def _compute_loss_sum(self, batch: SliceBatch) -> Tensor:
        return len(batch.images) * compute_segmentation_loss(self.network(batch.images), batch)


def compute_segmentation_loss(logits: Tensor, batch: SliceBatch) -> Tensor:
    """Return the cross-entropy plus the soft Dice loss of the structures, pooled over the batch.

    At an unlabelled pixel, only the sum of the probabilities of the batch's `candidates` counts.
    """
    logits = interpolate(logits, batch.masks.shape[2:], mode="bilinear", align_corners=True)
    log_probabilities = logits.log_softmax(1)
    probabilities = log_probabilities.exp()
    candidate_probability = (probabilities * batch.candidates).sum(1, keepdim=True)
    log_likelihood = (batch.masks * log_probabilities).sum()
    log_likelihood = log_likelihood + (batch.unlabeled * (candidate_probability + 1e-6).log()).sum()
    cross_entropy = -log_likelihood / batch.unlabeled.numel()

    masks = batch.masks[:, 1:]
    predicted = probabilities[:, 1:] * (1 - batch.unlabeled * batch.candidates[:, 1:])
    overlap = (predicted * masks).sum((0, 2, 3))
    total = (predicted.square() + masks.square()).sum((0, 2, 3))
    dice = (2 * overlap + DICE_SMOOTHING) / (total + DICE_SMOOTHING)
    return CROSS_ENTROPY_WEIGHT * cross_entropy + 1 - dice.mean()
