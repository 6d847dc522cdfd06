"""The source with one sample for each triple: its text, in BERT's six fields."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from raykg import checks
from raykg.batches.padded.layout import PaddedLayout, PaddedStage
from raykg.batches.padded.ragged import Ragged
from raykg.batches.padded.source import SampleSource
from raykg.batches.padded.text_writer import LIST_FIELDS, N_MARKERS, TextSettings, TextWriter, peer_tables
from raykg.batches.padded.tokens import checked_tokens, common_special_ids
from raykg.caching import cached_property
from raykg.graph.digest import digest
from raykg.graph.partition import HEAD, RELATION, TAIL
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.graph.shards import ShardedTriples
from raykg.kernels.kernel import Array
from raykg.kernels.windows import narrowed

if TYPE_CHECKING:
    from torch import Tensor

_KEYWORDS = {"input_ids": "text", "token_type_ids": "types", "attention_mask": "attention_mask"}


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
        cls_id: Like the other special ids: by default the tokenizer's, after `tokenize_labels`. With plain lists it
            must be given, as must `sep_id`, `pad_id` and, for masking, `mask_id`.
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
        both = checked_tokens("entity_tokens", entity_tokens), checked_tokens("relation_tokens", relation_tokens)
        (entities, relations), special_ids = (each.lists for each in both), common_special_ids(*both)
        sizes, n_entity = entities.lengths, triples.sharding.n_entity
        if len(sizes) != n_entity:
            raise ValueError(f"entity_tokens must have a list for each of the {n_entity} entities, not {len(sizes)}")
        masking = checks.number("mask_probability", mask_probability, maximum=1)
        corruption = checks.number("corruption_probability", corruption_probability, maximum=1)
        given = {"cls": cls_id, "sep": sep_id, "pad": pad_id, "mask": mask_id if masking else 0}
        text = TextSettings(masking, corruption, *_chosen_ids(given, special_ids))
        _refuse_markers("entity_tokens", entities, text)
        _refuse_markers("relation_tokens", relations, text)

        # One list of lists, entities first, keeps the kernel simple.
        tokens = Ragged.of_lengths(np.append(entities.values, relations.values), np.append(sizes, relations.lengths))
        peers = peer_tables(sizes) if corruption else None
        self._writer = TextWriter(text, tokens, n_entity, triples.sharding.shard_and_idx_to_entity, peers)
        self.dtypes, self.groups = {**LIST_FIELDS, "is_random": "int32"}, dict.fromkeys(LIST_FIELDS, 0)

    def encode(self, head: Any, relation: Any, tail: Any, max_length: int | None = None) -> dict[str, Tensor]:
        """Spells any triples as the batches do, without masking or corruption, for a Hugging Face model.

        Args:
            head: Global ids, as a tensor, an array, a list or one number. The three are broadcast together.
            relation: The same.
            tail: The same.
            max_length: Cut longer texts. Give what the `PaddedBatchSampler` was given.

        Returns:
            `input_ids`, `token_type_ids` and `attention_mask`, each int64 [triple, width], on the device of the ids.
            The triples are flattened, so reshape the model's scores to the shape of the ids.
        """
        import torch  # not at the top: actors can do without it

        writer, given = self._writer, {"head": head, "relation": relation, "tail": tail}
        device = next((ids.device for ids in given.values() if isinstance(ids, torch.Tensor)), "cpu")
        columns = [np.asarray(ids.cpu() if isinstance(ids, torch.Tensor) else ids) for ids in given.values()]
        n_entity, n_relation = writer.first_relation, len(writer.tokens.offsets) - 1 - writer.first_relation
        for name, ids, end in zip(given, columns, (n_entity, n_relation, n_entity)):
            checks.in_range(name, ids, end)
        triples = np.stack([ids.ravel().astype(np.int64) for ids in np.broadcast_arrays(*columns)], axis=1)
        limit = checks.MAX_ID if max_length is None else checks.integer("max_length", max_length, N_MARKERS)
        fields = writer.spelt(triples, limit)
        return {name: torch.from_numpy(fields[field]).to(device, torch.int64) for name, field in _KEYWORDS.items()}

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


def _chosen_ids(given: Mapping[str, int | None], of_tokenizer: Mapping[str, int]) -> list[int]:
    chosen = {f"{name}_id": of_tokenizer.get(name) if number is None else number for name, number in given.items()}
    if missing := [name for name, number in chosen.items() if number is None]:
        cause = "the tokenizer has no such token" if of_tokenizer else "these token ids do not tell their tokenizer's"
        raise ValueError(
            f"TripleText needs {', '.join(missing)}, since {cause}. Pass the model's own, as in "
            f"{missing[0]}=tokenizer.{missing[0][:-3]}_token_id, or choose tokens that stand in for them"
        )
    return [checks.integer(name, number, maximum=checks.MAX_ID) for name, number in chosen.items()]


def _refuse_markers(name: str, tokens: Ragged, text: TextSettings) -> None:
    """A tokenizer adds its markers to every text unless it is told not to, and a triple would then have them twice."""
    values, offsets = tokens
    if not len(values) or not tokens.lengths.all():
        return
    if (values[offsets[:-1]] == text.cls_id).all() or (values[offsets[1:] - 1] == text.sep_id).all():
        raise ValueError(
            f"every list of {name} already begins with cls_id or ends with sep_id, which TripleText adds; "
            "use tokenize_labels, or call the tokenizer with add_special_tokens=False"
        )
