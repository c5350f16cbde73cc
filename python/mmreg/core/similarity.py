"""How well the images of a pair match, as a number that does not depend on the loss's scale."""

import torch
from torch import Tensor

from mmkernels.lowlevel import correlate_blocks, sample_image
from mmreg.core.contrast import convert_to_each_contrast
from mmreg.core.image_pairs import ImagePairs

MIN_BIN_SIZE = 2  # pixels along each axis are averaged, against noise
MAX_BIN_COUNT = 128  # along the longer axis, so that a finer image has no smaller blocks
BLOCK_SIZE = 8  # bins
CROSS_CONTRAST_BIN_FACTOR = 2  # at one size of the blocks; tissues near a signal null are mostly noise


def measure_similarity(pairs: ImagePairs, forward: Tensor, *, is_cross_contrast: bool = False) -> Tensor:
    """Return the terms of the local correlation of each pair, without and with the displacement `forward`.

    Each slice is tiled with blocks. The local correlation is Σ |covariance| / Σ √(variance × variance) over
    them, so it ignores shading and the sign of the contrast, and flat blocks do not count.

    Args:
        pairs: Images of one shape.
        forward: `(B, D, *grid)`.
        is_cross_contrast: Whether to convert either image to the other's contrast first, if that raises the
            correlation under `forward`.

    Returns:
        `(B, 2, 8)`: before and after, each as the sums of `correlate_blocks` over a slice, averaged over a
            volume's slices. The first two are the numerator and the denominator.
    """
    warped = sample_image(pairs.images[:, 1:], forward)
    slice_axis = pairs.lattice.slice_axis or 0
    plane = [size for axis, size in enumerate(forward.shape[2:]) if axis != slice_axis or forward.ndim == 4]
    factor = CROSS_CONTRAST_BIN_FACTOR if is_cross_contrast else 1
    bin_size = factor * max(MIN_BIN_SIZE, round(max(plane) / MAX_BIN_COUNT))

    def sum_blocks(images: Tensor, warped: Tensor) -> Tensor:
        terms = correlate_blocks(
            images, warped, pairs.weights, slice_axis, bin_size, BLOCK_SIZE // factor
        ).sum(3)
        return terms if forward.ndim == 4 else terms / forward.shape[2 + slice_axis]

    terms = sum_blocks(pairs.images, warped)
    if not is_cross_contrast:
        return terms
    converted = convert_to_each_contrast(torch.cat([pairs.images, warped], 1), warped, pairs.weights)
    candidates = torch.stack([terms, *(sum_blocks(x[:, :2], x[:, 2:]) for x in converted)])
    correlations = candidates[..., 1:, :1] / candidates[..., 1:, 1:2]
    return candidates.take_along_dim(correlations.nan_to_num_(0).argmax(0, keepdim=True), 0)[0]
