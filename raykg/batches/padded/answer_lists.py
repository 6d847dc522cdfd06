"""The source with one sample for each query: all of its known answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from raykg import checks
from raykg.batches.padded.padding import Sheet
from raykg.batches.padded.ragged import Ragged
from raykg.batches.padded.source import Column, SampleSource
from raykg.graph.deferred import opened
from raykg.graph.partition import HEAD, LOCAL_COLUMNS, TAIL, Partition
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.graph.queries import KnownTriples, query_keys
from raykg.kernels.answers import NO_QUERY, Answers
from raykg.kernels.kernel import Array
from raykg.kernels.windows import narrowed

_NAMES = {HEAD: "head", TAIL: "tail"}


class AnswerLists(SampleSource):
    """One sample for each distinct query of `triples`, for k-vs-all training and filtered evaluation.

    The fields are int32, in global ids: `head` or `tail`, `relation`, and ascending `answers`, padded with 0.

    Args:
        side: What the answers are: "tail" for each (head, relation), or "head" for each (relation, tail).
        known: Where the answers come from: [triple, 3] in global ids, or a list of partitioned sets. By default,
            `triples` itself; otherwise, only what is given counts.
        allow_truncation: Let `max_length` cut lists. That is refused by default, since it corrupts filtered metrics.
    """

    _source: PartitionedTripleSet

    def __init__(
        self, triples: PartitionedTripleSet, side: str = "tail", known: Any = None, *, allow_truncation: bool = False
    ) -> None:
        self._source = checks.instance("triples", triples, PartitionedTripleSet)
        self._side = checks.choice("side", side, ("tail", "head"))
        self._allow_truncation = checks.flag("allow_truncation", allow_truncation)
        self._kept = kept = HEAD if side == "tail" else TAIL
        if triples.dummy == _NAMES[kept]:
            raise ValueError(f"these queries have no {triples.dummy}, so side must be {triples.dummy!r}, not {side!r}")
        self._known = KnownTriples(known, triples, [kept])
        self._queries = None
        if kept not in LOCAL_COLUMNS[triples.partition_mode]:  # so a shard's own partition lacks its queries
            self._queries = self._known if known is None else KnownTriples(None, triples, [kept])
        self._columns = {
            _NAMES[kept]: Column("int32"),
            "relation": Column("int32"),
            "answers": Column("int32", 0),
            "answers_mask": Column("bool", 0, is_mask=True),
        }
        self._tables = {"entities": triples.sharding.shard_and_idx_to_entity}
        self._make_writer = partial(_AnswerWriter, kept)

    def _extra(self, shard: int) -> _Around:
        return _Around(self._queries.around(shard)[0] if self._queries else None, self._known.around(shard))

    def _writer(self, shard: int) -> _AnswerWriter:
        return _AnswerWriter(self._kept, opened(self._source._partition(shard)), self._tables, self._extra(shard))

    def _measure(self, shard: int) -> Array:
        return narrowed(self._writer(shard).lengths())[None]

    @cached_property
    def _lengths(self) -> list[Array]:
        return self._source._map_shards(self._measure)

    def _describe(self, shard: int, row: int) -> str:
        writer = self._writer(shard)
        return f"the query with {_NAMES[self._kept]} {writer.entities[row]} and relation {writer.relations[row]}"

    def _settings(self) -> dict[str, Any]:
        return {"source": "answer lists", "side": self._side, "known triples": self._known.fingerprint()}

    def _check_cut(self, max_length: int, name_longest: Callable[[], str]) -> None:
        if not self._allow_truncation:
            raise ValueError(
                f"max_length={max_length} would cut {name_longest()}, and cut answer lists corrupt filtered metrics. "
                "Raise max_length, or give AnswerLists allow_truncation=True"
            )


class _Around(NamedTuple):
    """Triples around one shard. None stands for the partition that its actor holds already."""

    queries: Partition | None
    known: Sequence[Partition | None]


class _AnswerWriter:
    def __init__(self, kept: int, partition: Partition, tables: Mapping[str, Array], around: _Around) -> None:
        self._name = _NAMES[kept]
        keys = np.unique(query_keys(opened(around.queries or partition).around(kept), kept))
        self.entities = tables["entities"][partition.shard, keys >> 32]
        self.relations = (keys & 0xFFFFFFFF).astype(np.int32)
        known = [opened(part or partition) for part in around.known]
        answers = Answers.of(known, kept, lambda part: part.far_ends(kept, tables["entities"]))
        self._answers = Ragged(checks.frozen(answers.values), checks.frozen(answers.starts))
        self._list_of_row = np.append(answers.find(keys), np.int32(NO_QUERY))

    def lengths(self) -> Array:
        return np.asarray(np.append(self._answers.lengths, 0)[self._list_of_row[:-1]])

    def write(self, sheet: Sheet) -> None:
        sheet.put(self._name, self.entities)
        sheet.put("relation", self.relations)
        sheet.pad("answers", 0, self._answers, rows=self._list_of_row[sheet.rows])
