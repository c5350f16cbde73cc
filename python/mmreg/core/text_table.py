"""Tables as plain text."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

MAX_WIDTH = 10_000  # characters; large enough that no row is wrapped


def format_table(rows: Iterable[Iterable[str]], alignments: str) -> list[str]:
    """Align cells in columns that are two spaces apart.

    Args:
        rows: The cells of each row. A header is an ordinary row.
        alignments: For each column, "<" to align it left or ">" to align it right.

    Returns:
        One line for each row, without trailing whitespace.
    """
    columns = (Column(justify="left" if alignment == "<" else "right") for alignment in alignments)
    table = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))  # so that brackets in a cell are not markup
    lines = Console(width=MAX_WIDTH).render_lines(table, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]
