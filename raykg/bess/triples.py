"""The stages that give each triple's own values: its ids, its mask and its columns."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from raykg.batches.stage import TALLY, Field, Stage
from raykg.bess.layout import ALL, IDS, BessLayout, BessWork, as_slice
from raykg.caching import cached_property
from raykg.graph.shards import HEAD, TAIL, Partition, Shards, global_ids, loaded, map_rows
from raykg.ids.hashing import digest
from raykg.kernels.kernel import Array
from raykg.kernels.positives import gather, gather_ids


def with_padding_row(array: Array, value: int) -> Array:
    """Appends a row of `value`. An empty partition gives the row number NO_TRIPLE, -1, and so gets that last row."""
    return np.concatenate([array, np.full((1, *array.shape[1:]), value, array.dtype)])


class TripleValues:
    """Looks up the triples' values in `columns`, each [triple, ...], giving `filler` for a batch's padding.

    A store's columns are read by the process that first looks them up.
    """

    def __init__(self, columns: Sequence[Any], filler: int = 0) -> None:
        self.columns, self._filler = columns, filler
        # The stages of one worker share their values.
        self._shares: weakref.WeakValueDictionary[tuple[int, int], TripleValues] = weakref.WeakValueDictionary()

    def on_shard(self, triples: Shards, shard: int, end: int) -> TripleValues:
        """The values of the triples whose `end` is on that shard."""
        share = self._shares.get((shard, end))
        if share is None:
            columns = [triples.on_shard(column, shard, end) for column in self.columns]
            share = self._shares[shard, end] = TripleValues(columns, self._filler)
        return share

    @property
    def triple_bytes(self) -> int:
        """The size of one triple's values."""
        return sum(column.dtype.itemsize * int(np.prod(column.shape[1:])) for column in self.columns)

    def take(self, rows: Array, columns: Array | int = 0) -> Array:
        """The value of each of `rows`, in the matching one of `columns`."""
        return np.asarray(self.table.take(rows.astype(np.int64) * len(self.columns) + columns, axis=0))

    @cached_property
    def table(self) -> Array:
        """[triple * column, ...], so that a triple's values share a cache line."""
        table = with_padding_row(np.stack([loaded(column) for column in self.columns], axis=1), self._filler)
        return table.reshape(-1, *table.shape[2:])

    def __reduce__(self) -> tuple[Any, ...]:
        if all(isinstance(column, np.ndarray) for column in self.columns):
            return _with_table, (self.table, len(self.columns))  # which an actor maps, and need not copy
        return TripleValues, (self.columns, self._filler)


def _with_table(table: Array, n_columns: int) -> TripleValues:
    values = TripleValues([table[column:-n_columns:n_columns] for column in range(n_columns)])
    vars(values)["table"] = table
    return values


@dataclass(frozen=True, eq=False)
class Triples(Stage):
    """Gathers the ids of the step's triples: local ones in the BESS layout, and global ones in the global layout."""

    dummy: str
    """The entity that a set of queries lacks, or "none"."""
    entities: Array | None
    """For the global layout, the sharding's `shard_and_idx_to_entity`."""
    partition: Partition | None = None

    def fields(self, layout: BessLayout) -> dict[str, Field]:
        return {name: layout.per_triple("int32") for name in IDS if name != self.dummy}

    def open(self, layout: BessLayout, partition: Partition) -> Triples:
        return Triples(self.dummy, self.entities, partition)

    def fill(self, work: BessWork) -> None:
        layout, grid, shards, out = work.layout, work.layout.grid, work.shards, work.out
        shape = work.n_batches, len(shards) * grid.n_rows
        cells = [out.arrays[name].reshape(shape) if name in out else np.empty(shape, np.int32) for name in IDS]
        blocks = np.arange(grid.n_blocks)
        heads = tails = work.own * grid.n_rows + blocks * grid.block_size
        if layout.has_blocks:
            # A tail goes to its own shard's device, and is written here if that device is this consumer's too.
            inside = (blocks >= shards.start) & (blocks < shards.stop)
            tails = np.where(inside, (blocks - shards.start) * grid.n_rows + work.shard * grid.block_size, -1)
        gather(
            work.partition.row, work.picks.rows.swapaxes(0, 1), cells[0], cells[1], cells[2], np.stack([heads, tails])
        )
        for name in filter(out.__contains__, IDS):
            out.claim(name, (ALL, ALL, work.shard) if name == "tail" and layout.has_blocks else (ALL, work.own))
        if self.entities is not None:
            for end in (HEAD, TAIL):
                ids = cells[end].reshape(work.n_batches, -1, grid.n_blocks, grid.block_size)[:, work.own]
                if end == layout.scoring_end:
                    ids[...] = global_ids(self.entities, work.shard, ids)
                elif layout.mode == "ht_shardpair":
                    ids[...] = global_ids(self.entities, blocks[:, None], ids)
        elif layout.has_blocks and "tail" in out:
            for others in filter(None, (range(shards.start), range(shards.stop, grid.n_shard))):
                self._supply_tails(work, others)

    def _supply_tails(self, work: BessWork, heads: range) -> None:
        """Writes the tails that this shard supplies to the shards `heads`, whose actors this consumer does not call."""
        layout = work.layout
        rows = layout.triple_order.pick(
            work.run, np.array(heads) * layout.grid.n_blocks + work.shard, layout.copies
        ).rows
        tails = self._column_tails[work.partition.counts[: heads.start, work.shard].sum() :]
        gather_ids(tails, rows.swapaxes(0, 1), work.out.claim("tail", (ALL, work.own, as_slice(heads))))

    @cached_property
    def _column_tails(self) -> Array:
        """A third of the column's bytes, so far more of it stays in the cache."""
        assert self.partition is not None
        return with_padding_row(self.partition.column[:, TAIL], 0)


