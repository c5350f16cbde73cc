"""Fits and integrates the deformation of one frame of a cine.

A frame's map from the reference is a moving-mesh deformation, followed by the shortening of the long axis if
that is modelled. So μ is relative to the reference in every frame, and the reference's labels show where to
prescribe it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from mmkernels.lowlevel import lock_device, sample_image
from mmreg.cine.shortening import LongAxis
from mmreg.config.resolved import OptimizerConfig
from mmreg.core.guides import Guides
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice, downsample
from mmreg.core.normalization import normalize_pairs
from mmreg.core.padding import pad_to_shape
from mmreg.models.spectral import SpectralModel, make_identity_coefficients
from mmreg.solver.batching import run_in_batches
from mmreg.solver.fold_repair import Repair, repair_folds
from mmreg.solver.incompressibility import JacobianConstraint, make_constraint
from mmreg.solver.methods.direct import MAX_EXPONENT_OFFSET, optimize_levels
from mmreg.solver.moving_mesh_stage import MovingMeshStage
from mmreg.solver.objective import compute_image_displacement, integrate_fields
from mmreg.solver.problem import MovingMeshConfig, Problem


@dataclass(frozen=True, eq=False, kw_only=True)
class FrameFitter:
    """A cine whose frames are batches: of 2D slices, or of one volume. Its tensors are on the CPU.

    Attributes:
        frames: `(frames, B, *grid)` in raw scanner units.
        reference_frame: The index of the fixed image.
        lattice: The grid of the frames.
        config: The settings of a fit from the identity.
        device: Where to compute.
        weights: `(B, 1, *grid)`: how much each voxel counts in the loss, or None for equal weights.
        myocardium: `(B, 1, *grid)`: the region of the reference that keeps its volume, if any.
        labels: `Guides.labels` of each labelled frame but the reference.
        long_axis: That of a volume whose shortening is modelled.
        stretches: With `long_axis`, the stretch of each ventricle in each frame, `(frames, 2)`.
    """

    frames: Tensor
    reference_frame: int
    lattice: Lattice
    config: MovingMeshConfig
    device: torch.device
    weights: Tensor | None = None
    myocardium: Tensor | None = None
    labels: Mapping[int, Tensor] = field(default_factory=dict)
    long_axis: LongAxis | None = None
    stretches: np.ndarray = field(default_factory=lambda: np.ones((0, 2)))
    _constraints: dict[Lattice, JacobianConstraint] = field(default_factory=dict, init=False)

    @cached_property
    def domain(self) -> Lattice:
        """The lattice of the deformation, as in `Problem`."""
        return self.lattice.with_slice_margin(self.config.deformation.thick_slices.margin)

    def make_batch(self, stacks: Sequence[np.ndarray]) -> Tensor:
        """Return C arrays (slices, rows, columns) in the layout of the frames, `(B, C, *grid)`."""
        channels = torch.from_numpy(np.array(stacks, np.float32))
        return channels[None] if len(self.lattice.shape) == 3 else channels.transpose(0, 1).contiguous()

    def run_in_batches(self, function: Callable[["FrameFitter", slice], None]) -> None:
        """Call `function` with the fitter and the indices of each part of the batch that fits `device`."""

        def run_batch(batch: range, _: range) -> None:
            items = slice(batch.start, batch.stop)
            fitter = replace(
                self,
                frames=self.frames[:, items],
                weights=None if self.weights is None else self.weights[items],
                myocardium=None if self.myocardium is None else self.myocardium[items],
                labels={frame: labels[items] for frame, labels in self.labels.items()},
            )
            function(fitter, items)

        stages = [MovingMeshStage(self.config)]
        with (
            lock_device(self.device),
            torch.inference_mode(),
            torch.autocast(self.device.type, enabled=False),
        ):
            run_in_batches(run_batch, self.frames.shape[1], self.lattice, stages, self.device)

    def make_pairs(self, frame: int, *, with_labels: bool = False) -> ImagePairs:
        """Return the reference and `frame` without its shortening, on `device`."""
        raw = self.frames[[self.reference_frame, frame]].to(self.device)
        images, weights = normalize_pairs(raw[0], raw[1], None)
        if self.weights is not None:
            weights = weights * self.weights.to(self.device)
        labels = self._undo_shortening(self.labels[frame].to(self.device), frame) if with_labels else None
        return ImagePairs(self._undo_shortening(images, frame), weights, self.lattice, Guides(labels=labels))

    def fit_coefficients(
        self, pairs: ImagePairs, frame: int, start: Tensor | None, optimizer: OptimizerConfig
    ) -> Tensor:
        """Return the coefficients of a `SpectralModel` for `pairs`, from `start` or from the identity."""
        config = replace(self.config, optimizer=optimizer)
        problem = Problem(
            pairs, config, lambda: None, constraint_factory=partial(self._make_constraint, frame)
        )
        start = make_identity_coefficients(pairs.images) if start is None else start
        coefficients = optimize_levels(problem, start, MAX_EXPONENT_OFFSET if len(self.frames) == 2 else 0)

        # Where there is nothing to match, the optimiser's normalised steps follow rounding errors.
        start = pad_to_shape(start, coefficients.shape[2:])
        lattice = problem.get_loss_lattice(config.schedule[-1])
        loss_before, loss_after = (
            problem.get_loss(lattice).compute_value(self._integrate_coarsely(frame, x, lattice))
            for x in (start, coefficients)
        )
        return torch.where((loss_after < loss_before).view(-1, *[1] * (start.ndim - 1)), coefficients, start)

    def warp_to_reference(self, pairs: ImagePairs, frame: int, coefficients: Tensor) -> Tensor:
        """Return the moving images of `pairs` on the reference, `(B, 1, *grid)`."""
        forward, _ = self._integrate_coarsely(frame, coefficients, self.lattice).chunk(2, 1)
        return sample_image(pairs.images[:, 1:], forward)

    def measure_sizes(self, coefficients: Tensor, masks: Tensor) -> Tensor:
        """Return the integral of μ over the reference's `masks`, `(B, C, *grid)`, as `(frames, B, C)`."""
        mesh = self.lattice.with_voxel_size(self.config.schedule[-1].voxel)
        weights = downsample(masks.to(self.device), self.lattice, mesh)
        mus = (1 + self._compute_fields(frame, x, mesh)[:, :1] for frame, x in enumerate(coefficients))
        return torch.stack([(mu * weights).flatten(2).sum(2) for mu in mus])

    def integrate_frame(self, frame: int, coefficients: Tensor) -> tuple[Tensor, list[Repair | None]]:
        """Return the whole map without folds, `(B, 2D, *grid)`, and the repairs, as `repair_folds` does."""
        deformation = self.config.deformation

        def integrate_and_shorten(fields: Tensor, domain: Lattice, step_count: int) -> Tensor:
            displacement = integrate_fields(fields, domain, self.lattice, step_count, deformation)
            if self.long_axis is None:
                return displacement
            forward, inverse = displacement.chunk(2, 1)
            forward = self.long_axis.shorten_after(forward, self.stretches[frame])
            lengthening = self._make_shortening(frame, inverse=True)
            return torch.cat([forward, lengthening + sample_image(inverse, lengthening)], 1)

        fields = self._compute_fields(frame, coefficients, self.domain)
        return repair_folds(fields, integrate_and_shorten, self.domain, deformation)

    def _integrate_coarsely(self, frame: int, coefficients: Tensor, lattice: Lattice) -> Tensor:
        """Return the moving mesh's displacement on `lattice`, as the last level integrates it."""
        level = self.config.schedule[-1]
        mesh = self.domain.with_voxel_size(level.voxel)
        fields = self._compute_fields(frame, coefficients, mesh)
        return compute_image_displacement(fields, mesh, lattice, level.steps, self.config.deformation)

    def _compute_fields(self, frame: int, coefficients: Tensor, mesh: Lattice) -> Tensor:
        fields, _ = SpectralModel(mesh, self.config.deformation, coefficients).compute_fields()
        constraint = self._make_constraint(frame, mesh)
        return constraint.constrain_fields(fields) if constraint else fields

    def _make_constraint(self, frame: int, mesh: Lattice) -> JacobianConstraint | None:
        """In the myocardium, the moving mesh makes up for the volume that the shortening takes."""
        if self.myocardium is None:
            return None
        if mesh not in self._constraints:
            mask = self.myocardium.to(self.device)
            self._constraints[mesh] = make_constraint(
                mask, self.domain, mesh, self.config.deformation.smoothness
            )
        constraint = self._constraints[mesh]
        return (
            constraint.prescribe_determinant(1 / float(self.stretches[frame, 0]))
            if self.long_axis
            else constraint
        )

    def _make_shortening(self, frame: int, *, inverse: bool) -> Tensor:
        assert self.long_axis is not None
        identity = self.frames.new_zeros(1, 3, *self.lattice.shape, device=self.device)
        return self.long_axis.shorten_after(identity, self.stretches[frame], inverse=inverse)

    def _undo_shortening(self, pairs: Tensor, frame: int) -> Tensor:
        """Resample the second half of the channels of `pairs`, which belongs to `frame`."""
        if self.long_axis is None:
            return pairs
        fixed, moving = pairs.chunk(2, 1)
        return torch.cat([fixed, sample_image(moving, self._make_shortening(frame, inverse=False))], 1)
