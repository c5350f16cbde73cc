"""`MotionCorrection`, the result of `correct_motion`, as computed or as read from its directory."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmreg.core.grid import Grid
from mmreg.core.slices import find_stack_axis
from mmreg.io import result_store
from mmreg.io.frame_stream import SeriesHeader
from mmreg.io.layouts import PROFILE_FIGURE, SERIES_LAYOUT
from mmreg.io.readers import stream_series
from mmreg.registration.deformation import Interpolation
from mmreg.registration.result import Result
from mmreg.series.stored_results import StoredResults, write_fields

CORRECTED_FILE = "corrected.nii"


class MotionCorrection(ABC):
    """The result of `correct_motion`, or of `load` on its directory.

    A loaded result reads each file on first use, and raises an `InputError` if it was not stored.

    Attributes:
        results: A `Result` for each frame, which is its moving image. The fixed image is the frame's
            synthetic reference. Each access reads a result again from a file, unless the series is small.
        grid: The grid of every frame.
        reference_frame: The index of the frame whose position the output has, or None for the mean position.
        frame_attributes: For DICOM, those of "inversion_times_ms", "acquisition_times_ms", "trigger_times_ms"
            and "instance_numbers" that differ between frames, each as `[frame][slice]`.
        notes: The warnings from reading the series.
    """

    def __init__(self, header: SeriesHeader, results: Sequence[Result], summary: dict[str, Any]) -> None:
        self.results = results
        self.grid = header.grid
        self.reference_frame: int | None = summary["reference_frame"]
        self.frame_attributes = header.frame_attributes
        self.notes = header.notes
        self._header = header
        self._summary = summary

    def __repr__(self) -> str:
        return (
            f"MotionCorrection(frame_count={len(self.results)}, shape={self.grid.shape}, "
            f"reference_frame={self.reference_frame}, flags={self._summary['flags']!r})"
        )

    @cached_property
    def corrected(self) -> np.ndarray:
        """The corrected series, `(frames, *grid.shape)` in float32. `save` does not need it in memory."""
        corrected = np.empty((len(self.results), *self.grid.shape), np.float32)
        for index, frame in enumerate(self._generate_frames()):
            corrected[index] = frame.reshape(self.grid.shape)
        return corrected

    def summary(self) -> dict[str, Any]:
        """Return a flat description of the correction.

        - `frames`, `slices`, `reference_frame`, `seconds`: the size and duration of the run.
        - `displacement_mean_mm`, `displacement_max_mm`: of all voxels of all frames.
        - `similarity_before`, `similarity_after`: the means over `results`.
        - `flags`: "poor_match" if a frame matches its reference poorly, and otherwise empty.

        Returns:
            The same keys for every series.
        """
        return dict(self._summary)

    def save(
        self,
        path: str | os.PathLike,
        *,
        outputs: Iterable[str] | None = None,
        compress: bool = True,
        overwrite: bool = False,
    ) -> None:
        """Write the result to a directory, atomically. `correction.json` is always written.

        Args:
            path: The output directory. It is created if it does not exist.
            outputs: Any of "corrected", "fields" and "picture". The default is all, or all that were stored.
            compress: Whether to write `.nii.gz` instead of `.nii`.
            overwrite: Whether to replace an earlier result in `path`.

        Raises:
            InputError: `outputs` has an unknown name, or one that was not stored.
            FileExistsError: `path` contains a file of a result, and `overwrite` is false.
            OSError: `path` cannot be written.
        """
        from mmreg.io.nifti import write_frames

        selected_outputs = self._list_outputs() if outputs is None else SERIES_LAYOUT.select_outputs(outputs)
        with result_store.write_result_directory(
            path, SERIES_LAYOUT, overwrite=overwrite, compress=compress
        ) as staged:
            if "corrected" in selected_outputs:
                write_frames(staged.get_path(CORRECTED_FILE), self._header, self._generate_frames())
            if "fields" in selected_outputs:
                write_fields(staged, self.results)
            if "picture" in selected_outputs:
                self._write_figure(staged.get_path(PROFILE_FIGURE))
            record = {
                "summary": self._summary,
                "series": asdict(self._header),
                "results": self._list_records(),
            }
            staged.add_record(record)

    @abstractmethod
    def _list_outputs(self) -> set[str]:
        """Return the outputs of `SERIES_LAYOUT` that are available."""

    @abstractmethod
    def _generate_frames(self) -> Iterator[np.ndarray]:
        """Yield each corrected frame."""

    @abstractmethod
    def _write_figure(self, path: Path) -> None:
        """Write the figure of profiles as PNG."""

    @abstractmethod
    def _list_records(self) -> list[dict[str, Any]]:
        """Return `Result.summary` of each frame."""


class ComputedCorrection(MotionCorrection):
    """A correction whose results hold their frames.

    Attributes:
        flagged_frames: The indices of the frames whose result has a flag.
    """

    def __init__(
        self,
        header: SeriesHeader,
        results: Sequence[Result],
        reference_frame: int | None,
        interpolation: Interpolation,
        seconds: float,
    ) -> None:
        self._interpolation = interpolation
        self._stack_axis = find_stack_axis(header.grid, results[0].settings.slices)
        measures = np.array(list(map(_measure_result, results)))
        mean_mm, _, similarity_before, similarity_after, _ = measures.mean(0).round(3).tolist()
        self.flagged_frames = tuple(np.flatnonzero(measures[:, -1]).tolist())
        summary = {
            "frames": len(results),
            "slices": 1 if len(header.grid.shape) == 2 else header.grid.shape[self._stack_axis or 0],
            "reference_frame": reference_frame,
            "displacement_mean_mm": mean_mm,
            "displacement_max_mm": round(float(measures[:, 1].max()), 3),
            "similarity_before": similarity_before,
            "similarity_after": similarity_after,
            "flags": "poor_match" if self.flagged_frames else "",
            "seconds": round(seconds, 3),
        }
        super().__init__(header, results, summary)

    def _list_outputs(self) -> set[str]:
        return set(SERIES_LAYOUT.outputs)

    def _generate_frames(self) -> Iterator[np.ndarray]:
        for result in self.results:
            assert result.pair is not None
            if result.forward.any():
                yield result.warp(result.pair.moving, interpolation=self._interpolation).numpy()
            else:  # interpolation could spread a NaN
                yield result.pair.moving.data.numpy()

    def _write_figure(self, path: Path) -> None:
        from mmreg.series.profiles import draw_profiles  # Pillow and SciPy are slow to import

        def generate_originals() -> Iterator[np.ndarray]:
            return (result.pair.moving.data.numpy() for result in self.results if result.pair is not None)

        draw_profiles(generate_originals, self._generate_frames, self.grid).save(path, compress_level=1)

    def _list_records(self) -> list[dict[str, Any]]:
        return [result.summary() for result in self.results]


class StoredCorrection(MotionCorrection):
    """A correction in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._stored = StoredResults(directory, SERIES_LAYOUT)
        with self._stored.convert_record_errors():
            header = SeriesHeader(**self._stored.record["series"])
            header = replace(
                header, grid=Grid(**self._stored.record["series"]["grid"]), notes=tuple(header.notes)
            )
            super().__init__(header, self._stored, self._stored.record["summary"])

    def _list_outputs(self) -> set[str]:
        return self._stored.list_outputs()

    def _generate_frames(self) -> Iterator[np.ndarray]:
        return stream_series(self._stored.get_path(CORRECTED_FILE)).frames

    def _write_figure(self, path: Path) -> None:
        path.write_bytes(self._stored.get_path(PROFILE_FIGURE).read_bytes())

    def _list_records(self) -> list[dict[str, Any]]:
        return self._stored.record["results"]


def _measure_result(result: Result) -> tuple[float | None, ...]:
    """Return the mean and the largest displacement, the similarity before and after, and the flag count."""
    lengths = (
        (result.forward.movedim(0, -1) * result.forward.new_tensor(result.fixed_grid.spacing))
        .square()
        .sum(-1)
        .sqrt()
    )
    return (
        float(lengths.mean()),
        float(lengths.max()),
        result.similarity_before,
        result.similarity_after,
        len(result.flags),
    )
