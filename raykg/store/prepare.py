"""Making a store, in a folder where a failure must leave nothing behind and remove nothing else."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from raykg import checks
from raykg.folders import CLAIM, Draft, Folder, sole_writer
from raykg.graph.dataset import KGDataset, open_source
from raykg.graph.saved import open_earlier
from raykg.ids.arrays import Columns
from raykg.ingest.chunks import ORIGINAL_IDS, Chunk, ChunkedGraph, Kept
from raykg.ingest.growth import warn_of_unknown
from raykg.ingest.pipeline import ReadOptions, ingest
from raykg.local_ray import ensure_ray
from raykg.readers.files import is_path
from raykg.readers.interface import Input, extra_column, warn_of_skipped
from raykg.store.manifest import DATA_FOLDER, MANIFEST, MAX_SHARDS, SPLIT_NAME, Manifest, StoredColumn, StoreFiles
from raykg.store.preparing.driver import TaskDriver
from raykg.store.preparing.scratch import new_scratch_folder
from raykg.store.preparing.writing import check_seed, write_other_files, write_sharding, write_split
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
        source: Whatever `KGDataset.read` takes.
        out: A folder that is new or empty, locally or at a URI that pyarrow knows. Every node must be able to reach it.
        n_shard: The number of shards, at most 1,024. It is fixed for the life of the store.
        seed: For the sharding, and for `split`.
        drop_duplicates: As for `KGDataset.read`.
        split: As for `KGDataset.read`, which gives the same splits.
        vocabulary: An earlier dataset or store, or the folder of either, whose ids to keep. If it is a store with
            `n_shard` shards, its entities keep their shards and rows too.
        unknown: As for `KGDataset.read`. Rows that any option leaves out are counted in a warning.
        **options: The other options of `KGDataset.read`, such as `extra` and `split_by`.

    Raises:
        FileExistsError: `out` holds a store or other files, or another `prepare` is writing to it.
        ValueError: The input is bad, as for `KGDataset.read`, or beyond a limit.
    """
    options.update(seed=seed, drop_duplicates=drop_duplicates, split=split, vocabulary=vocabulary, unknown=unknown)
    preparation = Preparation(source, out, n_shard, **options)
    ensure_ray()
    return preparation.run()


class Preparation:
    """One run of `prepare`. It refuses whatever it can at construction, before there is a Ray to wait for."""

    def __init__(self, source: Any, out: str | os.PathLike[str], n_shard: int, **options: Any) -> None:
        self._n_shard = checks.integer("n_shard", n_shard, 1, MAX_SHARDS)
        self._folder = Folder.at(out)
        check_destination(self._folder)
        self._options = ReadOptions.checked(lambda old: open_earlier(opened_if_store(old)), **options)
        if is_path(source) and looks_like_store(os.fsdecode(source)):
            raise ValueError(f"{str(Folder.at(source))!r} is a store; prepare from the files that it was made of")
        self._source, self._is_in_memory = open_source(source, self._options), isinstance(source, KGDataset)
        for name in self._source.splits:
            if not SPLIT_NAME.fullmatch(name):
                raise ValueError(f"a stored split's name must be up to 64 ASCII letters, digits, - or _, not {name!r}")
        if isinstance(self._source, ChunkedGraph) and not self._source.sizes.get("train"):
            raise ValueError("found no training triples in the dataset, and a store needs a train split")

    def run(self) -> Store:
        """Writes the store and opens it."""
        with new_data_folder(self._folder) as draft:
            data = draft.files
            driver = TaskDriver(data, new_scratch_folder(data), new_scratch_folder(data), TASK_BYTES)
            graph = ingest(driver, self._for_tasks(driver), self._options)
            manifest = self._write(driver, draft.name, graph)
            check_destination(self._folder)
            draft.check_held()
            manifest.publish(self._folder, draft)
        warn_of_skipped(graph.skipped.rows, graph.skipped.literals, graph.skipped.false_triples)
        warn_of_unknown(graph.skipped_unknown, graph.skipped_false_triples, stacklevel=3)
        return Store(StoreFiles.open(self._folder))

    def _for_tasks(self, driver: TaskDriver) -> Input | ChunkedGraph:
        """Copies a dataset to scratch files. One that is in memory goes there directly, and not through Ray."""
        source = self._source
        if isinstance(source, Input):
            return source
        if not self._is_in_memory:
            return source.rewritten(driver, "Reading", _stored_columns, {})
        return source.with_chunks(
            {
                split: [kept for chunk in chunks for kept in driver.keep_rows(_stored_columns(chunk.load(), {}))]
                for split, chunks in source.splits.items()
            }
        )

    def _write(self, driver: TaskDriver, data_folder: str, graph: ChunkedGraph) -> Manifest:
        old, seed = self._options.vocabulary, self._options.seed
        kept = old.sharding if old and old.sharding is not None and old.sharding.n_shard == self._n_shard else None
        sharding = write_sharding(driver, graph, self._n_shard, seed, kept)
        files, splits = {**write_other_files(driver, graph), **sharding.files}, {}
        false_triples = (
            driver.run_one("Counting false triples", _sizes, graph.false_triples) if graph.false_triples else None
        )
        columns = _describe_columns(driver, graph) if graph.extra else None
        driver.scratch.remove()
        for name in graph.splits:
            splits[name], its_files = write_split(driver, graph, name, sharding)
            files.update(its_files)
            if name == "train" and kept is None:
                check_seed(driver, graph, sharding, seed, splits[name].counts)
        driver.chunks.remove()
        return Manifest(
            data_folder,
            *graph.counts,
            sharding.type_offsets,
            seed,
            graph.n_duplicates_removed,
            sharding.shard_counts,
            sharding.entity_type_counts,
            sharding.digest,
            splits,
            files,
            columns,
            sharding.type_names,
            {"unit": graph.vocabulary.time_unit} if graph.vocabulary.has_time else None,
            {name: {"dtype": each.dtype.name, "shape": each.shape} for name, each in graph.vocabulary.features.items()}
            or None,
            false_triples,
        )


