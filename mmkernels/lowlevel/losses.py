"""The losses of a registration, and their gradients."""

from torch import Tensor

from mmkernels.ops import (
    channel_error,
    mutual_information,
    similarity,
)
from mmkernels.runtime.padding import Grids


def make_image_texels(images: Tensor, slice_axis: int | None, *, grids: Grids | None = None) -> Tensor:
    """Make the `texels` of `compute_moments`.

    An image is mirrored about its outermost nodes, so its normal derivative there is 0. Along `slice_axis`
    the outermost slices repeat instead.

    Args:
        images: `(B, C, *grid)`.
        slice_axis: The grid axis across the slices of a thick stack, or None.
        grids: Those of the items, in a batch of several geometries.

    Returns:
        `(B, C, *grid, 4)`: the D central differences of each image per voxel, then the image, then 0 in 2D.
    """
    return similarity.make_image_texels(images, slice_axis, grids=grids)


def compute_moments(
    pairs: Tensor,
    texels: Tensor,
    weights: Tensor,
    displacement: Tensor,
    factors: Tensor,
    *,
    grids: Grids | None = None,
) -> Tensor:
    """Warp each image of a pair onto the other, and compute the moments of a local correlation.

    In the first direction the warped image w is the moving image and its target t is the fixed one. In the
    second they are exchanged.

    Args:
        pairs: `(B, 2, *grid)`: fixed, then moving.
        texels: `make_image_texels` of `pairs`, `(B, 2, *grid, 4)`.
        weights: The weight of each voxel, `(B, 1, *grid)`.
        displacement: `(B, 2D, *grid)`: forward, then inverse.
        factors: `(B, D + 1)`: the voxels per unit of `displacement` along each axis, then the weight of the
            squared error, which only `compute_moments_adjoint` reads.
        grids: Those of the items, in a batch of several geometries.

    Returns:
        `(B, 6, *grid)`: weight × (w, w², w t) in the first direction, then in the second.
    """
    return similarity.compute_moments(pairs, texels, weights, displacement, factors, grids=grids)


