"""The batches of a segmentation network, and their augmentation.

The augmentation stands in for other scanners and other hearts. As in `augmentation`, a batch is a function of
its generator's seed, and of the order and the shapes of the draws.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.nn.functional import interpolate

from mmreg.core.labels import LV, MYOCARDIUM
from mmreg.segmentation.features import blur_slices, compute_features, make_patch_points, sample_slices
from mmreg.training.augmentation import draw_linear_maps
from mmreg.training.slice_data import UNLABELED, LabeledSlice

RANDOM_CENTER_PROBABILITY = 0.2  # of a patch anywhere in the field of view
MAX_SHIFT_MM = 18.0
MAX_LOG_ASPECT = 0.12
WARP_SIGMA_MM = 2.5  # of a smooth warp
MYOCARDIUM_PROBABILITY = (
    0.6  # of a radial warp, which changes the cavity's radius and the myocardium's thickness
)
CAVITY_SCALES = 0.62, 1.12
MYOCARDIUM_SCALES = 0.6, 1.8
MYOCARDIUM_LOG_ASYMMETRY = 0.3  # the amplitude of the thickness's variation with the angle
MIN_MYOCARDIUM_MM = 5.0  # the thickness that the radial warp assumes for an unlabelled myocardium
SURROUNDINGS_PROBABILITY = 0.12  # of replacing the surroundings of the heart by those of another patch
TRABECULAE_PROBABILITY = 0.3  # of dark spots in the cavity
TISSUE_PROBABILITY = 0.4  # of a gain on the myocardium alone, and likewise on the blood
MYOCARDIUM_GAINS = 0.55, 1.7
BLOOD_GAINS = 0.7, 1.35
GHOST_PROBABILITY = 0.15  # of adding another patch, as aliasing and flow artefacts do
MAX_GHOST_WEIGHT = 0.25
GAMMAS = 0.55, 1.6
BIAS_LOG_SIGMA = 0.22
SATURATION_PROBABILITY = 0.3  # of clipping the brightest tissue, as an export in 8 bits does
SHARPNESS_RANGE = -1.0, 1.8  # the weight of an unsharp mask; −1 blurs
MAX_NOISE = 0.09  # the standard deviation, relative to the patch's root mean square


@dataclass(frozen=True)
class SliceBatch:
    """B patches. The K classes are the background and then the structures.

    Attributes:
        images: `(B, 2, Y, X)`: the network's input.
        masks: `(B, K, Y, X)`: the interpolated mask of each class.
        unlabeled: `(B, 1, Y, X)`: the rest of each pixel, which belongs to one of `candidates`.
        candidates: `(B, K, 1, 1)`: 1 for the background and each unlabelled structure, and otherwise 0.
    """

    images: Tensor
    masks: Tensor
    unlabeled: Tensor
    candidates: Tensor

    def to(self, device: torch.device) -> "SliceBatch":
        return SliceBatch(*(tensor.to(device) for tensor in vars(self).values()))


def sample_slice_patches(
    slices: Sequence[LabeledSlice],
    structures: Sequence[int],
    shape: Sequence[int],
    voxel: float,
    generator: Generator | None,
) -> SliceBatch:
    """Return a patch of each slice: augmented, or centred on the ventricle if `generator` is None."""
    points = make_patch_points(shape, voxel).expand(len(slices), *shape, 2)
    centers = torch.tensor([x.center for x in slices])
    if generator is not None:
        points = _warp_myocardium(_warp_points(points, generator), slices, generator)
        centers = _draw_centers(centers, slices, generator)
    label_values = torch.tensor([*structures, UNLABELED], dtype=torch.uint8).view(-1, 1, 1)
    patches = torch.cat(
        [
            sample_slices(torch.cat([x.image[None], x.labels == label_values])[None], x.spacing, grid[None])
            for x, grid in zip(slices, points + centers[:, None, None], strict=True)
        ]
    )
    images, masks, unlabeled = patches[:, 0], patches[:, 1:-1], patches[:, -1:]
    if generator is not None:
        myocardium, cavity = (masks[:, structures.index(label)] for label in (MYOCARDIUM, LV))
        has_myocardium = torch.tensor([MYOCARDIUM not in x.unlabeled_structures for x in slices]).view(
            -1, 1, 1
        )
        images = _augment_anatomy(
            images, myocardium, cavity, patches[:, 1:].sum(1), has_myocardium, generator
        )
        images = _augment_acquisition(images, generator)
    background = (1 - patches[:, 1:].sum(1, keepdim=True)).clamp_(min=0)
    candidates = [[1.0, *(label in x.unlabeled_structures for label in structures)] for x in slices]
    return SliceBatch(
        images=compute_features(images, voxel),
        masks=torch.cat([background, masks], 1),
        unlabeled=unlabeled,
        candidates=torch.tensor(candidates)[..., None, None],
    )


def _draw_centers(centers: Tensor, slices: Sequence[LabeledSlice], generator: Generator) -> Tensor:
    """Return `centers`, `(B, 2)`, with some replaced by a random point of the slice."""
    extents = torch.tensor(
        [(x.image.shape[1] * x.spacing[1], x.image.shape[0] * x.spacing[0]) for x in slices]
    )
    random_centers = extents * torch.rand(centers.shape, generator=generator)
    is_random = _draw_events(generator, len(slices), RANDOM_CENTER_PROBABILITY)[:, 0]
    return torch.lerp(centers, random_centers, is_random)


def _warp_points(points: Tensor, generator: Generator) -> Tensor:
    """Return `points`, `(B, Y, X, 2)`, after a random shift, affine map and smooth warp."""
    count = len(points)
    shift = MAX_SHIFT_MM * (2 * torch.rand(count, 1, 1, 2, generator=generator) - 1)
    stretch = torch.exp(MAX_LOG_ASPECT * (2 * torch.rand(count, 1, 1, 2, generator=generator) - 1))
    warp = WARP_SIGMA_MM * _draw_smooth_noise(generator, (count, 2), 6, points.shape[1:3]).movedim(1, -1)
    return ((points + shift) * stretch) @ draw_linear_maps(count, generator) + warp


def _warp_myocardium(points: Tensor, slices: Sequence[LabeledSlice], generator: Generator) -> Tensor:
    """Move `points`, relative to the cavity's centre, radially to scale the cavity and the myocardium."""
    count = len(points)
    inner, outer = torch.tensor([x.radii for x in slices]).T[..., None, None]
    thickness = (outer - inner).clamp(min=MIN_MYOCARDIUM_MM)
    is_warped = _draw_events(generator, count, MYOCARDIUM_PROBABILITY)
    cavity_scale = _draw_factors(generator, count, CAVITY_SCALES) ** is_warped
    myocardium_scale = _draw_factors(generator, count, MYOCARDIUM_SCALES) ** is_warped
    radius = points.square().sum(-1).sqrt_().clamp_(min=1e-3)
    asymmetry = MYOCARDIUM_LOG_ASYMMETRY * (2 * torch.rand(count, 1, 1, 2, generator=generator) - 1)
    myocardium_scale = myocardium_scale * torch.exp(is_warped * (points * asymmetry).sum(-1) / radius)

    in_cavity = torch.minimum(radius, inner * cavity_scale)
    in_myocardium = torch.minimum(radius - in_cavity, thickness * myocardium_scale)
    source_radius = radius + in_cavity * (1 / cavity_scale - 1) + in_myocardium * (1 / myocardium_scale - 1)
    return points * (source_radius / radius)[..., None]


