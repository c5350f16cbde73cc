"""Measures one tracked long-axis view, and combines the measures of several."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from mmreg.cine.long_axis.alignment import MIN_WHOLE_BEAT_FRAMES, interpolate_frames
from mmreg.cine.long_axis.landmarks import Landmarks, compute_chord_coordinates, find_apex
from mmreg.cine.long_axis.patch_tracking import track_patch
from mmreg.cine.long_axis.result import LongAxisMeasures, LongAxisView, ViewName
from mmreg.cine.long_axis.segments import measure_segments
from mmreg.cine.long_axis.stack_anatomy import compute_normal
from mmreg.cine.motion import Motion
from mmreg.cine.strain import Curves, Strain, measure_strain
from mmreg.cine.study import Study
from mmreg.cine.volumes import PropagatedMasks

RIM_DEPTH = 0.15  # of the base's width, within which myocardium between the walls' ends is on the valve
MIN_BIPLANE_DEGREES = 40


@dataclass(frozen=True, eq=False, kw_only=True)
class MeasuredView:
    """A view with what its combination with others needs. Points are in pixels of `view.motion.grid`.

    Attributes:
        view: The view.
        frame_positions: For each frame of the main study, the view's fractional frame of that phase.
        apex_points: The endocardial apex, `(frames, 2)`.
        tricuspid_points: The septal and the lateral tricuspid annulus, `(frames, 2, 2)`, or None.
    """

    view: LongAxisView
    frame_positions: np.ndarray
    apex_points: np.ndarray
    tricuspid_points: np.ndarray | None

    def resample_frames(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, which have the view's frames along axis 0, on the main study's frames."""
        return interpolate_frames(values, self.frame_positions)

    def to_world(self, points: np.ndarray) -> np.ndarray:
        """Return `points`, `(view frames, ..., 2)`, in LPS millimetres on the main study's frames."""
        return self.view.motion.grid.to_world(np.insert(self.resample_frames(points), 0, 0, axis=-1))

    def compute_long_axes(self) -> np.ndarray:
        """Return the vector from the centre of the mitral annulus to the apex, `(main frames, 3)`."""
        return self.to_world(self.apex_points) - self.to_world(self.view.annulus_points).mean(1)

    def compute_excursion(self, points: np.ndarray, ed_frame: int) -> np.ndarray:
        """Return the mean displacement of `points` along the end-diastolic long axis, `(main frames,)`."""
        axis = self.compute_long_axes()[ed_frame]
        depths = self.to_world(points).mean(1) @ axis / np.linalg.norm(axis)
        return depths - depths[ed_frame]


def measure_view(
    name: ViewName,
    study: Study,
    motion: Motion,
    masks: PropagatedMasks,
    landmarks: Landmarks,
    *,
    frame_positions: np.ndarray,
    shift_mm: float,
) -> MeasuredView:
    """Track `landmarks`, which are on `motion.grid`, and measure its strain."""
    wall_ends = landmarks.wall_ends
    cavity = masks.get_mask("lv")[motion.reference_frame, 0] > 0.5
    strain = measure_strain(_remove_valve_rim(masks, wall_ends, cavity), motion, study)
    if strain is not None and not (name == "four_chamber" and strain.segments):
        strain = replace(strain, segments=measure_segments(name, strain, wall_ends))
    view = LongAxisView(
        name=name,
        study=study,
        motion=motion,
        masks=masks,
        strain=strain,
        annulus_points=track_pixels(landmarks.mitral_annulus, motion),
        shift_mm=shift_mm,
    )
    spacing = np.array(masks.spacing[1:])
    apex = find_apex(cavity, wall_ends, spacing)
    tricuspid_points = None
    if (
        landmarks.tricuspid_annulus is not None
        and masks.phases
        and motion.frame_count >= MIN_WHOLE_BEAT_FRAMES
    ):
        offset = [bounds.start for bounds in motion.crop]  # the right ventricle may lie outside the crop
        frames = motion.reference_frame, *masks.phases
        length_pixels = np.linalg.norm((apex - wall_ends.mean(0)) * spacing) / spacing
        tracks = [
            track_patch(
                study.frames[:, 0], point + offset, frames, length_pixels, view.annulus_points.mean(1)
            )
            for point in landmarks.tricuspid_annulus
        ]
        tricuspid_points = np.stack(tracks, 1) - offset
    return MeasuredView(
        view=view,
        frame_positions=frame_positions,
        apex_points=track_pixels(apex[None], motion)[:, 0],
        tricuspid_points=tricuspid_points,
    )


