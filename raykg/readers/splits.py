"""Works out which files belong to which split."""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace

from raykg.readers.files import Entry, matches, unpacked
from raykg.readers.interface import PARTS

SPLITS = {"train": "train", "valid": "valid", "val": "valid", "validation": "valid", "dev": "valid", "test": "test"}

_TEXT = (".txt", ".tsv")
_PART_NUMBER = re.compile(r"[-_.](part[-_]?)?\d+(-of-\d+(-\w+)?)?$")
_INNER_SUFFIX = re.compile(r"\.(tsv|csv|txt)$")  # Windows, hiding suffixes, saves valid.tsv.txt
_AS_PLAIN_TEXT = (
    ". To read its splits as plain text and give them new ids, pass format='tsv', and columns= unless the order is "
    "head, relation, tail"
)


def find_splits(root: Entry, patterns: list[str]) -> dict[str, list[Entry]]:
    """The files of each split, in the order train, valid, test."""
    if patterns:
        splits = _glob_splits(root, patterns)
    elif root.is_folder:
        splits = _folder_splits(root)
    else:
        splits = {"train": [root]}
    return {part: unpacked(splits[part]) for part in PARTS if part in splits}


def named_splits(root: Entry, pattern: str) -> dict[str, Entry]:
    """The file of each split in a layout that names them by `pattern`, such as "{}.del". A lone file is `train`."""
    if not root.is_folder:
        return {"train": root}
    splits = {"train": require(root, pattern.format("train"))}
    for name, part in SPLITS.items():
        if part not in splits and (file := root.find(pattern.format(name))):
            splits[part] = file
    return splits


def require(folder: Entry, path: str) -> Entry:
    """As `Entry.find`, for a file that the folder's layout cannot do without."""
    found = folder.find(path)
    if found is None:
        has_text = any(_split_named(child) and child.plain_name.endswith(_TEXT) for child in folder.children())
        raise folder.error(f"found no {path}, which the folder's layout needs{_AS_PLAIN_TEXT if has_text else ''}")
    return found


def _split_named(entry: Entry) -> str | None:
    return SPLITS.get(_PART_NUMBER.sub("", _INNER_SUFFIX.sub("", entry.stem)))


def _by_split(root: Entry, entries: list[Entry]) -> dict[str, list[Entry]]:
    """A split is one entry, or several that are numbered, such as `train-00000-of-00002.parquet`."""
    named: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        if part := _split_named(entry):
            parts = named.setdefault(part, {})
            first = next(iter(parts.values()), None)
            if first and (entry.stem in parts or not all(_PART_NUMBER.search(each.stem) for each in (first, entry))):
                raise root.error(
                    f"{parts.get(entry.stem, first).path!r} and {entry.path!r} could both be the {part} split. "
                    "Move one away, or pass a glob that matches only one"
                )
            parts[entry.stem] = entry
    return {part: list(parts.values()) for part, parts in named.items()}


def _folder_splits(folder: Entry) -> dict[str, list[Entry]]:
    children = folder.children()
    named = _by_split(folder, children)
    if not named and folder.plain_name.endswith(".parquet"):  # One table in parts, as Spark writes it.
        return {"train": folder.files()}
    if "train" not in named:
        raise folder.error(
            "found no train split. Looked for files or subfolders named train, valid (or val, validation, dev) and "
            f"test among {[child.name for child in children[:10]]}{' and more' if children[10:] else ''}. "
            "To read other files as the train split, pass a file or a glob"
        )
    return {part: [file for entry in entries for file in entry.files()] for part, entries in named.items()}


def _glob_splits(root: Entry, patterns: list[str]) -> dict[str, list[Entry]]:
    """A glob's matches are all the train split, unless their names say that they are different splits."""
    files = matches(root, patterns)
    below = {file: file.path[len(root.path) :].lstrip("/") for file in files}
    if len({_splits_mentioned(path) for path in below.values()}) == 1:
        return {"train": files}

    tops = {file: replace(root, path=posixpath.join(root.path, below[file].split("/")[0])) for file in files}
    for file, top in tops.items():
        if not _split_named(top):
            raise file.error(
                "this is not named train, valid or test, but the glob's matches seem to be of different splits. "
                "Narrow the glob, or pass a folder whose files or subfolders have those names"
            )
    named = _by_split(root, list(dict.fromkeys(tops.values())))
    return {part: [file for file in files if _split_named(tops[file]) == part] for part in named}


def _splits_mentioned(path: str) -> frozenset[str]:
    return frozenset(SPLITS[word] for word in re.findall("[a-z]+", path.lower()) if word in SPLITS)
