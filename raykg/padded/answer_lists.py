"""The source with one sample for each query: all of its known answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raykg import checks
from raykg.batches.stage import Stage
from raykg.caching import cached_property
from raykg.graph.partitioned import KnownTriples, PartitionedTripleSet
from raykg.graph.shards import HEAD, LOCAL_COLUMNS, TAIL, Partition, Shards, global_ids, query_keys_of
from raykg.kernels.answers import NO_QUERY, Answers, sorted_distinct
from raykg.kernels.kernel import Array
from raykg.padded.layout import PaddedLayout, PaddedWork, SampleSource
from raykg.padded.schedule import Ragged, narrowed

_NAMES = {HEAD: "head", TAIL: "tail"}


class AnswerLists(SampleSource):
    """One sample for each distinct query of `triples`, for k-vs-all training and filtered evaluation.

    The fields are int32, in global ids: `head` or `tail`, `relation`, and ascending `answers`, padded with 0.

    Args:
        triples: The partitioned set whose queries are the samples.
        side: What the answers are: "tail" for each (head, relation), or "head" for each (relation, tail).
        known: Where the answers come from: [triple, 3] in global ids, or a list of partitioned sets. By default,
            `triples` itself; otherwise, only what is given counts.
        allow_truncation: Let `max_length` cut lists. That is refused by default, since it corrupts filtered metrics.
    """

    by_shard: Shards

    def __init__(
        self, triples: PartitionedTripleSet, side: str = "tail", known: Any = None, *, allow_truncation: bool = False
    ) -> None:
        self.by_shard = checks.instance("triples", triples, PartitionedTripleSet).by_shard
        self._side = checks.choice("side", side, ("tail", "head"))
        self._allow_truncation = checks.flag("allow_truncation", allow_truncation)
        self._end = end = HEAD if side == "tail" else TAIL
        if triples.dummy == _NAMES[end]:
            raise ValueError(f"these queries have no {triples.dummy}, so side must be {triples.dummy!r}, not {side!r}")
        self._known = KnownTriples(known, triples, [end])
        self._queries = None
        if end not in LOCAL_COLUMNS[triples.partition_mode]:  # so a shard's own partition lacks its queries
            self._queries = self._known if known is None else KnownTriples(None, triples, [end])
        self.dtypes = {_NAMES[end]: "int32", "relation": "int32", "answers": "int32", "answers_mask": "bool"}
        self.groups = {"answers": 0, "answers_mask": 0}

    def fingerprint(self, source: Any) -> dict[str, Any]:
        return {"source": "answer lists", "side": self._side, "known triples": self._known.digest()}

    def for_shard(self, layout: PaddedLayout, source: Any, shard: int) -> Stage:
        return self._on_shard(shard)

    def _on_shard(self, shard: int) -> _TriplesOnShard:
        queries = self._queries.on_shard(shard)[0] if self._queries else None
        entities = self.by_shard.sharding.shard_and_idx_to_entity
        return _TriplesOnShard(self._end, queries, self._known.on_shard(shard), entities)

    def _lists(self, shard: int) -> _ShardLists:
        return self._on_shard(shard).index(self.by_shard.partition(shard))

    def _measure(self, shard: int) -> Array:
        return narrowed(self._lists(shard).lengths())[None]

    @cached_property
    def lengths(self) -> list[Array]:
        return self.by_shard.map(self._measure)

    def describe(self, shard: int, row: int) -> str:
        lists = self._lists(shard)
        return f"the query with {lists.name} {lists.entities[row]} and relation {lists.relations[row]}"

    def check_cut(self, max_length: int, name_longest: Callable[[], str]) -> None:
        if not self._allow_truncation:
            raise ValueError(
                f"max_length={max_length} would cut {name_longest()}, and cut answer lists corrupt filtered metrics. "
                "Raise max_length, or give AnswerLists allow_truncation=True"
            )


@dataclass(frozen=True, eq=False)
class _TriplesOnShard(Stage):
    """The triples whose `end` is on one shard. None stands for the partition that its actor holds already."""

    end: int
    queries: Partition | None
    known: Sequence[Partition | None]
    entities: Array

    def open(self, layout: PaddedLayout, partition: Partition) -> Stage:
        return self.index(partition)

    def index(self, partition: Partition) -> _ShardLists:
        end, known = self.end, [part or partition for part in self.known]
        answers = Answers.of(
            np.concatenate([query_keys_of(part.on_shard(end), end) for part in known]),
            np.concatenate([part.other_ends(end, self.entities) for part in known]),
        )
        if len(known) == 1 and known[0] is (self.queries or partition):  # The queries are those that have answers.
            keys, lists = answers.keys, np.arange(len(answers.keys), dtype=np.int32)
        else:
            keys = sorted_distinct(query_keys_of((self.queries or partition).on_shard(end), end))
            lists = answers.find(keys)
        return _ShardLists(
            _NAMES[end],
            global_ids(self.entities, partition.shard, keys >> 32),
            (keys & 0xFFFFFFFF).astype(np.int32),
            Ragged(checks.frozen(answers.values), checks.frozen(answers.starts)),
            np.append(lists, np.int32(NO_QUERY)),
        )


@dataclass(frozen=True, eq=False)
class _ShardLists(Stage):
    """One shard's queries, and their answers."""

    name: str
    entities: Array
    relations: Array
    answers: Ragged
    list_of_row: Array

    def lengths(self) -> Array:
        return np.asarray(np.append(self.answers.lengths, 0)[self.list_of_row[:-1]])

    def fill(self, work: PaddedWork) -> None:
        work.put(self.name, self.entities)
        work.put("relation", self.relations)
        work.put_lists("answers", self.answers, rows=self.list_of_row.take(work.rows))
        work.put_mask("answers_mask")
