"""From DATA to a sharded graph, whether it names a store or raw files."""

from __future__ import annotations

from typing import TYPE_CHECKING, Union

import raykg
from raykg.cli import flags
from raykg.cli.reading import READER_FLAGS, read_dataset
from raykg.cli.terminal import count, report, shortened

if TYPE_CHECKING:
    from raykg import KGDataset, PartitionedTripleSet
    from raykg.store.store import Store

SHARDS = flags.number("--shards", "n_shard", default=4, help="Devices to split the entities over. A store has its own.")


class ShardedDataset:
    """A dataset in memory, with the members of a `Store`."""

    def __init__(self, dataset: KGDataset, n_shard: int, seed: int) -> None:
        self.dataset, self.type_offsets = dataset, dataset.type_offsets
        self.n_entity, self.n_relation_type = dataset.n_entity, dataset.n_relation_type
        self.splits = dataset.splits
        self.sharding = raykg.Sharding.create(dataset.n_entity, n_shard, seed, dataset.type_offsets)

    def triples(
        self, split: str, partition_mode: str = "ht_shardpair", add_inverse_triples: bool = False
    ) -> PartitionedTripleSet:
        """Partitions a split, as `Store.triples` does."""
        create = raykg.PartitionedTripleSet.create_from_dataset
        return create(self.dataset, split, self.sharding, partition_mode, add_inverse_triples)


Graph = Union[ShardedDataset, "Store"]


def open_whole(data: str | None) -> KGDataset | Store:
    """Opens a store, or reads raw files as the running command's flags say."""
    from raykg.store.store import looks_like_store, open_store

    if data is None or not looks_like_store(data):
        return read_dataset(data)
    flags.refuse(READER_FLAGS, "to a store, whose files have been read already")
    return open_store(data)


def open_graph(data: str | None, n_shard: int, seed: int) -> Graph:
    """As `open_whole`, but shards raw files."""
    graph = open_whole(data)
    if isinstance(graph, raykg.KGDataset):
        return ShardedDataset(graph, n_shard, seed)
    if n_shard != graph.sharding.n_shard:
        flags.refuse([SHARDS], f"to a store, and this one has {graph.sharding.n_shard}; prepare another to change it")
    return graph


def whole(graph: Graph | KGDataset) -> KGDataset | Store:
    """Returns the dataset or the store itself."""
    return graph.dataset if isinstance(graph, ShardedDataset) else graph


def display_name(data: str | None) -> str:
    """Returns what to call DATA in a report, without any key that its URI holds."""
    from raykg.locations import redacted

    return "generated" if data is None else redacted(data)


def describe(graph: Graph | KGDataset) -> str:
    """Words the numbers of entities, types and relations."""
    names = whole(graph).type_dict
    types = f" of {count(len(names), 'type')}" if names else ""
    return f"{count(graph.n_entity, 'entity', 'entities')}{types}, {count(graph.n_relation_type, 'relation')}"


def describe_splits(graph: Graph | KGDataset) -> str:
    """Words the number of triples in each split."""
    return ", ".join(f"{name} {n_triple:,}" for name, n_triple in graph.splits.items())


def report_columns(graph: KGDataset | Store) -> None:
    """Prints the names and dtypes of the extra columns, if there are any."""
    if graph.extra_dtypes:
        report("Columns", ", ".join(f"{shortened(name)} ({dtype})" for name, dtype in graph.extra_dtypes.items()))
