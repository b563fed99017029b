"""Printing tables."""

from collections.abc import Iterable, Sequence


def aligned(rows: Iterable[Sequence[str]], *, right: bool = False) -> str:
    """Rows of cells in columns."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pad = str.rjust if right else str.ljust
    return "\n".join("  ".join(map(pad, row, widths)).rstrip() for row in rows)
