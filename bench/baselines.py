"""The baselines other than demons. Each returns the forward displacement `(D, *grid)` in voxels."""

import tempfile

import numpy as np
import torch

from .demons import convert_itk_field, make_sitk_images, normalize_intensities


def register_with_fireants(fixed, moving, spacing):
    """Run FireANTs' greedy registration on the CPU."""
    from fireants.io import BatchedImages, Image
    from fireants.registration.greedy import GreedyRegistration

    pair = [BatchedImages([Image(image, device="cpu")]) for image in make_sitk_images(fixed, moving, spacing)]
    solver = GreedyRegistration([4, 2, 1], [100, 50, 25], *pair, loss_type="mse", progress_bar=False)
    solver.optimize()
    with torch.no_grad():
        grid = solver.get_warped_coordinates(*pair)[0].numpy()  # in grid_sample's units
    points = (grid[..., ::-1] + 1) / 2 * (np.array(fixed.shape) - 1)
    return np.moveaxis(points, -1, 0) - np.indices(fixed.shape)


def register_with_ants(fixed, moving, spacing):
    """Run ANTs' SyN, which returns its field as a file."""
    import ants

    images = [
        ants.from_numpy(array.T, spacing=spacing[::-1]) for array in normalize_intensities(fixed, moving)
    ]
    with tempfile.TemporaryDirectory() as output_directory:
        result = ants.registration(
            *images,
            "SyNOnly",
            initial_transform="Identity",
            syn_metric="meansquares",
            reg_iterations=(100, 70, 20),
            outprefix=f"{output_directory}/",
        )
        field = ants.image_read(result["fwdtransforms"][0]).numpy()
    return convert_itk_field(field.swapaxes(0, fixed.ndim - 1), spacing)


def register_with_elastix(fixed, moving, spacing):
    """Run elastix's default B-spline parameter map, with three levels and a grid of 16 mm."""
    import itk

    images = [itk.image_from_array(array) for array in normalize_intensities(fixed, moving)]
    for image in images:
        image.SetSpacing(spacing[::-1])
    parameters = itk.ParameterObject.New()
    parameters.AddParameterMap(parameters.GetDefaultParameterMap("bspline", 3, 16.0))
    parameters.SetParameter("WriteResultImage", "false")
    _, transform = itk.elastix_registration_method(*images, parameter_object=parameters, log_to_console=False)
    with tempfile.TemporaryDirectory() as output_directory:
        field = itk.transformix_deformation_field(images[1], transform, output_directory=output_directory)
    return convert_itk_field(itk.array_from_image(field), spacing)
