"""The stage of `deformable=False`, which moves nothing and only measures the loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice
from mmreg.core.transforms import DisplacementTransform
from mmreg.solver.moving_mesh_stage import BYTES_PER_VOXEL
from mmreg.solver.problem import MovingMeshConfig, Problem
from mmreg.solver.stage import StageResult


@dataclass(frozen=True)
class IdentityStage:
    """A `Stage` without parameters, whose loss is that of `config`."""

    config: MovingMeshConfig

    def count_iterations(self) -> int:
        return 0

    def estimate_pair_bytes(self, lattice: Lattice) -> int:
        return BYTES_PER_VOXEL[len(lattice.shape)] * math.prod(lattice.shape)

    def run(
        self, pairs: ImagePairs, initial_parameters: Tensor | None, report_iteration: Callable[[], None]
    ) -> StageResult:
        loss = Problem(pairs, self.config, report_iteration).get_loss(pairs.lattice).compute_initial_value()
        shape = pairs.lattice.shape
        return StageResult(
            transform=DisplacementTransform(*pairs.images.new_zeros(2, len(loss), len(shape), *shape)),
            loss_before=loss,
            loss_after=loss,
            repairs=[None] * len(loss),
            parameters=loss.new_empty(len(loss), 0),
            schedules=["none"] * len(loss),
        )
