"""`raykg inspect`: what is in a graph, and what serving it will cost."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Iterator, Mapping
from typing import Any

import click

from raykg.cli import flags
from raykg.cli.graphs import Graph, ShardedDataset, describe, display_name, open_graph, whole
from raykg.cli.reading import READER_FLAGS
from raykg.cli.run import RING_FLAGS
from raykg.cli.sampling import SAMPLER_FLAGS, build_sampler
from raykg.cli.terminal import count, in_units, inert, report, shortened

_FLAGS = [
    flags.switch("--json", "as_json", help="Print JSON in place of the table."),
    flags.flag("--plot", metavar="FILE", help="Draw the blocks and the degrees in this PNG, SVG or PDF file."),
]
_COLUMNS = ("triples", "duplicates", "unseen_entities", "unseen_relations", "in_train", "mirror_in_train")


@click.command(params=[click.Argument(["data"], required=False), *_FLAGS, *SAMPLER_FLAGS, *RING_FLAGS, *READER_FLAGS])
def inspect(data: str | None, as_json: bool, plot: str | None, n_shard: int, seed: int, split: str, **_: Any) -> None:
    """Report counts, columns, duplicates, leakage, balance and memory.

    DATA is as for `raykg run`, whose flags say which run the padding and the memory are worked out for.
    """
    if plot is not None and importlib.util.find_spec("matplotlib") is None:
        raise click.ClickException("--plot needs matplotlib; install it with: pip install 'raykg[plot]'")
    graph = open_graph(data, n_shard, seed)
    if not isinstance(graph, ShardedDataset):
        graph.verify()
    facts = {"name": display_name(data), **_gather(graph, split)}
    if plot is not None:
        from raykg.cli.picture import draw

        draw(facts).savefig(plot)
    if as_json:
        click.echo(json.dumps(facts))  # which escapes every control character and all but ASCII
    else:
        _print_table(graph, facts)


def _gather(graph: Graph, split: str) -> dict[str, Any]:
    from raykg.cli import costs
    from raykg.cli.extra_columns import survey_columns
    from raykg.cli.survey import survey
    from raykg.ids.vocabulary import ENTITIES

    sampler = build_sampler(graph)
    found = survey({name: graph.triples(name) for name in graph.splits}, graph.n_relation_type, split)
    source = whole(graph)
    for name, counts in found.findings.items():
        if counts["duplicates"] and source.extra_dtypes:  # The survey does not see that their columns differ.
            counts["duplicates"] = source.count_duplicates(name)
    labels = source.vocabulary.spaces[ENTITIES].look_up([entity for _, entity in found.hubs])
    return {
        "n_entity": graph.n_entity,
        "n_relation_type": graph.n_relation_type,
        "type_offsets": graph.type_offsets,
        "types": source.type_dict and list(source.type_dict),
        "columns": survey_columns(source),
        "n_shard": graph.sharding.n_shard,
        "splits": {name: {"triples": size, **found.findings[name]} for name, size in graph.splits.items()},
        "split": split,
        "partition_mode": sampler.triple_partition_mode,
        "partitions": costs.balance(sampler),
        "degrees": [{"degree": degree, "entities": n} for degree, n in sorted(found.degrees.items())],
        "hubs": [{"entity": entity, "label": labels.get(entity), "degree": n} for n, entity in found.hubs],
        "memory": costs.memory(graph, sampler, **flags.values_of(RING_FLAGS)),
    }


def _print_table(graph: Graph, facts: Mapping[str, Any]) -> None:
    from raykg.cli.extra_columns import describe_column

    partitions, memory = facts["partitions"], {name: in_units(size) for name, size in facts["memory"].items()}
    grid = " x ".join([str(facts["n_shard"])] * (2 if facts["partition_mode"] == "ht_shardpair" else 1))
    report("Graph", f"{facts['name']}: {describe(graph)}")
    report("Splits", *_split_rows(facts["splits"]))
    report("Columns", *(describe_column(*column) for column in facts["columns"].items()))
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
        *_ring_remarks(facts["memory"]["step"]),
    )


def _ring_remarks(step_bytes: int) -> Iterator[str]:
    from raykg.cli.costs import fits_in_ring

    if not fits_in_ring(step_bytes, flags.values_of(RING_FLAGS)["buffer_bytes"]):
        yield f"a step does not fit in the ring: a run needs --buffer-bytes {step_bytes}, or smaller batches"


def _split_rows(splits: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    rows = [["", *(column.replace("_", " ") for column in _COLUMNS)]]
    rows += [[inert(name), *(f"{row[c]:,}" if c in row else "" for c in _COLUMNS)] for name, row in splits.items()]
    widths = [max(map(len, column)) for column in zip(*rows)]
    for name, *cells in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
