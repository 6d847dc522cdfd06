"""LibKGE: `train.del` and so on, with `entity_ids.del` and `relation_ids.del`."""

from __future__ import annotations

from raykg.readers.files import Entry
from raykg.readers.formats.id_files import LabelFile, ids_of, open_id_triples
from raykg.readers.interface import ROLES, Input
from raykg.readers.options import Options
from raykg.readers.splits import named_splits
from raykg.readers.text.blocks import TextSpan


def open_libkge(root: Entry, options: Options) -> Input:
    splits = named_splits(root, "{}.del")
    files = map(root.folder.find, ("entity_ids.del", "relation_ids.del"))
    ids = ids_of(*(LabelFile(TextSpan(file, options.encoding)) if file else None for file in files))
    pieces = {part: open_id_triples(file, options, ids, ROLES, has_count=False) for part, file in splits.items()}
    return Input(root.path, pieces, ids)
