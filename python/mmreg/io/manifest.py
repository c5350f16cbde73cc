"""Reads a manifest, the CSV table of a cohort's cases, and defines the types of case."""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mmreg.core.errors import InputError, prefix_read_errors
from mmreg.io.layouts import CINE_LAYOUT, PAIR_LAYOUT, SERIES_LAYOUT, Layout
from mmreg.io.tables import describe_similar_column, find_similar_columns, read_table

SUMMARY_FILE = "summary.csv"
FRAME_COLUMNS = "frame", "reference_frame"
STACK_COLUMNS = "series", "dicom_series", "long_axis"
NO_LABELS = "none"  # the value of a cine's `labels` that only tracks
VIEW_KEYWORDS = "auto", "none"
VIEW_SEPARATOR = ";"  # between the long-axis views in one cell
VIEW_FILE_PREFIX = "long_axis_"  # of the keys of their files in `Case.files`
GUIDE_COLUMNS = "fixed_labels", "moving_labels", "incompressible"
HEADER_RULE = "the header must name the columns id,fixed,moving or id,study, or id,series to correct motion"
MAX_ID_BYTES = 255  # The limit on a file name, since an id names a directory.
INTEGER_PATTERN = re.compile(r"(\d{1,9})([.,]0*)?")  # pandas writes 3 as 3.0 if its column has an empty cell.
SERIES_NAME_PATTERN = re.compile(r"\d+([-,]\d+)*(\.\d+)?")


@dataclass(frozen=True)
class CaseType:
    """What a manifest's rows describe.

    Attributes:
        name: "pair", "cine" or "series". It is part of each case's configuration hash.
        required_columns: The columns besides `id` in which every row needs a value.
        optional_columns: The columns that may be absent or have empty cells.
        option_names: The options of `mmreg batch` that apply to this type alone, apart from settings.
        layout: The files of a case's result directory.
    """

    name: str
    required_columns: tuple[str, ...]
    optional_columns: tuple[str, ...]
    option_names: tuple[str, ...]
    layout: Layout

    @property
    def columns(self) -> tuple[str, ...]:
        """The required and the optional columns, without `id`."""
        return self.required_columns + self.optional_columns

    @property
    def option_columns(self) -> tuple[str, ...]:
        """The columns that hold a frame index or the name of a DICOM stack. The others hold paths."""
        return tuple(name for name in self.optional_columns if name in FRAME_COLUMNS + STACK_COLUMNS)


PAIR = CaseType(
    name="pair",
    required_columns=("fixed", "moving"),
    optional_columns=("labels", "mask", "initial_transform", *GUIDE_COLUMNS),
    option_names=("spacing", "initial_transform", *GUIDE_COLUMNS, "channel_axis"),
    layout=PAIR_LAYOUT,
)
CINE = CaseType(
    name="cine",
    required_columns=("study",),
    optional_columns=("labels", "frame", "series", "long_axis"),
    option_names=(
        "spacing",
        "frame",
        "labels",
        "segmentation_weights",
        "structures",
        "view",
        "long_axis",
        "whole_image",
    ),
    layout=CINE_LAYOUT,
)
SERIES = CaseType(
    name="series",
    required_columns=("series",),
    optional_columns=("reference_frame", "dicom_series"),
    option_names=("spacing", "reference_frame", "interpolation"),
    layout=SERIES_LAYOUT,
)
CASE_TYPES = PAIR, CINE, SERIES  # A manifest has the first type whose first column is in its header.
KNOWN_COLUMNS = {"id", *PAIR.columns, *CINE.columns, *SERIES.columns}


@dataclass(frozen=True, slots=True)
class Case:
    """One row of a manifest, without its empty cells.

    Attributes:
        id: The name of the case's result directory.
        files: Absolute paths, by column.
        options: The values of `CaseType.option_columns`, by column.
    """

    id: str
    files: dict[str, str]
    options: dict[str, int | str] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    """The cases of a cohort, all of one type, in the order of their rows."""

    case_type: CaseType
    cases: list[Case]


def read_manifest(path: str | os.PathLike) -> Manifest:
    """Read and validate a manifest, without opening the files that it lists.

    Args:
        path: The CSV file. Relative paths in it start from its directory.

    Raises:
        InputError: The manifest is invalid. The exception has a note for each validation error.
        OSError: `path` cannot be opened.
    """
    table_errors: list[str] = []
    with prefix_read_errors(path):
        table = read_table(path, KNOWN_COLUMNS.__contains__, table_errors)
        if not {"id", *PAIR.required_columns, *CINE.required_columns, *SERIES.required_columns} & set(
            table.header
        ):
            raise InputError(f"{HEADER_RULE}, not {','.join(table.header)[:80]!r}")
    case_type = next((x for x in CASE_TYPES if x.required_columns[0] in table.header), PAIR)
    rows = {line: dict(zip(table.header, cells, strict=True)) for line, cells in table.rows.items()}

    validation_errors = [
        *_find_header_errors(table.header, case_type),
        *table_errors,
        *_find_row_errors(rows, case_type),
    ]
    if validation_errors:
        noun = "error" if len(validation_errors) == 1 else "errors"
        error = InputError(f"{path} has {len(validation_errors)} {noun}")
        for message in validation_errors:
            error.add_note(message)
        raise error
    base_directory = Path(path).absolute().parent
    return Manifest(case_type, [_parse_case(row, case_type, base_directory) for row in rows.values()])