@dataclass(frozen=True, eq=False)
class ExtraColumn(Stage):
    """A value that the set has for each triple, such as its time."""

    name: str
    values: TripleValues

    def fields(self, layout: BessLayout) -> dict[str, Field]:
        return {self.name: layout.per_triple(self.values.columns[0].dtype.name)}

    def cost(self, layout: BessLayout) -> tuple[int, list[Array]]:
        return self.values.triple_bytes, []

    def fingerprint(self, source: Shards) -> dict[str, Any]:
        return {f"column {self.name}": digest(np.array(source.summarise(digest, self.values.columns[0]), "S"))}

    def for_shard(self, layout: BessLayout, source: Shards, shard: int) -> ExtraColumn:
        return replace(self, values=self.values.on_shard(source, shard, layout.scoring_end))

    def fill(self, work: BessWork) -> None:
        work.put(self.name, self.values.take(work.rows))


@dataclass(frozen=True)
class Masks(Stage):
    """`triple_mask`, and any other masks that a user's `sample_triples` returns. It also counts the real triples."""

    names: tuple[str, ...]

    def fields(self, layout: BessLayout) -> dict[str, Field]:
        return {
            **{name: layout.per_triple("bool") for name in self.names},
            TALLY: Field((len(layout.counters),), "int64", is_hidden=True),
        }

    def fill(self, work: BessWork) -> None:
        masks = {name: mask[:, work.shard] for name, mask in work.run.user_results.items() if name in self.names}
        real = masks.setdefault("triple_mask", work.picks.real)
        for name, mask in masks.items():
            work.put(name, mask)
        work.claim(TALLY)[:, 0] = real.reshape(work.run.n_steps, -1).view(np.uint8).sum(axis=1, dtype=np.uint32)


class TripleRows(Stage):
    """`triple_idx`: each triple's row in the partitioned set."""

    def fields(self, layout: BessLayout) -> dict[str, Field]:
        return {"triple_idx": layout.per_triple("int64")}

    def fill(self, work: BessWork) -> None:
        first = work.layout.triple_order.counts[: work.shard * work.layout.grid.n_blocks].sum()
        work.put("triple_idx", np.where(work.rows < 0, 0, work.rows.astype(np.int64) + first))


class ReplacedSides(Stage):
    """`corrupt_head`: true where the triple's negatives replace its head."""

    def fields(self, layout: BessLayout) -> dict[str, Field]:
        return {"corrupt_head": layout.per_triple("bool")}

    def fill(self, work: BessWork) -> None:
        grid = work.layout.grid
        work.out.put("corrupt_head", (ALL, work.own), np.array(grid.sides)[grid.side_of_row] == HEAD)


@dataclass(frozen=True, eq=False)
class TripleWeights(Stage):
    """`triple_weight`, in proportion to `1 / sqrt(count(h, r) + count(r, t) + smoothing)`, and summing to `total`."""

    triples: Shards
    smoothing: float
    total: int

    def fields(self, layout: BessLayout) -> dict[str, Field]:
        return {"triple_weight": Field((layout.grid.n_rows,), "float32")}

    def for_shard(self, layout: BessLayout, source: Shards, shard: int) -> Stage:
        return _ShardWeights(self._weights.on_shard(source, shard, layout.scoring_end), self.total)

    def cost(self, layout: BessLayout) -> tuple[int, list[Array]]:
        return 4, []

    @cached_property
    def _weights(self) -> TripleValues:
        return TripleValues([map_rows(partial(_weights_of, self.smoothing), self.triples.frequencies())])


@dataclass(frozen=True, eq=False)
class _ShardWeights(Stage):
    weights: TripleValues
    total: int

    def fill(self, work: BessWork) -> None:
        weights = self.weights.take(work.picks.rows).astype(np.float64)
        sums = weights.sum(axis=(1, 2), keepdims=True)
        work.put("triple_weight", weights * (self.total / np.where(sums > 0, sums, 1)))


def _weights_of(smoothing: float, counts: Array) -> Array:
    return np.asarray(1 / np.sqrt(counts.astype(np.float64) + smoothing), np.float32)
