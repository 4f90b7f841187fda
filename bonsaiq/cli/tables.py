"""Tables for the terminal. Their cells are never read as markup."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table

Row = TypeVar("Row")


def print_table(rows: Sequence[Row], when_empty: str, **columns: Callable[[Row], object]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 300
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    cells = [[cell(row) for cell in columns.values()] for row in rows]
    for place, heading in enumerate(columns):
        is_count = all(type(row[place]) is int for row in cells)
        grid.add_column(heading.replace("_", " "), overflow="fold", justify="right" if is_count else "left")
    for values in cells:
        grid.add_row(*map(str, values))
    console.print(grid if rows else when_empty)
    console.print()
