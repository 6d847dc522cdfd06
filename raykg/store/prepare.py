"""Making a store."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from raykg import checks, forks
from raykg.graph.dataset import KGDataset
from raykg.graph.splitting import checked_shares
from raykg.readers.files import is_path
from raykg.readers.interface import Input, Piece, Skipped
from raykg.readers.messages import warn_of_skipped
from raykg.readers.pieces import open_input
from raykg.store.files import StoreFiles
from raykg.store.folder import Folder
from raykg.store.manifest import MAX_SHARDS, SPLIT_NAME, Manifest
from raykg.store.preparing.chunks import Graph
from raykg.store.preparing.datasets import dataset_input
from raykg.store.preparing.destination import leftovers, new_data_folder
from raykg.store.preparing.duplicates import without_repeats
from raykg.store.preparing.labelled import read_labelled
from raykg.store.preparing.numbered import read_numbered
from raykg.store.preparing.partitioning import write_split
from raykg.store.preparing.sharding import check_seed, write_sharding
from raykg.store.preparing.splitting import split_train
from raykg.store.preparing.work import Work
from raykg.store.store import Store, looks_like_store

TASK_BYTES = 128 << 20  # the data that one task takes on; it needs a few times as much memory


def prepare(
    source: Any,
    out: str | os.PathLike[str],
    n_shard: int,
    *,
    seed: int = 0,
    drop_duplicates: bool = False,
    split: Sequence[float] | None = None,
    **options: Any,
) -> Store:
    """Numbers, shards and partitions a graph as Ray tasks, writes it as a store, and opens that.

    It uses the running Ray or the job's cluster, and else starts a local one. The store appears whole or not at all.

    Args:
        source: Whatever `KGDataset.read` takes, or a `KGDataset`.
        out: A folder that is new or empty, locally or at a URI that pyarrow knows. Every node must be able to reach it.
        n_shard: As for `Sharding.create`.
        seed: For the sharding, and for `split`.
        drop_duplicates: Keep only the first of equal triples within each split.
        split: Shares for train, valid and test, to split an input that is all train. Every entity and relation keeps
            a triple in train, so train may get more than its share.
        options: Those of `KGDataset.read`.

    Raises:
        FileExistsError: `out` holds a store or other files, or another `prepare` is writing to it.
        ValueError: The input is bad, as for `KGDataset.read`, or beyond a limit.
    """
    preparation = Preparation(source, out, n_shard, seed, drop_duplicates, split, **options)
    import ray

    if not forks.ray_was_inherited() and not ray.is_initialized():
        ray.init()
    return preparation.run()


class Preparation:
    """Refuses whatever it can at construction, before there is a Ray to wait for."""

    def __init__(
        self,
        source: Any,
        out: str | os.PathLike[str],
        n_shard: int,
        seed: int,
        drop_duplicates: bool,
        split: Sequence[float] | None,
        **options: Any,
    ) -> None:
        self._n_shard, self._seed = checks.integer("n_shard", n_shard, 1, MAX_SHARDS), checks.integer("seed", seed)
        self._drop_duplicates = checks.flag("drop_duplicates", drop_duplicates)
        self._folder = Folder.at(out)
        leftovers(self._folder)
        self._source = _open(source, options)
        self._shares = None if split is None else checked_shares(split)
        if self._shares:
            _check_all_train(self._source)

    def run(self) -> Store:
        skipped = Skipped()
        with new_data_folder(self._folder) as name:
            work, source = Work(self._folder / name, TASK_BYTES), self._source
            graph = (
                read_labelled(work, source, skipped)
                if source.ids is None
                else read_numbered(work, source, source.ids, skipped)
            )
            n_removed = _remove_duplicates(work, graph) if self._drop_duplicates else 0
            if self._shares is not None:
                split_train(work, graph, self._shares, self._seed)
            manifest = self._write(work, name, graph, n_removed)
            leftovers(self._folder)  # which also notices a store that has appeared meanwhile
            manifest.publish(self._folder)
        warn_of_skipped(skipped.rows, skipped.literals, stacklevel=3)
        return Store(StoreFiles.open(self._folder))

    def _write(self, work: Work, data_folder: str, graph: Graph, n_removed: int) -> Manifest:
        sharding = write_sharding(work, graph, self._n_shard, self._seed)
        files, splits = {**graph.files, **sharding.files}, {}
        for name, chunks in graph.splits.items():
            splits[name], its_files = write_split(work, name, chunks, sharding)
            files.update(its_files)
            if name == "train":
                check_seed(work, graph, sharding, self._seed, splits[name].counts)
        graph.scratch.remove()
        return Manifest(
            data_folder,
            graph.n_entity,
            graph.n_relation_type,
            graph.type_offsets,
            self._seed,
            n_removed,
            sharding.shard_counts,
            sharding.entity_type_counts,
            sharding.digest,
            splits,
            files,
        )


def _open(source: Any, options: dict[str, Any]) -> Input:
    if is_path(source) and looks_like_store(os.fsdecode(source)):
        raise ValueError(f"{str(Folder.at(source))!r} is a store; prepare from the files that it was made of")
    if not isinstance(source, KGDataset):
        return open_input(source, **options)
    if options:
        raise TypeError(f"{', '.join(options)} cannot apply to a KGDataset, which has been read already")
    for name in source.triples:
        if not SPLIT_NAME.fullmatch(name):
            raise ValueError(f"a stored split's name must be up to 64 ASCII letters, digits, - or _, not {name!r}")
    return dataset_input(source)


def _check_all_train(source: Input) -> None:
    if source.ids and (source.ids.neg_heads or source.ids.neg_tails):
        raise ValueError("split cannot apply to an input with candidates, which belong to its own splits")
    others = [name for name, pieces in source.splits.items() if name != "train" and any(map(_has_rows, pieces))]
    if others:
        raise ValueError(f"split needs an input that is all train, and this one has {' and '.join(others)} already")


def _has_rows(piece: Piece) -> bool:
    """Its size does not tell: it may hold just a header or a count."""
    return next(piece.batches(), None) is not None


def _remove_duplicates(work: Work, graph: Graph) -> int:
    """Gives how many there were."""
    before, scratch = graph.splits, work.scratch()
    graph.replace_chunks({name: without_repeats(work, name, each, scratch) for name, each in before.items()}, scratch)
    return sum(sum(map(len, before[name])) - sum(map(len, graph.splits[name])) for name in before)
