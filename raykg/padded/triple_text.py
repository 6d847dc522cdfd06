"""The source with one sample for each triple: its text, in BERT's six fields, which an actor spells out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raykg import checks
from raykg.batches.stage import Stage
from raykg.caching import cached_property
from raykg.checks import frozen
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.graph.shards import HEAD, RELATION, TAIL, Shards
from raykg.ids.hashing import digest
from raykg.kernels.kernel import Array, inline, kernel
from raykg.kernels.philox import TILE
from raykg.kernels.streams import draw, fill_words, new_scratch
from raykg.padded.layout import PaddedLayout, PaddedWork, SampleSource
from raykg.padded.schedule import NO_SAMPLE, Ragged, narrowed
from raykg.padded.tokens import checked_tokens, common_special_ids

if TYPE_CHECKING:
    from torch import Tensor


N_MARKERS = 4  # [CLS] and three [SEP]
_NO_LABEL = -1
LIST_FIELDS = {"text": "int32", "types": "int32", "attention_mask": "bool", "labels": "int32", "loss_mask": "bool"}
_SPELLED = ("text", "types", "labels", "loss_mask")
# A sample has one stream for each purpose.
_WHETHER_TO_CORRUPT, _REPLACEMENT, _MASKING = range(3)


class TextSettings(NamedTuple):
    """The probabilities and special token ids that `TripleText` was given."""

    mask_probability: float
    corruption_probability: float
    cls_id: int
    sep_id: int
    pad_id: int
    mask_id: int


def peer_tables(lengths: Array) -> tuple[Array, Array]:
    """The entities in order of length, and where each length starts. Those of one length are *peers*."""
    starts = np.concatenate([[0], np.bincount(lengths).cumsum()]).astype(np.int32)
    return frozen(np.argsort(lengths, kind="stable").astype(np.int32)), frozen(starts)


@dataclass(frozen=True, eq=False)
class TextWriter(Stage):
    """The stage that writes the fields of `TripleText` in an actor."""

    text: TextSettings
    tokens: Ragged
    """The entities' tokens and then, from list `first_relation` on, the relations'."""
    first_relation: int
    entities: Array
    """The sharding's `shard_and_idx_to_entity`."""
    peers: tuple[Array, Array] | None
    """None if no triple is corrupted."""

    def fill(self, work: PaddedWork) -> None:
        text, (tokens, offsets), real = self.text, self.tokens, work.rows != NO_SAMPLE
        lists, is_random = np.zeros((*real.shape, 3), np.int64), np.zeros(real.shape, np.int32)
        lists[real] = work.partition.global_triples(self.entities, work.rows[real])
        lists[..., RELATION] += self.first_relation
        if self.peers:
            chance = _threshold(text.corruption_probability)
            _corrupt(lists, is_random, work.rows, work.key, work.shard, chance, offsets, *self.peers)
        if "is_random" in work:
            work.claim("is_random")[...] = is_random
        work.put_mask("attention_mask")
        if any(name in work for name in _SPELLED):
            place = work.placements[0]
            size = place.starts[-1] + place.widths[-1] * real.shape[1]
            ids, types, labels, chosen = (
                work.claim(name) if name in work else np.empty(size, LIST_FIELDS[name]) for name in _SPELLED
            )
            _spell(ids, types, labels, chosen, *place, lists, tokens, offsets, text.cls_id, text.sep_id, text.pad_id)
            chance = _threshold(text.mask_probability)
            _mask(ids, labels, chosen, *place, work.rows, work.key, work.shard, chance, tokens, text.mask_id)

    def spelt(self, triples: Array, max_length: int) -> dict[str, Array]:
        """`text`, `types` and `attention_mask`, each [triple, width], for int64 [triple, 3], with no draws."""
        text, (tokens, offsets) = self.text, self.tokens
        lists = triples + np.array([0, self.first_relation, 0])
        lengths = np.minimum((offsets[lists + 1] - offsets[lists]).sum(axis=1) + N_MARKERS, max_length)
        shape = len(lists), lengths.max(initial=0)
        ids, types, labels, chosen = (np.empty(shape[0] * shape[1], LIST_FIELDS[name]) for name in _SPELLED)
        place = np.zeros(1, np.int64), np.array([shape[1]], np.int64), lengths[None]
        _spell(ids, types, labels, chosen, *place, lists[None], tokens, offsets, text.cls_id, text.sep_id, text.pad_id)
        is_token = np.arange(shape[1]) < lengths[:, None]
        return {"text": ids.reshape(shape), "types": types.reshape(shape), "attention_mask": is_token}


