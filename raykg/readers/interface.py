"""The interface between the readers and their users: an `Input`, made of `Piece`s that yield rows, and its errors."""

from __future__ import annotations

import contextlib
import inspect
import os
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Callable, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

PIECE_BYTES = 128 << 20
BATCH_ROWS = 1 << 18
MAX_LABEL_BYTES = 1 << 20

PARTS = ("train", "valid", "test")
ROLES = ("head", "relation", "tail")
EDGE_ROLES = ("head", "tail")
TYPE_ROLES = ("head_type", "tail_type")
NODE_ROLES = ("label", "type")


def extra_column(name: str) -> str:
    """What the batches call the extra column `name`. The prefix keeps it apart from the roles."""
    return f"extra:{name}"


@dataclass
class Skipped:
    """What reading left out, by file: bad rows, RDF triples that end in a literal, and rows marked as false."""

    rows: Counter[str] = field(default_factory=Counter)
    literals: Counter[str] = field(default_factory=Counter)
    false_triples: Counter[str] = field(default_factory=Counter)

    def update(self, other: Skipped) -> None:
        """Adds the counts of `other`."""
        self.rows.update(other.rows)
        self.literals.update(other.literals)
        self.false_triples.update(other.false_triples)


@dataclass(frozen=True, eq=False)
class Piece(ABC):
    """A part of the input that any process can read by itself. It pickles, and is small unless it is data in memory."""

    # Whether a file or an object that stands alone holds ids. For a whole input, see `Input.ids`.
    has_ids: ClassVar[bool] = False

    name: str
    """The file's path, or for data in memory, what to call it in a message."""
    n_bytes: int
    """Roughly how much input this is, as stored: for progress bars, and for grouping small pieces."""

    def batches(self, skipped: Skipped | None = None) -> Iterator[pa.RecordBatch]:
        """The rows in order, a few megabytes at a time. No batch is empty, and no label in one is null or empty.

        The columns are `ROLES`: large_string labels, or where the input has `ids`, int32 global ids, checked against
        its counts. `TYPE_ROLES` follow if it has `type_columns`. A node table has `NODE_ROLES` instead.

        Last comes `extra_column(name)` for each name in `Input.extra`, and it may have nulls. From TSV and CSV it is
        large_string, with null for an empty field. Otherwise it keeps its type, except that a dictionary is decoded.
        That type can differ between files, and in JSON between batches.

        Rows that are left out are added to `skipped`. Bad content is a ValueError that names the file and the line.
        """
        for table in self._tables(Skipped() if skipped is None else skipped):
            yield from filter(len, table.to_batches(BATCH_ROWS))

    def error_about(self, column: str, value: str | None, problem: str) -> ValueError:
        """The error for a `value` in a `column` of the batches. A piece that can, names the line or the row too."""
        return ValueError(f"{self.name!r}: {problem}")

    @abstractmethod
    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]: ...


@dataclass(frozen=True)
class EmptyPiece(Piece):
    """A file without rows."""

    n_bytes: int = 0

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        return iter(())


