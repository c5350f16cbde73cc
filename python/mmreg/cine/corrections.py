"""The user's corrections to the `labels.nii.gz` of an earlier result, which a new tracking starts from.

A result records a checksum of each frame of that file, so the frames that were edited can be told from those
that were only tracked.
"""

import itertools
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmreg.cine.segmentation import LabelOrigin
from mmreg.cine.study import compute_frame_distance
from mmreg.core.errors import InputError
from mmreg.core.image import Cine
from mmreg.io import ownership, result_store
from mmreg.io.layouts import CINE_LAYOUT
from mmreg.io.sources import resolve_source

LABEL_FILE_NAMES = "labels.nii.gz", "labels.nii"
CHECKSUMS_KEY = "label_checksums"  # in summary.json, as are the next two
INPUT_CHECKSUMS_KEY = "input_label_checksums"
USER_FRAMES_KEY = "user_frames"
MAX_EDITED_FRACTION = 0.5  # of the frames of a file with another name, for it to be a copy of the labels
KEPT_FILE_PREFIX = "corrected_"
MODEL_SOURCES = "model", "corrected"


@dataclass(frozen=True)
class Correction:
    """A result's label file or a copy beside it, as it was when it was read.

    Attributes:
        digest: That of the file.
        checksums: That of each frame, or none if `labeled_frames` was overridden.
        source: The origin of the file's labels, including any edits.
        edited_frames: The frames that differ from what the result wrote or read.
        user_frames: Those, and the frames that the user labelled or edited earlier.
        labeled_frames: The frames to track from, or none to use every frame that has labels.
    """

    digest: str
    checksums: list[int]
    source: LabelOrigin
    edited_frames: tuple[int, ...] = ()
    user_frames: tuple[int, ...] = ()
    labeled_frames: tuple[int, ...] = ()

    def make_metadata(self) -> dict[str, Any]:
        """Return the entries of summary.json from which this file is recognised if it is passed again."""
        return {INPUT_CHECKSUMS_KEY: self.checksums, USER_FRAMES_KEY: list(self.user_frames)}


def compute_frame_checksums(labels: np.ndarray) -> list[int]:
    """Return a checksum of each frame, which does not depend on the data type that an editor saves."""
    return [zlib.crc32(np.rint(np.nan_to_num(frame)).astype("<i8", order="C")) for frame in labels]


def find_result_labels(labels: object, directory: Path | None = None) -> Path | None:
    """Return `labels` if it is the path of a result's label file, in `directory` if that is given."""
    if not isinstance(labels, str | os.PathLike):
        return None
    path = Path(labels)
    if path.name not in LABEL_FILE_NAMES or not path.is_file():
        return None
    if directory is not None and path.parent.resolve() != directory.resolve():
        return None
    return path if path.name in result_store.list_recorded_files(path.parent, CINE_LAYOUT) else None


def read_correction(labels: object) -> Correction | None:
    """Compare the `labels` argument of `track` with the record of the result in its directory, if any."""
    if not isinstance(labels, str | os.PathLike) or not (path := Path(labels)).is_file():
        return None
    if not result_store.list_recorded_files(path.parent, CINE_LAYOUT):
        return None
    cine = resolve_source(path, "labels", labels=True)
    if not isinstance(cine, Cine):
        return None
    record = result_store.read_record(path.parent, CINE_LAYOUT)
    checksums = compute_frame_checksums(cine.data)
    edited_frames = _find_edited_frames(checksums, record)
    is_copy = edited_frames is not None and len(edited_frames) <= MAX_EDITED_FRACTION * len(checksums)
    if not is_copy and not find_result_labels(path):
        return None
    source: LabelOrigin = record["label_source"] if record.get("label_source") in MODEL_SOURCES else "user"
    if edited_frames and source == "model":
        source = "corrected"
    correction = Correction(ownership.compute_file_digest(path), checksums, source)
    if edited_frames is None or not all(np.rint(frame).any() for frame in cine.data):
        return correction  # emptying the other frames also selects the labelled ones
    if source == "user" and not edited_frames and not record.get(INPUT_CHECKSUMS_KEY):
        return correction
    try:
        return _select_frames(correction, record, edited_frames)
    except (KeyError, TypeError) as error:
        raise InputError(f"the summary.json beside the labels is damaged ({error!r})") from error


@contextmanager
def keep_corrected_file(directory: Path, correction: Correction | None) -> Iterator[None]:
    """Rename the file of `correction` if it is in `directory`, so that a result can be written there.

    The file gets its name back if the block fails.
    """
    paths = (find_result_labels(directory / name) for name in LABEL_FILE_NAMES)
    path = next(filter(None, paths), None) if correction else None
    if not correction or not path or ownership.compute_file_digest(path) != correction.digest:
        yield
        return
    kept_path = choose_kept_path(path)
    path.rename(kept_path)
    try:
        yield
    except BaseException:
        if not os.path.lexists(path):
            kept_path.rename(path)
        raise


def choose_kept_path(path: Path) -> Path:
    """Return the first unused name among corrected_labels.nii.gz, corrected_labels_2.nii.gz and so on."""
    stem, _, suffix = path.name.partition(".")
    numbers = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    paths = (path.with_name(f"{KEPT_FILE_PREFIX}{stem}{number}.{suffix}") for number in numbers)
    return next(candidate for candidate in paths if not os.path.lexists(candidate))


def _find_edited_frames(checksums: list[int], record: dict[str, Any]) -> tuple[int, ...] | None:
    """Return the frames that differ from the result's labels or from its input, whichever are fewer."""
    differences = [
        tuple(np.flatnonzero(np.not_equal(checksums, recorded)).tolist())
        for recorded in map(record.get, (CHECKSUMS_KEY, INPUT_CHECKSUMS_KEY))
        if isinstance(recorded, list) and len(recorded) == len(checksums)
    ]
    return min(differences, key=len, default=None)


def _select_frames(
    correction: Correction, record: dict[str, Any], edited_frames: tuple[int, ...]
) -> Correction:
    """Keep the user's frames, and each of the model's whose phase has no edited frame.

    A frame's phase is end diastole or end systole, whichever is nearer in the cycle.
    """
    phase_frames = [frame for frame in (record["ed_frame"], record["es_frame"]) if frame is not None]

    def find_phase(frame: int) -> int | None:
        return min(
            phase_frames, key=lambda x: compute_frame_distance(frame, x, record["frames"]), default=None
        )

    earlier_frames = set(record["labelled_frames"])
    user_frames = earlier_frames if correction.source == "user" else set(record.get(USER_FRAMES_KEY, ()))
    user_frames = user_frames & earlier_frames | set(edited_frames)
    edited_phases = set(map(find_phase, edited_frames))
    model_frames = {frame for frame in earlier_frames if find_phase(frame) not in edited_phases}
    return replace(
        correction,
        edited_frames=edited_frames,
        user_frames=tuple(sorted(user_frames)),
        labeled_frames=tuple(sorted(user_frames | model_frames)),
    )
