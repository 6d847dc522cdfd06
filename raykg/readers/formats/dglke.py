"""DGL-KE: splits of labels, whose ids are in `entities.dict` and `relations.dict`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from raykg.readers.files import Entry
from raykg.readers.formats.id_files import LabelFile, ids_of
from raykg.readers.interface import ROLES, Input, Piece, Skipped
from raykg.readers.messages import shorten
from raykg.readers.options import Options
from raykg.readers.splits import find_splits, require
from raykg.readers.text.blocks import TextPiece, TextSpan
from raykg.readers.text.delimited import DelimitedPiece, open_delimited


def open_dglke(root: Entry, options: Options) -> Input:
    dictionaries = (require(root.folder, name) for name in ("entities.dict", "relations.dict"))
    entities, relations = (LabelFile(TextSpan(file, options.encoding)) for file in dictionaries)
    # The dictionaries decide what a label is, so nothing needs guessing about a first row or about quotes.
    plain = replace(
        options, format="tsv", header=options.header or options.names_columns or bool(options.extra_by_name)
    )

    def looked_up(piece: Piece) -> Piece:
        if not isinstance(piece, DelimitedPiece):
            return piece
        return LookedUp(piece.name, piece.n_bytes, piece.span, piece, entities, relations)

    pieces = {
        part: [looked_up(piece) for file in files for piece in open_delimited(file, plain)]
        for part, files in find_splits(root, []).items()
    }
    return Input(root.path, pieces, ids_of(entities, relations))


@dataclass(frozen=True)
class LookedUp(TextPiece):
    labelled: DelimitedPiece
    entities: LabelFile
    relations: LabelFile

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        entities, relations = _distinct_labels(self.entities), _distinct_labels(self.relations)
        dictionaries = ((self.entities, entities), (self.relations, relations), (self.entities, entities))
        # Each look-up hashes its whole dictionary anew, which pays only for at least as many rows.
        for table in _at_least(len(entities), self.labelled.batches(skipped)):
            ids = [pc.index_in(table[role], labels) for role, (_, labels) in zip(ROLES, dictionaries)]
            for role, found, (file, _) in zip(ROLES, ids, dictionaries):
                if found.null_count:
                    label = table[role].filter(found.is_null())[0].as_py()
                    problem = f"the {role} {shorten(label)} is not in {file.span.file.name}"
                    advice = "To give all labels new ids, pass format='tsv'"
                    raise self.span.error(f"{problem}. {advice}", self.labelled.line_with(role, label))
            yield pa.table([*ids, *table.columns[3:]], table.column_names)


def _distinct_labels(file: LabelFile) -> pa.LargeStringArray:
    labels = file()
    counts = pc.value_counts(labels)
    if len(counts) < len(labels):
        label = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0].as_py()
        raise file.span.file.error(f"the label {shorten(label)} has more than one id")
    return labels


def _at_least(n_row: int, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    held: list[pa.RecordBatch] = []
    for batch in batches:
        held.append(batch)
        if sum(map(len, held)) >= n_row:
            yield pa.Table.from_batches(held)
            held = []
    if held:
        yield pa.Table.from_batches(held)
