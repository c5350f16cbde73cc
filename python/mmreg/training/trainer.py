"""A U-Net with its optimisers: one update, a validation, and the state from which training resumes."""

import logging
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import batched
from statistics import median
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from mmreg.config.resolved import OutputHeadConfig
from mmreg.core.errors import InputError
from mmreg.core.grid import MAX_VOXELS
from mmreg.models.output_head import count_output_channels
from mmreg.models.unet import Architecture, UNet
from mmreg.models.weights import Weights
from mmreg.solver.resolve import RegistrationConfig
from mmreg.training.architectures import make_architecture
from mmreg.training.config import ResolvedTrainingConfig
from mmreg.training.data import Example, TrainingData
from mmreg.training.muon import Muon
from mmreg.training.patches import Batch, sample_patches
from mmreg.training.step import BatchLoss, compute_displacement

WARM_UP_UPDATES = 50  # over which the learning rate rises linearly to its peak
DECAY_FRACTION = 0.7  # of the updates, at the end, over which it falls linearly to zero
MAX_GRADIENT_NORM = 0.1

logger = logging.getLogger(__name__)


class Examples[ExampleT](Protocol):
    """The data of a task."""

    @property
    def training(self) -> Sequence[ExampleT]: ...
    @property
    def validation(self) -> Sequence[ExampleT]: ...
    @property
    def patient_counts(self) -> tuple[int, int]: ...


