"""Data sets of patients, in ACDC's directory layout or listed in a CSV file.

In ACDC's layout a patient is a directory `NAME`. Its `Info.cfg` numbers the frames of end diastole and end
systole in lines such as `ED: 1` and `ES: 12`. Each of those frames has an image `NAME_frameNN.nii.gz` and
labels `NAME_frameNN_gt.nii.gz`.
"""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mmreg.core.errors import InputError, prefix_read_errors
from mmreg.core.grid import compute_voxel_map
from mmreg.core.image import Image
from mmreg.core.labels import LV, STRUCTURES
from mmreg.core.slices import find_stack_axis, get_plane_axes
from mmreg.core.validators import validate_dimension
from mmreg.io.labels import attach_labels
from mmreg.io.readers import read_image
from mmreg.io.sources import convert_to_tensor
from mmreg.io.tables import describe_similar_column, find_similar_columns, read_table

INFO_FILE_NAME = "Info.cfg"
IMAGE_COLUMNS = "fixed", "moving"
LABEL_COLUMNS = "fixed_labels", "moving_labels"
PAIR_COLUMNS = {*IMAGE_COLUMNS, *LABEL_COLUMNS, "patient"}
LABELED_IMAGE_COLUMNS = "image", "labels"


@dataclass(frozen=True, eq=False)
class LabeledPair:
    """Two cardiac phases and their labels, on one 2D or 3D grid.

    Attributes:
        fixed: The fixed image.
        moving: The moving image.
        fixed_labels: The labels of `fixed`, with the values of `STRUCTURES`.
        moving_labels: The labels of `moving`.
        spacing: The voxel size in millimetres, in array order.
        patient: The patient's name in the data set.
        slice_index: The index of a 2D pair in its volume, or None for a whole volume.
    """

    fixed: np.ndarray
    moving: np.ndarray
    fixed_labels: np.ndarray
    moving_labels: np.ndarray
    spacing: tuple[float, ...]
    patient: str
    slice_index: int | None = None

    def swap_images(self) -> "LabeledPair":
        """Return the pair with fixed and moving exchanged, which the inverse field registers."""
        return replace(
            self,
            fixed=self.moving,
            moving=self.fixed,
            fixed_labels=self.moving_labels,
            moving_labels=self.fixed_labels,
        )


@dataclass(frozen=True)
class Patient:
    """The files of one patient.

    Attributes:
        name: The patient's name in the data set.
        files: The fixed image (end diastole) and the moving image (end systole), then their labels, if any.
            A row of `read_image_table` has one image.
    """

    name: str
    files: tuple[Path, ...]

    def read_pairs(self, dimension: int) -> list[LabeledPair]:
        """Read the images and their labels.

        Args:
            dimension: 3 for one pair of volumes, or 2 for a pair for each slice that has the left ventricle
                in both phases.

        Raises:
            InputError: The files are not volumes on one grid, or a label is not in `STRUCTURES`.
        """
        validate_dimension(dimension)
        fixed_path, moving_path, fixed_label_path, moving_label_path = self.files
        fixed = _read_volume(fixed_path)
        moving = _read_volume(moving_path)
        if compute_voxel_map(fixed.grid, moving.grid) is not None:
            raise InputError(f"cannot read {moving_path}: its grid is not that of {fixed_path.name}")
        pair = LabeledPair(
            fixed=fixed.data,
            moving=moving.data,
            fixed_labels=_read_structures(fixed_label_path, fixed, fixed_path.name),
            moving_labels=_read_structures(moving_label_path, moving, moving_path.name),
            spacing=fixed.grid.spacing,
            patient=self.name,
        )
        if dimension == 3:
            return [pair]
        return _extract_ventricle_slices(pair, find_stack_axis(fixed.grid, slices=True) or 0)


def find_patients(directory: str | os.PathLike, *, labels: bool = True) -> list[Patient]:
    """Return the patients in ACDC's layout, sorted by name. Their images are located but not read.

    Args:
        directory: One patient's directory, or the parent of several.
        labels: Whether to require and include the label files.

    Raises:
        InputError: `directory` has no patient, or a patient lacks a file or a frame number.
    """
    directory = Path(directory)
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    candidates = [directory] if _is_patient_directory(directory) else sorted(directory.glob("[!.]*/"))
    patients = [_locate_patient_files(path, labels) for path in candidates if _is_patient_directory(path)]
    if patients:
        return patients
    nested_info_paths = [*_list_info_files(directory, "*/*/"), *_list_info_files(directory, "*/*/*/")]
    nested_datasets = sorted({str(path.parents[1]) for path in nested_info_paths})
    hint = f"; there are some in {', '.join(nested_datasets)}" if nested_datasets else ""
    raise InputError(
        f"{directory} contains no patients: directories with {INFO_FILE_NAME} and NIfTI frames{hint}"
    )


def read_pair_table(path: str | os.PathLike, *, labels: bool) -> list[Patient]:
    """Return a `Patient` for each row of a CSV file. Their images are located but not read.

    Args:
        path: A table with the columns `fixed` and `moving`, whose paths are relative to it. The optional
            column `patient` gives several rows one name; the default name is the row's `fixed`.
        labels: Whether to require and include the columns `fixed_labels` and `moving_labels`.

    Raises:
        InputError: A column is missing, repeated or misspelt, a cell is not a file, or there is no row.
    """
    file_columns = IMAGE_COLUMNS + LABEL_COLUMNS if labels else IMAGE_COLUMNS
    return _read_patient_table(path, file_columns, PAIR_COLUMNS, "pairs")


