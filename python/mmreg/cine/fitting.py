"""Fits the motion of a study: chooses the model that its labels allow, follows the frames and integrates."""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from mmreg.cine.blank_images import fill_blank_images
from mmreg.cine.cycle import Cycle, follow_frames, plan_cycle
from mmreg.cine.defaults import TRACKING_DEFAULTS, TRACKING_THICK_SLICES, get_tracking_defaults
from mmreg.cine.descent import (
    BaseDescent,
    convert_descent,
    infer_stretches,
    limit_stretches,
    select_middle_slices,
)
from mmreg.cine.frame_fitter import FrameFitter
from mmreg.cine.motion import FittedMotion
from mmreg.cine.segmentation import Segmentation
from mmreg.cine.shortening import find_long_axis
from mmreg.cine.stack_geometry import IN_PLANE_NEIGHBORS, Crop
from mmreg.cine.study import Study
from mmreg.config.settings import Settings
from mmreg.core.slices import join_field
from mmreg.solver.fold_repair import Repair
from mmreg.solver.resolve import RegistrationConfig, resolve_settings

MIN_SLICES_FOR_3D = 4  # fewer slices do not resolve through-plane motion
# The loss counts most near the labels: the distance in mm at which its weight falls by 1/e, and the floor.
SHORT_AXIS_FOCUS = 8.0, 0.2
LONG_AXIS_FOCUS = 5.0, 0.02

StructureMasks = dict[str, np.ndarray]  # binary, (slices, rows, columns)


def fit_motion(
    study: Study,
    crop: Crop,
    reference_frame: int,
    segmentation: Segmentation | None,
    settings: Settings,
    device: torch.device,
    progress: Callable[[float], None] | None,
    *,
    is_long_axis: bool,
    descent: BaseDescent | None = None,
) -> FittedMotion:
    """Track the frames within `crop`. `descent` is that measured in long-axis views, if there are any."""
    start_time = time.perf_counter()
    frames = fill_blank_images(study.crop_frames(crop))
    cycle = plan_cycle(frames, reference_frame)
    dimension = 2 if settings.slices or study.grid.shape[0] < MIN_SLICES_FOR_3D else 3
    defaults = get_tracking_defaults(dimension, len(frames), is_long_axis=is_long_axis)
    length_scale = (
        segmentation.estimate_length_scale(study.grid, is_long_axis=is_long_axis) if segmentation else None
    )
    config = _resolve_config(settings, study, dimension, defaults, length_scale)
    fitter = _make_fitter(frames, reference_frame, study, config, device)
    if segmentation:
        spacing = tuple(h / fitter.config.deformation.length_scale for h in study.grid.spacing)
        weights = _make_loss_weights(segmentation, crop, reference_frame, spacing, is_long_axis=is_long_axis)
        labels = _make_label_guides(fitter, segmentation, crop)
        fitter = replace(fitter, weights=fitter.make_batch([weights]), labels=labels)
        if dimension == 3:  # a single slice is not incompressible, and has no base
            masks = {frame: segmentation.crop_structures(frame, crop) for frame in segmentation.masks}
            fitter = _add_heart_model(fitter, cycle, study, masks, spacing, descent)

    forward, inverse, repairs = _fit_displacements(fitter, cycle, progress)
    return FittedMotion(
        forward=forward,
        inverse=inverse,
        crop=crop,
        grid=study.crop_grid(crop),
        reference_frame=reference_frame,
        settings=config.settings,
        repairs=repairs,
        seconds=time.perf_counter() - start_time,
        device=str(device),
    )


def _resolve_config(
    settings: Settings, study: Study, dimension: int, defaults: dict[str, Any], length_scale: float | None
) -> RegistrationConfig:
    grid = study.grid
    config = resolve_settings(
        replace(settings, slices=dimension == 2, refit="never", alignment="none"),
        dimension,
        max(grid.shape[axis] * grid.spacing[axis] for axis in (1, 2)),
        spacing=grid.spacing[1:],
        length_scale=length_scale,
        defaults=defaults,
    )
    deformation = replace(config.moving_mesh.deformation, thick_slices=TRACKING_THICK_SLICES)
    return replace(config, moving_mesh=replace(config.moving_mesh, deformation=deformation))


def _make_fitter(
    frames: Tensor, reference_frame: int, study: Study, config: RegistrationConfig, device: torch.device
) -> FrameFitter:
    batches = frames if config.settings.slices else frames[:, None]
    shape = batches.shape[2:]
    return FrameFitter(
        frames=batches,
        reference_frame=reference_frame,
        lattice=config.make_lattice(shape, study.grid.spacing[-len(shape) :]),
        config=config.moving_mesh,
        device=device,
    )


