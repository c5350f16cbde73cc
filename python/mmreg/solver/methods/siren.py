"""The SIREN method: fits a separate network to each pair."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from mmreg.config.resolved import OutputHeadConfig, SirenConfig
from mmreg.core.lattice import Lattice
from mmreg.models.activation import activate_fields
from mmreg.models.output_head import project_to_coefficients
from mmreg.models.siren import SirenModel, estimate_siren_bytes, initialize_siren_parameters
from mmreg.solver.problem import Method, Problem, Solution


@dataclass(frozen=True, kw_only=True)
class SirenMethod(Method):
    network: SirenConfig

    @classmethod
    def from_settings(cls, values: Mapping[str, Any]) -> Self:
        head = OutputHeadConfig.from_settings(values)
        return cls(
            network=SirenConfig(
                width=values["width"], depth=values["depth"], frequency=values["frequency"], head=head
            )
        )

    def estimate_iteration_bytes(self, mesh: Lattice) -> int:
        return estimate_siren_bytes(mesh, self.network)

    def solve(self, problem: Problem) -> Solution:
        deformation = problem.config.deformation
        parameters = initialize_siren_parameters(problem.pairs.images, self.network)
        for level in problem.config.schedule:
            model = SirenModel(problem.get_mesh(level), self.network, deformation, parameters)
            parameters = problem.optimize_level(model, level)
        raw = model.compute_raw_fields(parameters, problem.domain)
        return Solution(
            activate_fields(raw, deformation), project_to_coefficients(raw, problem.domain, deformation)
        )