def read_image_table(path: str | os.PathLike) -> list[Patient]:
    """Return a `Patient` for each row of a CSV file with the columns `image` and `labels`.

    The table is otherwise like that of `read_pair_table`.
    """
    return _read_patient_table(path, LABELED_IMAGE_COLUMNS, {*LABELED_IMAGE_COLUMNS, "patient"}, "images")


def _read_patient_table(
    path: str | os.PathLike, file_columns: tuple[str, ...], known_columns: set[str], row_name: str
) -> list[Patient]:
    patients = []
    with prefix_read_errors(path):
        table = read_table(path, known_columns.__contains__)
        unknown_names = [name for name in table.header if name not in known_columns]
        for column in (*file_columns, "patient"):
            if column not in table.header and (name := next(find_similar_columns(unknown_names, column), "")):
                raise InputError(describe_similar_column(name, column))
            if table.header.count(column) > 1 or (column in file_columns and column not in table.header):
                raise InputError(f"it must have one column named {column}, but its header is {table.header}")
        for line_number, cells in table.rows.items():
            row = dict(zip(table.header, cells, strict=True))
            files = {column: Path(path).parent / row[column] for column in file_columns}
            for column, file in files.items():
                if not file.is_file():
                    raise InputError(f"line {line_number}: {column} is {row[column]!r}, which is not a file")
            patients.append(Patient(row.get("patient") or row[file_columns[0]], tuple(files.values())))
        if not patients:
            raise InputError(f"it lists no {row_name}")
    return patients


def _read_volume(path: Path) -> Image:
    volume = read_image(path)
    if len(volume.grid.shape) != 3:
        raise InputError(
            f"cannot read {path}: its shape is {volume.grid.shape}, not that of a stack of slices"
        )
    return volume


def _read_structures(path: Path, image: Image, image_name: str) -> np.ndarray:
    """Return the labels at `path` on the grid of `image`."""
    attached = attach_labels(
        path,
        image.grid,
        lambda: convert_to_tensor(image.data, image_name),
        name=str(path),
        reference_name=image_name,
    )
    labels = attached.issue_warning().resample_to_grid(image.grid).numpy()
    if not np.isin(labels, [0, *STRUCTURES.values()]).all():
        raise InputError(f"cannot read {path}: its labels must be 0 or among {STRUCTURES}")
    return labels.astype(np.uint8)


def _extract_ventricle_slices(pair: LabeledPair, stack_axis: int) -> list[LabeledPair]:
    """Return the slices of a 3D pair that have the left ventricle in both phases."""
    spacing = tuple(pair.spacing[axis] for axis in get_plane_axes(stack_axis))
    volumes = pair.fixed, pair.moving, pair.fixed_labels, pair.moving_labels
    slices = zip(*(np.moveaxis(volume, stack_axis, 0) for volume in volumes), strict=True)
    return [
        LabeledPair(fixed, moving, fixed_labels, moving_labels, spacing, pair.patient, index)
        for index, (fixed, moving, fixed_labels, moving_labels) in enumerate(slices)
        if LV in fixed_labels and LV in moving_labels
    ]


def _is_patient_directory(directory: Path) -> bool:
    return bool(_list_info_files(directory)) or any(directory.glob("*_frame*.nii*"))


def _list_info_files(directory: Path, parent_pattern: str = "") -> list[Path]:
    return sorted(directory.glob(parent_pattern + INFO_FILE_NAME, case_sensitive=False))


def _locate_patient_files(directory: Path, labels: bool) -> Patient:
    frame_numbers = [_read_frame_number(directory, phase) for phase in ("ED", "ES")]
    stem_suffixes = [f"_frame{number:02d}" for number in frame_numbers]
    if labels:
        stem_suffixes += [suffix + "_gt" for suffix in stem_suffixes]
    files = tuple(_find_nifti_file(directory, suffix) for suffix in stem_suffixes)
    name = Path(os.path.abspath(directory)).name  # abspath names ".", but does not follow a symbolic link
    return Patient(name, files)


def _read_frame_number(directory: Path, phase: str) -> int:
    info_paths = _list_info_files(directory)
    if not info_paths:
        raise InputError(f"{directory} has no {INFO_FILE_NAME}, which numbers the ED and ES frames")
    text = info_paths[0].read_text(encoding="utf-8-sig", errors="replace")
    pattern = rf"""^\s*{phase}\s*[:=]\s*["']?([0-9]+)["']?\s*(?:[#;].*)?$"""
    numbers = sorted(set(map(int, re.findall(pattern, text, re.MULTILINE | re.IGNORECASE))))
    if not numbers:
        raise InputError(f"{info_paths[0]} has no line '{phase}: N' with the number of that frame")
    if len(numbers) > 1:
        raise InputError(f"{info_paths[0]} gives {phase} several frame numbers, {numbers}")
    return numbers[0]


def _find_nifti_file(directory: Path, stem_suffix: str) -> Path:
    """Return the only NIfTI file in `directory` whose stem ends in `stem_suffix`, ignoring hidden files."""
    paths = [*directory.glob(f"[!.]*{stem_suffix}.nii.gz"), *directory.glob(f"[!.]*{stem_suffix}.nii")]
    if len(paths) != 1:
        raise InputError(f"{directory} must have one file NAME{stem_suffix}.nii.gz, but has {len(paths)}")
    return paths[0]
