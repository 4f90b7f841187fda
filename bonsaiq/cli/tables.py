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
    for heading in columns:
        grid.add_column(heading.replace("_", " "), overflow="fold")
    for row in rows:
        grid.add_row(*(str(cell(row)) for cell in columns.values()))
    console.print(grid if rows else when_empty)
    console.print()
