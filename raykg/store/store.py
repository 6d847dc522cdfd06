"""An open store, and the graph that a `graph` argument is or names."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from raykg import checks
from raykg.caching import cached_property
from raykg.checks import frozen
from raykg.folders import Folder
from raykg.graph.dataset import KGDataset
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.graph.shards import HEAD, LOCAL_COLUMNS, TAIL, global_ids, global_ids_of_blocks
from raykg.graph.whole import SIDES, TRIPLES_AT_A_TIME, GraphMethods, TripleChunk, checked_columns, summary
from raykg.ids.arguments import check_invertible
from raykg.ids.labels import Labels
from raykg.ids.sharding import Sharding
from raykg.ids.vocabulary import ENTITIES, RELATIONS, EntityTypes, Feature, IdSpace, Vocabulary
from raykg.ingest.audit import are_first
from raykg.readers.files import is_path
from raykg.readers.interface import extra_column
from raykg.readers.splits import holds_negatives, warn_of_negatives
from raykg.store.manifest import (
    DATA_FOLDER,
    MANIFEST,
    TYPES_FILE,
    StoreFiles,
    false_triples_file,
    feature_file,
    label_file,
)
from raykg.store.shards import StoredSharding, StoredShards, StoredTripleSet

_BYTES_VERIFIED_ON_OPENING = 32 << 20


def open_store(path: str | os.PathLike[str]) -> Store:
    """Opens what `prepare` wrote, locally or at a URI that pyarrow knows.

    Every file's size is checked now. So is its checksum if the store is small, and otherwise by each process that
    comes to read it, or by `Store.verify`.

    Raises:
        FileNotFoundError: There is no complete store at `path`.
        ValueError: A file is damaged, or from a newer raykg. The message names it.
    """
    folder = Folder.at(path)
    files = StoreFiles.open(folder)
    warn_of_negatives(str(folder), files.manifest.splits)
    store = Store(files)
    if store.nbytes <= _BYTES_VERIFIED_ON_OPENING:
        store.verify()
    return store


def looks_like_store(path: str) -> bool:
    """Tells whether `path` is a store, even an unfinished or damaged one, so that `open_store` gets to say so."""
    try:
        folder = Folder.at(path)
        names = folder.sizes()
        has_manifest = MANIFEST in names and b'"raykg-store"' in folder.read(MANIFEST, size=100).to_pybytes()
        return has_manifest or any(map(DATA_FOLDER.fullmatch, names))
    except OSError:
        return False


def opened_if_store(source: Any) -> Any:
    """Returns the open store if `source` is the path of one, and otherwise `source` itself."""
    return open_store(source) if is_path(source) and looks_like_store(os.fsdecode(source)) else source


class Store(GraphMethods):
    """A sharded graph on disk, which `prepare` and `open_store` return. It pickles to its location.

    Give it to `TripleLoader` or `evaluate` in place of a `KGDataset`, or call `triples` for a batch sampler.
    Attributes that `KGDataset` has too mean the same.
    """

    def __init__(self, files: StoreFiles) -> None:
        self._files = files

    def verify(self) -> None:
        """Reads every file, one at a time, and raises a `ValueError` naming the first that was altered."""
        self._files.verify()

    @property
    def n_entity(self) -> int:
        """Entity ids run from 0 to below this."""
        return self._files.manifest.n_entity

    @property
    def n_relation_type(self) -> int:
        """Relation ids run from 0 to below this."""
        return self._files.manifest.n_relation_type

    @property
    def type_offsets(self) -> dict[str, int] | None:
        """Each entity type's first id, or None unless the types are contiguous ranges of ids."""
        offsets = self._files.manifest.type_offsets
        return None if offsets is None else dict(offsets)

    @property
    def splits(self) -> dict[str, int]:
        """The number of triples in each split."""
        splits = self._files.manifest.splits
        return {name: sum(map(sum, split.counts)) for name, split in splits.items() if not holds_negatives(name)}

    @cached_property
    def sharding(self) -> Sharding:
        """Where each entity lives. Its tables are opened on first use."""
        return StoredSharding(self._files)

    @cached_property
    def entity_dict(self) -> Labels | None:
        """Entity labels by id, loaded on first use, or None."""
        return self._space(ENTITIES, self.n_entity).labels()

    @cached_property
    def relation_dict(self) -> Labels | None:
        """Relation labels by id, loaded on first use, or None."""
        return self._space(RELATIONS, self.n_relation_type).labels()

    @cached_property
    def entity_types(self) -> NDArray[np.int32] | None:
        """int32 [entity]: each entity's type, whose name is in `type_dict`. None without types."""
        types = _load_types(self._files)
        return None if types is None else types.by_entity(self.n_entity)

    @property
    def type_dict(self) -> Labels | None:
        """The names of the entity types by id, or None without types."""
        names = self._files.manifest.type_names or self.type_offsets
        return Labels(list(names)) if names else None

    @property
    def extra_dtypes(self) -> dict[str, np.dtype[Any]]:
        """The dtype of each extra column."""
        return {name: np.dtype(column.dtype) for name, column in (self._files.manifest.extra or {}).items()}

    @cached_property
    def extra_dict(self) -> dict[str, Labels]:
        """For each extra column that holds ids, the values that they stand for. They are loaded on first use."""
        return self.vocabulary.extra_dict(list(self.extra_dtypes))

    @property
    def has_time(self) -> bool:
        """Whether the extra column "time" holds ticks, by which rows are earlier and later."""
        return self._files.manifest.time is not None

    @property
    def time_unit(self) -> str | None:
        """If the ticks are dates, what they count from 1970-01-01 UTC: "D", "s" or "us". Otherwise None."""
        return (self._files.manifest.time or {}).get("unit")

    @cached_property
    def features(self) -> dict[str, NDArray[Any]]:
        """Each feature by name, as a read-only array [entity, ...] that is mapped from its file."""
        names = self._files.manifest.features or ()
        return {name: self._files.mapped(feature_file(place)) for place, name in enumerate(names)}

    @cached_property
    def false_triples(self) -> dict[str, NDArray[np.int32]]:
        """For some splits, int32 [triple, 3]: the triples that are known to be false. They are loaded on first use."""
        sizes = self._files.manifest.false_triples or {}
        return {split: self._files.array(false_triples_file(split), (size, 3)) for split, size in sizes.items()}

    @property
    def vocabulary(self) -> Vocabulary:
        """Its ids, labels, types, features and sharding, which `read` and `prepare` keep if given it as theirs."""
        manifest = self._files.manifest
        spaces = {
            ENTITIES: self._space(ENTITIES, self.n_entity),
            RELATIONS: self._space(RELATIONS, self.n_relation_type),
        }
        for name, column in (manifest.extra or {}).items():
            if column.n_label is not None:
                spaces[extra_column(name)] = self._space(manifest.stored_name(name), column.n_label)
        features = {}
        for place, (name, listed) in enumerate((manifest.features or {}).items()):
            whole = partial(np.arange, self.n_entity), partial(self._files.mapped, feature_file(place))
            features[name] = Feature(np.dtype(listed["dtype"]), tuple(listed["shape"]), [whole])
        load_types = partial(_load_types, self._files)
        return Vocabulary(spaces, load_types, self.sharding, self.has_time, self.time_unit, features)

    @property
    def nbytes(self) -> int:
        """The size of its files."""
        return sum(checksum.size for checksum in self._files.manifest.files.values())

    @property
    def n_duplicates_removed(self) -> int:
        """How many triples `prepare` left out for `drop_duplicates`."""
        return self._files.manifest.n_duplicates_removed

    def count_duplicates(self, split: str) -> int:
        """Counts a split's triples that repeat an earlier one, extra columns included, reading one shard at a time."""
        shards, columns = self._shards(split), self._stored_names(list(self.extra_dtypes)).values()
        n_duplicate = 0
        for shard in range(shards.n_shard):  # A triple's copies have their heads on the same shard.
            triples = shards.partition(shard).global_triples(self.sharding.shard_and_idx_to_entity)
            values = [shards.read(column, shard, HEAD) for column in columns]
            n_duplicate += int(np.count_nonzero(~are_first(triples, values)))
        return n_duplicate

    def read_triples(self, split: str) -> NDArray[np.int32]:
        """Loads a whole split into this process, in little more memory than the result and one shard's files.

        Args:
            split: The split's name.

        Returns:
            Read-only int32 [triple, 3] in global ids and in input order, as `KGDataset.triples[split]` is.
        """
        shards = self._shards(split)
        whole = np.empty((shards.counts.sum(), 3), np.int32)
        for triples, columns in _chunks(shards, {"position": "position"}):
            _scatter(triples, columns["position"], whole)
        return frozen(whole)

    def read_column(self, split: str, name: str) -> NDArray[Any]:
        """Loads an extra column into this process.

        Args:
            split: The split's name.
            name: The column's name.

        Returns:
            A read-only array [triple] in input order, as `KGDataset.extra[split][name]` is.
        """
        (column,) = self._stored_names([name]).values()
        return _in_input_order(self._shards(split), column, (), self.extra_dtypes[name])

    def read_candidates(self, split: str, side: str) -> NDArray[np.int32] | None:
        """Loads the entities that a split's true heads or tails are ranked against.

        Args:
            split: The split's name.
            side: "head" or "tail".

        Returns:
            Read-only int32 [1 or triple, candidate] in global ids and in input order, or None if there are none.
        """
        shards, column = self._shards(split), f"neg_{checks.choice('side', side, SIDES)}s"
        width = self._files.manifest.splits[split].candidates.get(column)
        return (
            shards.shared_candidates(column) if width is None else _in_input_order(shards, column, (width,), np.int32)
        )

    def iter_triples(self, split: str, columns: Sequence[str] = ()) -> Iterator[TripleChunk]:
        """Goes through a split in chunks, with one shard's files open at a time, so not in input order.

        Args:
            split: The split's name.
            columns: The names of the extra columns to include.

        Returns:
            An iterator of pairs: int32 [triple, 3] in global ids, and a dict with an array [triple] for each column.
        """
        return _chunks(self._shards(split), self._stored_names(columns))

    def triples(
        self, split: str, partition_mode: str = "ht_shardpair", add_inverse_triples: bool = False
    ) -> PartitionedTripleSet:
        """Returns the set that `PartitionedTripleSet.create_from_dataset` would, but each actor opens its own part.

        Args:
            split: The split's name.
            partition_mode: "ht_shardpair", "h_shard" or "t_shard", as `PartitionedTripleSet` describes them.
            add_inverse_triples: Also take (t, r + n_relation_type, h) for each (h, r, t).
        """
        mode = checks.choice("partition_mode", partition_mode, LOCAL_COLUMNS)
        shards = self._shards(split, mode, checks.flag("add_inverse_triples", add_inverse_triples))
        if shards.inverse:
            check_invertible(self.n_relation_type, shards.n_candidates("neg_heads"), shards.n_candidates("neg_tails"))
        return StoredTripleSet(shards)

    def _shards(self, split: str, mode: str = "ht_shardpair", inverse: bool = False) -> StoredShards:
        return StoredShards(self._files, checks.choice("split", split, self._files.manifest.splits), mode, inverse)

    def _stored_names(self, columns: Sequence[str]) -> dict[str, str]:
        return {name: self._files.manifest.stored_name(name) for name in checked_columns(self, columns)}

    def _space(self, kind: str, size: int) -> IdSpace:
        names = (label_file(kind, number) for number in itertools.count())
        listed = itertools.takewhile(self._files.manifest.files.__contains__, names)
        return IdSpace(size, [partial(self._files.column, name) for name in listed])

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._files,)

    def __repr__(self) -> str:
        described = summary(self, self._files.manifest.features or (), f"{self.sharding.n_shard} shards")
        return f"<Store at {str(self._files.folder)!r}: {described}>"