@dataclass(frozen=True)
class Ids:
    """The counts, labels and candidates of a format that has its own ids. Each function pickles.

    Attributes:
        n_entity, n_relation: The counts, or None where the input states none: then it is the highest id plus one.
        entity_labels, relation_labels: Functions that give the labels by id, or None.
        type_offsets: Each entity type's first id, in order of id, or None.
        neg_heads, neg_tails: For some splits, a function that gives global ids, int32 [triple, candidate].
    """

    n_entity: int | None = None
    n_relation: int | None = None
    entity_labels: Callable[[], pa.LargeStringArray] | None = None
    relation_labels: Callable[[], pa.LargeStringArray] | None = None
    type_offsets: Mapping[str, int] | None = None
    neg_heads: Mapping[str, Callable[[], NDArray[np.int32]]] = field(default_factory=dict)
    neg_tails: Mapping[str, Callable[[], NDArray[np.int32]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Input:
    """A graph that is ready to be read.

    Attributes:
        name: What to call it in a message.
        splits: Each split's pieces, in file order. There is always a `train`, but any split may have no pieces.
        ids: What comes with the format's ids, or None if the triples are labels.
        type_columns: Whether the triples' batches also have `TYPE_ROLES`.
        node_table: Pieces with `NODE_ROLES` that give the entities their types, or None. Never with `type_columns`.
        extra: The names of the extra columns that the triples' batches have, in order.
        false_splits: For some splits, the pieces with triples that are known to be false.
        training: For the inference graph of a folder, the pieces of its training graph, whose relations it shares.
    """

    name: str
    splits: Mapping[str, Sequence[Piece]]
    ids: Ids | None = None
    type_columns: bool = False
    node_table: Sequence[Piece] | None = None
    extra: tuple[str, ...] = ()
    false_splits: Mapping[str, Sequence[Piece]] = field(default_factory=dict)
    training: Sequence[Piece] = ()

    def no_training_triples(self, skipped: Skipped) -> ValueError:
        """The error to raise when the pieces of `train` turn out to hold no rows."""
        looked_in = list(dict.fromkeys(piece.name for piece in self.splits["train"]))
        n_rows, n_literals = sum(skipped.rows.values()), sum(skipped.literals.values())
        return ValueError(
            f"{self.name!r}: found no training triples. Looked for rows of head, relation and tail in the train split"
            + (f", {looked_in[:10]}" if looked_in else "")
            + (f", and skipped {n_rows} bad rows" if n_rows else "")
            + (f". To keep the {n_literals} triples with literals, pass keep_literals=True" if n_literals else "")
        )


def row_runs(n_row: int, n_bytes: int) -> list[range]:
    """Cuts `n_row` rows, which take `n_bytes` in all, into runs of about `PIECE_BYTES`. There is at least one."""
    step = max(n_row * PIECE_BYTES // max(n_bytes, 1), 1)
    return [range(n_row)[start : start + step] for start in range(0, max(n_row, 1), step)]


_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

TO_SKIP = "To leave out bad rows, pass skip_bad_rows=True"

# Makes the error for a problem in a row, which is counted from 0.
RowError = Callable[[str, int], ValueError]


def content_error(name: str, problem: str, number: int | None = None, unit: str = "line") -> ValueError:
    """Names the file, then the line or row, counted from 1."""
    return ValueError(f"{name!r}{'' if number is None else f', {unit} {number}'}: {problem}")


def blame_rows(name: str, n_before: int = 0) -> RowError:
    """A `RowError` for rows of the table `name` that come after `n_before` others."""
    return lambda problem, row: content_error(name, problem, n_before + row + 1, "row")


@contextlib.contextmanager
def blaming(name: str, line: int | None = None) -> Iterator[None]:
    """Adds the file's name to a complaint from code that does not know it."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise content_error(name, str(error), line) from None


def warn(name: str, left_out: str) -> None:
    """Warns about the file `name`, from the line of the user's program that asked for it to be read."""
    frame, stacklevel = inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, stacklevel = frame.f_back, stacklevel + 1
    warnings.warn(str(content_error(name, left_out)), stacklevel=stacklevel)


def warn_of_skipped(rows: Mapping[str, int], literals: Mapping[str, int], false_triples: Mapping[str, int]) -> None:
    """Warns of what was left out, given the counts by file."""
    for path, n in rows.items():
        warn(path, f"skipped {n:,} bad {'row' if n == 1 else 'rows'}")
    for path, n in literals.items():
        left_out = "1 triple with a literal" if n == 1 else f"{n:,} triples with literals"
        warn(path, f"skipped {left_out}. To keep literals, pass keep_literals=True")
    for path, n in false_triples.items():
        warn(path, f"skipped {n:,} {'triple' if n == 1 else 'triples'} marked as false")


def label_problem(role: str, label: str | None) -> str | None:
    """Why `label` cannot be a label, or None if it can."""
    if not label:
        return f"the {role} is {'null' if label is None else 'empty'}"
    if len(label.encode()) > MAX_LABEL_BYTES:
        return f"the {role} is longer than the limit of {MAX_LABEL_BYTES >> 20} MiB"
    return None


def shorten(value: object) -> str:
    """`value` for a message: inert in a terminal, and no longer than a few lines."""
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
