"""OGB's WikiKG90Mv2. Its test sets have no tails, so they are no splits."""

from __future__ import annotations

from raykg.readers.files import Entry
from raykg.readers.formats.npy import NpyFile, row_ranges
from raykg.readers.formats.pickles import load_dict
from raykg.readers.ids import check_count
from raykg.readers.interface import Ids, Input
from raykg.readers.messages import blaming
from raykg.readers.options import Options

_COUNTS = ("num_entities", "num_relations")


def open_wikikg90m(root: Entry, options: Options) -> Input:
    """The train and valid splits in the dataset's folder, with the counts in `meta.pt` if it is there."""
    processed = root.find("processed") or root.folder
    ids = Ids()
    if meta := (processed.parent if processed.plain_name == "processed" else processed).find("meta.pt"):
        saved = load_dict(meta, _COUNTS)
        with blaming(meta.path):
            ids = Ids(check_count(saved.get(_COUNTS[0]), "entities"), check_count(saved.get(_COUNTS[1]), "relations"))

    splits = {"train": [NpyFile.open(processed.require("train_hrt.npy") if root.is_folder else root, 3)]}
    if root.is_folder and (processed.find("val_hr.npy") or processed.find("val_t.npy")):
        queries = NpyFile.open(processed.require("val_hr.npy"), 2)
        tails = NpyFile.open(processed.require("val_t.npy"), 1)
        splits["valid"] = [queries, tails]
        if queries.n_row != tails.n_row:
            raise tails.file.error(f"found {tails.n_row} tails for the {queries.n_row} rows of val_hr.npy")
    return Input(root.path, {part: row_ranges(arrays, options, ids) for part, arrays in splits.items()}, ids)
