"""Baselines for other contrasts, labels and channels. Each returns the forward displacement in voxels."""

import tempfile

import numpy as np
import SimpleITK as sitk

from .demons import convert_itk_field, make_sitk_images, normalize_intensities

BIN_COUNT = 32
CONTROL_POINT_MM = 16.0  # as for elastix
SYN_ITERATIONS = 100, 70, 20


def register_with_sitk_bspline(fixed, moving, spacing):
    """Run SimpleITK's Mattes mutual information with a B-spline and L-BFGS-B, on three levels of a slice."""
    images = make_sitk_images(fixed, moving, spacing)
    lengths = np.multiply(fixed.shape, spacing)[::-1]
    mesh_size = [max(round(length / CONTROL_POINT_MM), 1) for length in lengths]
    solver = sitk.ImageRegistrationMethod()
    solver.SetMetricAsMattesMutualInformation(BIN_COUNT)
    solver.SetInterpolator(sitk.sitkLinear)
    solver.SetOptimizerAsLBFGSB(numberOfIterations=20)
    solver.SetInitialTransform(sitk.BSplineTransformInitializer(images[0], mesh_size))
    solver.SetShrinkFactorsPerLevel([4, 2, 1])
    solver.SetSmoothingSigmasPerLevel([2, 1, 0])
    converter = sitk.TransformToDisplacementFieldFilter()
    converter.SetReferenceImage(images[0])
    return convert_itk_field(sitk.GetArrayFromImage(converter.Execute(solver.Execute(*images))), spacing)


def register_with_ants_syn(fixed, moving, spacing, metric, extra_pairs=()):
    """Run ANTs' SyN under `metric`, plus the squared error of each (fixed, moving) in `extra_pairs`."""
    import ants

    def convert_images(arrays):
        return [ants.from_numpy(np.float32(array).T, spacing=spacing[::-1]) for array in arrays]

    with tempfile.TemporaryDirectory() as output_directory:
        result = ants.registration(
            *convert_images(normalize_intensities(fixed, moving)),
            "SyNOnly",
            initial_transform="Identity",
            syn_metric=metric,
            syn_sampling=BIN_COUNT,
            multivariate_extras=[("MeanSquares", *convert_images(x), 1, 0) for x in extra_pairs] or None,
            reg_iterations=SYN_ITERATIONS,
            outprefix=f"{output_directory}/",
        )
        field = ants.image_read(result["fwdtransforms"][0]).numpy()
    return convert_itk_field(field.swapaxes(0, fixed.ndim - 1), spacing)
