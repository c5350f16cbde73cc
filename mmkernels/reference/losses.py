"""The losses of a registration, and their gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mmkernels.reference.sampling import make_node_coordinates, sample_voxels


def compute_moments(
    pairs: Tensor, texels: Tensor, weights: Tensor, displacement: Tensor, factors: Tensor
) -> Tensor:
    """Compute `mmkernels.lowlevel.compute_moments` by `grid_sample`.

    Args:
        pairs: `(B, 2, *grid)`: fixed, then moving.
        texels: `(B, 2, *grid, 4)`: each image's D central differences, then the image.
        weights: The weight of each voxel, `(B, 1, *grid)`.
        displacement: `(B, 2D, *grid)`: forward, then inverse.
        factors: `(B, D + 1)`: the voxels per unit of `displacement`, then the weight of the squared error.

    Returns:
        `(B, 6, *grid)`: weight × (w, w², w t) in each direction, for the warped image w and its target t.
    """
    moments = []
    for direction, target in enumerate(pairs.split(1, 1)):
        source, _, positions = _select_direction(texels, displacement, factors, direction)
        warped = sample_voxels(source, positions)
        moments += [weights * warped, weights * warped**2, weights * warped * target]
    return torch.cat(moments, 1)


def make_image_texels(images: Tensor, slice_axis: int | None) -> Tensor:
    """Compute `mmkernels.lowlevel.make_image_texels`.

    Args:
        images: `(B, C, *grid)`.
        slice_axis: The grid axis along which the outermost nodes repeat, or None.

    Returns:
        `(B, C, *grid, 4)`: the D central differences, then the image, then 0 in 2D.
    """
    channels = []
    for axis, size in enumerate(images.shape[2:]):
        inset = int(axis != slice_axis)
        indices = torch.tensor([inset, *range(size), size - 1 - inset], device=images.device)
        padded = images.index_select(2 + axis, indices)
        channels.append((padded.narrow(2 + axis, 2, size) - padded.narrow(2 + axis, 0, size)) / 2)
    return F.pad(torch.stack([*channels, images], -1), (0, 3 - len(channels)))


def compute_warped_moments(warped: Tensor, pairs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `mmkernels.lowlevel.compute_warped_moments`.

    Args:
        warped: `(B, 2, *grid)`: w in each direction.
        pairs: Its targets t, with the same shape.
        weights: The weight of each voxel, `(B, 1, *grid)`.

    Returns:
        `(B, 6, *grid)`: weight × (w, w², w t) in each direction, and weight × (w − t)².
    """
    moments = torch.stack([warped, warped**2, warped * pairs], 2).flatten(1, 2)
    return weights * moments, weights * (warped - pairs) ** 2


def make_windows(moments: Tensor, weights: Tensor, factors: Tensor) -> Tensor:
    """Compute `mmkernels.lowlevel.make_windows`.

    Args:
        moments: Those of the unwarped images, summed over each window: `(B, 6, *window_grid)`.
        weights: The weights, summed likewise: `(B, 1, *window_grid)`.
        factors: `(B, 3)`: the factor on weight × correlation, ε, and the least weight to divide by.

    Returns:
        `(B, 2, 4, *window_grid)`, as `compute_correlation_adjoint` takes it.
    """
    factor, epsilon, min_weight = factors[..., *[None] * (moments.ndim - 2)].split(1, 1)
    inverse_weight = 1 / weights.maximum(min_weight)
    mean, mean_square, _ = (inverse_weight * moments).unflatten(1, (2, 3)).flip(1).unbind(2)
    coefficient = factor * weights * ((mean_square - mean**2).relu() + epsilon) ** -0.5
    return torch.stack(torch.broadcast_tensors(inverse_weight, mean, coefficient, epsilon), 2)


def compute_correlation(moments: Tensor, windows: Tensor) -> Tensor:
    """Compute `mmkernels.lowlevel.compute_correlation`.

    Args:
        moments: As for `compute_correlation_adjoint`.
        windows: Likewise.

    Returns:
        `(B, 2, *window_grid)`: c × cov(w, t) / √(var(w) + ε).
    """
    inverse_weight, target_mean, coefficient, epsilon = windows.unbind(2)
    mean, mean_square, mean_product = (inverse_weight[:, :, None] * moments.unflatten(1, (2, 3))).unbind(2)
    return (
        coefficient * (mean_product - mean * target_mean) * ((mean_square - mean**2).relu() + epsilon) ** -0.5
    )