def compute_warped_moments(warped: Tensor, pairs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the result of `compute_moments`, and the squared error, from images that are warped already.

    Args:
        warped: `(B, 2, *grid)`: w in each direction.
        pairs: As for `compute_moments`.
        weights: Likewise.

    Returns:
        The moments, and weight × (w − t)² with the shape of `warped`.
    """
    return similarity.compute_warped_moments(warped, pairs, weights)


def make_windows(moments: Tensor, weights: Tensor, factors: Tensor) -> Tensor:
    """Make the `windows` of `compute_correlation`, with which it gives a weighted local correlation.

    Args:
        moments: Those of the unwarped images, summed over each window: `(B, 6, *window_grid)`.
        weights: The weights, summed likewise: `(B, 1, *window_grid)`.
        factors: `(B, 3)`: the factor on weight × correlation, ε, and the least weight to divide by.

    Returns:
        `(B, 2, 4, *window_grid)`.
    """
    return similarity.make_windows(moments, weights, factors)


def compute_correlation(moments: Tensor, windows: Tensor) -> Tensor:
    """Compute c × cov(w, t) / √(var(w) + ε) in each window.

    Args:
        moments: As for `compute_correlation_adjoint`.
        windows: Likewise.

    Returns:
        `(B, 2, *window_grid)`, for the two directions.
    """
    return similarity.compute_correlation(moments, windows)


def compute_correlation_adjoint(moments: Tensor, windows: Tensor) -> Tensor:
    """Differentiate Σ c × cov(w, t) / √(var(w) + ε), over windows and directions, by the windowed moments.

    A variance that rounding made negative is set to 0, and is differentiated as if it were positive.

    Args:
        moments: The result of `compute_moments`, summed over each window: `(B, 6, *window_grid)`.
        windows: `(B, 2, 4, *window_grid)`. For each direction: 1 / the window's sum of weights, the weighted
            mean of t, the coefficient c, and ε.

    Returns:
        The gradient of `moments`, with their shape.
    """
    return similarity.compute_correlation_adjoint(moments, windows)


def compute_moments_adjoint(
    pairs: Tensor,
    texels: Tensor,
    weights: Tensor,
    displacement: Tensor,
    factors: Tensor,
    grad_moments: Tensor,
    *,
    grids: Grids | None = None,
) -> Tensor:
    """Differentiate Σ `grad_moments` × moments + `factors[:, D]` × Σ weight × (w − t)² by the displacement.

    The spatial gradient of w is smoothed, so that it is continuous from cell to cell. At a fraction f of a
    cell it is g + 6f(1 − f)(d − g), where g interpolates the central differences and d is the derivative of
    the linear interpolant. Beyond the grid it falls linearly to 0 within one cell.

    Args:
        pairs: As for `compute_moments`.
        texels: Likewise.
        weights: Likewise.
        displacement: Likewise.
        factors: Likewise.
        grad_moments: The gradient of the result of `compute_moments`, `(B, 6, *grid)`.
        grids: Those of the items, in a batch of several geometries.

    Returns:
        The gradient of `displacement`, `(B, 2D, *grid)`.
    """
    return similarity.compute_moments_adjoint(
        pairs, texels, weights, displacement, factors, grad_moments, grids=grids
    )


def compute_histogram(
    pairs: Tensor,
    texels: Tensor,
    weights: Tensor,
    displacement: Tensor,
    scales: Tensor,
    bin_count: int,
    *,
    grids: Grids | None = None,
) -> Tensor:
    """Warp each image of a pair onto the other, and compute the joint histogram of Mattes et al. (2003).

    Its rows are bins of the target, with a linear window. Its columns are bins of the warped image, with a
    cubic B-spline, and so extend one bin beyond each end of [0, 1].

    Args:
        pairs: `(B, 2, *grid)`: fixed, then moving. Intensities are clamped to [0, 1].
        texels: `make_image_texels` of `pairs`.
        weights: The weight of each voxel, `(B, 1, *grid)`.
        displacement: `(B, 2D, *grid)`: forward, then inverse.
        scales: `(B, D)`: the voxels per unit of `displacement` along each axis.
        bin_count: The number of rows and of columns, at least 4.
        grids: Those of the items, in a batch of several geometries.

    Returns:
        `(B, 2, bin_count, bin_count)`: for each direction, a histogram with the sum of `weights`.
    """
    return mutual_information.compute_histogram(
        pairs, texels, weights, displacement, scales, bin_count, grids=grids
    )


def compute_information_adjoint(histogram: Tensor, factors: Tensor) -> Tensor:
    """Differentiate the mutual information by the bins of a joint histogram.

    It omits a constant in each row, which `compute_histogram_adjoint` would cancel.

    Args:
        histogram: The result of `compute_histogram`.
        factors: `(B, 2)`: a positive count that is added to each bin, then a factor on the result.

    Returns:
        The factor × log p(row | column), with the shape of `histogram`.
    """
    return mutual_information.compute_information_adjoint(histogram, factors)


def compute_histogram_adjoint(
    pairs: Tensor,
    texels: Tensor,
    weights: Tensor,
    displacement: Tensor,
    scales: Tensor,
    grad_histogram: Tensor,
    *,
    grids: Grids | None = None,
) -> Tensor:
    """Apply the adjoint of `compute_histogram`, with the spatial gradient of `compute_moments_adjoint`.

    Args:
        pairs: As for `compute_histogram`.
        texels: Likewise.
        weights: Likewise.
        displacement: Likewise.
        scales: Likewise.
        grad_histogram: The gradient of the histogram.
        grids: Those of the items, in a batch of several geometries.

    Returns:
        The gradient of `displacement`, `(B, 2D, *grid)`.
    """
    return mutual_information.compute_histogram_adjoint(
        pairs, texels, weights, displacement, scales, grad_histogram, grids=grids
    )


def compute_channel_error_adjoint(
    pairs: Tensor,
    texels: Tensor,
    weights: Tensor,
    displacement: Tensor,
    scales: Tensor,
    *,
    grids: Grids | None = None,
) -> Tensor:
    """Differentiate Σ weight × (w − t)², over voxels, channels and both directions, by the displacement.

    The warped image w, its target t and its spatial gradient are those of `compute_moments_adjoint`.

    Args:
        pairs: `(B, 2C, *grid)`: the fixed image's channels, then the moving image's.
        texels: As for `compute_histogram`.
        weights: Likewise.
        displacement: Likewise.
        scales: Likewise.
        grids: Those of the items, in a batch of several geometries.

    Returns:
        The gradient of `displacement`, `(B, 2D, *grid)`.
    """
    return channel_error.compute_channel_error_adjoint(
        pairs, texels, weights, displacement, scales, grids=grids
    )
