"""The SIREN: a small network with sine activations for each pair, from a position to the raw fields there."""

import itertools
import math

import torch
from torch import Tensor

from mmreg.config.resolved import DeformationConfig, SirenConfig
from mmreg.core.device import CPU_FLOAT32
from mmreg.core.lattice import Lattice
from mmreg.models.activation import activate_fields
from mmreg.models.base import Pullback, compute_fields_by_autograd
from mmreg.models.output_head import compute_raw_fields, count_output_channels

# Positions run from −1 to 1 over the thesis's field of view, or over a smaller image. The output's velocity
# is in the thesis's pixels.
FIELD_OF_VIEW_MM = 160.0
FIELD_OF_VIEW_PIXELS = 128


class SirenModel:
    """A `Model` of one network per pair. A row of `parameters` holds each layer's weight, then its bias."""

    is_preconditioned = False
    is_fused = False

    def __init__(
        self, mesh: Lattice, config: SirenConfig, deformation: DeformationConfig, parameters: Tensor
    ) -> None:
        self.mesh = mesh
        self.config = config
        self.deformation = deformation
        self.parameters = parameters
        self.layer_shapes = _get_layer_shapes(len(mesh.shape), config)
        field_of_view = min(max(mesh.lengths), FIELD_OF_VIEW_MM)
        with torch.inference_mode(False):
            axes = [
                torch.linspace(-length / field_of_view, length / field_of_view, n, **CPU_FLOAT32).to(
                    parameters
                )
                for length, n in zip(mesh.lengths, mesh.shape, strict=True)
            ]
            self.positions = config.frequency * torch.stack(torch.meshgrid(*axes, indexing="ij")).flatten(1)
            mu_scales = [1.0] * (self.layer_shapes[-1][0] - len(axes))
            velocity_scales = [field_of_view / FIELD_OF_VIEW_PIXELS / h for h in mesh.spacing]
            self.output_scales = parameters.new_tensor(mu_scales + velocity_scales)[:, None]

    def compute_raw_fields(self, parameters: Tensor, target: Lattice) -> Tensor:
        """Evaluate the networks with `parameters` on their mesh, and return raw μ and γ on `target`."""
        sizes = [n for outputs, inputs in self.layer_shapes for n in (outputs * inputs, outputs)]
        layers = itertools.batched(parameters.split(sizes, 1), 2)
        x = self.positions.expand(len(parameters), -1, -1)
        for index, ((weight, bias), shape) in enumerate(zip(layers, self.layer_shapes, strict=True)):
            x = torch.baddbmm(bias[..., None], weight.unflatten(1, shape), x.sin() if index else x)
        output = (x * self.output_scales).unflatten(2, self.mesh.shape)
        return compute_raw_fields(output, self.mesh, target, self.config.head, self.deformation)

    def compute_fields(self) -> tuple[Tensor, Pullback]:
        return compute_fields_by_autograd(
            lambda x: activate_fields(self.compute_raw_fields(x, self.mesh), self.deformation),
            self.parameters,
        )


def initialize_siren_parameters(images: Tensor, config: SirenConfig) -> Tensor:
    """Return the same parameters for each pair of `images`: Sitzmann's, with a last layer of zeros."""
    generator = torch.Generator().manual_seed(0)

    def draw_uniform(count: int, bound: float) -> Tensor:
        return bound * (2 * torch.rand(count, generator=generator, **CPU_FLOAT32) - 1)

    (width, dimension), *hidden_shapes, (output_count, _) = _get_layer_shapes(images.ndim - 2, config)
    parts = [draw_uniform(width * dimension, 1 / dimension), draw_uniform(width, math.pi)]
    parts += [
        draw_uniform(outputs * (inputs + 1), math.sqrt(6 / inputs)) for outputs, inputs in hidden_shapes
    ]
    parts.append(torch.zeros(output_count * (width + 1), **CPU_FLOAT32))
    return torch.cat(parts).to(images).repeat(len(images), 1)


def estimate_siren_bytes(mesh: Lattice, config: SirenConfig) -> int:
    """Return the peak bytes of one pair's network in one iteration on `mesh`."""
    shapes = _get_layer_shapes(len(mesh.shape), config)
    widths = [outputs for outputs, _ in shapes]
    # Autograd saves the input and the output of each sine, and the backward pass has three more layers live.
    activation_count = (2 * sum(widths) + 3 * max(widths)) * math.prod(mesh.shape)
    parameter_count = sum(outputs * (inputs + 1) for outputs, inputs in shapes)
    return 4 * (activation_count + 8 * parameter_count)  # with the gradients and Adam's state


def _get_layer_shapes(dimension: int, config: SirenConfig) -> list[tuple[int, int]]:
    """Return the number of outputs and of inputs of each layer."""
    widths = [dimension, *[config.width] * config.depth, count_output_channels(dimension, config.head.output)]
    return [(outputs, inputs) for inputs, outputs in itertools.pairwise(widths)]
