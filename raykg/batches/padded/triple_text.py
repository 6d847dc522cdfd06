"""The source with one sample for each triple: its text, in BERT's six fields."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from raykg import checks
from raykg.batches.padded.layout import PaddedLayout, PaddedStage
from raykg.batches.padded.ragged import Ragged
from raykg.batches.padded.source import SampleSource
from raykg.batches.padded.text_writer import LIST_FIELDS, N_MARKERS, TextSettings, TextWriter, peer_tables
from raykg.batches.padded.tokens import checked_tokens
from raykg.caching import cached_property
from raykg.graph.digest import digest
from raykg.graph.partition import HEAD, RELATION, TAIL
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.graph.shards import ShardedTriples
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
        triples: The partitioned set whose triples are the samples.
        entity_tokens: Each entity's token ids: what `tokenize_labels` returns, lists, or an Arrow array of lists.
        relation_tokens: The same for each relation, inverse ones included.
        mask_probability: How often a token is to be predicted. 80% of those become `mask_id`, and 10% a random token.
        corruption_probability: How often the head or the tail is replaced. The replacement has equally many tokens,
            so that a sample's length depends on no draw, and gives nothing away.
        cls_id: Like the other special ids: by default the tokenizer's, after `tokenize_labels`, and else BERT's.
    """

    by_shard: ShardedTriples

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
        self.by_shard = checks.instance("triples", triples, PartitionedTripleSet).by_shard
        self._has_inverses = triples.inverse_triples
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
        text = TextSettings(masking, corruption, *(_special_id(special_ids, *item) for item in given.items()))

        # One list of lists, entities first, keeps the kernel simple.
        tokens = Ragged.of_lengths(np.append(entities.values, relations.values), np.append(sizes, relations.lengths))
        peers = peer_tables(sizes) if corruption else None
        self._writer = TextWriter(text, tokens, n_entity, triples.sharding.shard_and_idx_to_entity, peers)
        self.dtypes, self.groups = {**LIST_FIELDS, "is_random": "int32"}, dict.fromkeys(LIST_FIELDS, 0)

    def fingerprint(self, source: Any) -> dict[str, Any]:
        return {"source": "triple text", "tokens": digest(*self._writer.tokens), **self._writer.text._asdict()}

    def for_shard(self, layout: PaddedLayout, source: Any, shard: int) -> PaddedStage:
        return self._writer

    def _triples_of(self, shard: int, rows: Array | None = None) -> Array:
        return self.by_shard.partition(shard).global_triples(self._writer.entities, rows)

    def _measure(self, shard: int) -> Array:
        triples, sizes = self._triples_of(shard), self._writer.tokens.lengths
        relation_sizes, last = sizes[self._writer.first_relation :], triples[:, RELATION].max(initial=-1)
        if last >= len(relation_sizes):
            advice = "; inverse relations need their own" if self._has_inverses else ""
            raise ValueError(f"relation_tokens has {len(relation_sizes)} lists, and none for relation {last}{advice}")
        lengths = sizes[triples[:, HEAD]] + relation_sizes[triples[:, RELATION]] + sizes[triples[:, TAIL]]
        return narrowed(lengths + N_MARKERS)[None]

    @cached_property
    def lengths(self) -> list[Array]:
        return self.by_shard.map(self._measure)

    def describe(self, shard: int, row: int) -> str:
        return f"the triple {tuple(self._triples_of(shard, np.array([row]))[0].tolist())}"

    def check_cut(self, max_length: int, name_longest: Callable[[], str]) -> None:
        if max_length < N_MARKERS:
            raise ValueError(f"max_length must be at least {N_MARKERS}, for [CLS] and the separators, not {max_length}")


def _special_id(defaults: Mapping[str, int | None], name: str, given: int | None) -> int:
    chosen = defaults[name] if given is None else given
    if chosen is None:
        raise ValueError(f"the tokenizer has no {name} token; choose one with {name}_id")
    return checks.integer(f"{name}_id", chosen, maximum=checks.MAX_ID)