def _threshold(probability: float) -> int:
    """A random word is below this with that probability."""
    return round(probability * 2**32)


@kernel
def _corrupt(
    lists: Array,
    is_random: Array,
    rows: Array,
    key: int,
    shard: int,
    chance: int,
    offsets: Array,
    peers: Array,
    peer_starts: Array,
) -> None:
    words, drawn, others = new_scratch(), np.empty(1, np.int32), np.empty(1, np.int32)
    for batch, i in np.ndindex(rows.shape):
        row = np.int64(rows[batch, i])
        fill_words(words, 2, (key, shard, row, np.int64(_WHETHER_TO_CORRUPT)), 0)  # type: ignore[arg-type]
        if row == NO_SAMPLE or words[0] >= chance:
            continue
        for side in (HEAD, TAIL) if words[1] & 1 else (TAIL, HEAD):  # the second, if the first has no peer
            entity = lists[batch, i, side]
            length = offsets[entity + 1] - offsets[entity]
            others[0] = peer_starts[length + 1] - peer_starts[length] - 1
            if others[0]:
                stream = key, shard, row, np.int64(_REPLACEMENT)
                draw(drawn, stream, np.int64(0), np.int64(1), peer_starts[length : length + 1], others, words)  # type: ignore[arg-type]
                # Peers ascend, so stepping over the entity itself leaves the others equally likely.
                lists[batch, i, side] = peers[drawn[0] + (peers[drawn[0]] >= entity)]
                is_random[batch, i] = 1
                break


@kernel
def _spell(
    text: Array,
    types: Array,
    labels: Array,
    maskable: Array,
    starts: Array,
    widths: Array,
    lengths: Array,
    lists: Array,
    tokens: Array,
    offsets: Array,
    cls_id: int,
    sep_id: int,
    pad_id: int,
) -> None:
    sizes = np.empty(3, np.int64)
    for batch, i in np.ndindex(lengths.shape):
        at = starts[batch] + i * widths[batch]
        for cell in range(np.uint64(at), np.uint64(at + widths[batch])):
            text[cell], types[cell], labels[cell], maskable[cell] = pad_id, 0, _NO_LABEL, False
        if not lengths[batch, i]:
            continue
        for part in range(3):
            sizes[part] = offsets[lists[batch, i, part] + 1] - offsets[lists[batch, i, part]]
        _shorten(sizes, lengths[batch, i] - N_MARKERS)
        text[at] = cls_id
        for part in range(3):
            first = offsets[lists[batch, i, part]]
            for k in range(sizes[part]):
                to = np.uint64(at + 1 + k)
                text[to], types[to], maskable[to] = tokens[np.uint64(first + k)], part == RELATION, True
            at += sizes[part] + 1
            text[at], types[at] = sep_id, part == RELATION


@inline
def _shorten(sizes: Array, room: Any) -> None:
    """Takes one token after another from the longest part; from the last, of equals."""
    for part in range(3):
        sizes[part] = min(sizes[part], room)
    for _ in range(sizes.sum() - room):
        sizes[2 - np.argmax(sizes[::-1])] -= 1


@kernel
def _mask(
    text: Array,
    labels: Array,
    chosen: Array,
    starts: Array,
    widths: Array,
    lengths: Array,
    rows: Array,
    key: int,
    shard: int,
    chance: int,
    tokens: Array,
    mask_id: int,
) -> None:
    """`chosen` comes in true for every token that is no marker."""
    words = np.zeros(2 * widths.max() + TILE, np.uint32)
    for batch, i in np.ndindex(lengths.shape):
        stream = key, shard, np.int64(rows[batch, i]), np.int64(_MASKING)
        fill_words(words, 2 * lengths[batch, i] if chance else 0, stream, 0)  # type: ignore[arg-type]
        for k in range(lengths[batch, i]):
            cell, word = np.uint64(starts[batch] + i * widths[batch] + k), np.int64(words[2 * k])
            chosen[cell] &= word < chance
            if chosen[cell]:
                labels[cell] = text[cell]
                if 10 * word < 8 * chance:
                    text[cell] = mask_id
                elif 10 * word < 9 * chance:
                    text[cell] = tokens[int(words[2 * k + 1] / 2**32 * len(tokens))]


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

    by_shard: Shards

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

    def for_shard(self, layout: PaddedLayout, source: Any, shard: int) -> Stage:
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
