"""The assignment of entities to shards, one for each device's embedding table."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.graph import books, sharding_file
from raykg.graph.digest import digest

if TYPE_CHECKING:
    import torch

Table = TypeVar("Table", NDArray[Any], "torch.Tensor")

MAX_SHARDS = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Sharding:
    """Where each entity lives. A *local* id is a row in one shard's table. All arrays are read-only."""

    n_shard: int
    entity_to_shard: NDArray[np.int32]
    """[entity]"""
    entity_to_idx: NDArray[np.int32]
    """[entity]: local ids."""
    shard_and_idx_to_entity: NDArray[np.int32]
    """[shard, local id]: global ids. Those from `n_entity` up are padding, at the end of a row, and never sampled."""
    shard_counts: NDArray[np.int64]
    """[shard]: real entities."""
    entity_type_counts: NDArray[np.int64] | None = None
    """[shard, type]"""
    entity_type_offsets: NDArray[np.int64] | None = None
    """[shard, type]: each type's first local id."""

    def __post_init__(self) -> None:
        n_shard = checks.integer("n_shard", self.n_shard, 1, MAX_SHARDS)
        table = checks.ids("shard_and_idx_to_entity", self.shard_and_idx_to_entity, (n_shard, "local id"), 2**31)
        shard = checks.ids("entity_to_shard", self.entity_to_shard, ("entity",), n_shard)
        index = checks.ids("entity_to_idx", self.entity_to_idx, (len(shard),), table.shape[1])
        counts = np.bincount(shard, minlength=n_shard)
        if not (
            np.array_equal(table[shard, index], np.arange(len(shard)))
            and np.array_equal(counts, self.shard_counts)
            and (index < counts[shard]).all()
            and np.count_nonzero(table < len(shard)) == len(shard)
        ):
            raise ValueError("the sharding's arrays contradict each other; make one with Sharding.create")
        checked = [n_shard, shard, index, table, checks.frozen(counts), *self._checked_types(counts)]
        for field, value in zip(fields(self), checked):
            object.__setattr__(self, field.name, value)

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
        """A random, balanced sharding. `type_offsets` gives each entity type's first id."""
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
        """One shard for each rank of a range book, or of a 1-d tensor of owners."""
        checks.integer("the number of entities in the book", books.get_total_ids(book), 1, checks.MAX_ID)
        owner, n_shard = books.owners(book)
        counts = np.bincount(owner, minlength=checks.integer("the number of ranks in the book", n_shard, 1, MAX_SHARDS))
        size = checks.integer("the number of shards times the largest shard", n_shard * int(counts.max()), 1, 2**31)
        real = np.arange(counts.max()) < counts[:, None]
        table = np.empty(real.shape, np.int32)
        table[real] = np.argsort(owner, kind="stable")
        table[~real] = np.arange(len(owner), size)
        return cls._from_table(table, len(owner), type_offsets)

    @classmethod
    def _from_table(cls, table: NDArray[np.int32], n_entity: int, type_offsets: Any) -> Sharding:
        shard, index = np.empty((2, table.size), np.int32)
        shard[table] = np.arange(table.shape[0])[:, None]
        index[table] = np.arange(table.shape[1])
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
        return len(self.entity_to_shard)

    @property
    def max_entity_per_shard(self) -> int:
        """Rows in each shard's embedding table."""
        return int(self.shard_and_idx_to_entity.shape[1])

    @property
    def seed(self) -> int | None:
        """The seed given to `create`. It is None for a sharding that was made in another way, or loaded."""
        return vars(self).get("_seed")

    def shard_table(self, table: Table) -> Table:
        """[entity, ...] to [shard, local id, ...], for an array or a tensor. Padding rows are zero."""
        if _shape("table", table)[:1] != (self.n_entity,):
            raise ValueError(f"table must have one row for each of {self.n_entity} entities, not {list(table.shape)}")
        padding = self.shard_and_idx_to_entity >= self.n_entity
        # Without the ellipsis, torch 2.0 reads a short array as one index for each axis.
        shards = table[np.where(padding, 0, self.shard_and_idx_to_entity).astype(np.int64), ...]
        shards[np.nonzero(padding)] = 0
        return shards

    def unshard_table(self, shards: Table) -> Table:
        """[shard, local id, ...] to [entity, ...], for an array or a tensor."""
        expected = self.shard_and_idx_to_entity.shape
        if _shape("shards", shards)[:2] != expected:
            raise ValueError(f"shards must have shape [{expected[0]}, {expected[1]}, ...], not {list(shards.shape)}")
        return shards[self.entity_to_shard.astype(np.int64), self.entity_to_idx.astype(np.int64)]

    def save(self, out_file: str | os.PathLike[str]) -> None:
        """Writes an `.npz` file, whole or not at all."""
        sharding_file.write(out_file, {field.name: getattr(self, field.name) for field in fields(self)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Sharding:
        """Reads a file saved by raykg or besskge. Nothing is unpickled."""
        try:
            return cls(**sharding_file.read(path, [field.name for field in fields(cls)]))
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load a sharding from {os.fspath(path)}: {error}") from error

    @cached_property
    def fingerprint(self) -> str:
        """A short hash that is equal for two shardings exactly if they put every entity in the same shard and row."""
        return digest(self.shard_and_idx_to_entity, self.shard_counts)

    def __repr__(self) -> str:
        return f"Sharding(n_entity={self.n_entity}, n_shard={self.n_shard})"


def _shape(name: str, table: Any) -> tuple[int, ...]:
    if not (isinstance(table, np.ndarray) or books.is_tensor(table)):
        raise TypeError(f"{name} must be a NumPy array or a tensor, not {type(table).__name__}; use numpy.asarray")
    return tuple(table.shape)