class BaseTrainer[ExampleT, BatchT](ABC):
    """Trains a new U-Net. In a process group, each process draws different batches.

    A subclass supplies the batches and the loss of one task.

    Attributes:
        network: The U-Net.
        update_count: The number of updates so far.
        rank: The index of this process, from 0 to `process_count` − 1.
    """

    def __init__(
        self,
        data: Examples[ExampleT],
        architecture: Architecture,
        config: ResolvedTrainingConfig,
        device: torch.device,
        *,
        has_preset: bool = False,
    ) -> None:
        self.data = data
        self.dimension = len(architecture.voxel)
        self.config = config
        self.device = device
        # The publications use a constant learning rate, and do not clip the gradient.
        self.has_preset = has_preset
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            self.network = UNet(architecture).to(device)
        logger.debug("training %s", architecture)

        self.update_count = 0
        self.optimizers = _make_optimizers(self.network, config)
        self.schedulers = self._make_schedulers()

        self.rank = 0
        self.process_count = 1
        self.parallel_network: Callable[[Tensor], Tensor] = self.network
        if distributed.is_available() and distributed.is_initialized():
            self.rank = distributed.get_rank()
            self.process_count = distributed.get_world_size()
            self.parallel_network = nn.parallel.DistributedDataParallel(self.network)

    def sample_batch(self, update: int, rank: int) -> BatchT:
        """Return the batch of an update. It depends on no earlier one, so a resumed run draws the same."""
        seed = np.random.SeedSequence([self.config.seed, update, rank]).generate_state(1)[0]
        generator = torch.Generator().manual_seed(int(seed))
        examples = [self.data.training[index] for index in self._draw_indices(generator)]
        return self._make_batch(examples, generator if self.config.augmentation == "all" else None)

    def run_update(self, *, measure_loss: bool = False) -> float | None:
        """Run the next update, and return its batch's mean loss if `measure_loss` is set.

        Raises:
            FloatingPointError: The gradient is not finite.
        """
        self.update_count += 1
        self.network.zero_grad()
        loss = self._backpropagate(self.sample_batch(self.update_count, self.rank), measure_loss)
        max_norm = math.inf if self.has_preset else MAX_GRADIENT_NORM
        gradient_norm = nn.utils.clip_grad_norm_(self.network.parameters(), max_norm)
        if not gradient_norm.isfinite():  # every process has the same gradient, so all of them raise
            raise FloatingPointError(f"the gradient is not finite at update {self.update_count}")
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        return loss

    @torch.no_grad()
    def compute_validation_loss(self) -> float:
        """Return the mean loss of the held-out examples, which are divided among the processes."""
        loss_sum = torch.zeros((), device=self.device)
        for examples in batched(self.data.validation[self.rank :: self.process_count], self.config.batch):
            loss_sum += self._compute_loss_sum(self._make_batch(examples, None))
        if self.process_count > 1:
            distributed.all_reduce(loss_sum)
        return loss_sum.item() / len(self.data.validation)

    def get_state(self) -> dict[str, Tensor]:
        """Return a checkpoint's tensors: `network/NAME`, and `OPTIMIZER_INDEX/PARAMETER_INDEX/NAME`."""
        state = {f"network/{name}": tensor for name, tensor in self.network.state_dict().items()}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for parameter_index, parameter_state in optimizer.state_dict()["state"].items():
                prefix = f"{optimizer_index}/{parameter_index}"
                state |= {f"{prefix}/{name}": tensor for name, tensor in parameter_state.items()}
        return state

    def restore_state(self, state: dict[str, Tensor], update_count: int) -> None:
        """Continue from the `state` that `get_state` returned after `update_count` updates."""
        self.network.load_state_dict({name: state[f"network/{name}"] for name in self.network.state_dict()})
        for optimizer_index, optimizer in enumerate(self.optimizers):
            parameter_states: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key, tensor in state.items():
                if key.startswith(f"{optimizer_index}/"):
                    _, parameter_index, name = key.split("/")
                    parameter_states[int(parameter_index)][name] = tensor
            optimizer.load_state_dict(optimizer.state_dict() | {"state": parameter_states})
        self.update_count = update_count
        self.schedulers = self._make_schedulers()

    @abstractmethod
    def describe_task(self) -> dict[str, Any]:
        """Return what the trained weights depend on, besides the configuration and the examples."""

    @abstractmethod
    def get_checked_tensors(self, example: ExampleT) -> Tensor:
        """Return the part of `example` that the checksum of the data covers."""

    @abstractmethod
    def make_weights(self, provenance: dict[str, Any]) -> Weights:
        """Return the content of a weights file for the current network."""

    @abstractmethod
    def _draw_indices(self, generator: torch.Generator) -> Tensor:
        """Return the indices of a batch's training examples."""

    @abstractmethod
    def _make_batch(self, examples: Sequence[ExampleT], generator: torch.Generator | None) -> BatchT:
        """Return a batch on the trainer's device, which is augmented unless `generator` is None."""

    @abstractmethod
    def _backpropagate(self, batch: BatchT, measure_loss: bool) -> float | None:
        """Accumulate the gradient of the batch's mean loss, and return that loss if `measure_loss` is set."""

    @abstractmethod
    def _compute_loss_sum(self, batch: BatchT) -> Tensor:
        """Return the sum of the losses of the batch's examples."""

    def _make_schedulers(self) -> list[LambdaLR]:
        """Return a scheduler for each optimiser, at the update after `update_count`."""
        update_total = self.config.updates
        is_constant = self.has_preset

        def compute_rate_factor(completed_count: int) -> float:
            warm_up = (completed_count + 1) / WARM_UP_UPDATES
            decay = (1 - completed_count / update_total) / DECAY_FRACTION
            return 1 if is_constant else min(warm_up, 1, decay)

        return [
            LambdaLR(optimizer, compute_rate_factor, last_epoch=self.update_count - 1)
            for optimizer in self.optimizers
        ]


