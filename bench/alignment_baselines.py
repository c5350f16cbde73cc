"""The baselines of the global stage. Each returns the homogeneous map from fixed to moving voxels."""

import tempfile

import numpy as np
import SimpleITK as sitk

from .demons import make_sitk_images, normalize_intensities


def align_with_simpleitk(fixed, moving, spacing, transform_type):
    """Run SimpleITK's gradient descent on three levels, with the correlation of a sample of the voxels."""
    images = make_sitk_images(fixed, moving, spacing)
    if transform_type == "affine":
        transform = sitk.AffineTransform(fixed.ndim)
    else:
        transform = sitk.Euler3DTransform() if fixed.ndim == 3 else sitk.Euler2DTransform()
    geometry = sitk.CenteredTransformInitializerFilter.GEOMETRY
    solver = sitk.ImageRegistrationMethod()
    solver.SetInitialTransform(sitk.CenteredTransformInitializer(*images, transform, geometry))
    solver.SetMetricAsCorrelation()
    solver.SetMetricSamplingStrategy(solver.REGULAR)
    solver.SetMetricSamplingPercentagePerLevel([1, 0.3, 0.1], seed=1)
    solver.SetInterpolator(sitk.sitkLinear)
    solver.SetOptimizerAsRegularStepGradientDescent(2.0, 0.01, 200, gradientMagnitudeTolerance=1e-8)
    solver.SetOptimizerScalesFromPhysicalShift()
    solver.SetShrinkFactorsPerLevel([4, 2, 1])
    solver.SetSmoothingSigmasPerLevel([2 * min(spacing), min(spacing), 0])
    return convert_point_map(solver.Execute(*images).TransformPoint, spacing)


def align_with_ants(fixed, moving, spacing, transform_type):
    """Run ANTs' Rigid or Affine preset."""
    import ants

    images = [ants.from_numpy(x.T, spacing=spacing[::-1]) for x in normalize_intensities(fixed, moving)]
    with tempfile.TemporaryDirectory() as output_directory:
        result = ants.registration(*images, transform_type.title(), outprefix=f"{output_directory}/")
        return convert_point_map(sitk.ReadTransform(result["fwdtransforms"][0]).TransformPoint, spacing)


def align_with_elastix(fixed, moving, spacing, transform_type):
    """Run elastix's default rigid or affine parameter map, with three levels."""
    import itk

    images = [itk.image_from_array(array) for array in normalize_intensities(fixed, moving)]
    for image in images:
        image.SetSpacing(spacing[::-1])
    parameters = itk.ParameterObject.New()
    parameters.AddParameterMap(parameters.GetDefaultParameterMap(transform_type, 3))
    parameters.SetParameter("WriteResultImage", "false")
    solver = itk.ElastixRegistrationMethod.New(*images, parameter_object=parameters, log_to_console=False)
    solver.Update()
    return convert_point_map(solver.GetCombinationTransform().TransformPoint, spacing)


def convert_point_map(map_point, spacing):
    """Return the voxel matrix, in array order, of an affine function of millimetres with x first."""
    voxels = np.eye(len(spacing) + 1, len(spacing))  # the unit vectors, then the origin
    *units, origin = (np.array(map_point((x * spacing)[::-1].tolist()))[::-1] / spacing for x in voxels)
    return np.vstack([np.column_stack([np.subtract(units, origin).T, origin]), np.eye(len(spacing) + 1)[-1]])
