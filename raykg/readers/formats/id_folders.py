"""The folders of OpenKE, LibKGE and DGL-KE, which have splits beside maps that give each label its id."""

from __future__ import annotations

from collections.abc import Sequence

from raykg.readers.files import Entry
from raykg.readers.formats.id_files import IdMap, ids_of, open_id_triples
from raykg.readers.formats.mapped import open_mapped
from raykg.readers.interface import ROLES, Ids, Input
from raykg.readers.options import Options
from raykg.readers.splits import named_splits

OPENKE_SPLITS = ("train2id.txt", "triple2id.txt", "valid2id.txt", "test2id.txt")
OPENKE_MAPS = ("entity2id.txt", "relation2id.txt")
DGLKE_MAPS = ("entities.dict", "entity.dict", "relations.dict", "relation.dict")


def open_openke(root: Entry, options: Options) -> Input:
    """`train2id.txt` and so on each have a count, and then head, tail, relation. Other folders have just the maps."""
    # `triple2id.txt` is the older name of train, but beside splits of text, it lists the triples of them all.
    lists_all = root.find("train.txt", "train.tsv", "train.csv") and not root.find(*OPENKE_SPLITS[2:])
    train = root.find(*OPENKE_SPLITS[: 1 if lists_all else 2])
    if not (train or root.plain_name in OPENKE_SPLITS):
        return open_mapped(root, options, *(_map(root, options, [name], label_first=True) for name in OPENKE_MAPS))
    options.refuse_all_but(["encoding"], "the openke format")
    ids, order = _ids(root, options, OPENKE_MAPS, label_first=True), ("head", "tail", "relation")
    files = named_splits(root, "{}2id.txt", train)
    return Input(
        root.path, {part: open_id_triples(file, options, ids, order, True) for part, file in files.items()}, ids
    )


def open_libkge(root: Entry, options: Options) -> Input:
    """`train.del` and so on each have head, relation, tail as ids. The maps of labels are optional."""
    files = named_splits(root, "{}.del")
    ids = _ids(root, options, ("entity_ids.del", "relation_ids.del"), label_first=False)
    return Input(
        root.path, {part: open_id_triples(file, options, ids, ROLES, False) for part, file in files.items()}, ids
    )


def open_dglke(root: Entry, options: Options) -> Input:
    """Splits of delimited text, beside `entities.dict` and `relations.dict`."""
    entities, relations = (_map(root, options, names, label_first=False) for names in (DGLKE_MAPS[:2], DGLKE_MAPS[2:]))
    return open_mapped(root, options, entities, relations)


def _map(root: Entry, options: Options, names: Sequence[str], label_first: bool) -> IdMap:
    file = root.folder.find(*names)
    if file is None:
        raise root.folder.error(
            f"found no {names[0]} beside the other id map. Add it, or to give up the ids, pass the splits themselves, "
            "as a file, a glob or a dict"
        )
    return IdMap.open(file, options, label_first)


def _ids(root: Entry, options: Options, names: tuple[str, str], label_first: bool) -> Ids:
    """Triples of ids can do without their maps."""
    return ids_of(*(IdMap.open(file, options, label_first) if file else None for file in map(root.folder.find, names)))
