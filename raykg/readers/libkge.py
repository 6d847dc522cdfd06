"""LibKGE: `train.del` and so on, with `entity_ids.del` and `relation_ids.del`."""

from __future__ import annotations

from raykg.readers.blocks import Span
from raykg.readers.files import Entry, named_splits
from raykg.readers.id_files import IdTriples, LabelFile, ids_of
from raykg.readers.ids import limits
from raykg.readers.interface import ROLES, Input
from raykg.readers.options import Options


def open_libkge(root: Entry, options: Options) -> Input:
    spans = {part: Span(file, options.encoding).split() for part, file in named_splits(root, "{}.del").items()}
    files = map(root.folder.find, ("entity_ids.del", "relation_ids.del"))
    ids = ids_of(*(LabelFile(Span(file, options.encoding)) if file else None for file in files))
    pieces = {
        part: [IdTriples(span, ROLES, False, limits(ids), options.skip_bad_rows) for span in its_spans]
        for part, its_spans in spans.items()
    }
    return Input(root.path, pieces, ids)
