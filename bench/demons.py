"""The main baseline, SimpleITK's diffeomorphic demons on a pyramid, and the conversions for all baselines."""

import numpy as np
import SimpleITK as sitk

SHRINK_FACTORS = (4, 2, 1)
ITERATIONS_PER_LEVEL = 50
FIELD_SIGMA = (1.0, 1.0, 0.5)  # voxels along x, y and z


def register_with_demons(fixed, moving, spacing):
    """Return the forward displacement `(D, *grid)` in voxels. The pyramid shrinks a volume in plane only."""
    images = make_sitk_images(fixed, moving, spacing)
    solver = sitk.DiffeomorphicDemonsRegistrationFilter()
    solver.SetNumberOfIterations(ITERATIONS_PER_LEVEL)
    solver.SetStandardDeviations(FIELD_SIGMA[: fixed.ndim])
    field = None
    for factor in SHRINK_FACTORS:
        fixed_level, moving_level = (_shrink_in_plane(image, factor) for image in images)
        if field is None:
            field = solver.Execute(fixed_level, moving_level)
        else:
            initial_field = sitk.Resample(field, fixed_level, useNearestNeighborExtrapolator=True)
            field = solver.Execute(fixed_level, moving_level, initial_field)
    return convert_itk_field(sitk.GetArrayFromImage(field), spacing)


def normalize_intensities(fixed, moving):
    """Return both images divided by their joint 99.5th percentile, as every baseline receives them."""
    scale = np.percentile([fixed, moving], 99.5)
    return [(array / scale).astype(np.float32) for array in (fixed, moving)]


def make_sitk_images(fixed, moving, spacing):
    """Return the normalised pair as SimpleITK images. `spacing` is in array order."""
    images = [sitk.GetImageFromArray(array) for array in normalize_intensities(fixed, moving)]
    for image in images:
        image.SetSpacing(spacing[::-1])
    return images


def convert_itk_field(field, spacing):
    """Convert ITK's `(*grid, D)`, in millimetres with x first, to `(D, *grid)` in voxels with x last."""
    return np.moveaxis(field[..., ::-1] / spacing, -1, 0).astype(np.float32)


def _shrink_in_plane(image, factor):
    if factor == 1:
        return image
    for axis in (0, 1):
        image = sitk.RecursiveGaussian(image, factor / 2 * image.GetSpacing()[axis], direction=axis)
    return sitk.Shrink(image, (factor, factor, 1)[: image.GetDimension()])
