"""The rules by which a graph takes over the ids of an earlier one.

The input is first numbered by itself, as if there were no earlier graph. For each kind of id, a table then takes its
own ids to the lasting ones. `KGDataset.read` and `prepare` differ only in how they find the labels that are known.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, Callable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg import checks
from raykg.ids.arguments import CANDIDATE_COLUMNS
from raykg.ids.arrays import Columns
from raykg.ids.labels import MISSING
from raykg.ids.vocabulary import ENTITIES, RELATIONS, UNTYPED, EntityTypes, IdSpace, Vocabulary, constant
from raykg.readers.interface import extra_column, shorten

Ids = NDArray[np.int32]
# For each part of the input's labels, a function that gives the earlier graph's id for each label, or `MISSING`.
Matches = Sequence[Callable[[], Ids]]


def checked_unknown(unknown: str, vocabulary: Any) -> str:
    """Returns the argument `unknown` once it is seen to be a choice that can apply."""
    if checks.choice("unknown", unknown, ("add", "error", "skip")) != "add" and vocabulary is None:
        raise ValueError(f"unknown={unknown!r} is about labels that a vocabulary lacks, so pass vocabulary= too")
    return unknown


def shared_kinds(old: Vocabulary, own: Vocabulary, extra: Sequence[str]) -> list[str]:
    """Returns the kinds of id that both have, once they are seen to match. `extra` names the input's columns."""
    for name in extra:
        if extra_column(name) in old.spaces and own.column_type(name) != old.column_type(name):
            raise ValueError(
                f"the extra column {name!r} holds {own.column_type(name) or 'numbers'}, but in the vocabulary it holds "
                f"{old.column_type(name)}; convert it, or give it another name"
            )
    for kind in (ENTITIES, RELATIONS):
        if own.spaces[kind].parts and not old.spaces[kind].parts:
            raise ValueError(f"the input has {kind} labels, but the vocabulary has only ids, so they cannot be matched")
    return [kind for kind in own.spaces if kind in old.spaces]


def grown(
    old: Vocabulary, own: Vocabulary, matches: Mapping[str, Matches], unknown: str
) -> tuple[Vocabulary, dict[str, Ids]]:
    """Joins two vocabularies, without loading their labels.

    Args:
        old: The earlier graph's.
        own: The input's.
        matches: For each of the `shared_kinds`. A kind for which the input has no labels has an empty list.
        unknown: "add", "error" or "skip".

    Returns:
        The joined vocabulary; and for each kind in `matches`, int32 [own id]: the lasting id, or `MISSING` to skip it.
    """
    spaces, tables = dict(own.spaces), {}
    for kind, loaders in matches.items():
        before, found = old.spaces[kind], [load() for load in loaders]
        tables[kind], size = _lasting_ids(kind, before, spaces[kind], np.concatenate(found) if found else None, unknown)
        added = [
            partial(_unmatched, part, load)
            for part, load, ids in zip(spaces[kind].parts, loaders, found)
            if unknown == "add" and (ids == MISSING).any()
        ]
        spaces[kind] = IdSpace(size, [*before.parts, *added])
    return Vocabulary(spaces, constant(_lasting_types(old, own, tables[ENTITIES], spaces[ENTITIES]))), tables


def _unmatched(load_labels: Callable[[], pa.Array], load_matches: Callable[[], Ids]) -> pa.Array:
    return load_labels().filter(load_matches() == MISSING)


def _lasting_ids(kind: str, old: IdSpace, own: IdSpace, found: Ids | None, unknown: str) -> tuple[Ids, int]:
    """Works out the table for one kind of id.

    Args:
        kind: What the ids are of, for messages.
        old: The vocabulary's ids.
        own: The input's ids.
        found: int32 [own id]: the vocabulary's id for the same label, or `MISSING`. None if the input has no labels,
            and then its ids are taken for the vocabulary's.
        unknown: "add", "error" or "skip".

    Returns:
        int32 [own id], with `MISSING` for what is skipped; and how many ids there are in the end.
    """
    ids = np.arange(own.size, dtype=np.int32) if found is None else found.copy()
    is_new = (ids == MISSING) | (ids >= old.size)
    n_new, is_taken = int(np.count_nonzero(is_new)), np.zeros(old.size, bool)
    is_taken[ids[~is_new]] = True
    if np.count_nonzero(is_taken) < own.size - n_new:
        raise ValueError(f"the input gives one {kind} label several ids, so they cannot be matched to a vocabulary")
    if n_new and (unknown == "error" or (unknown == "add" and old.parts and not own.parts)):
        to_add = "pass unknown='add' to give them ids" if own.parts or not old.parts else "to add them, give labels"
        raise ValueError(
            f"the vocabulary lacks {n_new:,} of the input's {kind} {'labels' if own.parts else 'ids'}, such as "
            f"{_named(own, is_new.argmax())}. Pass unknown='skip' to leave out their triples, or {to_add}"
        )
    size = checks.integer(f"the number of {kind} ids", old.size + n_new * (unknown == "add"), 0, checks.MAX_ID)
    ids[is_new] = np.arange(old.size, size, dtype=np.int32) if unknown == "add" else MISSING
    return ids, size


