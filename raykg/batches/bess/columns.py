"""The stages that give one value for each triple."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from raykg.batches.bess.layout import ALL, BessLayout, BessStage, BessWork
from raykg.batches.bess.values import TripleValues
from raykg.batches.layout import TALLY
from raykg.batches.stage import Field
from raykg.caching import cached_property
from raykg.graph.digest import digest
from raykg.graph.partition import HEAD
from raykg.graph.shards import ShardedTriples
from raykg.kernels.kernel import Array
from raykg.store.lazy_rows import map_rows


@dataclass(frozen=True, eq=False)
class ExtraColumn(BessStage):
    """A value that the set has for each triple, such as its time."""

    name: str
    values: TripleValues

    def fields(self, layout: BessLayout) -> dict[str, Field]:
        return {self.name: layout.per_triple(self.values.columns[0].dtype.name)}

    def fingerprint(self, source: ShardedTriples) -> dict[str, Any]:
        return {f"column {self.name}": digest(np.array(source.summarise(digest, self.values.columns[0]), "S"))}

    def for_shard(self, layout: BessLayout, source: ShardedTriples, shard: int) -> ExtraColumn:
        return replace(self, values=self.values.around(source, shard, layout.scoring_end))

    def fill(self, work: BessWork) -> None:
        work.put(self.name, self.values.take(work.rows))


@dataclass(frozen=True)
class Masks(BessStage):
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


class TripleRows(BessStage):
    """`triple_idx`: each triple's row in the partitioned set."""

    def fields(self, layout: BessLayout) -> dict[str, Field]:
        return {"triple_idx": layout.per_triple("int64")}

    def fill(self, work: BessWork) -> None:
        first = work.layout.picker.counts[: work.shard * work.layout.grid.n_blocks].sum()
        work.put("triple_idx", np.where(work.rows < 0, 0, work.rows.astype(np.int64) + first))


class ReplacedSides(BessStage):
    """`corrupt_head`: true where the triple's negatives replace its head."""

    def fields(self, layout: BessLayout) -> dict[str, Field]:
        return {"corrupt_head": layout.per_triple("bool")}

    def fill(self, work: BessWork) -> None:
        grid = work.layout.grid
        work.out.put("corrupt_head", (ALL, work.own), np.array(grid.sides)[grid.side_of_row] == HEAD)


@dataclass(frozen=True, eq=False)
class TripleWeights(BessStage):
    """`triple_weight`, in proportion to `1 / sqrt(count(h, r) + count(r, t) + smoothing)`, and summing to `total`."""

    triples: ShardedTriples
    smoothing: float
    total: int

    def fields(self, layout: BessLayout) -> dict[str, Field]:
        return {"triple_weight": Field((layout.grid.n_rows,), "float32")}

    def for_shard(self, layout: BessLayout, source: ShardedTriples, shard: int) -> BessStage:
        return _ShardWeights(self._weights.around(source, shard, layout.scoring_end), self.total)

    @cached_property
    def _weights(self) -> TripleValues:
        return TripleValues([map_rows(partial(_weights_of, self.smoothing), self.triples.frequencies())])


@dataclass(frozen=True, eq=False)
class _ShardWeights(BessStage):
    weights: TripleValues
    total: int

    def fill(self, work: BessWork) -> None:
        weights = self.weights.take(work.picks.rows).astype(np.float64)
        sums = weights.sum(axis=(1, 2), keepdims=True)
        work.put("triple_weight", weights * (self.total / np.where(sums > 0, sums, 1)))


def _weights_of(smoothing: float, counts: Array) -> Array:
    return np.asarray(1 / np.sqrt(counts.astype(np.float64) + smoothing), np.float32)
