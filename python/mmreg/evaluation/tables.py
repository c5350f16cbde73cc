"""An evaluation as tables for the terminal."""

from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from mmreg.evaluation.result import Evaluation
from mmreg.evaluation.scores import RELIABILITY_DICE_THRESHOLD, Scores

DIRECTION_TITLES = {"forward": "ES to ED", "inverse": "ED to ES"}
# The heading and the format specification of each column, by the key in the result of `summarize_scores`.
COLUMNS = {
    "dice": ("Dice", ".3f"),
    "dice_lv": ("LV", ".3f"),
    "dice_myocardium": ("myo", ".3f"),
    "dice_rv": ("RV", ".3f"),
    "hausdorff_px": ("HD px", ".1f"),
    "hausdorff_mm": ("HD mm", ".1f"),
    "reliability": ("R", ".0%"),
    "mse": ("MSE", ".4f"),
    "folded": ("folded", ".0%"),
}
HEADINGS = [heading for heading, _ in COLUMNS.values()]


def make_tables(evaluation: Evaluation) -> list[Table]:
    """Return a table of the patients for each direction, then a table of the totals."""
    record = evaluation.as_dict()
    patient_tables = [_make_patient_table(record["patients"], direction) for direction in DIRECTION_TITLES]
    return [*patient_tables, _make_total_table(record)]


def _make_patient_table(patients: dict[str, Any], direction: str) -> Table:
    table = _make_empty_table(f"{DIRECTION_TITLES[direction]}, by patient", ["before", *HEADINGS])
    for name, summary in patients.items():
        # A directory's name must not be interpreted as markup or as a terminal escape sequence.
        label = Text("".join(character if character.isprintable() else "?" for character in name))
        dice_before = _format_cell(summary["before"][direction], "dice")
        table.add_row(label, dice_before, *_format_cells(summary["after"][direction]))
    return table


def _make_total_table(record: dict[str, Any]) -> Table:
    total = record["total"]
    table = _make_empty_table(f"{total['pairs']} pairs in {record['dimension']}D", HEADINGS)
    for direction, title in DIRECTION_TITLES.items():
        for stage in "before", "after":
            table.add_row(f"{title}, {stage}", *_format_cells(total[stage][direction]))
    caption = (
        f"{1e3 * total['seconds']:.0f} ms a pair on {record['device']}; {total['repaired']:.0%} repaired."
    )
    if lost_count := sum(scores["lv_lost"] for scores in total["after"].values()):
        caption += f" HD excludes the {lost_count} warps whose LV is empty."
    legend = f"HD: the LV's Hausdorff distance. R: pairs with LV Dice over {RELIABILITY_DICE_THRESHOLD}."
    table.caption = f"{caption}\n{legend}"
    return table


def _make_empty_table(title: str, headings: list[str]) -> Table:
    """Return a table with a column of row labels, then a column of numbers for each of `headings`."""
    number_columns = (Column(heading, justify="right", no_wrap=True) for heading in headings)
    return Table(Column(overflow="fold"), *number_columns, title=title, box=box.SIMPLE_HEAD, padding=0)


def _format_cells(scores: Scores) -> list[str]:
    return [_format_cell(scores, name) for name in COLUMNS]


def _format_cell(scores: Scores, name: str) -> str:
    _, format_spec = COLUMNS[name]
    return "–" if scores[name] is None else format(scores[name], format_spec)
