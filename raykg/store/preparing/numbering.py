"""Numbering more labels than one process can hold, by the rule in `raykg.readers.inputs`.

Two exchanges do it. The first slices labels by hash, which brings equal ones together whatever they look like. The
second slices the distinct labels by range, so that sorting each range sorts them all.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg import checks
from raykg.folders import Folder
from raykg.ids.arrays import to_batch
from raykg.ids.hashing import hash_values, spread
from raykg.ids.numbering import ranks, sort_order, types_of
from raykg.ids.vocabulary import IdSpace
from raykg.readers.interface import NODE_ROLES
from raykg.store.preparing.exchange import Question, Replies, cut, gathered, reply, slice_groups
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.workspace import Workspace

_SAMPLES_PER_GROUP = 64
_RANGES_PER_TASK = 4  # sorting text is slow, and slower in large pieces
_NO_TYPES = pa.schema(dict.fromkeys(NODE_ROLES, pa.large_string())).empty_table()


class Numbered(NamedTuple):
    """The ids of one kind of label, and the answers to the chunks' questions."""

    space: IdSpace
    type_offsets: dict[str, int] | None
    ids: Replies


class _Group(NamedTuple):
    """What one task found in its slices of the first exchange."""

    labels: Parcel
    """Each once, with the columns to sort by."""
    codes: Parcel
    """Its reply, as rows of `labels`."""
    sample: pa.Table
    type_counts: Counter[str]


def ask(folder: Folder, labels: pa.Array, n_slices: int, uses: NDArray[np.int32] | None = None) -> Question:
    """Asks for the ids of `labels`, or of `labels[uses]`. A label is asked for once, so a hub overloads no task."""
    slices, places = cut_by_hash(pa.record_batch([labels], names=["label"]), n_slices)
    encoded = [part["label"].dictionary_encode() for part in slices]
    firsts = np.cumsum([0, *(len(part.dictionary) for part in encoded)]).tolist()
    places = np.concatenate([part.indices.to_numpy() + first for part, first in zip(encoded, firsts)]).take(places)
    distinct = (to_batch({"label": part.dictionary}) for part in encoded)
    return Question.write(folder, distinct, places if uses is None else places.take(uses))


def declare_types(folder: Folder, n_slices: int, pairs: pa.Table) -> Parcel:
    """`pairs` has the columns `label` and `type`."""
    (distinct,) = pairs.group_by(["label", "type"], use_threads=False).aggregate([]).combine_chunks().to_batches()
    return Parcel.write(folder, cut_by_hash(distinct, n_slices)[0])


def number(
    work: Workspace,
    kind: str,
    folder: Folder,
    questions: Sequence[Question],
    types: Sequence[Parcel] | None = None,
    may_be_untyped: bool = False,
) -> Numbered:
    """Sorts the labels that the questions ask for into files in `folder`. `kind` names them in messages."""
    title = f"Numbering {kind} labels"
    slices = slice_groups(work, [question.slices for question in questions])
    groups = work.run(f"{title} (1/4)", partial(_find_distinct, folder, questions, types, may_be_untyped), slices)
    size = checks.integer(f"the number of {kind} labels", sum(len(g.labels) for g in groups), 0, checks.MAX_ID)

    bounds = _bounds(work, groups)
    by_range = work.run(f"{title} (2/4)", partial(_cut_by_range, folder, bounds), [group.labels for group in groups])
    ranges = range(len(bounds) + 1)
    ranked = work.run(f"{title} (3/4)", partial(_rank, folder, by_range), ranges)
    ids = Replies(by_range, [parcel for parcel, _ in ranked])
    replies = work.run(f"{title} (4/4)", partial(_reply, folder, ids), list(enumerate(g.codes for g in groups)))

    counts = sorted(sum((group.type_counts for group in groups), Counter()).items())
    firsts = np.cumsum([0, *(count for _, count in counts)]).tolist()
    type_offsets = None if types is None else {name: first for (name, _), first in zip(counts, firsts)}
    space = IdSpace(size, [partial(labels.column, "label") for _, labels in ranked])
    return Numbered(space, type_offsets, Replies(questions, replies))


