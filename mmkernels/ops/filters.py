"""Gaussian blur and local normalised cross-correlation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mmkernels.ops.linear import Resample
from mmkernels.ops.validation import promote_tensors, validate_field, validate_per_axis
from mmkernels.runtime.dispatch import apply_operator

# Added to each local variance, so that flat regions correlate with nothing. It suits intensities near [0, 1].
VARIANCE_EPSILON = 1e-5


def blur(image: Tensor, sigma: float | Sequence[float]) -> Tensor:
    """Convolve with a Gaussian that is truncated at 4σ. Beyond the grid the edge repeats.

    Args:
        image: `(B, C, *grid)`.
        sigma: σ in voxels: one number, or one per axis. 0 leaves an axis unchanged.

    Returns:
        A new tensor with the shape of `image`.

    Raises:
        ValueError: `image` has a wrong shape, or `sigma` is negative or not finite.
    """
    sigma = validate_per_axis("sigma", sigma, validate_field("image", image))
    return apply_operator(Resample, *promote_tensors(image), tuple(image.shape[2:]), sigma)


def lncc(a: Tensor, b: Tensor, sigma: float | Sequence[float]) -> Tensor:
    """Compute the local normalised cross-correlation of each channel, in a Gaussian window around each voxel.

    It is cov(a, b) / √((var(a) + ε)(var(b) + ε)), where ε = 1e-5 suits intensities near [0, 1].

    Args:
        a: `(B, C, *grid)`.
        b: Another image of that shape.
        sigma: σ of the window in voxels: one number, or one per axis.

    Returns:
        `(B, C, *grid)`, in [−1, 1].

    Raises:
        ValueError: The shapes or devices disagree, or `sigma` is negative or not finite.
    """
    validate_field("a", a)
    validate_field("b", b, a.shape[1], like=a)
    a, b = map(_subtract_mean, promote_tensors(a, b))
    moments = blur(torch.cat([a, b, a * a, b * b, a * b], 1), sigma)
    mean_a, mean_b, mean_aa, mean_bb, mean_ab = moments.tensor_split(5, 1)
    covariance = torch.addcmul(mean_ab, mean_a, mean_b, value=-1)
    return (covariance * _compute_inverse_std(mean_a, mean_aa) * _compute_inverse_std(mean_b, mean_bb)).clamp(
        -1, 1
    )


def _compute_inverse_std(mean: Tensor, mean_square: Tensor) -> Tensor:
    """Return 1 / √(variance + ε). A variance that rounding made negative is set to 0 first."""
    return (torch.addcmul(mean_square, mean, mean, value=-1).relu() + VARIANCE_EPSILON).rsqrt()


def _subtract_mean(image: Tensor) -> Tensor:
    """An offset leaves a correlation unchanged, but would add rounding errors to the variances."""
    return image - image.detach().mean(tuple(range(2, image.ndim)), keepdim=True).nan_to_num(0, 0, 0)
