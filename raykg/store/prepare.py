"""Making a store."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raykg import checks
from raykg.folders import Folder
from raykg.graph.dataset import KGDataset
from raykg.graph.saved import SavedDataset, open_vocabulary
from raykg.ids.columns import ColumnOptions
from raykg.ids.sharding import Sharding
from raykg.ids.vocabulary import Vocabulary
from raykg.ingest import growth
from raykg.ingest.in_memory import open_checked
from raykg.ingest.splitting import check_all_train, checked_shares
from raykg.local_ray import ensure_ray
from raykg.readers.files import is_path
from raykg.readers.interface import Input, Piece, Skipped, extra_column, warn_of_skipped
from raykg.store.manifest import MAX_SHARDS, SPLIT_NAME, Manifest, StoredColumn, StoreFiles
from raykg.store.preparing.chunks import ChunkedGraph
from raykg.store.preparing.datasets import dataset_input, saved_input
from raykg.store.preparing.dates import read_dates
from raykg.store.preparing.destination import check_destination, new_data_folder
from raykg.store.preparing.duplicates import remove_duplicates
from raykg.store.preparing.growing import keep_ids
from raykg.store.preparing.labelled import read_labelled
from raykg.store.preparing.labels import write_labels
from raykg.store.preparing.numbered import read_numbered
from raykg.store.preparing.partitioning import write_split
from raykg.store.preparing.sharding import check_seed, write_sharding
from raykg.store.preparing.splitting import split_train
from raykg.store.preparing.workspace import Workspace
from raykg.store.store import Store, looks_like_store, opened_if_store

TASK_BYTES = 128 << 20  # the data that one task takes on; it needs a few times as much memory


def prepare(
    source: Any,
    out: str | os.PathLike[str],
    n_shard: int,
    *,
    seed: int = 0,
    drop_duplicates: bool = False,
    split: Sequence[float] | None = None,
    vocabulary: Any = None,
    unknown: str = "add",
    **options: Any,
) -> Store:
    """Numbers, shards and partitions a graph as Ray tasks, writes it as a store, and opens that.

    It uses the running Ray or the job's cluster, and else starts a local one. The store appears whole or not at all.

    Args:
        source: Whatever `KGDataset.read` takes, or a `KGDataset`.
        out: A folder that is new or empty, locally or at a URI that pyarrow knows. Every node must be able to reach it.
        n_shard: The number of shards, at most 1,024. It is fixed for the life of the store.
        seed: For the sharding, and for `split`.
        drop_duplicates: Keep only the first of equal triples within each split.
        split: Shares for train, valid and test, to split an input that is all train. Every entity and relation keeps
            a triple in train, so train may get more than its share.
        vocabulary: An earlier dataset or store, or the folder of either, whose ids to keep. If it is a store with
            `n_shard` shards, its entities keep their shards and rows too.
        unknown: What to do about labels that `vocabulary` lacks: "add" them, raise an "error", or "skip" their triples
            with a warning.
        **options: The other options of `KGDataset.read`, such as `extra`.

    Raises:
        FileExistsError: `out` holds a store or other files, or another `prepare` is writing to it.
        ValueError: The input is bad, as for `KGDataset.read`, or beyond a limit.
    """
    preparation = Preparation(source, out, n_shard, seed, drop_duplicates, split, vocabulary, unknown, **options)
    ensure_ray()
    return preparation.run()


class Preparation:
    """One run of `prepare`. It refuses whatever it can at construction, before there is a Ray to wait for."""

    def __init__(
        self,
        source: Any,
        out: str | os.PathLike[str],
        n_shard: int,
        seed: int,
        drop_duplicates: bool,
        split: Sequence[float] | None,
        vocabulary: Any = None,
        unknown: str = "add",
        **options: Any,
    ) -> None:
        self._n_shard, self._seed = checks.integer("n_shard", n_shard, 1, MAX_SHARDS), checks.integer("seed", seed)
        self._drop_duplicates = checks.flag("drop_duplicates", drop_duplicates)
        self._folder = Folder.at(out)
        check_destination(self._folder)
        self._unknown = growth.checked_unknown(unknown, vocabulary)
        self._old = open_vocabulary(opened_if_store(vocabulary))
        self._source, self._own = _open(source, options)
        self._columns = ColumnOptions.among(options)
        for name in self._source.splits:
            if not SPLIT_NAME.fullmatch(name):
                raise ValueError(f"a stored split's name must be up to 64 ASCII letters, digits, - or _, not {name!r}")
        self._shares = None if split is None else checked_shares(split)
        if self._shares:
            ids, splits = self._source.ids, self._source.splits
            filled = (name for name in splits if name != "train" and any(map(_has_rows, splits[name])))
            check_all_train(filled, bool(ids and (ids.neg_heads or ids.neg_tails)))

    def run(self) -> Store:
        """Writes the store and opens it."""
        skipped = Skipped()
        with new_data_folder(self._folder) as draft:
            work = Workspace(draft.files, TASK_BYTES)
            vocabulary_folder = work.scratch()
            graph = self._read(work, vocabulary_folder, skipped)
            as_read = graph.sizes
            source = self._source.name if self._own is None else None
            if old := read_dates(work, vocabulary_folder, source, graph, self._old, self._columns):
                keep_ids(work, vocabulary_folder, graph, old, self._unknown)
            n_unknown = growth.count_skipped(as_read, graph.sizes)
            manifest = self._write(work, draft.name, graph, vocabulary_folder)
            check_destination(self._folder)
            draft.check_held()
            manifest.publish(self._folder, draft)
        warn_of_skipped(skipped.rows, skipped.literals, skipped.false_triples)
        growth.warn_of_unknown(n_unknown, stacklevel=3)
        return Store(StoreFiles.open(self._folder))

    def _read(self, work: Workspace, folder: Folder, skipped: Skipped) -> ChunkedGraph:
        if self._own is None:
            read = read_labelled if self._source.ids is None else read_numbered
            return read(work, folder, self._source, skipped, self._columns, self._old)
        return replace(read_numbered(work, folder, self._source, skipped, self._columns, None), vocabulary=self._own)

    def _sharding_to_extend(self) -> Sharding | None:
        old = self._old.sharding if self._old else None
        return old if old is not None and old.n_shard == self._n_shard else None

    def _write(self, work: Workspace, data_folder: str, graph: ChunkedGraph, vocabulary_folder: Folder) -> Manifest:
        kept = self._sharding_to_extend()
        sharding = write_sharding(work, graph, self._n_shard, self._seed, kept)
        files, splits = {**write_labels(work, graph), **sharding.files}, {}
        vocabulary_folder.remove()
        n_removed = remove_duplicates(work, graph) if self._drop_duplicates else 0
        if self._shares is not None:
            split_train(work, graph, self._shares, self._seed)
        for name in graph.splits:
            splits[name], its_files = write_split(work, graph, name, sharding)
            files.update(its_files)
            if name == "train" and kept is None:
                check_seed(work, graph, sharding, self._seed, splits[name].counts)
        graph.scratch.remove()
        return Manifest(
            data_folder,
            *graph.counts,
            sharding.type_offsets,
            self._seed,
            n_removed,
            sharding.shard_counts,
            sharding.entity_type_counts,
            sharding.digest,
            splits,
            files,
            {name: _stored_column(graph, name) for name in graph.extra} or None,
            sharding.type_names,
        )


def _open(source: Any, options: dict[str, Any]) -> tuple[Input, Vocabulary | None]:
    """Returns the source as an input, and if it is a dataset, in memory or saved, its vocabulary."""
    if isinstance(source, KGDataset):
        if options:
            raise TypeError(f"{', '.join(options)} cannot apply to a KGDataset, which has been read already")
        return dataset_input(source), source.vocabulary
    if is_path(source) and looks_like_store(os.fsdecode(source)):
        raise ValueError(f"{str(Folder.at(source))!r} is a store; prepare from the files that it was made of")
    saved = SavedDataset.at(source, options)
    return (open_checked(source, options), None) if saved is None else (saved_input(saved), saved.vocabulary)


def _stored_column(graph: ChunkedGraph, name: str) -> StoredColumn:
    space = graph.vocabulary.spaces.get(extra_column(name))
    return StoredColumn(graph.extra[name].name, None if space is None else space.size)


def _has_rows(piece: Piece) -> bool:
    """Its size does not tell: it may hold just a header or a count."""
    return next(piece.batches(), None) is not None
