"""Reads and writes CSV tables, in the dialects that spreadsheets save."""

import csv
import difflib
import logging
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from mmreg.core.errors import InputError

DELIMITERS = "\t;,"  # in order of preference, if several split the header equally well
DELIMITER_LINE_PATTERN = re.compile(r'"?sep=([^\w"\r\n])', re.IGNORECASE)  # Excel's first line
MAX_HEADER_LINE = 200  # the last line that is searched for the header
MIN_NAME_SIMILARITY = 0.8  # difflib's ratio between a column's name and a misspelling of it
GENERIC_NAME_SUFFIXES = "file", "path", "name", "id", "uid", "index", "idx", "number", "num", "no", "nr"
NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
PATH_PATTERN = re.compile(r"[/\\].*[a-z]|[a-z].*[/\\]|\.[a-z]+$", re.IGNORECASE)  # a date has no letter
FORMULA_PREFIXES = "=", "+", "-", "@"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    """The cells of a CSV file, without surrounding whitespace.

    Attributes:
        header: The column names, in lower case.
        rows: The non-empty rows after the header, by line number. Each has one cell for each column.
    """

    header: list[str]
    rows: dict[int, list[str]]

    def get_number(self, line_number: int, column_index: int) -> float:
        """Return a cell as a finite number, or raise an `InputError` that names its line and column."""
        cell = self.rows[line_number][column_index]
        value = parse_number(cell)
        if value is None:
            raise InputError(f"line {line_number}: {self.header[column_index]} is {cell!r}, not a number")
        return value


def parse_number(text: str) -> float | None:
    """Return `text` as a finite number, with a decimal point or comma, or None if it is not one."""
    text = text.replace("\N{MINUS SIGN}", "-")
    if not NUMBER_PATTERN.fullmatch(text):
        return None
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else None


def read_table(
    path: str | os.PathLike,
    is_known_column: Callable[[str], object],
    validation_errors: list[str] | None = None,
) -> Table:
    """Read a CSV file. Lines above the header are skipped, and short rows are padded with empty cells.

    Args:
        path: A UTF-8 file, delimited by tabs, semicolons or commas, or as a first line `sep=` states.
        is_known_column: Whether a name, in lower case, is that of a column which the caller reads.
        validation_errors: If not None, a row that is longer than the header appends a message to this list
            and is truncated, instead of raising.

    Raises:
        InputError: The file is empty, not UTF-8 or malformed, a row is longer than the header, or the header
            is below a row of data.
    """
    lines = read_lines(path)
    header_index, delimiter = _find_header(lines, is_known_column)
    rows = parse_rows(lines, delimiter, header_index)
    if not rows:
        raise InputError("it is empty")
    header = [name.lower() for name in rows.pop(min(rows))]
    if header_index and _resembles_rows(lines[header_index - 1], delimiter, rows.values()):
        raise InputError(
            f"line {header_index} looks like data, but is above the header; move it down, or put an empty "
            "line under it if it is a title"
        )
    while not header[-1]:
        header.pop()
    column_count = len(header)
    for line_number, cells in rows.items():
        if any(cells[column_count:]):
            message = f"line {line_number} has more cells than the header, {header}"
            if validation_errors is None:
                raise InputError(message)
            validation_errors.append(message)
    padding = [""] * column_count
    return Table(header, {number: (cells + padding)[:column_count] for number, cells in rows.items()})


def write_table(path: str | os.PathLike, rows: Iterable[Sequence[str]]) -> None:
    """Write comma-separated UTF-8. Text that a spreadsheet would run as a formula gets an apostrophe."""
    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        csv.writer(stream, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)


def find_similar_columns(header: list[str], column: str) -> Iterator[str]:
    """Yield the names in `header` that may be meant as `column`: `frames` or `frame_index` for `frame`."""
    letters = re.sub(r"[\W_]", "", column)
    for name in header:
        name_letters = re.sub(r"[\W_]", "", name)
        if name != column and (
            name_letters in [letters + suffix for suffix in GENERIC_NAME_SUFFIXES]
            or sorted(name_letters) == sorted(letters)
            or difflib.get_close_matches(name, [column], cutoff=MIN_NAME_SIMILARITY)
        ):
            yield name


def describe_similar_column(name: str, column: str) -> str:
    """Return the error message for a `name` that `find_similar_columns` found for `column`."""
    return f"the column {name!r} looks like {column}; rename it to {column} or a distinct name"


def read_lines(path: str | os.PathLike) -> list[str]:
    """Return the lines of a UTF-8 file, with their line terminators."""
    try:
        with open(path, encoding="utf-8-sig", newline="") as stream:
            return stream.readlines()
    except UnicodeDecodeError as error:
        raise InputError("it is not UTF-8 text; save it as CSV UTF-8") from error


def _find_header(lines: list[str], is_known_column: Callable[[str], object]) -> tuple[int, str]:
    """Return the index of the first line that has the most known column names, and its delimiter."""
    delimiter_match = DELIMITER_LINE_PATTERN.match(lines[0]) if lines else None
    delimiters = delimiter_match[1] if delimiter_match else DELIMITERS
    scores = {}
    for index in range(1 if delimiter_match else 0, min(len(lines), MAX_HEADER_LINE)):
        for delimiter in delimiters:
            names = [cell.strip().lower() for cell in _split_line(lines[index], delimiter)]
            if any(names):
                known_count = len(set(filter(is_known_column, names)))
                scores[index, delimiter] = known_count, -index, len(names)
    header_index, delimiter = max(scores, key=scores.__getitem__, default=(len(lines), ","))
    logger.debug("the header is on line %d, with the delimiter %r", header_index + 1, delimiter)
    return header_index, delimiter


def parse_rows(lines: list[str], delimiter: str, start_index: int = 0) -> dict[int, list[str]]:
    """Return the stripped cells of each non-empty row from `lines[start_index]` on, by line number."""
    reader = csv.reader(lines[start_index:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = {}
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                rows[start_index + reader.line_num] = cells
    except csv.Error as error:
        raise InputError(f"line {start_index + reader.line_num}: {error}") from error
    return rows


def _split_line(line: str, delimiter: str) -> list[str]:
    """Return the cells of one line, which may be a title with unbalanced quotes."""
    line = line[: csv.field_size_limit()]
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _resembles_rows(line: str, delimiter: str, rows: Collection[list[str]]) -> bool:
    """Return whether `line` is data like `rows`, as after a sort that moved the header, and not a title."""
    cell_types = [_classify_cell(cell.strip()) for cell in _split_line(line, delimiter)]
    row_types = [list(map(_classify_cell, cells)) for cells in rows]
    is_sentence = f"{delimiter} " in line  # spreadsheets write no space after a delimiter
    if is_sentence or sum(map(bool, cell_types)) < 2:
        return False
    has_path_column = any(("path", "path") in zip(cell_types, types, strict=False) for types in row_types)
    return has_path_column or cell_types in row_types


def _classify_cell(cell: str) -> str:
    """Return "number", "path" or "text", or an empty string for an empty cell."""
    if parse_number(cell) is not None:
        return "number"
    return "path" if PATH_PATTERN.search(cell) else cell and "text"


def _escape_formula(cell: str) -> str:
    is_formula = cell.startswith(FORMULA_PREFIXES) and not NUMBER_PATTERN.fullmatch(cell)
    return "'" + cell if is_formula else cell
