"""One U-Net with either of two output layers: the moving mesh, or VoxelMorph's scaling and squaring."""

import torch

from mmkernels import MovingMesh, blur, compose
from mmreg.core.lattice import resize_displacement
from mmreg.training.trainer import Trainer

from ..memory import measure_saved_megabytes

SMOOTHING_SIGMA_MM = 2.0  # of the velocity before scaling and squaring
SQUARING_COUNT = 7  # VoxelMorph's default


def integrate_by_squaring(output, *, spacing):
    """Return the flow of the stationary velocity `output[:, 1:]`, and that of its negative."""
    velocity = blur(output[:, 1:], [SMOOTHING_SIGMA_MM / length for length in spacing])
    displacements = torch.cat([velocity, -velocity]) / 2**SQUARING_COUNT
    for _ in range(SQUARING_COUNT):
        displacements = compose(displacements, displacements)
    return displacements.chunk(2)


def apply_default_mesh(output, *, spacing):
    """Return the result of `MovingMesh()` for the same two channels."""
    return MovingMesh()(output[:, 1:], spacing=spacing)


LAYERS = {
    "MovingMesh": apply_default_mesh,
    "MovingMesh with a channel of raw mu": MovingMesh(rotation="velocity"),
    "scaling and squaring": integrate_by_squaring,
}


def apply_layer(layer, output, lattice):
    """Return `(B, 2D, *lattice.shape)`, forward then inverse, from an `output` of any resolution."""
    output_lattice = lattice.with_shape(output.shape[2:])
    displacement = torch.cat(layer(output, spacing=output_lattice.spacing), 1)
    return resize_displacement(displacement, output_lattice, lattice)


class LayerTrainer(Trainer):
    """Trains through `layer` in place of mmreg's output head, and without a roughness penalty."""

    def __init__(self, layer, *arguments):
        super().__init__(*arguments)
        self.layer = layer

    def compute_displacement(self, output):
        return apply_layer(self.layer, output, self.patch_lattice), output.new_zeros(())

    def measure_saved_megabytes(self):
        """Return the memory that the layer alone saves for the backward pass of one batch."""
        output = self.network(self.sample_batch(update=1, rank=0).images)
        return measure_saved_megabytes(self.compute_displacement, [output], {})
