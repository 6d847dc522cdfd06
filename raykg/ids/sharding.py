"""The assignment of entities to shards, the file that holds it, and checks on its seed and on sharded tables."""

from __future__ import annotations

import os
import secrets
import warnings
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.caching import cached_property
from raykg.ids import books
from raykg.ids.hashing import digest

if TYPE_CHECKING:
    import torch


Table = TypeVar("Table", NDArray[Any], "torch.Tensor")

MAX_SHARDS = 4096
TABLES = ("entity_to_shard", "entity_to_idx", "shard_and_idx_to_entity")


@dataclass(frozen=True, eq=False, repr=False)
class Sharding:
    """Says which shard holds each entity, and in which row of that shard's table. That row is the entity's *local* id.

    Make one with `create` or `from_partition_book`. The constructor takes the attributes below, and raises a
    `ValueError` if they contradict each other. All arrays are read-only.

    Attributes:
        n_shard: The number of shards.
        entity_to_shard: int32 [entity]: each entity's shard.
        entity_to_idx: int32 [entity]: each entity's local id.
        shard_and_idx_to_entity: int32 [shard, local id]: global ids. Those from `n_entity` up are padding, at the end
            of a row, and are never sampled.
        shard_counts: int64 [shard]: how many real entities each shard has.
        entity_type_counts: int64 [shard, type]: how many entities of each type. None without types.
        entity_type_offsets: int64 [shard, type]: each type's first local id. None without types.
    """

    n_shard: int
    entity_to_shard: NDArray[np.int32]
    entity_to_idx: NDArray[np.int32]
    shard_and_idx_to_entity: NDArray[np.int32]
    shard_counts: NDArray[np.int64]
    entity_type_counts: NDArray[np.int64] | None = None
    entity_type_offsets: NDArray[np.int64] | None = None

    def __post_init__(self) -> None:
        n_shard = checks.integer("n_shard", self.n_shard, 1, MAX_SHARDS)
        table = checks.ids("shard_and_idx_to_entity", self.shard_and_idx_to_entity, (n_shard, "local id"), 2**31)
        counts = checks.ids("shard_counts", self.shard_counts, (n_shard,), 2**31).astype(np.int64)
        checked = {"n_shard": n_shard, "shard_counts": checks.frozen(counts), **self._checked_tables(table, counts)}
        checked.update(zip(("entity_type_counts", "entity_type_offsets"), self._checked_types(counts)))
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def _checked_tables(self, table: NDArray[np.int32], counts: NDArray[np.int64]) -> dict[str, NDArray[np.int32]]:
        """Goes shard by shard, so that checking takes much less memory than the tables do."""
        shard = checks.ids("entity_to_shard", self.entity_to_shard, ("entity",), len(counts))
        index = checks.ids("entity_to_idx", self.entity_to_idx, (len(shard),), table.shape[1])
        if counts.sum() != len(shard) or not all(
            np.array_equal(row < len(shard), np.arange(len(row)) < count)
            and (shard[row[:count]] == number).all()
            and np.array_equal(index[row[:count]], np.arange(count))
            for number, (row, count) in enumerate(zip(table, counts))
        ):
            raise ValueError("the sharding's arrays contradict each other; make one with Sharding.create")
        return dict(zip(TABLES, (shard, index, table)))

    def _checked_types(self, shard_counts: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        if self.entity_type_counts is None and self.entity_type_offsets is None:
            return []
        counts = checks.ids("entity_type_counts", self.entity_type_counts, (self.n_shard, "type"), 2**31)
        offsets = counts.cumsum(1, dtype=np.int64) - counts
        if not (
            np.array_equal(counts.sum(1), shard_counts)
            and np.array_equal(offsets, np.asarray(self.entity_type_offsets))
        ):
            raise ValueError("the sharding's type counts and offsets do not add up to its shard counts")
        return [checks.frozen(counts.astype(np.int64)), checks.frozen(offsets)]

    @classmethod
    def create(cls, n_entity: int, n_shard: int, seed: int, type_offsets: Any = None) -> Sharding:
        """Deals entities to shards at random, and evenly.

        Args:
            n_entity: The number of entities.
            n_shard: The number of shards, at most 4,096.
            seed: The same seed gives the same sharding.
            type_offsets: Each entity type's first id, as a dataset's dict or a list. Negatives by type need them.
        """
        n_shard = checks.integer("n_shard", n_shard, 1, MAX_SHARDS)
        n_entity = checks.integer("n_entity", n_entity, 1, 2**31 // n_shard * n_shard)
        size = -(-n_entity // n_shard)
        table = np.arange(n_shard * size, dtype=np.int32).reshape(n_shard, size)
        np.random.default_rng(checks.integer("seed", seed)).shuffle(table.reshape(-1))
        table.sort(axis=1)
        sharding = cls._from_table(table, n_entity, type_offsets)
        vars(sharding)["_seed"] = int(seed)
        return sharding

    @classmethod
    def from_partition_book(cls, book: books.RangePartitionBook | torch.Tensor, type_offsets: Any = None) -> Sharding:
        """Gives each rank a shard with the entities that it owns.

        Args:
            book: A `RangePartitionBook`, or an integer tensor [entity] of owners.
            type_offsets: As for `create`.
        """
        checks.integer("the number of entities in the book", books.get_total_ids(book), 1, checks.MAX_ID)
        owner, n_shard = books.owners(book)
        counts = np.bincount(owner, minlength=checks.integer("the number of ranks in the book", n_shard, 1, MAX_SHARDS))
        size = checks.integer("the number of shards times the largest shard", n_shard * int(counts.max()), 1, 2**31)
        real = np.arange(counts.max()) < counts[:, None]
        table = np.empty(real.shape, np.int32)
        table[real] = np.argsort(owner, kind="stable")
        table[~real] = np.arange(len(owner), size)
        return cls._from_table(table, len(owner), type_offsets)

    def extend(self, n_entity: int, type_offsets: Any = None) -> Sharding:
        """Returns a sharding for a graph that has grown, in which every entity keeps its shard and its row.

        New entities fill the smallest shards first, in order of id. A trained table [shard, local id, ...] goes on
        working once it has rows added up to the new `max_entity_per_shard`.

        Args:
            n_entity: The number of entities, old and new.
            type_offsets: The grown graph's, if its types are still ranges. Without them, added entities have no known
                type, so the result has no types.

        Raises:
            ValueError: `n_entity` is less than it was.
        """
        n_entity = checks.integer("n_entity", n_entity, self.n_entity, 2**31 // self.n_shard * self.n_shard)
        if n_entity == self.n_entity and type_offsets is None:
            return self
        table = np.empty((self.n_shard, max(self.max_entity_per_shard, -(-n_entity // self.n_shard))), np.int32)
        table[:, : self.max_entity_per_shard] = self.shard_and_idx_to_entity
        if n_entity > self.n_entity:
            is_free = np.arange(table.shape[1])[:, None] >= self.shard_counts
            table.T[is_free] = np.arange(self.n_entity, table.size, dtype=np.int32)
        return Sharding._from_table(table, n_entity, type_offsets)

    @classmethod
    def _from_table(cls, table: NDArray[np.int32], n_entity: int, type_offsets: Any) -> Sharding:
        shard, index = np.empty((2, table.size), np.int32)
        for number, row in enumerate(table):
            shard[row], index[row] = number, np.arange(len(row), dtype=np.int32)
        shard, index, table = map(checks.owned, (shard, index, table))
        counts = (table < n_entity).sum(1)
        if type_offsets is None:
            return cls(len(table), shard[:n_entity], index[:n_entity], table, counts)
        firsts = list(type_offsets.values()) if isinstance(type_offsets, Mapping) else type_offsets
        firsts = checks.ids("type_offsets", firsts, ("type",), n_entity + 1)
        if not len(firsts) or firsts[0] != 0 or (np.diff(firsts) < 0).any():
            raise ValueError(f"type_offsets must give each type's first id, ascending from 0, not {firsts.tolist()}")
        offsets = np.stack([np.searchsorted(row, firsts) for row in table])
        type_counts = np.diff(offsets, append=counts[:, None])
        return cls(len(table), shard[:n_entity], index[:n_entity], table, counts, type_counts, offsets)

    @property
    def n_entity(self) -> int:
        """Entity ids run from 0 to below this."""
        return int(self.shard_counts.sum())

    @property
    def max_entity_per_shard(self) -> int:
        """Rows in each shard's embedding table."""
        return int(self.shard_and_idx_to_entity.shape[1])

    @property
    def seed(self) -> int | None:
        """The seed given to `create`. It is None for a sharding that was made in another way, or loaded."""
        return vars(self).get("_seed")

    def shard_table(self, table: Table) -> Table:
        """Returns an array or a tensor [entity, ...] as [shard, local id, ...]. Padding rows are zero."""
        if _shape("table", table)[:1] != (self.n_entity,):
            raise ValueError(f"table must have one row for each of {self.n_entity} entities, not {list(table.shape)}")
        check_in_id_order("table", table)
        padding = self.shard_and_idx_to_entity >= self.n_entity
        # Without the ellipsis, torch 2.0 reads a short array as one index for each axis.
        shards = table[np.where(padding, 0, self.shard_and_idx_to_entity).astype(np.int64), ...]
        shards[np.nonzero(padding)] = 0
        return shards

    def unshard_table(self, shards: Table) -> Table:
        """Returns an array or a tensor [shard, local id, ...] as [entity, ...], which undoes `shard_table`."""
        expected = self.shard_and_idx_to_entity.shape
        if _shape("shards", shards)[:2] != expected:
            raise ValueError(f"shards must have shape [{expected[0]}, {expected[1]}, ...], not {list(shards.shape)}")
        return shards[self.entity_to_shard.astype(np.int64), self.entity_to_idx.astype(np.int64)]

    def save(self, out_file: str | os.PathLike[str]) -> None:
        """Writes an `.npz` file for `load`, whole or not at all. A file that is there already is replaced."""
        _write_npz(out_file, {field.name: getattr(self, field.name) for field in fields(self)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Sharding:
        """Reads a file saved by raykg or besskge. Nothing is unpickled, and a bad file is a `ValueError`."""
        try:
            return cls(**_read_npz(path, [field.name for field in fields(cls)]))
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load a sharding from {os.fspath(path)}: {error}") from error

    @cached_property
    def fingerprint(self) -> str:
        """A short hash that is equal for two shardings exactly if they put every entity in the same shard and row."""
        return digest(self.shard_and_idx_to_entity, self.shard_counts)

    def __repr__(self) -> str:
        types = "" if self.entity_type_counts is None else f", n_type={self.entity_type_counts.shape[1]}"
        sizes = f"n_entity={self.n_entity}, n_shard={self.n_shard}, max_entity_per_shard={self.max_entity_per_shard}"
        return f"Sharding({sizes}{types})"


def _shape(name: str, table: Any) -> tuple[int, ...]:
    if not (isinstance(table, np.ndarray) or books.is_tensor(table)):
        raise TypeError(f"{name} must be a NumPy array or a tensor, not {type(table).__name__}; use numpy.asarray")
    return tuple(table.shape)


# The version is the archive's comment, so that the members are exactly the ones that besskge reads and writes.
_FORMAT = b"raykg sharding 1"
# A spoilt header can also claim encryption (RuntimeError), or a bad offset (OSError).
_SIGNS_OF_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError


def _write_npz(path: str | os.PathLike[str], arrays: Mapping[str, Any]) -> None:
    """Saves the arrays that are not None. The file appears whole or not at all, even after a power cut."""
    draft = Path(f"{os.fspath(path)}.{secrets.token_hex(4)}.npz")
    try:
        np.savez(draft, **{name: array for name, array in arrays.items() if array is not None})
        with zipfile.ZipFile(draft, "a") as archive:
            archive.comment = _FORMAT
        with draft.open("r+b") as file:  # Windows syncs no read-only file
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _read_npz(path: str | os.PathLike[str], names: Iterable[str]) -> dict[str, Any]:
    """Those of `names` that the file holds."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _members(archive, names)
        except _SIGNS_OF_DAMAGE as error:
            raise ValueError(f"it is damaged, or no .npz file ({error})") from error


def _members(archive: zipfile.ZipFile, names: Iterable[str]) -> dict[str, Any]:
    if archive.comment not in (_FORMAT, b""):
        raise ValueError(f"its format is {archive.comment!r}, and this raykg reads {_FORMAT!r}; upgrade raykg")
    # A spoilt length turns the next entries into a comment or part of a name, and the types would just seem absent.
    if any(member.comment or not member.filename.endswith(".npy") for member in archive.infolist()):
        raise zipfile.BadZipFile("its directory is spoilt")
    # NumPy uses only these two, and each other decompressor has a kind of error of its own.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        raise zipfile.BadZipFile("it claims a compression that NumPy does not write")
    return {name: _member(archive, f"{name}.npy") for name in names if f"{name}.npy" in archive.namelist()}


def _member(archive: zipfile.ZipFile, name: str) -> Any:
    with archive.open(name) as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if dtype.hasobject and shape == ():  # how besskge stores an absent array: a pickled None
            return None
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)[()]


_ROWS_COMPARED = 64

# By the id of a live weight: a weak reference to it, the place of its first row among all shards' rows, some of its
# rows that are not in their entity's place, and those entities.
_weights: dict[int, tuple[weakref.ref[Any], int, NDArray[np.int64], NDArray[np.int64]]] = {}


def remember_weight(weight: Any, entities: NDArray[np.int32], first: int, n_entity: int) -> None:
    """Notes that a tensor holds a run of a sharding's rows, for as long as it lives.

    Args:
        weight: [row, dim]
        entities: [row]: the global id in each row. Those from `n_entity` up are padding.
        first: How many rows the shards before these have.
        n_entity: The number of entities.
    """
    places, key = np.arange(first, first + len(entities), dtype=np.int32), id(weight)
    displaced = np.flatnonzero((entities != places) & (entities < n_entity) & (places < n_entity))
    if len(displaced):
        rows = displaced[np.linspace(0, len(displaced) - 1, _ROWS_COMPARED).astype(np.int64)]
        reference = weakref.ref(weight, lambda _, forget=_weights.pop: forget(key, None))  # type: ignore[misc]
        _weights[key] = reference, first, rows, entities[rows].astype(np.int64)


def check_in_id_order(name: str, table: Any, remedy: str = "give its gather_table()") -> None:
    """Raises a ValueError if a tensor or an array has the rows of a remembered weight in the order of their shards.

    Values are compared, so a copy on another device or in another dtype is recognised too.
    """
    for reference, first, rows, entities in list(_weights.values()):
        weight = reference()
        if weight is None or weight.is_meta or tuple(table.shape[1:]) != tuple(weight.shape[1:]):
            continue
        if len(table) > max(first + rows.max(), entities.max()):
            own = weight[rows, ...]
            if _are_close(table[first + rows, ...], own) and not _are_close(table[entities, ...], own):
                raise ValueError(
                    f"{name} has the rows of a ShardedEmbedding's weight, which are in the order of its shards and not "
                    f"of their ids; {remedy}"
                )


def _are_close(rows: Any, others: Any) -> bool:
    """Equal but for the rounding of a 16-bit float."""
    ours, theirs = np.array(rows.tolist()), np.array(others.tolist())
    return bool(np.abs(ours - theirs).max() <= 2**-7 * np.abs(theirs).max())


_MUCH_PADDING = 0.25
_SAMPLE_SIZE = 50_000
_OTHER_DEALS = 30
_MARGIN = 1.25  # by which the largest block must exceed the largest of any other deal


def check_seed(sharding: Sharding, triples: NDArray[np.int32], counts: Any) -> None:
    """Warns the caller's caller if the sharding's seed is why these triples have such uneven partition `counts`.

    Ids are often shuffled by `default_rng(seed).permutation`. `Sharding.create` makes the same shuffle from the same
    seed, and so deals the entities in the order that they had before, in which hubs or communities may stand together.
    """
    if sharding.seed is None or not is_uneven(counts):
        return
    if is_worse_than_chance(triples, sharding.entity_to_shard, sharding.n_shard):
        warn_of_seed(sharding.seed, counts, stacklevel=3)


def is_uneven(counts: Any) -> bool:
    """Whether partitions of these sizes need so much padding that the cause is worth looking for."""
    return bool(np.mean(counts) < (1 - _MUCH_PADDING) * np.max(counts))


def is_worse_than_chance(triples: NDArray[np.int32], entity_to_shard: NDArray[np.int32], n_shard: int) -> bool:
    """Whether random shardings all spread a sample of these triples much more evenly. A hub is bad for any of them."""
    rng = np.random.default_rng([*b"balance"])  # not a seed that ids are likely to have been shuffled with
    if len(triples) > _SAMPLE_SIZE:
        triples = triples[rng.integers(len(triples), size=_SAMPLE_SIZE)]
    entities, places = np.unique(triples[:, ::2].ravel(), return_inverse=True)

    def largest_block(shards: NDArray[Any]) -> int:
        blocks = shards[places[::2]] * n_shard + shards[places[1::2]]
        return int(np.unique(blocks, return_counts=True)[1].max())

    own = largest_block(entity_to_shard[entities])
    others = (largest_block(rng.integers(n_shard, size=len(entities))) for _ in range(_OTHER_DEALS))
    return all(own > _MARGIN * other for other in others)


def warn_of_seed(seed: int, counts: Any, stacklevel: int) -> None:
    """Blames `seed` for partitions of these sizes."""
    warnings.warn(
        f"the sharding's seed {seed} gives very uneven partitions: {1 - np.mean(counts) / np.max(counts):.0%} of an "
        "epoch would be padding, far more than with other seeds. That happens when the entity ids were shuffled "
        f"with seed {seed} too; give the sharding another seed",
        stacklevel=stacklevel + 1,
    )