def _augment_anatomy(
    images: Tensor,
    myocardium: Tensor,
    cavity: Tensor,
    foreground: Tensor,
    has_myocardium: Tensor,
    generator: Generator,
) -> Tensor:
    """Change the surroundings, the trabeculae and the tissues' contrast.

    `has_myocardium`, `(B, 1, 1)`, is whether all of it is labelled. The other tensors are `(B, Y, X)`.
    """
    count = len(images)
    scale = _compute_rms(images)
    near_hearts = (4 * blur_slices(torch.maximum(foreground, foreground.roll(1, 0)), (4, 4))).clamp_(max=1)
    has_heart = cavity.amax((1, 2), keepdim=True)
    weight = (1 - near_hearts) * has_heart * _draw_events(generator, count, SURROUNDINGS_PROBABILITY)
    images = torch.lerp(images, (images / scale).roll(1, 0) * scale, weight)

    myocardium, cavity = blur_slices(torch.stack([myocardium, cavity]), (0.7, 0.7))
    muscle = (images * myocardium).sum((1, 2), keepdim=True) / (myocardium.sum((1, 2), keepdim=True) + 1e-3)
    spots = (2 * _draw_smooth_noise(generator, (count,), 24, images.shape[1:]) - 1).clamp_(0, 1)
    weight = spots * cavity * _draw_events(generator, count, TRABECULAE_PROBABILITY)
    images = torch.lerp(images, torch.minimum(images, muscle), weight)

    # A gain on the labelled part of a myocardium alone would draw a false edge.
    for mask, gains in (myocardium * has_myocardium, MYOCARDIUM_GAINS), (cavity, BLOOD_GAINS):
        gain = _draw_factors(generator, count, gains) ** _draw_events(generator, count, TISSUE_PROBABILITY)
        images = images * (1 + (gain - 1) * mask)
    return images