def compute_correlation_adjoint(moments: Tensor, windows: Tensor) -> Tensor:
    """Compute `mmkernels.lowlevel.compute_correlation_adjoint` by the chain rule.

    Args:
        moments: The result of `compute_moments`, summed over each window: `(B, 6, *window_grid)`.
        windows: `(B, 2, 4, *window_grid)`. For each direction: 1 / the window's sum of weights, the mean of
            t, the coefficient c, and ε.

    Returns:
        The gradient of Σ c × cov(w, t) / √(var(w) + ε) by `moments`, with their shape.
    """
    inverse_weight, target_mean, coefficient, epsilon = windows.unbind(2)
    mean, mean_square, mean_product = (inverse_weight[:, :, None] * moments.unflatten(1, (2, 3))).unbind(2)
    variance = (mean_square - mean**2).relu() + epsilon
    covariance = mean_product - mean * target_mean
    grad_covariance = coefficient * variance**-0.5
    grad_variance = -0.5 * coefficient * covariance * variance**-1.5
    grad_mean = -grad_covariance * target_mean - 2 * grad_variance * mean
    grad_means = torch.stack([grad_mean, grad_variance, grad_covariance], 2)
    return (inverse_weight[:, :, None] * grad_means).flatten(1, 2)


def compute_moments_adjoint(
    pairs: Tensor,
    texels: Tensor,
    weights: Tensor,
    displacement: Tensor,
    factors: Tensor,
    grad_moments: Tensor,
) -> Tensor:
    """Compute `mmkernels.lowlevel.compute_moments_adjoint`, with the same smoothed image gradient.

    Args:
        pairs: As for `compute_moments`.
        texels: Likewise.
        weights: Likewise.
        displacement: Likewise.
        factors: Likewise.
        grad_moments: The gradient of the result of `compute_moments`, `(B, 6, *grid)`.

    Returns:
        The gradient of `displacement`, `(B, 2D, *grid)`, through the moments and through the squared error.
    """
    dimension = pairs.ndim - 2
    scales, squared_error_weight = factors[..., *[None] * dimension].split([dimension, 1], 1)
    grads = []
    for direction, target in enumerate(pairs.split(1, 1)):
        source, central_differences, positions = _select_direction(texels, displacement, factors, direction)
        warped = sample_voxels(source, positions)
        grad_value, grad_square, grad_product = grad_moments[:, 3 * direction : 3 * direction + 3].split(1, 1)
        grad_through_moments = grad_value + 2 * warped * grad_square + target * grad_product
        grad_warped = weights * (grad_through_moments + 2 * squared_error_weight * (warped - target))
        grads.append(
            scales * grad_warped * _compute_smoothed_gradient(source, central_differences, positions)
        )
    return torch.cat(grads, 1)


def compute_histogram(
    pairs: Tensor, texels: Tensor, weights: Tensor, displacement: Tensor, scales: Tensor, bin_count: int
) -> Tensor:
    """Compute `mmkernels.lowlevel.compute_histogram`.

    Args:
        pairs: `(B, 2, *grid)`: fixed, then moving. Intensities are clamped to [0, 1].
        texels: `make_image_texels` of `pairs`.
        weights: The weight of each voxel, `(B, 1, *grid)`.
        displacement: `(B, 2D, *grid)`: forward, then inverse.
        scales: `(B, D)`: the voxels per unit of `displacement` along each axis.
        bin_count: The number of rows and of columns, at least 4.

    Returns:
        `(B, 2, bin_count, bin_count)`: for each direction, a histogram with the sum of `weights`.
    """
    histograms = []
    for direction, target in enumerate(pairs.split(1, 1)):
        source, _, positions = _select_direction(texels, displacement, scales, direction)
        columns, _ = _evaluate_cubic_window(sample_voxels(source, positions), bin_count)
        histograms.append((weights.flatten(2) * _evaluate_linear_window(target, bin_count)) @ columns.mT)
    return torch.stack(histograms, 1)


def compute_information_adjoint(histogram: Tensor, factors: Tensor) -> Tensor:
    """Compute `mmkernels.lowlevel.compute_information_adjoint`.

    Args:
        histogram: The result of `compute_histogram`.
        factors: `(B, 2)`: a positive count that is added to each bin, then a factor on the result.

    Returns:
        The factor × log p(row | column), with the shape of `histogram`.
    """
    pseudocount, factor = factors[..., None, None].split(1, 1)
    counts = histogram + pseudocount
    return factor * (counts / counts.sum(2, keepdim=True)).log()