def _add_heart_model(
    fitter: FrameFitter,
    cycle: Cycle,
    study: Study,
    masks: dict[int, StructureMasks],
    spacing: tuple[float, ...],
    descent: BaseDescent | None,
) -> FrameFitter:
    """Return the fitter of a stack with the myocardium and the long axis that its labelled frames show."""
    reference_frame = fitter.reference_frame
    reference_masks = masks[reference_frame]
    if "myocardium" in reference_masks:
        fitter = replace(fitter, myocardium=fitter.make_batch([reference_masks["myocardium"]]))
    long_axis = find_long_axis(reference_masks, spacing)
    if long_axis is None:
        return fitter
    if descent:
        stretches = convert_descent(descent, long_axis.length * study.grid.spacing[0], reference_frame)
    else:
        slices = select_middle_slices(reference_masks["lv"])
        # The user's settings are those of a volume, and `infer_stretches` assumes these.
        config = _resolve_config(
            Settings(), study, 2, TRACKING_DEFAULTS[2], fitter.config.deformation.length_scale
        )
        slice_fitter = _make_fitter(
            fitter.frames[:, 0, slices], reference_frame, study, config, fitter.device
        )
        areas = _measure_areas(slice_fitter, cycle, {name: x[slices] for name, x in reference_masks.items()})
        stretches = limit_stretches(
            infer_stretches(areas, reference_frame), long_axis, masks, reference_frame
        )
    return replace(fitter, long_axis=long_axis, stretches=stretches)


def _make_loss_weights(
    segmentation: Segmentation, crop: Crop, frame: int, spacing: tuple[float, ...], *, is_long_axis: bool
) -> np.ndarray:
    """Return weights that fall with the distance from the labels of `frame`.

    In a long-axis view that is the distance from the walls. Blood flows through the valves, and fat stays
    behind as the heart shortens, so both would hold the annulus back.
    """
    masks = {value: mask[:, *crop] > 0.5 for value, mask in segmentation.masks[frame].items()}
    if is_long_axis:
        lv, myocardium = (segmentation.structures.get(name) for name in ("lv", "myocardium"))
        masks = {
            value: mask if value == myocardium else mask & ~ndimage.binary_erosion(mask, IN_PLANE_NEIGHBORS)
            for value, mask in masks.items()
            if value != lv or myocardium not in masks
        }
    radius, floor = LONG_AXIS_FOCUS if is_long_axis else SHORT_AXIS_FOCUS
    distances = ndimage.distance_transform_edt(~np.any(list(masks.values()), 0), spacing)
    return floor + (1 - floor) * np.exp(-((distances / radius) ** 2))


def _make_label_guides(fitter: FrameFitter, segmentation: Segmentation, crop: Crop) -> dict[int, Tensor]:
    """Return `FrameFitter.labels`, from the label values that each frame shares with the reference."""
    reference_masks = segmentation.masks[fitter.reference_frame]
    guides = {}
    for frame, masks in segmentation.masks.items():
        values = sorted(masks.keys() & reference_masks.keys())
        if values and frame != fitter.reference_frame:
            guides[frame] = fitter.make_batch(
                [x[value][:, *crop] for x in (reference_masks, masks) for value in values]
            )
    return guides


def _measure_areas(fitter: FrameFitter, cycle: Cycle, masks: StructureMasks) -> dict[str, np.ndarray]:
    """Track slices in plane, and return the area of each structure, `(frames, slices)` in arbitrary units."""
    channels = fitter.make_batch(list(masks.values()))
    areas = channels.new_empty(len(fitter.frames), *channels.shape[:2])

    def measure_items(item_fitter: FrameFitter, items: slice) -> None:
        areas[:, items] = item_fitter.measure_sizes(follow_frames(item_fitter, cycle), channels[items])

    fitter.run_in_batches(measure_items)
    return dict(zip(masks, areas.numpy().transpose(2, 0, 1), strict=True))


def _fit_displacements(
    fitter: FrameFitter, cycle: Cycle, progress: Callable[[float], None] | None
) -> tuple[Tensor, Tensor, dict[int, list[Repair | None]]]:
    """Return the attributes `forward`, `inverse` and `repairs` of a `FittedMotion`."""
    frame_count, item_count, *shape = fitter.frames.shape
    by_slice = len(shape) == 2
    forward, inverse = fitter.frames.new_zeros(2, frame_count, 3, *([item_count] * by_slice), *shape)
    moving_frames = [frame for frame in range(frame_count) if frame != fitter.reference_frame]
    repairs: dict[int, list[Repair | None]] = {frame: [None] * item_count for frame in moving_frames}
    step_count = cycle.step_count + len(moving_frames)
    max_fraction = 0.0

    def fit_items(item_fitter: FrameFitter, items: slice) -> None:
        steps = itertools.count(1)

        def report_step() -> None:
            nonlocal max_fraction
            done_count = items.start + (items.stop - items.start) * next(steps) / step_count
            max_fraction = max(max_fraction, done_count / item_count)  # a batch can start again
            if progress:
                progress(max_fraction)

        coefficients = follow_frames(item_fitter, cycle, report_step)
        for frame in moving_frames:
            displacement, repairs[frame][items] = item_fitter.integrate_frame(frame, coefficients[frame])
            for output, x in zip((forward, inverse), displacement.cpu().chunk(2, 1), strict=True):
                output[frame, :, items if by_slice else slice(None)] = join_field(x, 0) if by_slice else x[0]
            report_step()

    fitter.run_in_batches(fit_items)
    return forward, inverse, repairs
