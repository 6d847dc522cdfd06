"""Results as Markdown."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    caption: str
    rows: Sequence[Mapping[str, str]]
    """Cells by the title of their column. The first row has every column; later ones may leave some blank."""

    def __str__(self) -> str:
        widths = {title: max(len(title), *(len(row.get(title, "")) for row in self.rows)) for title in self.rows[0]}
        rule = {title: "-" * width for title, width in widths.items()}
        lines = [
            _line(row.get(title, "").ljust(width) for title, width in widths.items())
            for row in [{title: title for title in widths}, rule, *self.rows]
        ]
        return "\n".join([f"{self.caption}:", "", *lines])


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def figure(value: float) -> str:
    """Three significant digits, or all the whole ones."""
    decimals = 2 - math.floor(math.log10(value)) if value > 0 else 0
    return f"{value:,.{max(decimals, 0)}f}"


def millions(value: float) -> str:
    return figure(value / 1e6)


def at_least(target: float, value: float) -> str:
    return _verdict(f"≥ {target:.3g}", value >= target)


def at_most(target: float, value: float) -> str:
    return _verdict(f"≤ {target:.3g}", value <= target)


def speedup(ratio: float, target: float) -> dict[str, str]:
    """The two cells that close a comparison with a peer."""
    return {"Ratio": figure(ratio), "Target": at_least(target, ratio)}


def _verdict(target: str, is_met: bool) -> str:
    return f"{target}, {'met' if is_met else 'missed'}"