def _load_types(files: StoreFiles) -> EntityTypes | None:
    manifest = files.manifest
    if manifest.type_names is None:
        return EntityTypes.of_ranges(manifest.type_offsets)
    return EntityTypes(manifest.type_names, None, files.array(TYPES_FILE, (manifest.n_entity,)))


def _chunks(shards: StoredShards, columns: Mapping[str, str]) -> Iterator[TripleChunk]:
    """Yields the triples in global ids, shard by shard. `columns` maps the names to yield to the stored ones."""
    entities = shards.sharding.shard_and_idx_to_entity
    for shard, sizes in enumerate(shards.counts):
        stored, block_ends = shards.read("triples", shard, HEAD), sizes.cumsum()
        values = {name: shards.read(column, shard, HEAD) for name, column in columns.items()}
        for run in _runs(len(stored)):
            triples, in_run = stored[run].copy(), np.diff(block_ends.clip(run.start, run.stop), prepend=run.start)
            triples[:, HEAD] = global_ids(entities, shard, triples[:, HEAD])
            triples[:, TAIL] = global_ids_of_blocks(entities, in_run, triples[:, TAIL])
            yield frozen(triples), {name: frozen(column[run]) for name, column in values.items()}


def _in_input_order(shards: StoredShards, column: str, row_shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Returns a stored column as [triple, *row_shape]."""
    whole = np.empty((shards.counts.sum(), *row_shape), dtype)
    for shard in range(shards.n_shard):
        values, positions = (shards.read(name, shard, HEAD) for name in (column, "position"))
        for run in _runs(len(values)):
            _scatter(values[run], positions[run], whole)
    return frozen(whole)


def _runs(n_row: int) -> Iterator[slice]:
    return (slice(start, start + TRIPLES_AT_A_TIME) for start in range(0, n_row, TRIPLES_AT_A_TIME))


def _scatter(rows: NDArray[Any], positions: NDArray[Any], whole: NDArray[Any]) -> None:
    """`whole[positions] = rows`, which NumPy does several times faster if each row is a single item."""
    item = np.dtype((np.void, rows[:1].nbytes))
    whole.reshape(-1).view(item)[positions] = rows.reshape(-1).view(item)


def open_graph(graph: Any, name: str = "graph") -> KGDataset | Store:
    """Returns the dataset or the store that `graph` is or names. Either is a `WholeGraph`.

    Args:
        graph: A `KGDataset` or a `Store`, which is returned as it is; a store's path; or what `KGDataset.read` takes
            as a path: a saved dataset, a file, a folder, a glob, or a dict with one for each split.
        name: What to call the argument in an error.

    Raises:
        TypeError: `graph` is none of these.
        FileNotFoundError: Nothing is at the path.
        ValueError: The files are bad.
    """
    if isinstance(graph, (KGDataset, Store)):
        return graph
    if is_path(graph):
        return open_store(graph) if looks_like_store(os.fsdecode(graph)) else KGDataset.read(graph)
    if isinstance(graph, Mapping) and graph and all(map(is_path, graph.values())):
        return KGDataset.read(graph)
    raise TypeError(
        f"{name} must be a KGDataset, a Store, or the path of a store or of files of triples, not "
        f"{type(graph).__name__}. KGDataset.read makes a dataset of an array or a table"
    )
