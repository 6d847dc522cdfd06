"""Works out from their names which files belong to which split."""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace
from typing import Dict, List

from raykg.readers.files import Entry, matches, unpacked
from raykg.readers.interface import PARTS

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
BySplit = Dict[str, List[Entry]]

_SPLIT_WORD = re.compile(rf"(?<![a-z\d])({'|'.join(SPLITS)})(?![a-z\d])")
_PART_NUMBER = re.compile(r"[-_.](?P<part>part[-_]?)?(?P<number>\d+)(?P<of>-of-\d+(-\w+)?)?$")
_INNER_SUFFIX = re.compile(r"\.(tsv|csv|txt|snappy|gz|gzip|zstd|lz4)$")  # valid.tsv.txt, valid.snappy.parquet
_PARTITION = re.compile(r"(^|/)(?!split=)[^/=]+=[^/]*(?=/)")


def find_splits(root: Entry, patterns: list[str]) -> BySplit:
    """The files of each split, in the order train, valid, test."""
    if patterns:
        splits = _glob_splits(root, patterns)
    elif root.is_folder:
        splits = _folder_splits(root)
    else:
        splits = {"train": [root]}
    return {part: unpacked(splits[part]) for part in PARTS if part in splits}


def named_splits(root: Entry, pattern: str, train: Entry | None = None) -> dict[str, Entry]:
    """The file of each split in a layout that names them by `pattern`, such as "{}.del". A lone file is `train`."""
    if not root.is_folder:
        return {"train": root}
    splits = {"train": train or root.require(pattern.format("train"))}
    for name, part in SPLITS.items():
        if part not in splits and (file := root.find(pattern.format(name))):
            splits[part] = file
    return splits


def bare_number(path: str) -> int | None:
    """The number in a name such as `train_1.txt`, which does not say whether it counts parts or something else."""
    name, folder = posixpath.basename(path).lower(), posixpath.basename(posixpath.dirname(path)).lower()
    for each in (name.partition(".")[0], folder):
        found = _PART_NUMBER.search(each)
        if found and _SPLIT_WORD.search(each) and not (found["part"] or found["of"]):
            return int(found["number"])
    return None


def _folder_splits(folder: Entry) -> BySplit:
    children = folder.children()
    named = _by_split(folder, children)
    is_partitioned = bool(children) and all(child.is_folder and "=" in child.name for child in children)
    if is_partitioned and sum(map(len, named.values())) < len(children):
        return {"train": folder.files()}
    if "train" in named:
        return {part: [file for entry in entries for file in entry.files()] for part, entries in named.items()}
    if folder.plain_name.endswith(".parquet") and not named:  # One table in parts, as Spark writes it.
        return {"train": folder.files()}
    raise folder.error(
        "found no train split. Looked for files or subfolders named train, valid (or val, validation, dev) and "
        f"test among {[child.name for child in children[:10]]}{' and more' if children[10:] else ''}. "
        "To read other files as the train split, pass a file or a glob"
    )


def _glob_splits(root: Entry, patterns: list[str]) -> BySplit:
    """A glob's matches are all the train split, unless their names say that they are different splits."""
    files = matches(root, patterns)
    below = {file: file.path[len(root.path) :].lstrip("/") for file in files}
    words = (re.findall("[a-z]+", _PARTITION.sub("", path.lower())) for path in below.values())
    if len({frozenset(SPLITS[word] for word in each if word in SPLITS) for each in words}) == 1:
        return {"train": files}
    if all("split" in file.partition for file in files):  # The column that this gives them will divide them.
        return {"train": files}

    tops = {file: replace(root, path=posixpath.join(root.path, below[file].split("/")[0])) for file in files}
    named = _by_split(root, list(dict.fromkeys(tops.values())))
    part_of = {top: part for part, entries in named.items() for top in entries}
    for file in files:
        if tops[file] not in part_of:
            raise file.error(
                "this is not named train, valid or test, but the glob's matches seem to be of different splits. "
                "Narrow the glob, or pass a folder whose files or subfolders have those names"
            )
    return {part: [file for file in files if part_of[tops[file]] == part] for part in named}


def _by_split(root: Entry, entries: list[Entry]) -> BySplit:
    """The entries that are named just as splits, or if train is not among those, the family that has a train.

    A family's names are the same but for the split, as are `wn_train.txt` and `wn_test.txt`.
    """
    families: dict[str, BySplit] = {}
    for entry in entries:
        name = _PART_NUMBER.sub("", _INNER_SUFFIX.sub("", entry.stem))
        if len(words := _SPLIT_WORD.findall(name)) == 1:
            families.setdefault(_SPLIT_WORD.sub("*", name), {}).setdefault(SPLITS[words[0]], []).append(entry)
    family = families.get("*", {})
    # A suffix may say that a file holds something else, as in train_labels.txt, so it takes a second split to count.
    others = [each for name, each in families.items() if "train" in each and (name.endswith("*") or len(each) > 1)]
    if "train" not in family and others:
        family = others[0]
        for each in families.values():
            if each is not family and (each in others or each.keys() - family.keys()):
                raise root.error(
                    f"{family['train'][0].name!r} and {next(iter(each.values()))[0].name!r} are named as splits, but "
                    "not alike. Rename one, or pass a glob that matches only the splits of one graph"
                )
    return {part: _one_split(root, part, its_entries) for part, its_entries in family.items()}


def _one_split(root: Entry, part: str, entries: list[Entry]) -> list[Entry]:
    """A split is one entry, or several that are numbered, such as `train-00000-of-00002.parquet`."""
    # Beside `train`, `training` is more likely to be notes or a program's output.
    entries = [entry for entry in entries if f"{part}ing" not in entry.stem] or entries
    seen: dict[str, Entry] = {}
    for entry in entries:
        if seen and (entry.stem in seen or not all(_PART_NUMBER.search(each.stem) for each in (entries[0], entry))):
            raise root.error(
                f"{seen.get(entry.stem, entries[0]).path!r} and {entry.path!r} could both be the {part} split. "
                "Move one away, or pass a glob that matches only one"
            )
        seen[entry.stem] = entry
    return entries
