"""The source with one sample for each triple: its text, in BERT's six fields."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from raykg import checks
from raykg.batches.padded.ragged import Ragged
from raykg.batches.padded.source import Column, SampleSource
from raykg.batches.padded.text_writer import N_MARKERS, TextSettings, TextWriter, global_triples, peer_tables
from raykg.batches.padded.tokens import checked_tokens
from raykg.graph.deferred import opened
from raykg.graph.digest import digest
from raykg.graph.partition import HEAD, RELATION, TAIL
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.kernels.kernel import Array
from raykg.kernels.windows import narrowed


class TripleText(SampleSource):
    """One sample for each triple: `[CLS] head [SEP] relation [SEP] tail [SEP]`.

    | Field            | dtype | Holds                                                   | Padding  |
    |------------------|-------|---------------------------------------------------------|----------|
    | `text`           | int32 | Token ids, after masking                                | `pad_id` |
    | `types`          | int32 | 1 for the relation and its separator, else 0            | 0        |
    | `attention_mask` | bool  | True for a token                                        | False    |
    | `labels`         | int32 | The original token where `loss_mask` is true, else -1   | -1       |
    | `loss_mask`      | bool  | True for a token to predict                             | False    |
    | `is_random`      | int32 | A scalar: 1 if the head or the tail was replaced        |          |

    Cutting shortens the longest of the three parts first, and keeps the separators.

    Args:
        entity_tokens: Each entity's token ids: what `tokenize_labels` returns, lists, or an Arrow array of lists.
        relation_tokens: The same for each relation, inverse ones included.
        mask_probability: How often a token is to be predicted. 80% of those become `mask_id`, and 10% a random token.
        corruption_probability: How often the head or the tail is replaced. The replacement has equally many tokens,
            so that a sample's length depends on no draw, and gives nothing away.
        cls_id: Like the other special ids: by default the tokenizer's, after `tokenize_labels`, and else BERT's.
    """

    _source: PartitionedTripleSet

    def __init__(
        self,
        triples: PartitionedTripleSet,
        entity_tokens: Any,
        relation_tokens: Any,
        *,
        mask_probability: float = 0.0,
        corruption_probability: float = 0.0,
        cls_id: int | None = None,
        sep_id: int | None = None,
        pad_id: int | None = None,
        mask_id: int | None = None,
    ) -> None:
        self._source = checks.instance("triples", triples, PartitionedTripleSet)
        if triples.dummy != "none":
            raise ValueError(f"TripleText needs whole triples, and these queries have no {triples.dummy}")
        entities, special_ids = checked_tokens("entity_tokens", entity_tokens)
        relations, _ = checked_tokens("relation_tokens", relation_tokens)
        sizes, n_entity = entities.lengths, triples.sharding.n_entity
        if len(sizes) != n_entity:
            raise ValueError(f"entity_tokens must have a list for each of the {n_entity} entities, not {len(sizes)}")
        masking = checks.number("mask_probability", mask_probability, maximum=1)
        corruption = checks.number("corruption_probability", corruption_probability, maximum=1)
        given = {"cls": cls_id, "sep": sep_id, "pad": pad_id, "mask": mask_id if masking else 0}
        self._text = TextSettings(masking, corruption, *(_special_id(special_ids, *item) for item in given.items()))

        # One list of lists, entities first, keeps the kernel simple.
        self._first_relation = n_entity
        tokens = Ragged.of_lengths(np.append(entities.values, relations.values), np.append(sizes, relations.lengths))
        self._tables = {
            "entities": triples.sharding.shard_and_idx_to_entity,
            "tokens": tokens.values,
            "token_offsets": tokens.offsets,
            **(peer_tables(sizes) if corruption else {}),
        }
        self._columns = {
            "text": Column("int32", 0),
            "types": Column("int32", 0),
            "attention_mask": Column("bool", 0, is_mask=True),
            "labels": Column("int32", 0),
            "loss_mask": Column("bool", 0),
            "is_random": Column("int32"),
        }
        self._make_writer = partial(TextWriter, self._text, self._first_relation)

    def _triples_of(self, shard: int, rows: Array | None = None) -> Array:
        partition = opened(self._source._partition(shard))
        return global_triples(
            partition, self._tables["entities"], np.arange(len(partition.row)) if rows is None else rows
        )

    def _measure(self, shard: int) -> Array:
        triples, sizes = self._triples_of(shard), np.diff(self._tables["token_offsets"])
        relation_sizes, last = sizes[self._first_relation :], triples[:, RELATION].max(initial=-1)
        if last >= len(relation_sizes):
            advice = "; inverse relations need their own" if self._source.inverse_triples else ""
            raise ValueError(f"relation_tokens has {len(relation_sizes)} lists, and none for relation {last}{advice}")
        lengths = sizes[triples[:, HEAD]] + relation_sizes[triples[:, RELATION]] + sizes[triples[:, TAIL]]
        return narrowed(lengths + N_MARKERS)[None]

    @cached_property
    def _lengths(self) -> list[Array]:
        return self._source._map_shards(self._measure)

    def _describe(self, shard: int, row: int) -> str:
        return f"the triple {tuple(self._triples_of(shard, np.array([row]))[0].tolist())}"

    def _settings(self) -> dict[str, Any]:
        tokens = digest(self._tables["tokens"], self._tables["token_offsets"])
        return {"source": "triple text", "tokens": tokens, **self._text._asdict()}

    def _check_cut(self, max_length: int, name_longest: Callable[[], str]) -> None:
        if max_length < N_MARKERS:
            raise ValueError(f"max_length must be at least {N_MARKERS}, for [CLS] and the separators, not {max_length}")


def _special_id(defaults: Mapping[str, int | None], name: str, given: int | None) -> int:
    chosen = defaults[name] if given is None else given
    if chosen is None:
        raise ValueError(f"the tokenizer has no {name} token; choose one with {name}_id")
    return checks.integer(f"{name}_id", chosen, maximum=checks.MAX_ID)
