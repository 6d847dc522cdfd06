"""OpenKE: `train2id.txt` and so on, with `entity2id.txt` and `relation2id.txt`. Each starts with its count."""

from __future__ import annotations

from raykg.readers.files import Entry
from raykg.readers.formats.id_files import LabelFile, ids_of, open_id_triples
from raykg.readers.interface import Input
from raykg.readers.options import Options
from raykg.readers.splits import named_splits
from raykg.readers.text.blocks import TextSpan

MARKERS = ("train2id.txt", "valid2id.txt", "test2id.txt", "entity2id.txt", "relation2id.txt")

_ORDER = ("head", "tail", "relation")


def open_openke(root: Entry, options: Options) -> Input:
    splits = named_splits(root, "{}2id.txt")
    entities, relations = (
        LabelFile(TextSpan(file, options.encoding), label_first=True, has_count=True) if file else None
        for file in map(root.folder.find, ("entity2id.txt", "relation2id.txt"))
    )
    ids = ids_of(entities, relations)
    pieces = {part: open_id_triples(file, options, ids, _ORDER, has_count=True) for part, file in splits.items()}
    return Input(root.path, pieces, ids)
