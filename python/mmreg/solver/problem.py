"""The optimisation problem of a moving-mesh stage, and the interface of the methods that solve it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from torch import Tensor

from mmreg.config.resolved import DeformationConfig, LossConfig, OptimizerConfig
from mmreg.config.settings import Level, Settings
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice, map_geometries
from mmreg.losses.base import Loss, LossFactory
from mmreg.losses.guided import make_guided_loss
from mmreg.losses.penalty import PenalizedLoss, PenaltyFunction
from mmreg.models.base import Model
from mmreg.solver.incompressibility import JacobianConstraint, make_constraint
from mmreg.solver.objective import make_field_gradient
from mmreg.solver.optimizer import Adam, run_optimizer

COARSE_WINDOW_STRIDE = 1.6  # in σ, below full resolution; such Gaussians sum to a constant within 0.1%


class Solution(NamedTuple):
    """The output of a method.

    Attributes:
        fields: (μ − 1, γ) on the problem's `domain`, `(B, C, *domain.shape)`.
        coefficients: The nearest parameters of a `SpectralModel`, from which another fit can start.
        heart_evidence: `(B,)`: `DescentPrior.strength`, or None if the fit had no such prior.
    """

    fields: Tensor
    coefficients: Tensor
    heart_evidence: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A way to find (μ, γ). The fields of a subclass are its resolved settings."""

    @classmethod
    def from_settings(cls, values: Mapping[str, Any]) -> Self:
        """Build the method from the fields of `Settings`, with every default filled in."""
        return cls()

    @classmethod
    def read_stored_settings(cls, settings: Settings, dimension: int) -> Mapping[str, Any]:
        """Return the settings that the method reads from a file. They take precedence over the defaults."""
        return {}

    @classmethod
    def expects_human_scale(cls, settings: Settings) -> bool:
        """Return whether a small animal's images are to be enlarged to a human's scale for this method."""
        return True

    @property
    def uses_fallback(self) -> bool:
        """Whether a pair whose motion is unlike a heartbeat also gets the fallback registration."""
        return False

    @property
    def supports_mixed_geometry(self) -> bool:
        """Whether `solve` takes a batch of several geometries."""
        return False

    def get_schedule(self, levels: tuple[Level, ...]) -> tuple[Level, ...]:
        """Return the levels that `solve` optimises, from those of the settings."""
        return levels

    def estimate_iteration_bytes(self, mesh: Lattice) -> int:
        """Return the memory for one pair that the model adds to an iteration on `mesh`."""
        return 0

    def estimate_setup_bytes(self, domain: Lattice) -> int:
        """Return the memory for one pair that the method takes outside its iterations."""
        return 0

    @abstractmethod
    def solve(self, problem: "Problem") -> Solution:
        """Minimise the problem's loss."""


@dataclass(frozen=True, kw_only=True)
class MovingMeshConfig:
    """Everything that a moving-mesh stage needs besides the images."""

    method: Method
    make_loss: LossFactory
    loss: LossConfig
    deformation: DeformationConfig
    optimizer: OptimizerConfig
    penalties: tuple[PenaltyFunction, ...] = ()

    @property
    def schedule(self) -> tuple[Level, ...]:
        """The levels that the method optimises."""
        return self.method.get_schedule(self.optimizer.levels)


@dataclass(frozen=True)
class Problem:
    """A batch of pairs to be registered under one configuration.

    Attributes:
        pairs: The images at full resolution.
        config: The method, the loss and their settings.
        report_iteration: Called after each iteration.
        initial_coefficients: Where the direct method starts, or None for the identity.
        constraint_factory: From a mesh to its constraint, in place of that of the pairs' guides.
    """

    pairs: ImagePairs
    config: MovingMeshConfig
    report_iteration: Callable[[], None]
    initial_coefficients: Tensor | None = None
    constraint_factory: Callable[[Lattice], JacobianConstraint | None] | None = None
    _losses: dict[Lattice, Loss] = field(default_factory=dict, init=False)

    @cached_property
    def domain(self) -> Lattice:
        """The lattice of the deformation at full resolution, which extends beyond a thick stack's ends."""
        return self.pairs.lattice.with_slice_margin(self.config.deformation.thick_slices.margin)

    def get_loss(self, lattice: Lattice) -> Loss:
        """Return the loss of the images at the resolution of `lattice`, built on first use."""
        if lattice not in self._losses:
            pairs = self.pairs.downsample_to_lattice(lattice)
            stride = map_geometries(
                lambda x, native: 1.0 if x == native else COARSE_WINDOW_STRIDE, lattice, self.pairs.lattice
            )
            loss = make_guided_loss(
                self.config.make_loss, pairs, replace(self.config.loss, window_stride=stride)
            )
            for penalty in self.config.penalties:
                loss = PenalizedLoss(loss, penalty, pairs, self.pairs.lattice)
            self._losses[lattice] = loss
        return self._losses[lattice]

    def get_mesh(self, level: Level) -> Lattice:
        """Return the lattice on which a model is evaluated on `level`."""
        return self.domain.with_voxel_size(level.voxel)

    def get_loss_lattice(self, level: Level) -> Lattice:
        """Return the lattice on which the images are compared on `level`."""
        return self.pairs.lattice.with_voxel_size(level.detail)

    def make_constraint(self, mesh: Lattice) -> JacobianConstraint | None:
        """Return the constraint on `mesh`, or None if no region is incompressible."""
        if self.constraint_factory:
            return self.constraint_factory(mesh)
        mask = self.pairs.guides.incompressible
        if mask is None:
            return None
        return make_constraint(mask, self.domain, mesh, self.config.deformation.smoothness)

    def optimize_level(self, model: Model, level: Level) -> Tensor:
        """Run the iterations of `level` on a model on `get_mesh(level)`, and return its parameters."""
        lattice = self.get_loss_lattice(level)
        loss = self.get_loss(lattice)
        compute_gradient = make_field_gradient(
            loss,
            lattice,
            self.get_mesh(level),
            level.steps,
            self.config.deformation,
            like=self.pairs.images,
            is_last_level=level == self.config.schedule[-1],
        )
        if (constraint := self.make_constraint(self.get_mesh(level))) is not None:
            compute_gradient = constraint.constrain_gradient(compute_gradient)
        run_optimizer(
            Adam(model, compute_gradient),
            level.iterations,
            self.config.optimizer.learning_rate,
            self.report_iteration,
            is_loss_fused=loss.is_fused,
        )
        return model.parameters