def cut_by_hash(rows: pa.RecordBatch, n_slices: int) -> tuple[list[pa.RecordBatch], NDArray[np.int32]]:
    """Slices rows by their column "label", as `cut` does. Text gets 32-bit offsets, which make smaller files."""
    types = {field.name: pa.string() if field.type == pa.large_string() else field.type for field in rows.schema}
    rows = rows.cast(pa.schema(types))
    return cut(rows, spread(hash_values(rows["label"]), n_slices), n_slices)


def _find_distinct(
    folder: Folder, questions: Sequence[Question], types: Sequence[Parcel] | None, may_be_untyped: bool, slices: range
) -> _Group:
    found, codes, n_found = [], [], 0
    declared = gathered(types or [], slices)
    for asked in gathered([question.slices for question in questions], slices):
        column = asked["label"].cast(pa.large_string()) if asked["label"].type == pa.string() else asked["label"]
        encoded = column.combine_chunks().dictionary_encode()
        labels, kinds = encoded.dictionary, {}
        if types is not None:
            kinds["type"] = types_of(labels, next(declared, _NO_TYPES).cast(_NO_TYPES.schema), may_be_untyped)
        found.append(pa.table({**kinds, "label": labels}))
        codes.append(encoded.indices.to_numpy() + n_found)
        n_found += len(labels)
    table = pa.concat_tables(found)
    counted = [] if types is None else pc.value_counts(table["type"]).to_pylist()
    return _Group(
        Parcel.of(folder, {name: table[name].combine_chunks() for name in table.column_names}),
        reply(folder, questions, slices, codes),
        table.take(np.random.default_rng(0).integers(n_found or 1, size=min(n_found, _SAMPLES_PER_GROUP))),
        Counter({entry["values"]: entry["counts"] for entry in counted}),
    )


def _bounds(work: Workspace, groups: Sequence[_Group]) -> pa.Table:
    """Labels that cut the vocabulary into ranges of about one size. They decide the files, and never the ids."""
    sample = pa.concat_tables(group.sample for group in groups)
    n_bytes = sum(group.labels.n_bytes for group in groups)
    n_ranges = min(n_bytes * _RANGES_PER_TASK // work.task_bytes + 1, len(sample), 2**16)
    return sample.take(sort_order(sample)[np.arange(1, n_ranges) * len(sample) // n_ranges])


def _cut_by_range(folder: Folder, bounds: pa.Table, labels: Parcel) -> Question:
    rows = labels.part()
    order = sort_order(pa.concat_tables([pa.Table.from_batches([rows]), bounds]))
    range_of = np.empty(len(order), np.int64)
    range_of[order] = (order >= len(rows)).cumsum()
    return Question.write(folder, *cut(rows, range_of[: len(rows)], len(bounds) + 1))


def _rank(folder: Folder, questions: Sequence[Question], place: int) -> tuple[Parcel, Parcel]:
    """Sorts one range. Returns the reply with its ids, and its labels in order."""
    own = range(place, place + 1)
    (rows,) = gathered([question.slices for question in questions], own)
    rows = rows.combine_chunks()
    first, order = sum(int(question.slices.lengths[:place].sum()) for question in questions), sort_order(rows)
    labels = Parcel.of(folder, {"label": rows["label"].take(order).combine_chunks()})
    return reply(folder, questions, own, [ranks(order) + np.int32(first)]), labels


def _reply(folder: Folder, answers: Replies, group: tuple[int, Parcel]) -> Parcel:
    place, codes = group
    ids, parts = answers.collect(place), codes.parts(range(len(codes.lengths)))
    return Parcel.write(folder, (to_batch({"answer": ids.take(part["answer"].to_numpy())}) for part in parts))