def _augment_acquisition(images: Tensor, generator: Generator) -> Tensor:
    """Change the artefacts, contrast, bias field, sharpness and noise of `images`, `(B, Y, X)`."""
    count = len(images)
    scale = _compute_rms(images)
    images = images / scale
    ghost_weight = _draw_uniform(generator, count, (0, MAX_GHOST_WEIGHT))
    images = images + ghost_weight * _draw_events(generator, count, GHOST_PROBABILITY) * images.roll(2, 0)
    images = (images + 1e-4).log_().mul_(_draw_factors(generator, count, GAMMAS))
    images = images.add_(BIAS_LOG_SIGMA * _draw_smooth_noise(generator, (count,), 4, images.shape[1:])).exp_()
    images = images + _draw_uniform(generator, count, SHARPNESS_RANGE) * (
        images - blur_slices(images, (1, 1))
    )
    noise_level = MAX_NOISE * _draw_uniform(generator, count, (0, 1)).square()
    images = (images + noise_level * torch.randn(images.shape, generator=generator)).abs_()
    ceiling = _draw_uniform(generator, count, (1.4, 2.6))
    is_saturated = _draw_events(generator, count, SATURATION_PROBABILITY)
    return torch.lerp(images, torch.minimum(images, ceiling), is_saturated) * scale


def _compute_rms(images: Tensor) -> Tensor:
    return images.square().mean((1, 2), keepdim=True).sqrt() + 1e-3


def _draw_uniform(generator: Generator, count: int, bounds: tuple[float, float]) -> Tensor:
    """Return `(count, 1, 1)`: uniform random numbers within `bounds`."""
    return bounds[0] + (bounds[1] - bounds[0]) * torch.rand(count, 1, 1, generator=generator)


def _draw_factors(generator: Generator, count: int, bounds: tuple[float, float]) -> Tensor:
    """Return `(count, 1, 1)`: log-uniform random numbers within `bounds`."""
    return _draw_uniform(generator, count, (math.log(bounds[0]), math.log(bounds[1]))).exp()


def _draw_events(generator: Generator, count: int, probability: float) -> Tensor:
    """Return `(count, 1, 1)`: 1 with `probability`, and otherwise 0."""
    return (torch.rand(count, 1, 1, generator=generator) < probability).float()


def _draw_smooth_noise(
    generator: Generator, batch_shape: Sequence[int], knot_count: int, shape: Sequence[int]
) -> Tensor:
    """Return `(*batch_shape, *shape)`: normal random numbers at `knot_count`² knots, interpolated."""
    knots = torch.randn(*batch_shape, knot_count, knot_count, generator=generator)
    rows, columns = (
        interpolate(torch.eye(knot_count)[None], size, mode="linear", align_corners=True)[0] for size in shape
    )
    return rows.T @ knots @ columns
