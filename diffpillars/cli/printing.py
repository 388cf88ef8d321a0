"""Markdown tables that a command prints row by row, as its results come."""

from collections.abc import Sequence


def table_line(cells: Sequence[str], widths: Sequence[int]) -> str:
    """A table's row, with its cells padded to `widths`."""
    padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=True)]
    return f"| {' | '.join(padded)} |"


def table_head(header: Sequence[str], widths: Sequence[int]) -> str:
    """A table's header, and the rule under it."""
    rule = ["-" * width for width in widths]
    return f"{table_line(header, widths)}\n{table_line(rule, widths)}"