def track_pixels(pixels: np.ndarray, motion: Motion) -> np.ndarray:
    """Return the positions in every frame, `(frames, N, 2)`, of `pixels` of a view's reference frame."""
    return motion.track_points(np.insert(pixels, 0, 0, axis=1))[..., 1:]


def combine_views(views: Sequence[MeasuredView], ed_frame: int, notes: Sequence[str]) -> LongAxisMeasures:
    """Return the means over `views`, relative to the main study's end diastole, `ed_frame`."""
    mitral_excursions = [x.compute_excursion(x.view.annulus_points, ed_frame) for x in views]
    tricuspid_excursions = [
        x.compute_excursion(x.tricuspid_points[:, 1:], ed_frame)
        for x in views
        if x.tricuspid_points is not None
    ]
    return LongAxisMeasures(
        views=tuple(x.view for x in views),
        strain=_combine_strains(views, ed_frame),
        mitral_excursion_mm=np.mean(mitral_excursions, 0) if views else None,
        tricuspid_excursion_mm=next(iter(tricuspid_excursions), None),
        biplane_volumes_ml=_compute_biplane_volumes(views),
        notes=tuple(notes),
    )


def _remove_valve_rim(masks: PropagatedMasks, wall_ends: np.ndarray, cavity: np.ndarray) -> PropagatedMasks:
    """Return `masks` without myocardium across the valves, whose length is no part of the strain."""
    if "myocardium" not in masks.structures:
        return masks
    pixels = np.moveaxis(np.indices(cavity.shape), 0, -1)
    along, basal = compute_chord_coordinates(pixels, wall_ends, np.argwhere(cavity).mean(0))
    is_rim = (along > 0) & (along < 1) & (basal > -RIM_DEPTH)
    value = masks.structures["myocardium"]
    return replace(
        masks, in_plane_masks=masks.in_plane_masks | {value: masks.in_plane_masks[value] * ~is_rim}
    )


def _combine_strains(views: Sequence[MeasuredView], ed_frame: int) -> Strain | None:
    strains = [(x, x.view.strain) for x in views if x.view.strain is not None]
    if not strains:
        return None

    def average_curves(curves_by_view: list[tuple[MeasuredView, Curves]]) -> Curves:
        stretches: dict[str, list[np.ndarray]] = {}
        for view, curves in curves_by_view:
            for component, curve in curves.items():
                stretches.setdefault(component, []).append(100 + view.resample_frames(curve))
        return {
            component: 100 * np.mean([stretch / stretch[ed_frame] - 1 for stretch in view_stretches], 0)
            for component, view_stretches in stretches.items()
        }

    segments = {
        number: average_curves(
            [(x, strain.segments[number]) for x, strain in strains if number in strain.segments]
        )
        for number in sorted({number for _, strain in strains for number in strain.segments})
    }
    return Strain(average_curves([(x, strain.curves) for x, strain in strains]), segments)


def _compute_biplane_volumes(views: Sequence[MeasuredView]) -> np.ndarray | None:
    """Return 8 A₁ A₂ / 3π L in mL, with the shorter of the two lengths.

    The pair is the two- and the four-chamber view, or else the one nearest to a right angle.
    """

    def compute_cosine(pair: Sequence[MeasuredView]) -> float:
        first, second = (compute_normal(x.view.study.grid) for x in pair)
        return abs(first @ second)

    max_cosine = math.cos(math.radians(MIN_BIPLANE_DEGREES))
    pairs = [pair for pair in combinations(views, 2) if compute_cosine(pair) <= max_cosine]
    if not pairs:
        return None
    pair = min(pairs, key=lambda x: (any(y.view.name == "three_chamber" for y in x), compute_cosine(x)))
    first_areas, second_areas = (
        x.resample_frames(x.view.masks.get_mask("lv").sum((1, 2, 3), dtype=float))
        * math.prod(x.view.masks.spacing[1:])
        for x in pair
    )
    lengths = np.min([np.linalg.norm(x.compute_long_axes(), axis=1) for x in pair], 0)
    return 8 * first_areas * second_areas / (3 * math.pi * lengths) / 1000
