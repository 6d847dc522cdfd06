"""The picture of `raykg inspect`: a heat map of the partitions, and the distribution of degrees."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from raykg.cli.terminal import count, shortened

_MOST_SHARDS_WITH_NUMBERS = 8
_BLUE = "#2a6fb0"
# Names come from files. They must not be read as TeX or as matplotlib's own maths.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def draw(facts: Mapping[str, Any]) -> Figure:
    """`facts` are those that `--json` prints."""
    figure = Figure(figsize=(12, 5.2), dpi=120, layout="constrained")
    n_triple = facts["splits"][facts["split"]]["triples"]
    sizes = f"{count(n_triple, 'triple')} in {facts['split']}, {count(facts['n_entity'], 'entity', 'entities')}"
    figure.suptitle(f"{shortened(facts['name'])}: {sizes}", fontweight="bold", **_PLAIN)
    left, right = figure.subplots(1, 2)
    _draw_partitions(left, facts["partitions"], facts["partition_mode"])
    _draw_degrees(right, facts["degrees"], facts["hubs"][0])
    return figure


def _draw_partitions(axes: Any, partitions: Mapping[str, Any], mode: str) -> None:
    counts = np.array(partitions["counts"])
    counts = counts[:, None] if mode == "h_shard" else np.atleast_2d(counts)
    # From zero, so that a balanced graph looks balanced.
    image = axes.imshow(counts, cmap="Blues", vmin=0, aspect="auto", interpolation="nearest")
    axes.figure.colorbar(image, label="triples", format=StrMethodFormatter("{x:,.0f}"), ticks=MaxNLocator(integer=True))
    axes.set_title(f"Partitions: imbalance costs {partitions['padding_from_imbalance']:.1%} padding")
    for axis, name, is_unused in ((axes.yaxis, "head", mode == "t_shard"), (axes.xaxis, "tail", mode == "h_shard")):
        axis.set_label_text(f"{name} shard")
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axis.set_visible(not is_unused)
    if max(counts.shape) <= _MOST_SHARDS_WITH_NUMBERS:
        for (row, column), size in np.ndenumerate(counts):
            colour = "white" if size > 0.6 * counts.max() else "black"
            size_of_type = min(10, 420 / counts.shape[1] / len(f"{counts.max():,}"))
            axes.text(column, row, f"{size:,}", ha="center", va="center", color=colour, fontsize=size_of_type)


def _draw_degrees(axes: Any, histogram: list[Mapping[str, int]], hub: Mapping[str, Any]) -> None:
    degrees, entities = np.array([[row["degree"], row["entities"]] for row in histogram if row["degree"]]).T
    at_least = entities[::-1].cumsum()[::-1]
    axes.loglog(degrees, at_least, color=_BLUE, drawstyle="steps-pre", marker="o", markersize=3)
    axes.set(title="Degrees", xlabel="degree", ylabel="entities with at least this degree")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    name = shortened(hub["label"] or hub["entity"], 40)
    axes.text(0.03, 0.04, f"Largest hub: {name}, degree {hub['degree']:,}", transform=axes.transAxes, **_PLAIN)
