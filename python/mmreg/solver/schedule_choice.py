"""Decides which pairs need the scale-free schedule, from a small copy of each.

A lower loss cannot decide it, since on a heart that schedule often has one with a worse overlap. What sets a
heartbeat apart is that a smooth deformation explains only part of it. The margins were set on training
patients, and on textures with a known motion.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from mmkernels.lowlevel import match_blocks, resample
from mmreg.core.contrast import equalize_contrast
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice, convert_displacement_units, map_geometries
from mmreg.core.padding import make_item_tensor
from mmreg.losses.fused_mse_lncc import make_mse_lncc_loss
from mmreg.models.spectral import make_identity_coefficients
from mmreg.solver.objective import integrate_fields
from mmreg.solver.problem import MovingMeshConfig, Problem
from mmreg.solver.schedules import STEP_VOXELS, make_level_problem, optimize_amplitudes

COPY_SIZES = {2: 33, 3: 25}  # nodes along each axis, by dimension
COPY_SLICE_COUNT = 9  # of a thick stack, whose slices are as in 2D
COPY_SLICE_SPACING = 2.5

# A residual is the mean of 1 − ρ² over blocks. The smooth gain is the fraction of it that one Gauss-Newton
# step of a smooth displacement is predicted to remove.
BLOCK_SIZE = 4
BLOCK_STRIDE = 2
DAMPING = 0.01  # of a block's curvature
MIN_DIVISOR = 1e-6
DECISIVE_SMOOTH_GAIN = 0.47  # no heartbeat had more
# The trial would be a fifth of the time of a small image, so there it is skipped within all of these limits.
# Two thirds of heartbeats are within them, and about one in twenty other pairs that the trial would select.
MAX_SMALL_VOXEL_COUNT = 150**2
MAX_TYPICAL_SMOOTH_GAIN = 0.25
MAX_TYPICAL_RESIDUAL = 0.1  # after the cardiac schedule
TYPICAL_RESIDUAL_RATIOS = 0.17, 0.6  # of that to the one before

# From this evidence on, a pair is a heartbeat. The descent prior raises its loss, so a trial would win.
MIN_HEART_EVIDENCE = 0.5

TRIAL_ITERATION_COUNT = 10
# The scale-free schedule's fall in loss must be this fraction of the cardiac schedule's: in the trial for it
# to be run, and at full resolution for it to be kept.
MIN_TRIAL_SHARE = 0.94
MIN_FINAL_SHARE = 0.7


def needs_fallback(problem: Problem, displacement: Tensor, heart_evidence: Tensor | None = None) -> Tensor:
    """Return `(B,)`: whether a smooth deformation explains nearly all that the cardiac `displacement` does.

    Every pair is stretched to the same small lattice, so the batch may have any geometries.
    `heart_evidence` is that of the cardiac schedule's `Solution`.
    """
    is_heart = None if heart_evidence is None else heart_evidence >= MIN_HEART_EVIDENCE
    if is_heart is not None and is_heart.all():
        return ~is_heart
    if problem.config.loss.is_cross_contrast:
        problem = _make_one_contrast_problem(problem, displacement)
    lattice = problem.pairs.lattice
    copy_lattice = _make_copy_lattice(len(lattice.shape), lattice.slice_axis)
    coarse = Lattice.from_geometries(map_geometries(Lattice.with_shape, lattice, copy_lattice.shape))
    pairs = replace(problem.pairs.downsample_to_lattice(coarse), lattice=copy_lattice)
    cardiac = convert_displacement_units(
        resample(displacement, coarse.grids, grids=lattice.grids), lattice, coarse
    )
    before, after, smooth_gain = _measure_residuals(pairs, cardiac[:, : len(lattice.shape)])
    is_smooth = smooth_gain > DECISIVE_SMOOTH_GAIN
    is_atypical = (smooth_gain > MAX_TYPICAL_SMOOTH_GAIN) | (after > MAX_TYPICAL_RESIDUAL)
    min_ratio, max_ratio = TYPICAL_RESIDUAL_RATIOS
    is_atypical |= (after < min_ratio * before) | (after > max_ratio * before)
    is_large = make_item_tensor(map_geometries(_is_large, lattice), is_smooth)
    needs_trial = (is_atypical | is_large) & ~is_smooth
    if is_heart is not None:
        needs_trial &= ~is_heart
        is_smooth &= ~is_heart
    indices = needs_trial.nonzero()[:, 0]
    if len(indices):
        is_smooth[indices] = _run_trial(pairs.select_pairs(indices), cardiac[indices], problem.config)
    return is_smooth


def _make_one_contrast_problem(problem: Problem, displacement: Tensor) -> Problem:
    """Return the problem of the images in one contrast under the default loss, which the margins assume."""
    pairs = problem.pairs
    warped = pairs.warp_moving(displacement[:, : len(pairs.lattice.shape)]).images[:, 1:]
    images = equalize_contrast(pairs.images, warped, pairs.weights)
    config = replace(problem.config, make_loss=make_mse_lncc_loss)
    return replace(
        problem,
        pairs=replace(pairs, images=images, guides=pairs.guides._replace(channels=None)),
        config=config,
    )


def _is_large(lattice: Lattice) -> Tensor:
    return torch.tensor(math.prod(lattice.shape) > MAX_SMALL_VOXEL_COUNT, device="cpu")


def _make_copy_lattice(dimension: int, slice_axis: int | None) -> Lattice:
    size = COPY_SIZES[dimension if slice_axis is None else 2]
    shape = tuple(COPY_SLICE_COUNT if axis == slice_axis else size for axis in range(dimension))
    spacing = tuple(COPY_SLICE_SPACING if axis == slice_axis else 1.0 for axis in range(dimension))
    return Lattice(shape, spacing, slice_axis)


def _measure_residuals(pairs: ImagePairs, forward: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the residual without `forward` and with it, and the smooth gain without it. Each is `(B,)`."""
    shape = pairs.lattice.shape
    dimension = len(shape)
    images = torch.stack([pairs.images, pairs.warp_moving(forward).images])
    fixed, moving = images.masked_fill_(pairs.weights < 0.49, torch.nan).flatten(0, 1).chunk(2, 1)
    identity = torch.eye(dimension, dimension + 1, dtype=images.dtype, device=images.device)
    block_counts = [(n - 1 - BLOCK_SIZE) // BLOCK_STRIDE + 1 for n in shape]
    terms = match_blocks(fixed, moving, identity.expand(len(fixed), -1, -1), BLOCK_SIZE, block_counts)
    weights, squared_correlations = terms.flatten(2)[:, :2].unbind(1)
    residual_sums = (weights * (1 - squared_correlations)).sum(1)
    before, after = (residual_sums / (weights.sum(1) + MIN_DIVISOR)).chunk(2)

    # Each block's step also has to suit its neighbours.
    smoothed = resample(terms[: len(forward), 2:], block_counts, [1.0] * dimension).flatten(2).mT
    gradient = smoothed[..., :dimension]
    hessian = smoothed[..., dimension:].unflatten(-1, (dimension, dimension))
    diagonal = hessian.diagonal(dim1=-2, dim2=-1)
    diagonal += DAMPING * diagonal.sum(-1, keepdim=True) + MIN_DIVISOR
    gain = (torch.linalg.solve_ex(hessian, gradient[..., None]).result[..., 0] * gradient).sum((1, 2))
    return before, after, gain / (residual_sums[: len(forward)] + MIN_DIVISOR)


def _run_trial(pairs: ImagePairs, cardiac: Tensor, config: MovingMeshConfig) -> Tensor:
    """Return `(B,)`: whether the coarsest scale-free level lowers the loss nearly as far as `cardiac`."""
    # A penalty takes a displacement on the images' own grid, which the copy does not know.
    trial = make_level_problem(pairs, replace(config, penalties=()), 1.0, STEP_VOXELS, TRIAL_ITERATION_COUNT)
    model = optimize_amplitudes(trial, make_identity_coefficients(pairs.images))
    fields, _ = model.compute_fields()
    smooth = integrate_fields(fields, model.mesh, pairs.lattice, 1, trial.config.deformation)
    smooth = convert_displacement_units(resample(smooth, pairs.lattice.shape), model.mesh, pairs.lattice)
    loss = trial.get_loss(pairs.lattice)
    before = loss.compute_initial_value()
    cardiac_fall = (before - loss.compute_value(cardiac)).clamp(min=0)
    return before - loss.compute_value(smooth) > MIN_TRIAL_SHARE * cardiac_fall
