"""Works out from their names which split each file belongs to, and which files hold negatives."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Dict, List

from raykg.readers.files import Entry, all_files, is_path, matches, unpacked
from raykg.readers.interface import PARTS, shorten, warn

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
BySplit = Dict[str, List[Entry]]

TO_JOIN = "To join files on purpose, list them, as in {'train': [path, path]}"

_SPLIT_WORD = re.compile(rf"(?<![a-z\d])({'|'.join(SPLITS)})(?![a-z\d])")
_PART_NUMBER = re.compile(r"[-_.](?P<part>part[-_]?)?(?P<number>\d+)(?P<of>-of-\d+(-\w+)?)?$")
_INNER_SUFFIX = re.compile(r"\.(tsv|csv|txt|snappy|gz|gzip|zstd|lz4)$")  # valid.tsv.txt, valid.snappy.parquet
_PARTITION = re.compile(r"(^|/)(?!split=)[^/=]+=[^/]*(?=/)")
_WORD = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

# These looser forms only ever lead to a refusal, never to a guess.
SPLIT_HINTS = {**SPLITS, "trn": "train", "eval": "valid", "tst": "test", "holdout": "test", "heldout": "test"}
_SPLIT_HINT = re.compile(f"({'|'.join(SPLIT_HINTS)})(s|set|data|split|triples|graph)?")
_NEGATIVES = re.compile(
    f"({'|'.join(SPLITS)}|hard)?(negs?|negatives?|false|fake|corrupt(ed|ions?)?)({'|'.join(SPLITS)}|triples|samples)?"
)
# The file that begins the second graph of a folder for inductive models, and that graph's valid and test.
_SECOND_GRAPHS = {"inference": ("inference_validation", "inference_test"), "msg": ("valid", "test")}


def find_splits(root: Entry, patterns: list[str]) -> BySplit:
    """The files of each split, in the order train, valid, test."""
    if patterns:
        splits = _glob_splits(root, patterns)
    elif root.is_folder:
        splits = _folder_splits(root)
    else:
        splits = {"train": [root]}
    return {part: _parts_of_one_split(unpacked(splits[part])) for part in PARTS if part in splits}


def usual_names(given: Iterable[Any]) -> dict[str, str]:
    """For each key of a dict of splits, the split that it means: `valid` for `dev`, and so on, or else itself."""
    names = {name: SPLITS.get(checked_split_name(name).lower(), name) for name in given}
    if "train" not in names.values() or len(set(names.values())) < len(names):
        raise ValueError(f"the splits must include train, and at most one valid and one test, not {list(names)}")
    return names


def checked_split_name(name: Any) -> str:
    """Returns `name`, unless it cannot be a split's."""
    if not isinstance(name, str):
        raise TypeError(f"a split's name must be a str, not {name!r}")
    if holds_negatives(name):
        raise ValueError(
            f"the split {name!r} is named as negatives, but a split holds true triples: filter='all' would take "
            "these for facts, and raise the metrics. Pass it in false_triples=, or if its triples are true, rename it"
        )
    return name


def warn_of_negatives(name: str, splits: Iterable[str]) -> None:
    """Says that the stored graph `name` opens without its splits of negatives, which release 0.2 let through."""
    for split in filter(holds_negatives, splits):
        warn(name, f"the split {split!r} is left out, since it is named as negatives, which would pass for facts")


def holds_negatives(name: str) -> bool:
    """Whether the name of a split or a file says that its triples are false, as `test_negatives` does."""
    words = _words(name)
    return any(
        _NEGATIVES.fullmatch(word) and before not in ("no", "non", "without")
        for before, word in zip(["", *words], words)
    )


def negatives_beside(folder: Entry, part: str, says_inference: bool) -> list[Entry]:
    """The files in a folder that are named as the negatives of a split, as `test_negatives.txt` is.

    With `says_inference`, they are those of ILPC's second graph, such as `inference_test_negatives.txt`.
    """

    def splits_of(name: str) -> set[str]:
        joined = (found for found in map(_NEGATIVES.fullmatch, _words(name)) if found)  # as in "testneg"
        return {
            *splits_named_in(name),
            *(SPLITS[word] for found in joined for word in found.groups() if word in SPLITS),
        }

    entries = [each for each in folder.children() if holds_negatives(each.name) and splits_of(each.name) == {part}]
    entries = [each for each in entries if ("inference" in _words(each.name)) == says_inference]
    return [file for entry in _one_split(folder, f"false {part}", entries) for file in entry.files()]


def splits_named_in(path: str) -> frozenset[str]:
    """The splits that the words in a path hint at, as `testSet.txt` does."""
    return frozenset(SPLIT_HINTS[found[1]] for found in map(_SPLIT_HINT.fullmatch, _words(path)) if found)


