"""Writes summary.csv, which has a row for each case."""

import csv
import re
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from mmreg.cohort.job import Outcome
from mmreg.cohort.output_directory import read_metadata
from mmreg.cohort.tasks import map_in_threads
from mmreg.core.errors import InputError
from mmreg.io.atomic import check_output_file, write_file_atomically
from mmreg.io.ownership import check_replaceable, has_content, make_modified_error
from mmreg.io.tables import parse_number, write_table

STATUS_COLUMNS = "id", "status", "error"
LAST_COLUMN = "warnings"
# It matches after a spreadsheet has saved the file.
HEADER_PATTERN = re.compile(rb'\W*id"?(?P<delimiter>[,;\t])\W*status\W+error')


def check_summary_replaceable(path: Path) -> None:
    """Raise an error if `path` is not writable, or has content that `write_summary` did not write.

    Its cells are compared with the records of the cases, so a spreadsheet may have sorted or saved it.
    """
    check_output_file(path, overwrite=True)
    if not has_content(path):
        return
    with open(path, "rb") as stream:
        header_match = HEADER_PATTERN.match(stream.read(100))
    if not header_match:
        raise InputError(f"{path} was not written by mmreg batch; move it, or choose another --out")
    try:
        with open(path, encoding="utf-8-sig", newline="") as stream:
            header, *cell_lists = filter(
                any, csv.reader(stream, delimiter=header_match["delimiter"].decode())
            )
        rows = [dict(zip(header, cells, strict=True)) for cells in cell_lists]
    except (ValueError, csv.Error) as error:
        raise make_modified_error(path) from error
    has_own_columns = tuple(header[:3]) == STATUS_COLUMNS and header[-1] in (STATUS_COLUMNS[-1], LAST_COLUMN)
    if not has_own_columns or not all(map_in_threads(partial(_is_row_unmodified, path.parent), rows)):
        raise make_modified_error(path)


def write_summary(path: Path, outcomes: list[Outcome]) -> None:
    """Write `path` atomically. Every measure that some case has gets a column.

    Raises:
        FileExistsError: `path` exists. The run has moved its earlier summary, so the user saved this file.
    """
    check_replaceable(path.parent, {}, [path.name])
    # The cases with the most measures give the order, so it does not depend on which cases are older.
    name_lists = sorted(dict.fromkeys(tuple(outcome.measures) for outcome in outcomes), key=len, reverse=True)
    measure_names = sorted(dict.fromkeys(chain(*name_lists)), key=lambda name: name == LAST_COLUMN)
    rows = (_format_row(outcome, measure_names) for outcome in outcomes)
    with write_file_atomically(path, overwrite=True) as staged_path:
        write_table(staged_path, chain([[*STATUS_COLUMNS, *measure_names]], rows))


def _is_row_unmodified(output_directory: Path, row: dict[str, str]) -> bool:
    cells = {name: cell for name, cell in row.items() if name not in STATUS_COLUMNS}
    if row["status"] == "failed":
        return bool(row["error"]) and not any(cells.values())
    if row["status"] != "ok" or row["error"]:
        return False
    metadata = read_metadata(output_directory / row["id"])
    if not metadata:  # The user deleted the case, to recompute it.
        return True
    return all(_is_same_cell(cell, metadata.get("measures", {}).get(name)) for name, cell in cells.items())


def _is_same_cell(cell: str, value: Any) -> bool:
    expected_cell = _format_cell(value).encode(errors="backslashreplace").decode()
    if expected_cell in (cell, cell.removeprefix("'")):
        return True
    number = parse_number(cell)
    return number is not None and number == parse_number(expected_cell)


def _format_row(outcome: Outcome, measure_names: list[str]) -> list[str]:
    status = "failed" if outcome.error else "ok"
    cells = (_format_cell(outcome.measures.get(name)) for name in measure_names)
    return [outcome.case_id, status, outcome.error, *cells]


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)