class Trainer(BaseTrainer[Example, Batch]):
    """Trains a U-Net that registers pairs.

    Attributes:
        patch_lattice: The lattice of every batch.
        stored_settings: The settings for the weights file.
    """

    data: TrainingData

    def __init__(
        self,
        data: TrainingData,
        dimension: int,
        config: ResolvedTrainingConfig,
        registration: RegistrationConfig,
        device: torch.device,
        stored_settings: dict[str, Any] | None = None,
    ) -> None:
        self.registration = registration
        self.stored_settings = stored_settings or {}
        self.head = OutputHeadConfig.from_settings(vars(registration.settings))
        voxel_size, patch_lengths = _compute_patch_geometry(data.training, dimension, config, registration)
        check_batch_size(config, voxel_size, patch_lengths)
        architecture = make_architecture(
            config, voxel_size, count_output_channels(dimension, self.head.output)
        )
        super().__init__(
            data, architecture, config, device, has_preset=registration.settings.preset is not None
        )
        self.patch_lattice = registration.make_lattice(
            self.network.get_input_shape(patch_lengths), voxel_size
        )

    def compute_displacement(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the displacement of the network's `output` on the patches, and its roughness."""
        return compute_displacement(output, self.patch_lattice, self.head, self.registration.moving_mesh)

    def describe_task(self) -> dict[str, Any]:
        return {
            "detect_artifacts": self.data.detect_artifacts,
            "settings": asdict(self.registration.settings),
        }

    def get_checked_tensors(self, example: Example) -> Tensor:
        return example.images

    def make_weights(self, provenance: dict[str, Any]) -> Weights:
        return Weights(self.network, self.stored_settings, provenance)

    def _draw_indices(self, generator: torch.Generator) -> Tensor:
        return torch.randint(len(self.data.training), (self.config.batch,), generator=generator)

    def _backpropagate(self, batch: Batch, measure_loss: bool) -> float | None:
        displacement, roughness = self.compute_displacement(self.parallel_network(batch.images))
        loss = self._make_loss(batch)
        # The fused loss is outside autograd. This inner product has the same gradient.
        surrogate_loss = displacement.flatten() @ loss.compute_gradient(displacement).flatten()
        (surrogate_loss + self.config.roughness_weight * roughness).backward()
        return loss.compute_value(displacement).mean().item() if measure_loss else None

    def _compute_loss_sum(self, batch: Batch) -> Tensor:
        displacement, _ = self.compute_displacement(self.network(batch.images))
        return self._make_loss(batch).compute_value(displacement).sum()

    def _make_batch(self, examples: Sequence[Example], generator: torch.Generator | None) -> Batch:
        return sample_patches(examples, self.patch_lattice, self.data.structure_count, generator).to(
            self.device
        )

    def _make_loss(self, batch: Batch) -> BatchLoss:
        return BatchLoss(batch, self.patch_lattice, self.registration.moving_mesh, self.config.label_weight)


def _compute_patch_geometry(
    examples: Sequence[Example],
    dimension: int,
    config: ResolvedTrainingConfig,
    registration: RegistrationConfig,
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the voxel size and the side lengths of a patch, in millimetres along each axis."""
    voxel_size = config.voxel, config.voxel
    lengths = config.crop, config.crop
    if dimension == 2:
        return voxel_size, lengths
    slice_spacing = max(median(example.spacing[0] for example in examples), config.voxel)
    stack_length = median((example.images.shape[1] - 1) * example.spacing[0] for example in examples)
    margin = registration.moving_mesh.deformation.thick_slices.margin
    patch_depth = min(stack_length, config.crop) + 2 * margin * slice_spacing
    return (slice_spacing, *voxel_size), (patch_depth, *lengths)


def check_batch_size(
    config: ResolvedTrainingConfig, voxel_size: Sequence[float], patch_lengths: Sequence[float]
) -> None:
    """Raise `InputError` if a batch of patches with these lengths has over `MAX_VOXELS` voxels."""
    shape = [max(length / h, 1) for length, h in zip(patch_lengths, voxel_size, strict=True)]
    if config.batch * math.prod(shape) > MAX_VOXELS:
        raise InputError(
            f"batch={config.batch}, crop={config.crop:g} and voxel={config.voxel:g} give a batch over the "
            f"limit of {MAX_VOXELS:,} voxels"
        )


def _make_optimizers(network: UNet, config: ResolvedTrainingConfig) -> list[Optimizer]:
    """Return Adam, and then Muon for the hidden layers' weights if `config` selects it."""
    if config.optimiser == "adam":
        return [Adam(network.parameters(), config.learning_rate)]
    hidden_weights = [layer.weight for layer in network.get_layers()[1:-1]]
    hidden_ids = set(map(id, hidden_weights))
    other_parameters = [parameter for parameter in network.parameters() if id(parameter) not in hidden_ids]
    return [Adam(other_parameters, config.learning_rate), Muon(hidden_weights, config.learning_rate)]
