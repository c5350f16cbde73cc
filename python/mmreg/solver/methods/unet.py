"""The U-Net method: one pass of a trained network, refined by the direct method."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor

from mmreg.config.length_scale import PIXEL_TRANSITION_MM
from mmreg.config.registry import CROSS_CONTRAST_LOSSES
from mmreg.config.resolved import OutputHeadConfig
from mmreg.config.settings import Level, Settings
from mmreg.core.contrast import convert_to_each_contrast
from mmreg.core.errors import InputError
from mmreg.core.lattice import Lattice
from mmreg.core.padding import concatenate_padded
from mmreg.losses.base import Loss
from mmreg.models.activation import activate_fields
from mmreg.models.output_head import compute_coefficients, compute_raw_fields
from mmreg.models.spectral import SpectralModel
from mmreg.models.unet import UNet, estimate_unet_bytes, run_network
from mmreg.models.weights import LOCKED_SETTINGS, load_weights
from mmreg.solver.methods.direct import optimize_coefficients
from mmreg.solver.objective import compute_image_displacement
from mmreg.solver.problem import Method, Problem, Solution


@dataclass(frozen=True, kw_only=True)
class UNetMethod(Method):
    weights_path: str | None  # None for the shipped weights
    refinement_iterations: int
    head: OutputHeadConfig

    @classmethod
    def from_settings(cls, values: Mapping[str, Any]) -> Self:
        return cls(
            weights_path=values["weights"],
            refinement_iterations=values["refine"],
            head=OutputHeadConfig.from_settings(values),
        )

    @classmethod
    def read_stored_settings(cls, settings: Settings, dimension: int) -> Mapping[str, Any]:
        """Return the settings in the weights file, after checking that it suits this registration."""
        weights = load_weights(settings.weights)
        name = f"the weights {settings.weights}" if settings.weights else "the shipped weights"
        trained_dimension = len(weights.network.architecture.voxel)
        if trained_dimension != dimension:
            advice = "register the volume slice by slice (--slices), or " if trained_dimension == 2 else ""
            raise InputError(
                f"{name} are for {trained_dimension}D images, not {dimension}D: {advice}give weights from "
                f"mmreg train --dimension {dimension}"
            )
        for key in LOCKED_SETTINGS:
            if getattr(settings, key) not in (None, weights.settings[key]):
                raise InputError(
                    f"{name} were trained with {key}={weights.settings[key]!r}, "
                    f"not {getattr(settings, key)!r}; leave that setting out, or train with it"
                )
        return weights.settings

    @classmethod
    def expects_human_scale(cls, settings: Settings) -> bool:
        """Return False for weights that were trained at a small animal's voxel size."""
        return min(load_weights(settings.weights).network.architecture.voxel) >= max(PIXEL_TRANSITION_MM)

    def get_schedule(self, levels: tuple[Level, ...]) -> tuple[Level, ...]:
        """Divide the refinement's iterations among `levels`, in proportion to each level's `iterations`."""
        totals = [0, *accumulate(level.iterations for level in levels)]
        ranges = pairwise(total * self.refinement_iterations // totals[-1] for total in totals)
        return tuple(
            level._replace(iterations=stop - start)
            for level, (start, stop) in zip(levels, ranges, strict=True)
            if stop > start
        )

    def estimate_setup_bytes(self, domain: Lattice) -> int:
        return estimate_unet_bytes(load_weights(self.weights_path).network, domain)

    @property
    def supports_mixed_geometry(self) -> bool:
        return bool(self.refinement_iterations or self.head.smoothing_sigma)

    def solve(self, problem: Problem) -> Solution:
        deformation = problem.config.deformation
        images = problem.pairs.images
        weights = load_weights(self.weights_path, images.device)
        if (
            problem.config.loss.is_cross_contrast
            and weights.settings.get("loss") not in CROSS_CONTRAST_LOSSES
        ):
            # The network knows one contrast, which may be that of either image.
            first, second = convert_to_each_contrast(images, images[:, 1:], problem.pairs.weights)
            first_loss, second_loss = (
                _compute_loss(problem, self._predict_coefficients(weights.network, problem, x)[0])
                for x in (first, second)
            )
            images = _select_items(first_loss < second_loss, first, second)
        coefficients, output = self._predict_coefficients(weights.network, problem, images)
        if self.refinement_iterations:
            is_better = (
                _compute_loss(problem, coefficients) < _get_first_loss(problem).compute_initial_value()
            )
            coefficients = _select_items(is_better, coefficients, 0.0)
        elif not self.head.smoothing_sigma:  # the coefficients hold only the low frequencies of such fields
            raw = compute_raw_fields(output, problem.domain, problem.domain, self.head, deformation)
            return Solution(activate_fields(raw, deformation), coefficients)
        return optimize_coefficients(problem, coefficients)

    def _predict_coefficients(self, network: UNet, problem: Problem, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coefficients for `images`, and the network's output for the last geometry."""
        level = problem.config.optimizer.levels[0]
        pairs = replace(problem.pairs, images=images)
        batches = []
        # The network's own padding would make a pair's output depend on that of its batch.
        for region in pairs.lattice.list_regions(len(images), by_spacing=True):
            part = replace(problem, pairs=pairs.crop_to_region(region))
            output = run_network(network, _pad_to_domain(part.pairs.images, part.domain), part.domain)
            mesh = part.get_mesh(level)
            batches.append(
                compute_coefficients(output, part.domain, mesh, self.head, problem.config.deformation)
            )
        return concatenate_padded(batches), output


def _pad_to_domain(images: Tensor, domain: Lattice) -> Tensor:
    """Repeat the end slices of a thick stack, `(B, C, *grid)`, until it has the shape of `domain`."""
    axis = domain.slice_axis
    if axis is None:
        return images
    slice_count = images.shape[2 + axis]
    indices = torch.arange(domain.shape[axis], device=images.device) - (domain.shape[axis] - slice_count) // 2
    return images.index_select(2 + axis, indices.clamp(0, slice_count - 1))


def _get_first_loss(problem: Problem) -> Loss:
    return problem.get_loss(problem.get_loss_lattice(problem.config.optimizer.levels[0]))


def _compute_loss(problem: Problem, coefficients: Tensor) -> Tensor:
    """Return `(B,)`: the loss of `coefficients` on the first level."""
    deformation = problem.config.deformation
    level = problem.config.optimizer.levels[0]
    mesh = problem.get_mesh(level)
    lattice = problem.get_loss_lattice(level)
    fields, _ = SpectralModel(mesh, deformation, coefficients).compute_fields()
    displacement = compute_image_displacement(fields, mesh, lattice, level.steps, deformation)
    return problem.get_loss(lattice).compute_value(displacement)


def _select_items(is_selected: Tensor, selected: Tensor, other: Tensor | float) -> Tensor:
    return torch.where(is_selected.view(-1, *[1] * (selected.ndim - 1)), selected, other)
