"""The plan for batches of triples: their fields, and which shards' workers write them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from raykg.graph.partition import HEAD, LOCAL_COLUMNS, TAIL, Partition
from raykg.kernels.candidates import CandidateDraws
from raykg.kernels.grid import Grid
from raykg.kernels.kernel import Array
from raykg.kernels.negatives import Draws
from raykg.kernels.positives import Picker
from raykg.loading.plans.job import TALLY
from raykg.loading.plans.shard_data import ShardData
from raykg.loading.plans.triple_worker import TripleWorker
from raykg_actors.slots import Field


@dataclass(frozen=True, eq=False)
class TriplePlan:
    names: tuple[str, ...]
    """The fields to write."""
    is_global: bool
    mode: str
    grid: Grid
    picker: Picker
    copies: int
    batches_per_step: int
    n_steps: int
    shard_bs: int
    shard_counts: Array
    sharding_digest: str
    draws: Draws | None
    local_sampling: bool
    mask_on_gather: bool
    filtered: bool

    kind: ClassVar[str] = "triples"
    counters: ClassVar[tuple[str, ...]] = ("triples", "bytes")

    @property
    def n_shard(self) -> int:
        return self.grid.n_shard

    @property
    def row_side(self) -> int:
        """The entity, HEAD or TAIL, that is local to the device that scores the triple."""
        return LOCAL_COLUMNS[self.mode][0]

    @property
    def negatives_by_scorer(self) -> bool:
        """Whether a source shard's negatives depend on other shards' triples, whose actors must then draw them."""
        return self.draws is not None and self.draws.by_triple and not (self.local_sampling or self.is_global)

    def worker(self, shard: int, partition: Partition, tables: Mapping[str, Array], extra: ShardData) -> TripleWorker:
        return TripleWorker(self, partition, tables, extra)

    def writers(self, shards: range) -> range:
        filters_elsewhere = self.filtered and any(HEAD + TAIL - side != self.row_side for side in self.grid.sides)
        everyone = {"negative": self.negatives_by_scorer, "negative_mask": self.mask_on_gather or filters_elsewhere}
        return range(self.n_shard) if any(everyone.get(name) for name in self.names) else shards

    def fields(self, shards: range) -> dict[str, Field]:
        fields = {name: self._field(name, len(shards)) for name in self.names}
        return {**fields, TALLY: Field((1, len(shards), len(self.counters)), "int64")}

    def _field(self, name: str, n_own: int) -> Field:
        grid, front = self.grid, (self.batches_per_step, n_own)
        if name == "triple_weight":
            return Field((*front, grid.n_slots), "float32")
        if name == "negative_sort_idx" and isinstance(self.draws, CandidateDraws):
            return Field((*front, grid.n_slots, self.draws.n_candidates), "int32")
        if name in ("negative", "negative_mask") and self.draws:
            is_mask, lanes, width = name == "negative_mask", grid.n_shard, self.draws.n_negative
            rows = grid.negative_rows(self.draws.flat and not (is_mask and self.filtered))
            by_lane = (rows, lanes, width) if is_mask and not self.mask_on_gather else (lanes, rows, width)
            return Field(
                (*front, *((rows, lanes * width) if self.is_global else by_lane)), "bool" if is_mask else "int32"
            )
        has_blocks = self.mode == "ht_shardpair" and not self.is_global
        dtype = {"head": "int32", "relation": "int32", "tail": "int32", "triple_idx": "int64"}.get(name, "bool")
        return Field((*front, *((grid.n_blocks, grid.block_size) if has_blocks else (grid.n_slots,))), dtype)

    def split(self, arrays: dict[str, Array], n_steps: int) -> dict[str, Iterable[Array]]:
        return {
            name: arrays[name].reshape(n_steps, self.batches_per_step, *arrays[name].shape[1:]) for name in self.names
        }

    def report(self, counted: dict[str, int]) -> dict[str, Any]:
        return counted
