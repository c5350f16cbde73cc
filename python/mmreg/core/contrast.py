"""Evidence that the images of a pair differ in contrast, and the conversion of one contrast to another."""

import numpy as np
import torch
from torch import Tensor

from mmreg.core.arrays import get_namespace, view_as_array, view_as_tensor

# Differences of intensity are relative to the root of the sum of the two variances. The first three values
# bound those between the block means of registered images of one contrast, on 99% of the training slices.
BASE_DIFFERENCE = 0.04
DIFFERENCE_PER_MISMATCH = 0.3  # times 1 − local correlation, for the motion that is left
CHANCE_DIFFERENCE = 0.5  # divided by the root of the number of blocks in a slice
UNRELATED_DIFFERENCE = 0.86  # between voxels; a larger one means that the images are anticorrelated

KNOT_COUNT = 16  # of a conversion, which is piecewise linear


@np.errstate(all="ignore")  # a constant image divides by zero
def compute_contrast_evidence(terms: Tensor) -> Tensor:
    """Return `(B,)`: positive where the contrasts differ, and 0 where an image is constant.

    Registration removes the differences that motion causes, and the mean over a block those of noise. What is
    left beyond a margin is a difference of contrast. Anticorrelation before the registration counts too,
    since the block means of a fine texture equal those of its negative.

    Args:
        terms: `measure_similarity` of a registration that assumed one contrast.
    """
    sums = view_as_array(terms)
    xp = get_namespace(sums)
    means = sums[..., 3:] / sums[..., 2:3]
    differences = means[..., :2] / xp.sqrt(means[..., 2] - (means[..., 3:] ** 2).sum(2))[..., None]
    mismatches = 1 - sums[:, 1, 0] / sums[:, 1, 1]
    margins = (
        BASE_DIFFERENCE + DIFFERENCE_PER_MISMATCH * mismatches + CHANCE_DIFFERENCE / xp.sqrt(sums[:, 0, 2])
    )
    evidence = xp.maximum(differences[:, 1, 1] - margins, differences[:, 0, 0] - UNRELATED_DIFFERENCE)
    return view_as_tensor(xp.where(xp.isfinite(evidence), evidence, 0))


def fit_conversion(source: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Return `(B, KNOT_COUNT)`: the mean of `target` about each intensity of `source`.

    The arguments are `(B, 1, *grid)`, and `source` is in [0, 1].
    """
    indices, fractions = _locate_knots(source)
    values = torch.cat([weights * target, weights], 1).flatten(2).double()
    indices = indices[:, None].expand_as(values)
    upper_shares = values * fractions[:, None]
    sums = values.new_zeros(len(values), 2, KNOT_COUNT)
    sums.scatter_add_(2, indices, values - upper_shares).scatter_add_(2, indices + 1, upper_shares)
    return (sums[:, 0] / sums[:, 1].clamp(min=1e-6)).to(source.dtype)


def convert_contrast(images: Tensor, conversion: Tensor) -> Tensor:
    """Apply the result of `fit_conversion` to `(B, C, *grid)`."""
    indices, fractions = _locate_knots(images)
    return conversion.gather(1, indices).lerp(conversion.gather(1, indices + 1), fractions).view_as(images)


def convert_to_each_contrast(images: Tensor, warped: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pairs in the contrast of their moving images, and in that of their fixed ones.

    Args:
        images: `(B, C, *grid)`: fixed, then moving, then any further images in the moving one's contrast.
        warped: `(B, 1, *grid)`: the registered moving image.
        weights: Those of the voxels, likewise.
    """
    fixed, moving = images[:, :1], images[:, 1:]
    return (
        torch.cat([convert_contrast(fixed, fit_conversion(fixed, warped, weights)), moving], 1),
        torch.cat([fixed, convert_contrast(moving, fit_conversion(warped, fixed, weights))], 1),
    )


def equalize_contrast(images: Tensor, warped: Tensor, weights: Tensor) -> Tensor:
    """Convert the image of each pair that better predicts the other to that one's contrast.

    The arguments are those of `convert_to_each_contrast`, with two channels in `images`.
    """
    candidates = convert_to_each_contrast(torch.cat([images, warped], 1), warped, weights)
    first_error, second_error = (
        (weights * (x[:, :1] - x[:, 2:]).square()).sum(tuple(range(2, x.ndim)), keepdim=True)
        for x in candidates
    )
    return torch.where(first_error < second_error, candidates[0], candidates[1])[:, :2].contiguous()


def _locate_knots(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of the knot below each value of each item, and the fraction of the way to the next."""
    positions = images.flatten(1) * (KNOT_COUNT - 1)
    indices = positions.long().clamp_(0, KNOT_COUNT - 2)
    return indices, positions - indices
