"""The direct method: optimises the spectral coefficients of (μ, γ) themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from mmreg.config.settings import Refit
from mmreg.losses.base_descent import estimate_descent_prior
from mmreg.losses.edge_weights import damp_strong_edges
from mmreg.models.spectral import SpectralModel, make_identity_coefficients
from mmreg.solver.problem import Method, Problem, Solution

# Without an explicit start, the first level moves mainly the long wavelengths, and the last the short too.
MAX_EXPONENT_OFFSET = 0.3  # see `SpectralModel`
VARIANCE_SIGMA_RATIO = 0.4  # of σ of the local variance to the setting `window`


@dataclass(frozen=True, kw_only=True)
class DirectMethod(Method):
    refit: Refit
    variance_damping: float = 0.0  # see `damp_strong_edges`
    has_descent_prior: bool = False  # for thick stacks; see `estimate_descent_prior`

    @classmethod
    def from_settings(cls, values: Mapping[str, Any]) -> Self:
        return cls(
            refit=values["refit"],
            variance_damping=values.get("variance_damping", 0.0),
            has_descent_prior=values.get("has_descent_prior", False),
        )

    @property
    def uses_fallback(self) -> bool:
        return self.refit == "auto"

    @property
    def supports_mixed_geometry(self) -> bool:
        return True

    def solve(self, problem: Problem) -> Solution:
        if self.variance_damping:
            sigma = VARIANCE_SIGMA_RATIO * problem.config.loss.window_sigma
            problem = replace(problem, pairs=damp_strong_edges(problem.pairs, self.variance_damping, sigma))
        heart_evidence = None
        if self.has_descent_prior and problem.pairs.lattice.slice_axis is not None:
            prior = estimate_descent_prior(problem.pairs)
            config = replace(problem.config, make_loss=prior.add_to_loss(problem.config.make_loss))
            problem, heart_evidence = replace(problem, config=config), prior.strength
        if problem.initial_coefficients is None:
            identity = make_identity_coefficients(problem.pairs.images)
            solution = optimize_coefficients(problem, identity, MAX_EXPONENT_OFFSET)
        else:
            solution = optimize_coefficients(problem, problem.initial_coefficients)
        return solution._replace(heart_evidence=heart_evidence)


def optimize_coefficients(
    problem: Problem, coefficients: Tensor, max_exponent_offset: float = 0.0
) -> Solution:
    """Return the result of `optimize_levels` with its fields."""
    coefficients = optimize_levels(problem, coefficients, max_exponent_offset)
    fields, _ = SpectralModel(problem.domain, problem.config.deformation, coefficients).compute_fields()
    return Solution(fields, coefficients)


def optimize_levels(problem: Problem, coefficients: Tensor, max_exponent_offset: float = 0.0) -> Tensor:
    """Optimise a `SpectralModel` over the problem's schedule from `coefficients`, and return the new ones.

    Over two or more levels, its `exponent_offset` rises linearly from −`max_exponent_offset` to that value.
    """
    deformation = problem.config.deformation
    last_index = len(problem.config.schedule) - 1
    for index, level in enumerate(problem.config.schedule):
        exponent_offset = max_exponent_offset * (2 * index - last_index) / max(last_index, 1)
        model = SpectralModel(problem.get_mesh(level), deformation, coefficients, exponent_offset)
        problem.optimize_level(model, level)
        coefficients = model.compute_coefficients()
    return coefficients
