"""The optional inputs that guide the fit of a batch of pairs, besides one channel of each image."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Guides(NamedTuple):
    """Tensors on the grid of the images. A field is None if the pairs do not have that input.

    Attributes:
        channels: `(B, 2C, *grid)`: those of the fixed image, then those of the moving one. A loss compares
            them in place of the images.
        labels: `(B, 2L, *grid)`: the code of each voxel's label in the fixed image, then in the moving one.
        incompressible: `(B, 1, *grid)`: 1 where the Jacobian determinant is to be 1, and 0 elsewhere.
    """

    channels: Tensor | None = None
    labels: Tensor | None = None
    incompressible: Tensor | None = None

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Guides":
        """Return the guides with `function` applied to each tensor."""
        return Guides(*(None if x is None else function(x) for x in self))


NO_GUIDES = Guides()