def is_view_path(text: str) -> bool:
    """Return whether a value of `long_axis` is a path, and neither a keyword nor a stack such as "14.2"."""
    return text not in VIEW_KEYWORDS and SERIES_NAME_PATTERN.fullmatch(text) is None


def list_case_views(case: Case, cell: str | int | None) -> list[str]:
    """Return the `long_axis` argument of `track`, from the case's files and its option `cell`."""
    paths = [path for name, path in case.files.items() if name.startswith(VIEW_FILE_PREFIX)]
    return ["auto"] if cell is None else [*filter(None, str(cell).split(VIEW_SEPARATOR)), *paths]


def _parse_case(row: dict[str, str], case_type: CaseType, base_directory: Path) -> Case:
    cells = {column: row[column] for column in case_type.columns if row.get(column)}
    options = {
        name: _parse_option(name, cells.pop(name)) for name in case_type.option_columns if name in cells
    }
    if case_type is CINE and cells.get("labels") == NO_LABELS:
        options["labels"] = cells.pop("labels")
    if "long_axis" in options:
        views = [text.strip() for text in str(options["long_axis"]).split(VIEW_SEPARATOR) if text.strip()]
        options["long_axis"] = VIEW_SEPARATOR.join(text for text in views if not is_view_path(text))
        cells |= {
            f"{VIEW_FILE_PREFIX}{index}": path for index, path in enumerate(filter(is_view_path, views))
        }
    return Case(row["id"], {column: str(base_directory / cell) for column, cell in cells.items()}, options)


def _parse_option(column: str, cell: str) -> int | str:
    if column in FRAME_COLUMNS and (match := INTEGER_PATTERN.fullmatch(cell)):
        return int(match[1])
    return cell.removesuffix(".0")  # from pandas too; no stack's name ends so


def _find_header_errors(header: list[str], case_type: CaseType) -> Iterator[str]:
    for column in "id", *case_type.columns:
        if header.count(column) > 1:
            yield f"the column {column} appears more than once"
        elif column in header:
            continue
        elif column not in case_type.optional_columns:
            yield f"the column {column} is missing; {HEADER_RULE}"
        else:  # Unknown columns are ignored, so a misspelt one would go unnoticed.
            similar_names = set(find_similar_columns(header, column))
            for name in header:
                if name in similar_names or (
                    column not in case_type.option_columns and name.startswith(column)
                ):
                    yield describe_similar_column(name, column)
    if case_type is CINE:
        yield from (
            f"a study takes no column {name}"
            for name in ("moving", "mask", "initial_transform", *GUIDE_COLUMNS)
            if name in header
        )
    if case_type is SERIES:
        for name in PAIR.columns + CINE.columns:
            if name in header and name not in SERIES.columns:
                yield f"a series takes no column {name}; {HEADER_RULE}"


def _find_row_errors(rows: dict[int, dict[str, str]], case_type: CaseType) -> Iterator[str]:
    """Yield the errors of `rows`, which are keyed by line number."""
    if not rows:
        yield "it has no row under its header"
    first_line_by_id: dict[str, int] = {}
    for line, row in rows.items():
        errors = [f"{name} is empty" for name in ("id", *case_type.required_columns) if row.get(name) == ""]
        if case_id := row.get("id"):
            errors += _find_id_errors(case_id)
            # Many file systems ignore letter case and Unicode normalisation in names.
            first_line = first_line_by_id.setdefault(unicodedata.normalize("NFC", case_id).casefold(), line)
            if first_line != line:
                errors.append(f"the id {case_id!r} is also that of line {first_line}")
        for name in FRAME_COLUMNS:
            if name in case_type.columns and row.get(name) and not INTEGER_PATTERN.fullmatch(row[name]):
                errors.append(f"{name} is {row[name]!r}, not a frame index from 0")
        yield from (f"line {line}: {error}" for error in errors)


def _find_id_errors(case_id: str) -> Iterator[str]:
    if re.search(r"[/\\]", case_id) or not case_id.isprintable():
        yield f"the id {case_id!r} names a directory, so it must be printable and contain no slash"
    elif case_id.startswith(".") or case_id.casefold() == SUMMARY_FILE:
        yield f"the id {case_id!r} names a directory, so it cannot start with a dot or be {SUMMARY_FILE}"
    elif len(case_id.encode()) > MAX_ID_BYTES:
        yield f"the id is longer than {MAX_ID_BYTES} bytes"