def _lasting_types(old: Vocabulary, own: Vocabulary, ids: Ids, entities: IdSpace) -> EntityTypes | None:
    """Returns the types of `entities`, given the table `ids` for them. Types keep their ids, as entities do."""
    before, given = old.load_types(), own.load_types()
    if before is None and given is None:
        return None
    names, types = [], np.full(entities.size, MISSING, np.int32)
    if before is not None:
        n_old = old.spaces[ENTITIES].size
        names, types[:n_old] = list(before.names), before.by_entity(n_old)
    if given is not None:
        stated = given.by_entity(len(ids))
        is_stated = (ids != MISSING) & np.array([name != UNTYPED for name in given.names])[stated]
        ids, stated = ids[is_stated], stated[is_stated]
        places = {name: place for place, name in enumerate(names)}
        lasting = np.zeros(len(given.names), np.int32)
        for used in np.unique(stated):
            lasting[used] = places.setdefault(given.names[used], len(places))
        names, stated, kept = list(places), lasting[stated], types[ids]
        for row in np.flatnonzero((kept != MISSING) & (kept != stated))[:1]:
            raise ValueError(
                f"{_named(entities, ids[row])} has the type {shorten(names[kept[row]])} in the vocabulary, but "
                f"{shorten(names[stated[row]])} in the input. An entity keeps its type"
            )
        types[ids] = stated
    untyped = np.flatnonzero(types == MISSING)
    if len(untyped):
        advice = "Pass entity_types= or type_columns= with their types" if before else "The vocabulary has no types"
        raise ValueError(
            f"there is no type for {len(untyped):,} of the entities, such as {_named(entities, untyped[0])}. {advice}"
        )
    return EntityTypes.of_entities(types, names)


def renumbered(rows: Columns, tables: Mapping[str, Ids]) -> Columns:
    """Returns the columns of some triples in lasting ids, without the triples that have an id to skip."""
    kinds = (ENTITIES, RELATIONS, ENTITIES)
    rows = {**rows, "triples": np.column_stack([tables[kind][ids] for kind, ids in zip(kinds, rows["triples"].T)])}
    is_kept = np.logical_and.reduce([ids != MISSING for ids in rows["triples"].T])
    for column in rows.keys() & tables.keys():
        has_value, ids = rows[column] != MISSING, rows[column].copy()
        ids[has_value] = tables[column][ids[has_value]]
        rows[column], is_kept = ids, is_kept & ((ids != MISSING) == has_value)
    if not is_kept.all():
        rows = {column: values[is_kept] for column, values in rows.items()}
    for column in rows.keys() & CANDIDATE_COLUMNS:
        rows[column] = renumbered_candidates(rows[column], tables[ENTITIES])
    return rows


def renumbered_candidates(candidates: Ids, table: Ids) -> Ids:
    """Returns int32 [1 or triple, candidate] in lasting ids. Rows are equally long, so none can be skipped."""
    ids = table[candidates]
    if (ids == MISSING).any():
        raise ValueError("some candidates are entities that the vocabulary lacks; pass unknown='add' to keep them")
    return ids


def count_skipped(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, int]:
    """Returns how many triples each split has lost, if any, given the sizes. Losing all of train is an error."""
    if before.get("train") and not after["train"]:
        raise ValueError("unknown='skip' leaves no training triples: every one has a label that the vocabulary lacks")
    return {split: before[split] - size for split, size in after.items() if size < before[split]}


def warn_of_unknown(skipped: Mapping[str, int], stacklevel: int = 1) -> None:
    """Warns of the triples that `unknown="skip"` left out, given their counts by split."""
    for split, n in skipped.items():
        left_out = "1 triple" if n == 1 else f"{n:,} triples"
        warnings.warn(f"skipped {left_out} of {split} with labels that the vocabulary lacks", stacklevel=stacklevel + 1)


def _named(space: IdSpace, number: Any) -> str:
    return shorten(space.look_up([int(number)]).get(int(number), int(number)))
