"""`raykg inspect`: what is in a graph, and what serving it will cost, as JSON, a table or a picture."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import click
import numpy as np

from raykg import KGDataset, Store
from raykg.cli import graphs, stats
from raykg.cli.terminal import count, in_units, inert, report, shortened
from raykg.ids.vocabulary import ENTITIES

_COLUMNS = ("triples", "duplicates", "unseen_entities", "unseen_relations")
_LEAKS = ("in_train", "mirror_in_train", "linked_in_train", "not_after_train")
_MOST_SHARDS_WITH_NUMBERS = 8
_BLUE = "#2a6fb0"
# Names come from files. They must not be read as TeX or as matplotlib's own maths.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def present(given: SimpleNamespace) -> None:
    """Runs the command, with what was `given` for its flags."""
    if given.plot is not None and importlib.util.find_spec("matplotlib") is None:
        raise click.ClickException("--plot needs matplotlib; install it with: pip install 'raykg[plot]'")
    graph = graphs.open_data(given.data)
    graphs.check_sampling(graph, given)
    if isinstance(graph, Store):
        graph.verify()
    facts = _gather(graph, given)
    if given.plot is not None:
        _draw(facts, given.plot)
    if given.as_json:
        click.echo(json.dumps(facts))  # which escapes every control character and all but ASCII
    else:
        report("Graph", graphs.describe(given.data, graph))
        _print_table(facts, given.buffer_bytes)


def _gather(graph: KGDataset | Store, given: SimpleNamespace) -> dict[str, Any]:
    sampler = graphs.build_sampler(graphs.partitioner(graph, given), given)
    found = stats.survey(graph, given.split)
    labels = graph.vocabulary.spaces[ENTITIES].look_up([entity for _, entity in found.hubs])
    return {
        "name": graphs.display_name(given.data),
        "n_entity": graph.n_entity,
        "n_relation_type": graph.n_relation_type,
        "type_offsets": graph.type_offsets,
        "types": graph.type_dict and list(graph.type_dict),
        "columns": stats.survey_columns(graph),
        "n_shard": sampler.n_shard,
        "splits": {name: {"triples": size, **found.findings[name]} for name, size in graph.splits.items()},
        "split": given.split,
        "partition_mode": sampler.triple_partition_mode,
        "partitions": stats.balance(sampler),
        "degrees": [{"degree": degree, "entities": n} for degree, n in sorted(found.degrees.items())],
        "hubs": [{"entity": entity, "label": labels.get(entity), "degree": n} for n, entity in found.hubs],
        "memory": stats.memory(graph, sampler, given.buffer_size, given.buffer_bytes),
    }


def _print_table(facts: Mapping[str, Any], buffer_bytes: int | None) -> None:
    partitions, memory = facts["partitions"], {name: in_units(size) for name, size in facts["memory"].items()}
    grid = " x ".join([str(facts["n_shard"])] * (2 if facts["partition_mode"] == "ht_shardpair" else 1))
    report("Splits", *_split_rows(facts["splits"], _COLUMNS))
    if held_out := {name: counts for name, counts in facts["splits"].items() if name != "train"}:
        report("Leakage", *_split_rows(held_out, [c for c in _LEAKS if c in next(iter(held_out.values()))]))
    report("Columns", *(_describe_column(*column) for column in facts["columns"].items()))
    report("Hubs", *(f"{shortened(hub['label'] or hub['entity'])}: degree {hub['degree']:,}" for hub in facts["hubs"]))
    report(
        "Partitions",
        f"{grid} of {facts['split']}, with {partitions['smallest']:,} to {partitions['largest']:,} triples",
    )
    report(
        "Padding",
        f"{partitions['padding']:.1%} of a rigid epoch of {count(partitions['steps'], 'step')}; "
        f"imbalance alone costs {partitions['padding_from_imbalance']:.1%}",
    )
    report(
        "Memory",
        f"about {memory['total']} on one machine, with {count(facts['n_shard'], 'actor')}",
        f"largest actor {memory['largest_actor']}, driver {memory['driver']}, ring {memory['ring']}, "
        f"shared tables {memory['tables']}",
    )
    if not stats.fits_in_ring(step := facts["memory"]["step"], buffer_bytes):
        report("", f"a step does not fit in the ring: a run needs --buffer-bytes {step}, or smaller batches")


def _split_rows(splits: Mapping[str, Mapping[str, int]], columns: Sequence[str]) -> Iterator[str]:
    rows = [["", *(column.replace("_", " ") for column in columns)]]
    rows += [[inert(name), *(f"{row[c]:,}" if c in row else "" for c in columns)] for name, row in splits.items()]
    widths = [max(map(len, column)) for column in zip(*rows)]
    for name, *cells in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()


def _describe_column(name: str, facts: Mapping[str, Any]) -> str:
    kind = facts["dtype"] if facts["labels"] is None else f"{facts['dtype']} ids of {count(facts['labels'], 'value')}"
    ends = "" if facts["lowest"] is None else f", {shortened(facts['lowest'], 30)} to {shortened(facts['highest'], 30)}"
    return f"{shortened(name, 30)}: {kind}{ends}" + (f", {facts['missing']:,} missing" if facts["missing"] else "")


def _draw(facts: Mapping[str, Any], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 5.2), dpi=120, layout="constrained")
    n_triple = facts["splits"][facts["split"]]["triples"]
    sizes = f"{count(n_triple, 'triple')} in {facts['split']}, {count(facts['n_entity'], 'entity', 'entities')}"
    figure.suptitle(f"{shortened(facts['name'])}: {sizes}", fontweight="bold", **_PLAIN)
    left, right = figure.subplots(1, 2)
    _draw_partitions(left, facts["partitions"], facts["partition_mode"])
    _draw_degrees(right, facts["degrees"], facts["hubs"][0])
    figure.savefig(path)


def _draw_partitions(axes: Any, partitions: Mapping[str, Any], mode: str) -> None:
    from matplotlib.ticker import MaxNLocator, StrMethodFormatter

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
