"""OpenKE: `train2id.txt` and so on, with `entity2id.txt` and `relation2id.txt`. Each starts with its count."""

from __future__ import annotations

from raykg.readers.blocks import Span
from raykg.readers.files import Entry, named_splits
from raykg.readers.id_files import IdTriples, LabelFile, ids_of
from raykg.readers.ids import limits
from raykg.readers.interface import Input
from raykg.readers.options import Options

MARKERS = ("train2id.txt", "valid2id.txt", "test2id.txt", "entity2id.txt", "relation2id.txt")

_ORDER = ("head", "tail", "relation")


def open_openke(root: Entry, options: Options) -> Input:
    splits = named_splits(root, "{}2id.txt")
    entities, relations = (
        LabelFile(Span(file, options.encoding), label_first=True, has_count=True) if file else None
        for file in map(root.folder.find, ("entity2id.txt", "relation2id.txt"))
    )
    ids = ids_of(entities, relations)
    # A file is one piece, since only a reader of all of it can check its count.
    pieces = {
        part: [IdTriples(Span(file, options.encoding), _ORDER, True, limits(ids), options.skip_bad_rows)]
        for part, file in splits.items()
    }
    return Input(root.path, pieces, ids)
