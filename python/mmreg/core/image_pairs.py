"""A batch of image pairs, as losses and stages take it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mmkernels.lowlevel import sample_image
from mmreg.core.guides import NO_GUIDES, Guides
from mmreg.core.lattice import Lattice, downsample
from mmreg.core.padding import Region


@dataclass(frozen=True, eq=False)
class ImagePairs:
    """Normalised pairs on one lattice.

    Attributes:
        images: `(B, 2, *lattice.shape)` in [0, 1]: fixed, then moving.
        weights: `(B, 1, *lattice.shape)` in [0, 1]: how much each voxel counts in a loss.
        lattice: The grid of both.
        guides: The optional inputs, which only a batch of one geometry has.
    """

    images: Tensor
    weights: Tensor
    lattice: Lattice
    guides: Guides = NO_GUIDES

    def select_pairs(self, indices: Tensor) -> "ImagePairs":
        """Return the pairs at `indices` of the batch."""
        guides = self.guides.map_tensors(lambda x: x[indices])
        return ImagePairs(
            self.images[indices], self.weights[indices], self.lattice.select_items(indices), guides
        )

    def crop_to_region(self, region: Region) -> "ImagePairs":
        """Return the pairs of `region` without their padding, on the lattice of the first of them."""
        geometries = self.lattice.geometries
        lattice = geometries.values[geometries.indices[region.items.start]] if geometries else self.lattice
        return ImagePairs(region.crop_tensor(self.images), region.crop_tensor(self.weights), lattice)

    def downsample_to_lattice(self, lattice: Lattice) -> "ImagePairs":
        """Return the pairs on a lattice over the same domain, which is no finer than `self.lattice`."""
        if lattice == self.lattice:
            return self
        images, weights = (downsample(x, self.lattice, lattice) for x in (self.images, self.weights))
        guides = self.guides.map_tensors(lambda x: downsample(x, self.lattice, lattice))
        return ImagePairs(images, weights, lattice, guides)

    def warp_onto_each_other(self, displacement: Tensor) -> Tensor:
        """Return `(B, 2, *grid)`: the moving image on the fixed one, then the fixed image on the moving one.

        `displacement` is `(B, 2D, *grid)`: forward, then inverse.
        """
        sources = self.images.flip(1).flatten(0, 1)[:, None]
        fields = displacement.reshape(len(sources), -1, *self.lattice.shape)
        return sample_image(sources, fields, grids=self.lattice.repeat_items(2).grids).view_as(self.images)

    def warp_moving(self, forward: Tensor) -> "ImagePairs":
        """Return the pairs with the moving image resampled by `forward`, `(B, D, *grid)`."""
        fixed, moving = self.images.chunk(2, 1)
        warped = sample_image(moving, forward, grids=self.lattice.grids)
        return ImagePairs(torch.cat([fixed, warped], 1), self.weights, self.lattice)