def compute_histogram_adjoint(
    pairs: Tensor,
    texels: Tensor,
    weights: Tensor,
    displacement: Tensor,
    scales: Tensor,
    grad_histogram: Tensor,
) -> Tensor:
    """Compute `mmkernels.lowlevel.compute_histogram_adjoint`.

    Args:
        pairs: As for `compute_histogram`.
        texels: Likewise.
        weights: Likewise.
        displacement: Likewise.
        scales: Likewise.
        grad_histogram: The gradient of the histogram.

    Returns:
        The gradient of `displacement`, `(B, 2D, *grid)`.
    """
    bin_count = grad_histogram.shape[-1]
    grads = []
    for direction, target in enumerate(pairs.split(1, 1)):
        source, central_differences, positions = _select_direction(texels, displacement, scales, direction)
        _, derivatives = _evaluate_cubic_window(sample_voxels(source, positions), bin_count)
        rows = _evaluate_linear_window(target, bin_count)
        grad_warped = weights * (rows * (grad_histogram[:, direction] @ derivatives)).sum(1).view_as(weights)
        grads.append(grad_warped * _compute_smoothed_gradient(source, central_differences, positions))
    return torch.cat(grads, 1) * scales.repeat(1, 2)[..., *[None] * scales.shape[1]]


def compute_channel_error_adjoint(
    pairs: Tensor, texels: Tensor, weights: Tensor, displacement: Tensor, scales: Tensor
) -> Tensor:
    """Compute `mmkernels.lowlevel.compute_channel_error_adjoint`.

    Args:
        pairs: `(B, 2C, *grid)`: the fixed image's channels, then the moving image's.
        texels: As for `compute_histogram`.
        weights: Likewise.
        displacement: Likewise.
        scales: Likewise.

    Returns:
        The gradient of `displacement`, `(B, 2D, *grid)`.
    """
    channel_count = pairs.shape[1] // 2
    factors = F.pad(scales, (0, 1), value=1)
    grad_moments = pairs.new_zeros(len(pairs), 6, *pairs.shape[2:])
    grads = [
        compute_moments_adjoint(
            pairs[:, c::channel_count],
            texels[:, c::channel_count],
            weights,
            displacement,
            factors,
            grad_moments,
        )
        for c in range(channel_count)
    ]
    return torch.stack(grads).sum(0)


def _evaluate_linear_window(image: Tensor, bin_count: int) -> Tensor:
    """Return `(B, bins, voxels)`: the share of each voxel in each row of a joint histogram."""
    bins = torch.arange(bin_count, device=image.device)[:, None]
    return (1 - (image.flatten(2).clamp(0, 1) * (bin_count - 1) - bins).abs()).relu()


def _evaluate_cubic_window(image: Tensor, bin_count: int) -> tuple[Tensor, Tensor]:
    """Return `(B, bins, voxels)` twice: each voxel's share in each column, and its derivative."""
    bins = torch.arange(bin_count, device=image.device)[:, None]
    x = image.flatten(2).clamp(0, 1) * (bin_count - 3) + 1 - bins
    outer = (2 - x.abs()).relu()
    inner = (1 - x.abs()).relu()
    return (outer**3 - 4 * inner**3) / 6, (bin_count - 3) * x.sign() * (2 * inner**2 - outer**2 / 2)


def _select_direction(
    texels: Tensor, displacement: Tensor, factors: Tensor, direction: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the image that `direction` warps, its central differences, and the positions `(B, *grid, D)`."""
    dimension = displacement.ndim - 2
    channels = texels[:, 1 - direction].movedim(-1, 1)
    offsets = displacement.chunk(2, 1)[direction] * factors[:, :dimension, *[None] * dimension]
    positions = make_node_coordinates(offsets) + offsets.movedim(1, -1)
    return channels[:, dimension : dimension + 1], channels[:, :dimension], positions


def _compute_smoothed_gradient(image: Tensor, central_differences: Tensor, positions: Tensor) -> Tensor:
    """Return `(B, D, *grid)`: the blend of the interpolant's derivative and the central differences."""
    central = sample_voxels(central_differences, positions)
    components = []
    for axis, size in enumerate(image.shape[2:]):
        x = positions[..., axis]
        clamped = x.clamp(0, size - 1)
        cell = clamped.floor().clamp(max=size - 2)
        low, high = (
            sample_voxels(image, positions.select_scatter(node, -1, axis)) for node in (cell, cell + 1)
        )
        fraction = clamped - cell
        blend = 6 * fraction * (1 - fraction)
        taper = (1 - (x - clamped).abs()).relu()
        components.append(taper * torch.lerp(central[:, axis], (high - low)[:, 0], blend))
    return torch.stack(components, 1)
