"""The direct method's fallback: a scale-free schedule, for motion that is unlike a heartbeat.

The cardiac schedule expects strong, local changes of volume, little rotation, and a boundary that maps onto
itself. This one weights rotation fully, derives its lengths from the image's size, and deforms a larger
domain. Its unit of length is the voxel of its coarsest level.
"""

import math
from dataclasses import replace
from functools import cached_property
from statistics import geometric_mean

from torch import Tensor

from mmreg.config.resolved import OptimizerConfig
from mmreg.config.settings import Level
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice
from mmreg.models.spectral import SpectralModel, make_identity_coefficients
from mmreg.solver.problem import MovingMeshConfig, Problem

COARSEST_CELL_COUNT = 32  # along a side of a square with the area of the image's largest face
DOMAIN_MARGIN = 3.0  # on each side
COARSEST_SMOOTHNESS = 3.0  # it falls with the square root of the voxel size
MESH_VOXEL_RATIO = 0.6  # to the smoothness
WINDOW_VOXELS = 2.5
VARIANCE_EPSILON = 1e-6
STEP_VOXELS = 0.35  # the rms displacement of one iteration, in a level's voxels; half of it on the last
ITERATIONS_PER_LEVEL = 20


class _ExtendedProblem(Problem):
    """A problem whose deformation extends beyond the images, unless their boundary must stay fixed."""

    @cached_property
    def domain(self) -> Lattice:
        lattice = self.pairs.lattice
        if self.config.deformation.boundary == "dirichlet":
            return lattice.with_slice_margin(self.config.deformation.thick_slices.margin)
        sizes = zip(lattice.shape, lattice.spacing, strict=True)
        return replace(lattice, shape=tuple(n + 2 * math.ceil(DOMAIN_MARGIN / h) for n, h in sizes))


def fit_fallback(pairs: ImagePairs, config: MovingMeshConfig) -> tuple[Problem, Tensor]:
    """Run the scale-free schedule on pairs of one geometry.

    Returns:
        The problem of its last level, and the fields on that problem's domain.
    """
    lattice = pairs.lattice
    unit = max(geometric_mean(sorted(lattice.lengths)[-2:]) / COARSEST_CELL_COUNT, 2 * min(lattice.spacing))
    pairs = replace(pairs, lattice=replace(lattice, spacing=tuple(h / unit for h in lattice.spacing)))
    config = replace(
        config, deformation=replace(config.deformation, length_scale=config.deformation.length_scale * unit)
    )
    pixel_size = min(pairs.lattice.spacing)
    last_index = math.ceil(-math.log2(pixel_size) - 0.2)  # so each level about halves the voxel size
    amplitudes = make_identity_coefficients(pairs.images)
    for index in range(last_index + 1):
        step_voxels = STEP_VOXELS / 2 if index == last_index else STEP_VOXELS
        voxel_size = pixel_size ** (index / last_index)
        problem = make_level_problem(pairs, config, voxel_size, step_voxels, ITERATIONS_PER_LEVEL)
        model = optimize_amplitudes(problem, amplitudes)
        amplitudes = model.parameters * model.weights
    model = SpectralModel.from_amplitudes(problem.domain, problem.config.deformation, amplitudes)
    return problem, model.compute_fields()[0]


def make_level_problem(
    pairs: ImagePairs, config: MovingMeshConfig, voxel_size: float, step_voxels: float, iteration_count: int
) -> Problem:
    """Return the problem whose only level has images of `voxel_size`."""
    smoothness = COARSEST_SMOOTHNESS * math.sqrt(voxel_size)
    domain = _ExtendedProblem(pairs, config, lambda: None).domain
    patch_count = math.prod(length / smoothness for length in domain.lengths)
    level = Level(voxel=MESH_VOXEL_RATIO * smoothness, iterations=iteration_count, steps=1, detail=voxel_size)
    config = replace(
        config,
        loss=replace(config.loss, window_sigma=WINDOW_VOXELS * voxel_size, variance_epsilon=VARIANCE_EPSILON),
        deformation=replace(
            config.deformation,
            smoothness=smoothness,
            wavelength=2 * smoothness,
            rotation_weight=1.0,
            thick_slices=replace(config.deformation.thick_slices, gradient_gain=1.0, tilt_weight=1.0),
        ),
        optimizer=OptimizerConfig(
            learning_rate=step_voxels * voxel_size / smoothness * math.sqrt(patch_count), levels=(level,)
        ),
    )
    return _ExtendedProblem(pairs, config, lambda: None)


def optimize_amplitudes(problem: Problem, amplitudes: Tensor) -> SpectralModel:
    """Return the model after the only level of `problem`."""
    (level,) = problem.config.optimizer.levels
    model = SpectralModel.from_amplitudes(problem.get_mesh(level), problem.config.deformation, amplitudes)
    problem.optimize_level(model, level)
    return model
