"""Synthesises, for each frame of a series, an image with its contrast and the position of the other frames.

A few principal images span the contrasts of a series. A frame's own term is removed from them, so that it
cannot predict its own motion. It is then regressed on them in local windows, each of which holds so few
tissues that even the modulus of an inversion recovery is nearly linear.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mmkernels.lowlevel import resample
from mmreg.core.lattice import Lattice
from mmreg.series.group import make_thumbnails, standardize_images

RANK = 3
WINDOW_SIGMA_MM = 7.0
RIDGE = 0.005  # of a window's variance; what varies less there is noise, or the residual motion of the others
VARIANCE_EPSILON = 1e-4  # for each frame, in units of its variance


def synthesize_references(
    batches: Sequence[Tensor], lattice: Lattice, device: torch.device
) -> Iterator[Tensor]:
    """Yield the references of each batch of roughly aligned frames, `(B, *grid)`, on `device`."""
    thumbnails = torch.cat([make_thumbnails(batch, lattice.spacing).flatten(1) for batch in batches])
    samples = standardize_images(thumbnails).double()
    eigenvectors = torch.linalg.eigh(samples @ samples.T).eigenvectors[:, -RANK:].to(device, torch.float32)
    loadings = eigenvectors.split([len(batch) for batch in batches])

    def compute_terms(batch: Tensor, batch_loadings: Tensor) -> Tensor:
        return torch.einsum("bk,b...->bk...", batch_loadings, standardize_images(batch.to(device)))

    principal_images = sum(terms.sum(0) for terms in map(compute_terms, batches, loadings))
    for batch, batch_loadings in zip(batches, loadings, strict=True):
        regressors = principal_images - compute_terms(batch, batch_loadings)
        yield _regress_locally(batch.to(device), regressors, lattice, VARIANCE_EPSILON * len(samples))


def _regress_locally(targets: Tensor, regressors: Tensor, lattice: Lattice, epsilon: float) -> Tensor:
    """Return the ridge regression of `targets`, `(B, *grid)`, on `(B, K, *grid)` in Gaussian windows."""
    sigma = lattice.to_in_plane_voxels(WINDOW_SIGMA_MM)
    window_shape = lattice.with_voxel_size(WINDOW_SIGMA_MM).shape
    images = torch.cat([regressors, targets[:, None]], 1)
    means = resample(images, window_shape, sigma).movedim(1, -1)
    products = [resample(images * x[:, None], window_shape, sigma) for x in regressors.unbind(1)]
    covariances = torch.stack(products, -1).movedim(1, -1) - means[..., :-1, None] * means[..., None, :]
    gram = covariances[..., :-1]
    variances = gram.diagonal(dim1=-2, dim2=-1)
    variances += RIDGE * variances.sum(-1, keepdim=True) + epsilon
    slopes = torch.linalg.solve_ex(gram, covariances[..., -1]).result
    intercepts = means[..., -1:] - (slopes * means[..., :-1]).sum(-1, keepdim=True)
    coefficients = resample(torch.cat([slopes, intercepts], -1).movedim(-1, 1).contiguous(), lattice.shape)
    return (coefficients[:, :-1] * regressors).sum(1) + coefficients[:, -1]
