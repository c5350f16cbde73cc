"""`Tracking`, the interface of a tracked cine, whether it was just computed or is read from its directory."""

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

import mmkernels
from mmreg.cine.corrections import CHECKSUMS_KEY, Correction, compute_frame_checksums, keep_corrected_file
from mmreg.cine.motion import Motion
from mmreg.cine.quality import QualityCheck
from mmreg.cine.stack_geometry import StackGeometry
from mmreg.cine.strain import Strain
from mmreg.cine.study import Study, validate_frame
from mmreg.cine.tables import (
    LONG_AXIS_TABLE,
    STRAIN_TABLE,
    VOLUME_TABLE,
    write_long_axis_table,
    write_strain_table,
    write_volume_table,
)
from mmreg.core.grid import Grid
from mmreg.core.slices import MIN_AXIS_SIZE, split_field
from mmreg.core.transforms import DisplacementTransform
from mmreg.io import result_store
from mmreg.io.layouts import CINE_LAYOUT, FIELD_NAMES, SURFACE_COLLECTION
from mmreg.io.output_lock import lock_output
from mmreg.io.writers import write_cine
from mmreg.registration.deformation import Deformation

REPORT_NAME = "report.html"


class Tracking(ABC):
    """The result of `track`, or of `load` on its directory.

    A loaded result reads each file on first use, and raises an `InputError` that names an output if it was
    not stored. Its volumes and strain have 3 decimals.

    Attributes:
        grid: The grid of the study, 2D or 3D, in the study's own axis order.
        frame_count: The number of frames.
        reference_frame: The index of the frame to which all others were registered.
        checks: The quality checks that apply, each with `name`, `title`, `failed`, `text` and `value`.
        notes: The warnings from reading the study and its labels.
    """

    def __init__(
        self,
        *,
        grid: Grid,
        field_grid: Grid,
        summary: dict[str, Any],
        checks: tuple[QualityCheck, ...],
        notes: tuple[str, ...],
        correction: Correction | None = None,
    ) -> None:
        self.grid = grid
        self.frame_count: int = summary["frames"]
        self.reference_frame: int = summary["reference_frame"]
        self.checks = checks
        self.notes = notes
        self._summary = summary
        self._correction = correction
        self._field_grid = field_grid
        self._geometry = StackGeometry(grid)
        self._crop = self._geometry.find_crop(field_grid)

    def __repr__(self) -> str:
        return (
            f"Tracking(frame_count={self.frame_count}, shape={self.grid.shape}, "
            f"reference_frame={self.reference_frame}, flags={self._summary['flags']!r})"
        )

    @property
    @abstractmethod
    def study(self) -> Study:
        """The images that were tracked. `study.cine` has their data and geometry."""

    @property
    @abstractmethod
    def times(self) -> tuple[float, ...] | None:
        """The time of each frame in milliseconds, or None if it is unknown."""

    @property
    @abstractmethod
    def motion(self) -> Motion:
        """The displacements of all frames, `motion.forward` and `motion.inverse`.

        They are tensors `(frames, 3, slices, rows, columns)` in voxels of `motion.grid`, the tracked region.
        """

    @property
    @abstractmethod
    def labels(self) -> np.ndarray | None:
        """The label map `(frames, *grid)` on the study's grid, with the input's label values, or None."""

    @property
    @abstractmethod
    def volumes(self) -> dict[str, np.ndarray]:
        """The volumes `(frames,)` in mL of each of "lv", "myocardium" and "rv" that is labelled.

        They include partial voxels, so they differ slightly from a count of `labels`. A long-axis view has
        only "lv".
        """

    @property
    @abstractmethod
    def strain(self) -> Strain | None:
        """The left ventricle's strain, or None if it is not labelled or has no measurable contour.

        `strain.curves` maps names such as "radial" to `(frames,)` in percent of end diastole, and
        `strain.segments` has such a mapping for each AHA segment number. A loaded result has one curve of a
        segment for each direction. `strain.rates` has the derivatives of `strain.curves` in 1/s, and
        `strain.rotations` has "basal_rotation", "apical_rotation" and "twist" in degrees. Either is empty if
        it was not measured.
        """

    @property
    @abstractmethod
    def long_axis_curves(self) -> dict[str, np.ndarray]:
        """The curves `(frames,)` from long-axis views, as far as they were measured.

        The keys are "mitral_excursion_mm", "tricuspid_excursion_mm" and "biplane_volume_ml".
        """

    def summary(self) -> dict[str, Any]:
        """Return the measures and the results of the quality checks as a flat dictionary.

        - `label_source`: whether the labels are the "user"'s, the "model"'s, or the model's "corrected".
        - `ed_frame`, `es_frame`: the indices of end diastole and end systole.
        - `edv_ml`, `esv_ml`, `sv_ml`, `ef_percent`: the left ventricle's end-diastolic, end-systolic
          and stroke volume and ejection fraction. The right ventricle's have the prefix `rv_`.
        - `mass_g`: the myocardial mass at end diastole.
        - `radial_strain_percent` and the like: the peak of each strain curve.
        - `radial_es_strain_percent` and the like: its value at end systole.
        - `radial_systolic_rate_per_s`, `radial_early_diastolic_rate_per_s` and the like: its peak rates.
        - `basal_rotation_deg`, `apical_rotation_deg`, `twist_deg`: the peaks of the rotations.
        - `septum_source`: whether the "labels" or the "images" located the septum.
        - `long_axis_views`: the names of the views that were used, separated by spaces.
        - `mitral_excursion_mm`, `tricuspid_excursion_mm`: the peak excursion of each annulus.
        - `biplane_edv_ml` and the like: the left ventricle's volumes from two long-axis views.
        - `ef_caveat`, `rv_caveat`, `strain_caveat`: the known limits of those measures.
        - `flags`: the names of the failed checks, separated by spaces.
        - `match`, `base_match`, `repaired_frames`, `jump_mm`, `myocardial_change_percent`,
          `label_confidence`: the checks' values.
        - `frames`, `slices`, `reference_frame`, `seconds`: the size and duration of the run.

        Returns:
            The same keys for every cine. Numbers have 3 decimals, and a value that was not measured is None.
        """
        return dict(self._summary)

    def get_reference_image(self) -> np.ndarray | None:
        """Return the reference frame on `grid`, or None for a result that was stored without its cine."""
        return self.study.cine.data[self.reference_frame] if self._has_output("cine") else None

    def get_displacements(self, frame: int) -> tuple[Tensor, Tensor]:
        """Return the forward and the inverse displacement of one frame.

        Args:
            frame: Its index, from 0.

        Returns:
            Two tensors `(D, *grid.shape)` in voxels of `grid`, which are 0 outside the tracked region. The
                frame at x + forward(x) matches the reference at x, and the reference at x + inverse(x)
                matches the frame at x.

        Raises:
            InputError: There is no such frame, or the fields were not stored.
        """
        frame = validate_frame(frame, self.frame_count)
        forward, inverse = (
            torch.from_numpy(self._geometry.expand_displacement(self._get_field(name, frame), self._crop))
            for name in FIELD_NAMES
        )
        return forward, inverse

    @overload
    def warp_points(self, points: Tensor, frame: int) -> Tensor: ...
    @overload
    def warp_points(self, points: np.ndarray | list, frame: int) -> np.ndarray: ...
    def warp_points(self, points: np.ndarray | Tensor | list, frame: int) -> np.ndarray | Tensor:
        """Map points of the reference frame to the positions of the same tissue in `frame`.

        The reference is the fixed image, so this is the opposite direction to that of `Result.warp_points`.

        Args:
            points: `(N, D)` voxel coordinates of `grid`, in array order. Those outside the tracked region
                do not move.
            frame: The index of the frame to map them to.

        Returns:
            `(N, D)` voxel coordinates of `grid`: a tensor for a tensor, and otherwise a NumPy array. They are
                float64 if `points` are, and otherwise float32.

        Raises:
            InputError: `points` has another shape or does not hold real numbers, there is no such frame, or
                the fields were not stored.
        """
        forward, inverse = self.get_displacements(frame)
        transform = DisplacementTransform(forward[None], inverse[None])
        deformation = Deformation(transform=transform, fixed_grid=self.grid, moving_grid=self.grid)
        return deformation.warp_points(points, inverse=True)

    def jacobian_determinant(self, frame: int) -> Tensor:
        """Compute the local volume in `frame` divided by that in the reference frame.

        Args:
            frame: Its index, from 0.

        Returns:
            A tensor of `grid.shape`, at the voxels of the reference frame. It is 1 outside the tracked
                region. For a study that was tracked slice by slice it is a ratio of areas.

        Raises:
            InputError: There is no such frame, or the fields were not stored.
        """
        forward = torch.from_numpy(self._get_field("forward", validate_frame(frame, self.frame_count)))
        batch = forward[None] if forward.shape[1] >= MIN_AXIS_SIZE else split_field(forward, 0)
        determinants = np.ones(self.grid.shape, np.float32)
        region = self._geometry.view_as_stack(determinants)[:, *self._crop]
        region[:] = mmkernels.jacobian_determinant(batch).reshape(region.shape).numpy()
        return torch.from_numpy(determinants)

    def save(
        self,
        path: str | os.PathLike,
        *,
        outputs: Iterable[str] | None = None,
        compress: bool = True,
        overwrite: bool = False,
    ) -> None:
        """Write the result to a directory, atomically. `summary.json` is always written.

        Args:
            path: The output directory. It is created if it does not exist.
            outputs: Any of "cine", "labels", "fields", "tables", "surfaces" and "report". The default is
                all, or all that were stored. Without labels, only "cine", "fields" and "report" write files.
            compress: Whether to write `.nii.gz` instead of `.nii`.
            overwrite: Whether to replace an earlier result in `path`. If its `labels.nii.gz` was the `labels`
                of `track`, that file is kept as `corrected_labels.nii.gz`.

        Raises:
            InputError: `outputs` has an unknown name, or one that was not stored.
            FileExistsError: `path` contains a file of a result, and `overwrite` is false.
            OSError: `path` cannot be written.
        """
        selected_outputs = CINE_LAYOUT.select_outputs(outputs)
        if outputs is None:
            selected_outputs = set(filter(self._has_output, selected_outputs))
        metadata = self._get_metadata() | {"times_ms": self.times}
        if self._correction:
            metadata |= self._correction.make_metadata()
        with (
            lock_output(Path(path)),
            keep_corrected_file(Path(path), self._correction if overwrite else None),
            result_store.write_result_directory(
                path, CINE_LAYOUT, overwrite=overwrite, compress=compress
            ) as directory,
        ):
            if "cine" in selected_outputs:
                write_cine(directory.get_path("cine.nii"), self.study.cine.data, self.grid, self.times)
            if "labels" in selected_outputs and self.labels is not None:
                write_cine(directory.get_path("labels.nii"), self.labels, self.grid, self.times)
                metadata[CHECKSUMS_KEY] = compute_frame_checksums(self.labels)
            if "fields" in selected_outputs:
                for name, frame in itertools.product(FIELD_NAMES, range(self.frame_count)):
                    displacement = self._get_field(name, frame)
                    directory.add_field(format_field_name(name, frame), displacement, self._field_grid)
            if "tables" in selected_outputs:
                self._write_tables(directory)
            if "surfaces" in selected_outputs:
                self._write_surfaces(directory.get_path(SURFACE_COLLECTION))
            if "report" in selected_outputs:
                directory.get_path(REPORT_NAME).write_text(self._get_report(), encoding="utf-8")
            directory.add_record(self._summary | metadata)

    def _write_tables(self, directory: result_store.StagedDirectory) -> None:
        if self.volumes:
            write_volume_table(directory.get_path(VOLUME_TABLE), self.volumes, self.times, self._summary)
        if self.strain:
            write_strain_table(directory.get_path(STRAIN_TABLE), self.strain, self.times, self._summary)
        if self.long_axis_curves:
            write_long_axis_table(directory.get_path(LONG_AXIS_TABLE), self.long_axis_curves, self.times)

    @abstractmethod
    def _write_surfaces(self, path: Path) -> None:
        """Write the collection `path` and its meshes beside it, if a ventricle is labelled."""

    @abstractmethod
    def _has_output(self, output: str) -> bool:
        """Return whether an output of `CINE_LAYOUT` is available."""

    @abstractmethod
    def _get_field(self, name: str, frame: int) -> np.ndarray:
        """Return one frame of `motion.forward` or `motion.inverse`, without reading the others."""

    @abstractmethod
    def _get_report(self) -> str:
        """Return the HTML of the report."""

    @abstractmethod
    def _get_metadata(self) -> dict[str, Any]:
        """Return the entries of summary.json that follow the flat summary."""


def format_field_name(name: str, frame: int) -> str:
    """Return the file name, without suffix, of the "forward" or "inverse" field of `frame`."""
    return f"{name}_{frame:03d}"
