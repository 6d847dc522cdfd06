"""Spelling out triples as tokens, in an actor. A sample's draws depend on the epoch, its shard and its row alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raykg.batches.padded.layout import PaddedStage, PaddedWork
from raykg.batches.padded.ragged import Ragged
from raykg.batches.padded.schedule import NO_SAMPLE
from raykg.checks import frozen
from raykg.graph.partition import HEAD, RELATION, TAIL
from raykg.kernels.kernel import Array, inline, kernel
from raykg.kernels.philox import TILE
from raykg.kernels.streams import draw, fill_words, new_scratch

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
class TextWriter(PaddedStage):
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
