"""From DATA and the flags to a graph, and to the sampler or the loader's arguments that serve it.

`given` is what the running command got for each of its flags.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

import raykg
from raykg.cli import flags
from raykg.cli.terminal import count, report, shortened

if TYPE_CHECKING:
    from raykg import KGDataset, PartitionedTripleSet, ShardedBatchSampler, ShardedNegativeSampler, Store


def open_data(data: str | None) -> KGDataset | Store:
    """Opens a store, or reads raw files as the running command's flags say, or without `data` generates a graph."""
    from raykg.store.store import looks_like_store

    if data is None:
        flags.refuse(flags.READING, "without DATA")
        return raykg.generated_graph()
    if looks_like_store(data):
        flags.refuse(flags.READING, "to a store, whose files have been read already")
        return raykg.open_store(data)
    return read_dataset(data, **flags.values_of(flags.READING))


def read_dataset(path: str, **options: Any) -> KGDataset:
    """Calls `KGDataset.read`, and warns of what it left out."""
    from raykg.ingest.growth import warn_of_unknown
    from raykg.readers.interface import warn_of_skipped
    from raykg.store.store import opened_if_store

    earlier = {name: opened_if_store(options[name]) for name in ("vocabulary", "relation_vocabulary")}
    dataset = raykg.KGDataset.read(path, **{**options, **earlier})
    warn_of_skipped(dataset.skipped_rows, dataset.skipped_literals, dataset.skipped_false)
    warn_of_unknown(dataset.skipped_unknown, dataset.skipped_false_triples)
    return dataset


def display_name(data: str | None) -> str:
    """Returns what to call DATA in a report, without any key that its URI holds."""
    from raykg.locations import redacted

    return "generated" if data is None else redacted(data)


def describe(data: str | None, graph: KGDataset | Store) -> str:
    """Words a graph's name, and its numbers of entities, types and relations."""
    types = f" of {count(len(graph.type_dict), 'type')}" if graph.type_dict else ""
    entities, relations = count(graph.n_entity, "entity", "entities"), count(graph.n_relation_type, "relation")
    return f"{display_name(data)}: {entities}{types}, {relations}"


def report_contents(data: str, graph: KGDataset | Store) -> None:
    """Prints what a graph that was just written holds."""
    report("Graph", describe(data, graph))
    report("Triples", ", ".join(f"{name} {n_triple:,}" for name, n_triple in graph.splits.items()))
    if graph.extra_dtypes:
        report("Columns", ", ".join(f"{shortened(name)} ({dtype})" for name, dtype in graph.extra_dtypes.items()))
    if graph.false_triples:
        report("False", ", ".join(f"{name} {len(triples):,}" for name, triples in graph.false_triples.items()))
    if features := graph.vocabulary.features:
        report(
            "Features",
            ", ".join(f"{shortened(name)} ({each.dtype} {list(each.shape)})" for name, each in features.items()),
        )


def check_sampling(graph: KGDataset | Store, given: SimpleNamespace) -> None:
    """Fails if the flags contradict each other or the graph, for sharded or plain batches alike."""
    if not graph.splits.get(given.split):
        splits = ", ".join(repr(name) for name, n_triple in graph.splits.items() if n_triple)
        raise click.UsageError(f"--split must name a split with triples ({splits}), not {given.split!r}")
    if given.negative_sampler == "none":
        flags.refuse(flags.DRAWING, "to --negative-sampler none")
    if given.negative_sampler == "typed":
        flags.refuse([flags.FLAT], "to --negative-sampler typed, whose draws depend on each triple")
        if graph.type_dict is None:
            raise click.UsageError("--negative-sampler typed needs entity types, and this graph has none")
    if isinstance(graph, raykg.Store) and given.n_shard != (own := graph.sharding.n_shard):
        flags.refuse([flags.SHARDS], f"to a store, and this one has {own}; prepare another to change it")


def partitioner(graph: KGDataset | Store, given: SimpleNamespace) -> Callable[..., PartitionedTripleSet]:
    """Returns a store's method `triples`, or for a dataset, a function that does the same with a new sharding."""
    if isinstance(graph, raykg.Store):
        return graph.triples
    sharding = raykg.Sharding.create(graph.n_entity, given.n_shard, given.seed, graph.type_offsets)
    return lambda split, *how: raykg.PartitionedTripleSet.create_from_dataset(graph, split, sharding, *how)


def build_sampler(partition: Callable[..., PartitionedTripleSet], given: SimpleNamespace) -> ShardedBatchSampler:
    """Returns the sampler that the flags describe. `partition` comes from `partitioner`."""
    triples = partition(given.split, given.partition_mode, given.add_inverse_triples)
    negatives = _negative_sampler(triples, given)
    if given.filter:
        negatives = raykg.FilteredNegativeSampler(negatives)
    kind = raykg.RigidShardedBatchSampler if given.sampler == "rigid" else raykg.RandomShardedBatchSampler
    return kind(triples, negatives, given.shard_bs, given.batches_per_step, given.seed, given.hrt_freq_weighting)


def _negative_sampler(triples: PartitionedTripleSet, given: SimpleNamespace) -> ShardedNegativeSampler:
    if given.negative_sampler == "none":
        return raykg.PlaceholderNegativeSampler(given.corruption_scheme, given.seed)
    settings = {name: getattr(given, name) for name in ("n_negative", "corruption_scheme", "local_sampling", "seed")}
    settings["sharding"] = triples.sharding
    if given.negative_sampler == "typed":
        if triples.types is None:
            raise click.UsageError(
                "--negative-sampler typed needs each entity type to be one range of ids, and this graph's are not, as "
                "happens when a graph grows; `raykg run --plain` draws with SameType, which takes any types"
            )
        return raykg.TypeBasedShardedNegativeSampler(triples.types, **settings)
    settings["flat_negative_format"] = given.flat_negative_format
    if given.negative_sampler == "degree":
        return raykg.WeightedShardedNegativeSampler(raykg.degree_weights(triples), **settings)
    return raykg.RandomShardedNegativeSampler(**settings)


def triple_loader_arguments(given: SimpleNamespace) -> dict[str, Any]:
    """Returns the keywords of `TripleLoader` that the flags describe, but for those that every loader has."""
    kinds, negatives = raykg.negatives, None
    if given.negative_sampler != "none":
        kind = {"random": kinds.Uniform, "degree": kinds.Weighted, "typed": kinds.SameType}[given.negative_sampler]
        negatives = kind(given.n_negative, **({"shared": True} if given.flat_negative_format else {}))
    return {
        **flags.values_of(flags.PLAIN),
        "split": given.split,
        "negatives": negatives,
        "corrupt": {"t": "tail", "h": "head", "ht": "both"}[given.corruption_scheme],
        "filter": [given.split] if given.filter else None,
        "inverse": given.add_inverse_triples,
        "subsampling_weights": given.hrt_freq_weighting,
        "seed": given.seed,
    }