def _stored_columns(rows: Columns, tables: Columns) -> Columns:
    return {name: values for name, values in rows.items() if name != ORIGINAL_IDS}


def _describe_columns(driver: TaskDriver, graph: ChunkedGraph) -> dict[str, StoredColumn]:
    dtypes = driver.run_one("Describing columns", _dtypes, min(graph.chunks, key=len))
    sizes = {kind: space.size for kind, space in graph.vocabulary.spaces.items()}
    return {name: StoredColumn(dtypes[extra_column(name)], sizes.get(extra_column(name))) for name in graph.extra}


def _sizes(arrays: Mapping[str, Kept]) -> dict[str, int]:
    return {name: len(load()) for name, load in arrays.items()}


def _dtypes(chunk: Chunk) -> dict[str, str]:
    return {name: values.dtype.name for name, values in chunk.load().items()}


# A folder without a claim is taken for a leftover, and removed, only if it holds nothing else.
_OUR_NAME = re.compile(
    r"scratch-[0-9a-f]{8}|manifest\.json|feature_\d+\.npy"
    r"|(\w+-labels\.\d+|entity-types|sharding\.\w+|[\w-]+\.(by-(head|tail)\.\d+\.\w+|neg_\w+|false_triples))\.arrow"
)


def check_destination(folder: Folder) -> None:
    """Raises a FileExistsError if the folder holds anything but the data of preparations that have not finished."""
    names = folder.visible_names()
    if MANIFEST in names:
        raise FileExistsError(f"{str(folder)!r} holds a store already; remove it first, or choose another folder")
    for name in names:
        if not (DATA_FOLDER.fullmatch(name) and _holds_our_files(folder / name)):
            raise FileExistsError(f"{str(folder)!r} is not empty: it has {name!r}. Choose a new or empty folder")


def new_data_folder(folder: Folder) -> contextlib.AbstractContextManager[Draft]:
    """Claims `folder`, and gives a data folder, which is removed afterwards unless a manifest names it.

    Raises:
        FileExistsError: Another writer is at work in `folder`, or it holds other files.
    """
    return sole_writer(folder, lambda: check_destination(folder), lambda name: _is_published(folder, name))


def _holds_our_files(data: Folder) -> bool:
    names = data.sizes()
    return any(map(CLAIM.fullmatch, names)) or all(map(_OUR_NAME.fullmatch, names))


def _is_published(folder: Folder, name: str) -> bool:
    """An interruption may come just after the manifest has appeared."""
    return MANIFEST in folder.sizes() and name.encode() in folder.read(MANIFEST).to_pybytes()