def files_of_dict(splits: Mapping[str, Any]) -> BySplit:
    """The files of those of a dict's splits that are a path, or a list of paths."""
    found = {part: _parts_of_one_split(all_files(source)) for part, source in splits.items() if is_path(source)}
    listed = {
        part: [file for path in source for file in all_files(path)]
        for part, source in splits.items()
        if isinstance(source, (list, tuple)) and source and all(map(is_path, source))
    }
    for part, files in found.items():
        for other, its_files in {**found, **listed}.items():
            if set(its_files) < set(files):
                raise its_files[0].error(
                    f"this is in the split {other!r}, but the path of {part!r} takes it for a part "
                    f"too. Narrow that path. {TO_JOIN}"
                )
    return {**found, **listed}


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


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _parts_of_one_split(files: list[Entry]) -> list[Entry]:
    """Returns `files`, unless their names say that they are of different splits, or that some hold negatives."""
    folder = posixpath.dirname(posixpath.commonprefix([file.path for file in files]))
    # A partition such as `vehicle=train` names no split, unless all values of its column do. `split=` is followed.
    partitions = [(key, (value or "").lower()) for file in files for key, value in file.partition.items()]
    ordinary = {"split", *(key for key, value in partitions if value not in SPLIT_HINTS)}
    examples: dict[tuple[frozenset[str], bool], Entry] = {}
    for file in files:
        names = file.path[len(folder) :].split("/")
        path = "/".join(name for name in names if "=" not in name or name.partition("=")[0] not in ordinary)
        examples.setdefault((splits_named_in(path), holds_negatives(path)), file)
    negatives = {is_negative: file for (_, is_negative), file in examples.items()}
    if len(negatives) > 1:
        raise negatives[True].error(
            f"this is named as negatives, but would be joined with {negatives[False].name!r} as true triples. "
            f"Move it away, or pass a glob that leaves it out. {TO_JOIN}"
        )
    named = [file for (its_splits, _), file in examples.items() if its_splits]
    if len(named) > 1:
        raise named[0].error(
            f"this and {named[1].path!r} are named as different splits, but would be joined as parts of one. "
            f"Pass a dict with a path for each split. {TO_JOIN}"
        )
    return files


def two_graphs(folder: Entry) -> dict[str, BySplit] | None:
    """The files of the "training" and the "inference" graph, if the folder has both, as ILPC's and InGram's do."""
    children = folder.children()
    for first, rest in _SECOND_GRAPHS.items():
        named = {part: [each for each in children if each.stem == name] for part, name in zip(PARTS, (first, *rest))}
        if named["train"] and (named["valid"] or named["test"]) and any(each.stem == "train" for each in children):
            training = _by_split(folder, [each for each in children if each.stem not in (first, *rest)])
            inference = {part: _one_split(folder, part, entries) for part, entries in named.items() if entries}
            return {
                name: {part: unpacked([file for each in graph[part] for file in each.files()]) for part in graph}
                for name, graph in (("training", training), ("inference", inference))
            }
    return None


def _folder_splits(folder: Entry) -> BySplit:
    if graphs := two_graphs(folder):
        second = [file.name for files in graphs["inference"].values() for file in files]
        raise folder.error(
            f"this has two graphs: one to train on, and one with other entities, in {shorten(second)}, to test the "
            "model on. Read each by itself, the first with part='training' and the second with part='inference'"
        )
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

    by_top: dict[Entry, list[Entry]] = {}
    for file in files:
        by_top.setdefault(replace(root, path=posixpath.join(root.path, below[file].split("/")[0])), []).append(file)
    named = _by_split(root, list(by_top))
    named_tops = {top for entries in named.values() for top in entries}
    for top, its_files in by_top.items():
        if top not in named_tops:
            raise its_files[0].error(
                "this is not named train, valid or test, but the glob's matches seem to be of different splits. "
                "Narrow the glob, or pass a folder whose files or subfolders have those names"
            )
    return {part: [file for top in entries for file in by_top[top]] for part, entries in named.items()}


def _by_split(root: Entry, entries: list[Entry]) -> BySplit:
    """The entries that are named just as splits, or if train is not among those, the family that has a train.

    A family's names are the same but for the split, as are `wn_train.txt` and `wn_test.txt`. Neural LP's `facts` come
    first in train.
    """
    families: dict[str, BySplit] = {}
    facts = []
    for entry in entries:
        name = _PART_NUMBER.sub("", _INNER_SUFFIX.sub("", entry.stem))
        if name == "facts":
            facts.append(entry)
        elif len(words := _SPLIT_WORD.findall(name)) == 1 and not holds_negatives(entry.name):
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
    splits = {part: _one_split(root, part, its_entries) for part, its_entries in family.items()}
    if facts and "train" in splits:
        splits["train"][:0] = _one_split(root, "facts", facts)
    return splits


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
