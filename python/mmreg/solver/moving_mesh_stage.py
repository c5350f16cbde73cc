"""The deformable stage: solves for (μ, γ), integrates them, and repairs any folds."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from mmreg.config.settings import Level, Schedule
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice
from mmreg.core.padding import Region, pad_to_shape
from mmreg.core.transforms import DisplacementTransform
from mmreg.solver.fold_repair import Repair, repair_folds
from mmreg.solver.objective import integrate_fields
from mmreg.solver.problem import MovingMeshConfig, Problem
from mmreg.solver.schedule_choice import MIN_FINAL_SHARE, needs_fallback
from mmreg.solver.schedules import fit_fallback
from mmreg.solver.stage import StageResult

# The images, the loss and the final fields, by dimension. They include the allocator's cache.
BYTES_PER_VOXEL = {2: 300, 3: 450}

logger = logging.getLogger(__name__)


class _Candidate(NamedTuple):
    displacement: Tensor  # (B, 2D, *grid), without folds
    repairs: list[Repair | None]
    loss: Tensor  # (B,)
    schedules: list[Schedule]


@dataclass(frozen=True)
class MovingMeshStage:
    """A `Stage` whose parameters are the coefficients of a `SpectralModel`, before any repair."""

    config: MovingMeshConfig

    def count_iterations(self) -> int:
        return sum(level.iterations for level in self.config.schedule)

    def estimate_pair_bytes(self, lattice: Lattice) -> int:
        domain = lattice.with_slice_margin(self.config.deformation.thick_slices.margin)
        image_bytes = BYTES_PER_VOXEL[len(domain.shape)] * math.prod(domain.shape)
        iteration_bytes = max(
            (self._estimate_iteration_bytes(domain, x) for x in self.config.schedule), default=0
        )
        # The first iteration's memory stays in the allocator's cache, and a graph's pool is as large.
        return image_bytes + 2 * iteration_bytes + self.config.method.estimate_setup_bytes(domain)

    def run(
        self, pairs: ImagePairs, initial_parameters: Tensor | None, report_iteration: Callable[[], None]
    ) -> StageResult:
        problem = Problem(pairs, self.config, report_iteration, initial_parameters)
        fields, coefficients, heart_evidence = self.config.method.solve(problem)
        loss = problem.get_loss(pairs.lattice)
        loss_before = loss.compute_initial_value()
        displacement, repairs = _integrate_without_folds(problem, fields)
        best = _Candidate(displacement, repairs, loss.compute_value(displacement), ["cardiac"] * len(repairs))
        if self.config.method.uses_fallback and initial_parameters is None:
            should_refit = needs_fallback(problem, displacement, heart_evidence)
            should_refit |= best.loss >= loss_before
            for indices in _split_by_geometry(should_refit.nonzero()[:, 0].tolist(), pairs.lattice):
                _improve_by_fallback(best, problem, loss_before, indices)
        # Where there is nothing to match, the optimiser's normalised steps follow rounding errors.
        is_unimproved = (best.loss >= loss_before).view(-1, *[1] * (best.displacement.ndim - 1))
        return StageResult(
            transform=DisplacementTransform(*best.displacement.masked_fill_(is_unimproved, 0).chunk(2, 1)),
            loss_before=loss_before,
            loss_after=torch.minimum(loss_before, best.loss),
            repairs=best.repairs,
            parameters=coefficients,
            schedules=best.schedules,
        )

    def _estimate_iteration_bytes(self, domain: Lattice, level: Level) -> int:
        """Return the bytes that grow with the level's mesh: the fields, the trajectories and the model."""
        mesh = domain.with_voxel_size(level.voxel)
        float_count = len(mesh.shape) * (24 + 2 * level.steps) * math.prod(mesh.shape)
        return 4 * float_count + self.config.method.estimate_iteration_bytes(mesh)


def _integrate_without_folds(problem: Problem, fields: Tensor) -> tuple[Tensor, list[Repair | None]]:
    config = problem.config.deformation
    lattice = problem.pairs.lattice

    def integrate_on_domain(fields: Tensor, domain: Lattice, step_count: int) -> Tensor:
        # In a batch of several geometries, `domain` is that of the pairs under repair.
        image_lattice = (
            domain.with_slice_margin(-config.thick_slices.margin) if domain.geometries else lattice
        )
        return integrate_fields(fields, domain, image_lattice, step_count, config)

    if (constraint := problem.make_constraint(problem.domain)) is not None:
        fields = constraint.constrain_fields(fields)
    return repair_folds(fields, integrate_on_domain, problem.domain, config)


def _split_by_geometry(indices: list[int], lattice: Lattice) -> list[list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[lattice.geometries and lattice.geometries.indices[index]].append(index)
    return list(groups.values())


def _improve_by_fallback(best: _Candidate, problem: Problem, loss_before: Tensor, indices: list[int]) -> None:
    """Run the fallback on pairs of one geometry, and overwrite `best` unless its loss is clearly higher."""
    logger.debug("running the fallback registration on %d pair(s)", len(indices))
    selected = torch.tensor(indices, device=loss_before.device)
    pairs = problem.pairs.select_pairs(selected)
    if geometries := pairs.lattice.geometries:
        pairs = pairs.crop_to_region(
            Region(slice(0, len(indices)), geometries.values[geometries.indices[0]].shape)
        )
        pairs = replace(pairs, images=pairs.images.contiguous(), weights=pairs.weights.contiguous())
    displacement, repairs = _integrate_without_folds(*fit_fallback(pairs, problem.config))
    subproblem = Problem(pairs, problem.config, problem.report_iteration)
    loss = subproblem.get_loss(pairs.lattice).compute_value(displacement)
    before = loss_before[selected]
    # With labels the loss measures the overlap itself, so the lower one wins.
    min_share = MIN_FINAL_SHARE if pairs.guides.labels is None else 1.0
    positions = (before - loss > min_share * (before - best.loss[selected]).clamp(min=0)).nonzero()[:, 0]
    best.displacement[selected[positions]] = pad_to_shape(
        displacement[positions], problem.pairs.lattice.shape
    )
    best.loss[selected[positions]] = loss[positions]
    for position in positions.tolist():
        best.repairs[indices[position]] = repairs[position]
        best.schedules[indices[position]] = "scale-free"
