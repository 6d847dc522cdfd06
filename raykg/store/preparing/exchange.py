"""Working out something about each row that depends on rows in other chunks, such as whether it repeats one.

Each chunk *asks*: it sorts its rows into slices, so that rows that bear on each other share a slice. A task *answers*
for some slices of all the chunks. Each chunk then *collects* its answers, in the order of its rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.folders import Folder
from raykg.ids.arrays import to_batch
from raykg.ids.numbering import ranks
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.workspace import Workspace


class Question(NamedTuple):
    """One chunk's rows, sorted into slices."""

    slices: Parcel
    places: Parcel
    """For each of the chunk's rows, the row of `slices` that asks for it."""

    @classmethod
    def write(cls, folder: Folder, slices: Iterable[pa.RecordBatch], places: NDArray[np.int32]) -> Question:
        """Writes a question to scratch files in `folder`."""
        return cls(Parcel.write(folder, slices), Parcel.of(folder, {"place": places}))


@dataclass(frozen=True)
class Replies:
    """The replies to the questions of all the chunks."""

    questions: Sequence[Question]
    replies: Sequence[Parcel]
    """From each task in order of slice, with a part for each chunk."""

    def collect(self, chunk: int) -> NDArray[Any]:
        """Returns the answer for each row of a chunk, in the order of its rows."""
        answers = np.concatenate([reply.columns(chunk)["answer"] for reply in self.replies])
        return answers.take(self.questions[chunk].places.columns()["place"])


def cut(rows: pa.RecordBatch, slice_of: NDArray[Any], n_slices: int) -> tuple[list[pa.RecordBatch], NDArray[np.int32]]:
    """The rows of each slice, in their order, and each row's place among them all."""
    order = np.argsort(slice_of.astype(np.uint16), kind="stable")
    return runs(rows.take(order), np.bincount(slice_of, minlength=n_slices)), ranks(order)


def runs(rows: pa.RecordBatch, lengths: NDArray[np.int64]) -> list[pa.RecordBatch]:
    """Cuts rows into consecutive runs of the given lengths."""
    return [rows.slice(end - length, length) for end, length in zip(lengths.cumsum().tolist(), lengths.tolist())]


def slice_groups(work: Workspace, parcels: Sequence[Parcel]) -> list[range]:
    """The slices that each answering task takes."""
    return work.groups(np.diff(sum(parcel.offsets for parcel in parcels)).tolist())


def gathered(parcels: Sequence[Parcel], slices: range) -> Iterator[pa.Table]:
    """Each slice's rows from all the parcels, in order."""
    return map(pa.Table.from_batches, zip(*(parcel.parts(slices) for parcel in parcels)))


def reply(folder: Folder, questions: Sequence[Question], slices: range, answers: Sequence[NDArray[Any]]) -> Parcel:
    """`answers` has an array for each of the `gathered` slices."""
    lengths = np.stack([question.slices.lengths[slices.start : slices.stop] for question in questions], axis=1)
    by_slice = [np.split(values, sizes.cumsum()[:-1]) for values, sizes in zip(answers, lengths)]
    return Parcel.write(folder, (to_batch({"answer": np.concatenate(parts)}) for parts in zip(*by_slice)))


def answer(
    work: Workspace,
    title: str,
    folder: Folder,
    questions: Sequence[Question],
    function: Callable[[pa.Table], NDArray[Any]],
) -> Replies:
    """`function` gives a value for each row of a slice."""
    groups = slice_groups(work, [question.slices for question in questions])
    return Replies(questions, work.run(title, partial(_answer, folder, questions, function), groups))


def _answer(
    folder: Folder, questions: Sequence[Question], function: Callable[[pa.Table], NDArray[Any]], slices: range
) -> Parcel:
    tables = gathered([question.slices for question in questions], slices)
    return reply(folder, questions, slices, [function(table) for table in tables])
