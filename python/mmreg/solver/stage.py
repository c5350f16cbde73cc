"""The interface of a stage, which optimises one transform model under one loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from mmreg.config.settings import Schedule
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice
from mmreg.core.transforms import Transform
from mmreg.solver.fold_repair import Repair


@dataclass(frozen=True, kw_only=True)
class StageResult:
    """The output of a stage for a batch of B pairs.

    Attributes:
        transform: A map without folds.
        loss_before: `(B,)`: the loss of the pairs before the stage.
        loss_after: `(B,)`: the loss under `transform`.
        repairs: For each pair, what was done to remove folds, or None.
        parameters: `(B, ...)`: valid `initial_parameters` for another run on the same lattice.
        schedules: For each pair, which schedule gave `transform`. None means "cardiac" for all.
    """

    transform: Transform
    loss_before: Tensor
    loss_after: Tensor
    repairs: list[Repair | None]
    parameters: Tensor
    schedules: list[Schedule] | None = None


class Stage(Protocol):
    """One step of a registration."""

    def count_iterations(self) -> int:
        """Return how often `run` calls `report_iteration`."""

    def estimate_pair_bytes(self, lattice: Lattice) -> int:
        """Return an upper estimate of the GPU memory that `run` takes for each pair on `lattice`."""

    def run(
        self, pairs: ImagePairs, initial_parameters: Tensor | None, report_iteration: Callable[[], None]
    ) -> StageResult:
        """Register `pairs`, starting from `initial_parameters`, or from the identity if they are None."""
