"""Reads a stored split back as a dataset has it: in global ids, and in the order of the input."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from raykg.checks import frozen
from raykg.graph.findings import first_rows
from raykg.graph.partition import HEAD, TAIL
from raykg.graph.whole import TRIPLES_AT_A_TIME, TripleChunk
from raykg.store.blocks import Blocks


def iter_triples(blocks: Blocks, columns: Mapping[str, str]) -> Iterator[TripleChunk]:
    """Yields the triples shard by shard, in chunks. `columns` maps the names to yield to those that `blocks` knows."""
    entities = blocks.sharding.shard_and_idx_to_entity
    for shard, table in enumerate(entities):
        stored = blocks.around("triples", shard, HEAD)
        values = {name: blocks.around(column, shard, HEAD) for name, column in columns.items()}
        block_ends = blocks.sizes(shard, HEAD).cumsum()
        for run in _runs(len(stored)):
            triples = stored[run].copy()
            sizes = np.diff(block_ends.clip(run.start, run.stop), prepend=run.start)
            triples[:, HEAD] = table.take(triples[:, HEAD])
            triples[:, TAIL] = entities.take(np.repeat(np.arange(len(sizes)) * len(table), sizes) + triples[:, TAIL])
            yield frozen(triples), {name: frozen(column[run]) for name, column in values.items()}


def read_triples(blocks: Blocks) -> NDArray[np.int32]:
    """Returns int32 [triple, 3]."""
    whole = np.empty((blocks.counts.sum(), 3), np.int32)
    for triples, columns in iter_triples(blocks, {"position": "position"}):
        _scatter(triples, columns["position"], whole)
    return frozen(whole)


def read_rows(blocks: Blocks, column: str, row_shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Returns a stored column as [triple, *row_shape]."""
    whole = np.empty((blocks.counts.sum(), *row_shape), dtype)
    for shard in range(len(blocks.counts)):
        values, positions = (blocks.around(name, shard, HEAD) for name in (column, "position"))
        for run in _runs(len(values)):
            _scatter(values[run], positions[run], whole)
    return frozen(whole)


def read_candidates(blocks: Blocks, column: str) -> NDArray[np.int32] | None:
    """Returns "neg_heads" or "neg_tails" as int32 [1 or triple, candidate], or None if the split has none."""
    width = blocks.split.candidates.get(column)
    return blocks.shared_candidates(column) if width is None else read_rows(blocks, column, (width,), np.int32)


def count_duplicates(blocks: Blocks, columns: Collection[str]) -> int:
    """Counts the triples that repeat an earlier one in these stored columns too. A triple's copies share its block."""
    n_duplicate, n_relation = 0, blocks.files.manifest.n_relation_type
    for shard in range(len(blocks.counts)):
        cuts = blocks.sizes(shard, HEAD).cumsum()[:-1]
        arrays = (np.split(blocks.around(column, shard, HEAD), cuts) for column in ("triples", *columns))
        for triples, *values in zip(*arrays):
            n_duplicate += len(triples) - len(first_rows(triples, blocks.sharding.n_entity, n_relation, values))
    return n_duplicate


def _runs(n_row: int) -> Iterator[slice]:
    return (slice(start, start + TRIPLES_AT_A_TIME) for start in range(0, n_row, TRIPLES_AT_A_TIME))


def _scatter(rows: NDArray[Any], positions: NDArray[Any], whole: NDArray[Any]) -> None:
    """`whole[positions] = rows`, which NumPy does several times faster if each row is a single item."""
    item = np.dtype((np.void, rows[:1].nbytes))
    whole.reshape(-1).view(item)[positions] = rows.reshape(-1).view(item)
