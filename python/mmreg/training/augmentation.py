"""Random changes to training patches.

A batch is a function of its generator's seed. Changing the order or the shapes of the draws changes every
batch, so that an existing checkpoint no longer resumes to the weights of an uninterrupted run.
"""

import math
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import interpolate

MAX_LOG_ZOOM = 0.22
MAX_SHIFT_MM = 20.0
SHARED_WARP_SIGMA_MM = 3.0  # of the warp that both images get, which changes the anatomy
MOTION_WARP_SIGMA_MM = 1.2  # at most, of the warp that each image gets alone, which changes the motion
KNOTS_PER_AXIS = 5  # of those warps
RANDOM_CENTER_PROBABILITY = 0.1
MAX_RANDOM_CENTER = 0.7  # on a scale where the image spans −1 to 1
REVERSE_SLICES_PROBABILITY = 0.5
SWAP_IMAGES_PROBABILITY = 0.2
MAX_SHARED_LOG_INTENSITY = 0.35  # of the exponent and of the gain that both images get
MAX_PER_IMAGE_LOG_INTENSITY = 0.06  # of those that each image gets alone


class PatchSelection(NamedTuple):
    """Which part of an example a patch shows, and in which order. The defaults augment nothing.

    Attributes:
        center: (x, y) from −1 to 1, or None for the centre of the example's motion.
        slice_offset: From −0.5 to 0.5: where the slices lie, as a fraction of their range from the middle.
        reverse_slices: Whether the slices are in reverse order.
        swap_images: Whether the fixed and the moving image are exchanged.
    """

    center: Tensor | None = None
    slice_offset: float = 0.0
    reverse_slices: bool = False
    swap_images: bool = False


def draw_patch_selection(generator: Generator) -> PatchSelection:
    """Return a random selection for one example."""
    center_draw, x_draw, y_draw, offset_draw, reverse_draw, swap_draw = torch.rand(
        6, generator=generator
    ).tolist()
    random_center = 2 * MAX_RANDOM_CENTER * torch.tensor([x_draw, y_draw]) - MAX_RANDOM_CENTER
    return PatchSelection(
        center=random_center if center_draw <= RANDOM_CENTER_PROBABILITY else None,
        slice_offset=offset_draw - 0.5,
        reverse_slices=reverse_draw < REVERSE_SLICES_PROBABILITY,
        swap_images=swap_draw < SWAP_IMAGES_PROBABILITY,
    )


def augment_points(points: Tensor, pair_count: int, generator: Generator) -> Tensor:
    """Return the sample points of each image after a random rotation, flip, zoom, shift and smooth warps.

    Args:
        points: `(Y, X, 2)`: a regular grid of (x, y) in millimetres about the origin.
        pair_count: The batch size B.
        generator: The source of the random numbers.

    Returns:
        `(B, 2, Y, X, 2)`: the points of the fixed image, then those of the moving one.
    """
    knot_shape = KNOTS_PER_AXIS, KNOTS_PER_AXIS
    knot_count = math.prod(knot_shape)
    matrices = draw_linear_maps(pair_count, generator)
    shift = MAX_SHIFT_MM * _draw_signed_uniform(generator, pair_count, 1, 2, 1)
    shared_warp = SHARED_WARP_SIGMA_MM * torch.randn(pair_count, 1, 2, knot_count, generator=generator)
    motion_warp = MOTION_WARP_SIGMA_MM * torch.randn(pair_count, 2, 2, knot_count, generator=generator)
    motion_scale = _draw_signed_uniform(generator, pair_count, 1, 1, 1)

    # Bilinear interpolation reproduces an affine map, so it suffices to transform the knots.
    knots = interpolate(points[None].movedim(-1, 1), knot_shape, mode="bilinear", align_corners=True)
    knots = (knots.flatten(2).mT @ matrices).mT + shift + shared_warp + motion_warp * motion_scale
    row_weights, column_weights = (
        interpolate(torch.eye(KNOTS_PER_AXIS)[None], size, mode="linear", align_corners=True)[0]
        for size in points.shape[:2]
    )
    return (row_weights.T @ knots.unflatten(-1, knot_shape) @ column_weights).movedim(2, -1)


def augment_intensity(images: Tensor, generator: Generator) -> Tensor:
    """Return gain × `images` ** exponent for pairs `(B, 2, *grid)` in [0, 1], with both factors random."""
    grid_axes = [1] * (images.ndim - 2)
    shared_draws = _draw_signed_uniform(generator, 2, len(images), 1, *grid_axes)
    per_image_draws = _draw_signed_uniform(generator, 2, len(images), 2, *grid_axes)
    exponent, gain = torch.exp(
        MAX_SHARED_LOG_INTENSITY * shared_draws + MAX_PER_IMAGE_LOG_INTENSITY * per_image_draws
    )
    return (images + 1e-6).log_().mul_(exponent).exp_().mul_(gain).clamp_(max=1)


def draw_linear_maps(pair_count: int, generator: Generator) -> Tensor:
    """Return `(B, 1, 2, 2)`: a rotation by any angle, a zoom, and a flip in half of the pairs."""
    angle_draw, zoom_draw, flip_draw = _draw_signed_uniform(generator, 3, pair_count)
    zoom = torch.exp(MAX_LOG_ZOOM * zoom_draw)
    cosine = zoom * torch.cos(math.pi * angle_draw)
    sine = zoom * torch.sin(math.pi * angle_draw)
    flip_sign = flip_draw.sign()
    return torch.stack([cosine, sine, -sine * flip_sign, cosine * flip_sign], 1).view(pair_count, 1, 2, 2)


def _draw_signed_uniform(generator: Generator, *shape: int) -> Tensor:
    """Return uniform random numbers from −1 to 1."""
    return 2 * torch.rand(shape, generator=generator) - 1
