"""Builds an unbiased template: the entry point `build_template`.

Each round registers every image to the current template, and averages them in the mean of those maps (Guimond
et al., 2000). Rotations are averaged apart from shapes, since the mean of their matrices would shrink.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Unpack

import numpy as np
import torch
from torch import Tensor

from mmreg.config.settings import SettingsKeywords, fill_settings, make_settings
from mmreg.core.affine import convert_affine_to_voxels, make_homogeneous
from mmreg.core.device import choose_device
from mmreg.core.errors import InputError, prefix_errors
from mmreg.core.grid import Grid, compute_nearest_orthogonal, compute_voxel_map
from mmreg.core.interpolation import apply_voxel_map, interpolate_linear, is_inside, make_grid_points
from mmreg.core.validators import validate_count
from mmreg.io.layouts import MAX_GROUP_SIZE
from mmreg.io.sources import Source, Spacing, TensorImage, read_source
from mmreg.registration.groups import Progress
from mmreg.registration.inputs import is_single_image, read_pair
from mmreg.registration.result import Result
from mmreg.series.group import GroupSolver, invert_displacement
from mmreg.series.spool import MappedSequence, Spool
from mmreg.series.template import Template

SCALE_QUANTILE = 0.99  # of an image's magnitudes, by which it is divided so that all images count equally
EXTRAPOLATION_WEIGHT = 1e-3  # of an image beyond its grid, which matters only where no image has data


def build_template(
    images: Iterable[Source] | np.ndarray | Tensor,
    spacing: Spacing = None,
    *,
    rounds: int = 3,
    device: str | torch.device = "auto",
    progress: Progress | None = None,
    **settings: Unpack[SettingsKeywords],
) -> Template:
    """Build the mean image of a group in its mean shape and position, and register each image to it.

    The template has the shape and the spacing of the first image. If all images share one grid, it lies on
    that grid. Otherwise its grid is moved rigidly to the images' mean position in the world.

    Args:
        images: `(images, *grid)`, or an iterable of 2 to 1000 images of one contrast, each as for `register`.
            It is read once, and only a few images are in memory at a time.
        spacing: As for `register`.
        rounds: How often the images are deformed and averaged, after they have been aligned globally.
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
        progress: Called with the fraction done, up to 1.
        **settings: The fields of `Settings`, for each registration. The default `alignment` is "affine".

    Returns:
        The template and the result of each image, on the CPU.

    Raises:
        InputError: An argument, a setting or a file's content is invalid. An error about one image starts
            with its index.
        OSError: A file cannot be opened, or the temporary directory is full.
        MemoryError: One pair does not fit the GPU.
    """
    if is_single_image(images) or not isinstance(images, Iterable):
        raise InputError(f"images must be a batch or a sequence of images, not one {type(images).__name__}")
    rounds = validate_count("rounds", rounds)
    pair_settings = fill_settings(make_settings(settings), {"alignment": "affine"})
    compute_device = choose_device(device)
    members = Spool(_read_images(images, spacing))
    if len(members) < 2:
        raise InputError(f"a template needs at least 2 images, not {len(members)}")
    # The first round only aligns, so that the first image's shape is never a target. The last only registers.
    schedule = [replace(pair_settings, deformable=False), *[pair_settings] * (rounds + 1)]
    solver = GroupSolver.from_progress(compute_device, progress, len(schedule) * len(members))
    template = members[0]
    results: Sequence[Result] = ()
    for round_settings in schedule:
        if results:
            template = _average_images(members, results)
        pairs = (read_pair(template, image, None, None) for image in members)
        results = Spool(replace(x, pair=None) for x in solver.register_pairs(pairs, round_settings))

    def attach_images(index: int) -> Result:
        return replace(results[index], pair=read_pair(template, members[index], None, None))

    return Template(template.grid, MappedSequence(attach_images, len(members)), template.data.numpy().copy)


def _read_images(sources: Iterable[Source], spacing: Spacing) -> Iterator[TensorImage]:
    """Yield each image in float32, with the geometry that it has as a moving image of the first."""
    first = None
    for index, source in enumerate(sources):
        if index == MAX_GROUP_SIZE:
            raise InputError(f"a template has at most {MAX_GROUP_SIZE} images")
        with prefix_errors(f"image {index}"):
            image = read_source(source, "it")
            image = read_pair(first or image, image, None, spacing).moving
        first = first or image
        yield image


class _Pose(NamedTuple):
    """A rigid map in the world, about the centre of the template."""

    rotation: np.ndarray
    translation: np.ndarray

    def to_matrix(self, center: np.ndarray) -> np.ndarray:
        return make_homogeneous(
            np.column_stack([self.rotation, center + self.translation - self.rotation @ center])
        )


def _average_images(images: Sequence[TensorImage], results: Sequence[Result]) -> TensorImage:
    """Return the mean of `images` under `results`, in the mean shape and pose."""
    grid = results[0].fixed_grid
    nodes = make_grid_points(grid.shape, torch.device("cpu"))
    pose, shape_displacement = _compute_mean_map(results, nodes)
    points = nodes
    template_grid = grid
    if all(compute_voxel_map(images[0].grid, result.moving_grid) is None for result in results):
        points = apply_voxel_map(
            convert_affine_to_voxels(np.linalg.inv(pose), grid.get_world_axes())[:-1], nodes
        )
    else:
        template_grid = replace(grid, affine=tuple((pose @ make_homogeneous(grid.get_world_affine()))[:-1]))
    points = points + interpolate_linear(invert_displacement(shape_displacement), points)

    total = torch.zeros_like(nodes[0])
    total_weight = torch.zeros_like(total)
    total_scale = 0.0
    for image, result in zip(images, results, strict=True):
        voxel_map = compute_voxel_map(result.fixed_grid, result.moving_grid)
        image_points = apply_voxel_map(voxel_map, result.transform.map_points(points[None])[0])
        scale = _measure_scale(image.data)
        values = interpolate_linear(image.data.reshape(result.moving_grid.shape), image_points) / scale
        weights = (
            is_inside(image_points, result.moving_grid.shape) + EXTRAPOLATION_WEIGHT
        ) * values.isfinite()
        total += weights * values.nan_to_num(0, 0, 0)
        total_weight += weights
        total_scale += scale
    return TensorImage((total / total_weight).nan_to_num() * (total_scale / len(images)), template_grid)


def _compute_mean_map(results: Sequence[Result], nodes: Tensor) -> tuple[np.ndarray, Tensor]:
    """Return the mean rigid part of the maps in the world, and the mean displacement without those parts."""
    from scipy.spatial.transform import Rotation

    grid: Grid = results[0].fixed_grid
    steps, origin = axes = grid.get_world_axes()
    center = origin + steps @ (np.subtract(grid.shape, 1) / 2)
    poses = []
    total = torch.zeros_like(nodes)
    for result in results:
        affine = result.affine
        poses.append(_Pose(compute_nearest_orthogonal(affine[:3, :3]), affine[:3] @ [*center, 1] - center))
        matrix = convert_affine_to_voxels(np.linalg.inv(poses[-1].to_matrix(center)), axes)
        total += apply_voxel_map(matrix[:-1], nodes + result.forward) - nodes
    rotations, translations = map(np.array, zip(*poses, strict=True))
    mean_pose = _Pose(Rotation.from_matrix(rotations).mean().as_matrix(), translations.mean(0))
    return mean_pose.to_matrix(center), total / len(results)


def _measure_scale(image: Tensor) -> float:
    magnitudes = image[image.isfinite()].abs().numpy()
    return float(np.quantile(magnitudes, SCALE_QUANTILE) or magnitudes.max() or 1)
