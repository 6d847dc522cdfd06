"""The rules by which a graph takes over the ids of an earlier one.

The input is first numbered by itself, as if there were no earlier graph. For each kind of id, a table then takes its
own ids to the lasting ones. Labels are matched in buckets, so no task holds them all.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg import checks
from raykg.ids.arguments import CANDIDATE_COLUMNS
from raykg.ids.arrays import Columns
from raykg.ids.labels import MISSING
from raykg.ids.numbering import distinct, first_places, hash_of_label
from raykg.ids.vocabulary import ENTITIES, RELATIONS, UNTYPED, EntityTypes, IdSpace, Vocabulary, constant
from raykg.ingest.chunks import ORIGINAL_IDS, Chunk, ChunkedGraph, Driver, Kept, RowValues, joined
from raykg.readers.interface import extra_column, shorten

Ids = NDArray[np.int32]
# For each part of the input's labels, a function that gives the earlier graph's id for each label, or `MISSING`.
Matches = Sequence[Callable[[], Ids]]

_DIGITS_IN_A_PART = 1 << 22
_FEW = 8  # New labels are few if the old ones are this many times as many.


def keep_ids(driver: Driver, graph: ChunkedGraph, old: Vocabulary, unknown: str) -> ChunkedGraph:
    """Returns the graph in the ids of `old`, which may have only relations. `unknown` is for labels that it lacks."""
    own, before = graph.vocabulary, graph.sizes
    kinds = _shared_kinds(old, own, graph.extra)
    matches = {kind: match_labels(driver, kind, old.spaces[kind], own.spaces[kind]) for kind in kinds}
    vocabulary, tables = driver.run_one("Joining vocabularies", partial(_join, driver, old, own, unknown), matches)
    shared = graph.shared_candidates
    if any(shared.values()):
        shared = driver.run_one("Renumbering candidates", partial(_renumbered_shared, tables[ENTITIES]), shared)
    graph = graph.rewritten(driver, "Renumbering", _renumbered, tables)
    if before.get("train") and not graph.sizes["train"]:
        raise ValueError("unknown='skip' leaves no training triples: every one has a label that the vocabulary lacks")
    skipped = {split: before[split] - size for split, size in graph.sizes.items() if size < before[split]}
    return replace(graph, vocabulary=vocabulary, shared_candidates=shared, skipped_unknown=skipped)


def _shared_kinds(old: Vocabulary, own: Vocabulary, extra: Sequence[str]) -> list[str]:
    """Returns the kinds of id that both have, once they are seen to match. `extra` names the input's columns."""
    for name in extra:
        if extra_column(name) in old.spaces and own.column_type(name) != old.column_type(name):
            raise ValueError(
                f"the extra column {name!r} holds {own.column_type(name) or 'numbers'}, but in the vocabulary it holds "
                f"{old.column_type(name)}; convert it, or give it another name"
            )
    for kind in (ENTITIES, RELATIONS):
        if kind in old.spaces and own.spaces[kind].parts and not old.spaces[kind].parts:
            raise ValueError(f"the input has {kind} labels, but the vocabulary has only ids, so they cannot be matched")
    return [kind for kind in own.spaces if kind in old.spaces]


def match_labels(driver: Driver, kind: str, old: IdSpace, own: IdSpace) -> Matches:
    """Finds the ids that `old` has for the labels of `own`.

    It deals the labels of both to buckets, the old ones first. Each then takes the id of its first occurrence.
    """
    if not own.parts:
        return []
    title, parts = f"Matching {kind!r} labels", [*old.parts, *own.parts]
    lengths, sizes = zip(*driver.run(title, _measure, parts))
    firsts = [*np.cumsum([0, *lengths])[: len(old.parts)].tolist(), *[None] * len(own.parts)]
    ids = driver.across_chunks(title, list(zip(parts, firsts)), _with_ids, hash_of_label, _first_ids, sum(sizes))
    return driver.run(title, partial(_keep_values, driver, ids), range(len(old.parts), len(parts)))


def with_labels(space: IdSpace) -> IdSpace:
    """Returns `space` if it has labels, and otherwise the same ids with their digits for labels."""
    starts = range(0, space.size, _DIGITS_IN_A_PART)
    return IdSpace(
        space.size, space.parts or [partial(_digits, at, min(at + starts.step, space.size)) for at in starts]
    )


def _digits(start: int, stop: int) -> pa.Array:
    return pa.array(np.arange(start, stop)).cast(pa.large_string())


def _measure(load: Kept) -> tuple[int, int]:
    labels = load()
    return len(labels), labels.nbytes


def _with_ids(part: tuple[Kept, int | None]) -> pa.Table:
    """`part` loads some labels, and has the first one's id if they are old."""
    load, first = part
    labels = load()
    ids = np.full(len(labels), MISSING) if first is None else np.arange(first, first + len(labels))
    return pa.table({"label": labels, "id": ids.astype(np.int32)})


def _first_ids(rows: pa.Table) -> Ids:
    """The old rows come first, and keep their ids. If the new ones are few, only those are put in a hash table."""
    ids, labels = np.array(rows["id"], np.int32), rows["label"]
    n_old = int(np.count_nonzero(ids != MISSING))
    old, new, old_ids = labels[:n_old], labels[n_old:], ids[:n_old]
    if 0 < _FEW * len(new) < n_old:
        wanted = np.flatnonzero(np.asarray(pc.is_in(old, new.combine_chunks())))
        old, old_ids = old.take(wanted), old_ids[wanted]
    every, places = distinct(pa.chunked_array(old.chunks + new.chunks, labels.type))
    ids[n_old:] = np.append(old_ids, ids[n_old:])[first_places(places, len(every))[places[len(old) :]]]
    return ids


def _keep_values(driver: Driver, values: RowValues, place: int) -> Kept:
    return driver.keep(values(place))


def _join(
    driver: Driver, old: Vocabulary, own: Vocabulary, unknown: str, matches: Mapping[str, Matches]
) -> tuple[Vocabulary, dict[str, Kept]]:
    """Joins two vocabularies, without loading their labels. It holds a few integers for each id.

    Args:
        driver: Keeps the large arrays.
        old: The earlier graph's.
        own: The input's.
        matches: For each of the `_shared_kinds`. A kind for which the input has no labels has an empty list.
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
    if ENTITIES in tables:
        types = _lasting_types(old, own, tables[ENTITIES], spaces[ENTITIES])
    else:
        types, tables[ENTITIES] = own.load_types(), np.arange(spaces[ENTITIES].size, dtype=np.int32)
    load_types = constant(types)
    if types is not None and types.scattered is not None:
        load_types = partial(_scattered_types, types.names, driver.keep(types.scattered))
    return replace(own, spaces=spaces, load_types=load_types), {kind: driver.keep(ids) for kind, ids in tables.items()}


def _scattered_types(names: list[str], load: Kept) -> EntityTypes:
    return EntityTypes(names, None, load())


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


def _renumbered(rows: Columns, tables: Mapping[str, Ids]) -> Columns:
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
        rows[column] = _renumbered_candidates(rows[column], tables[ENTITIES])
    return rows


def _renumbered_candidates(candidates: Ids, table: Ids) -> Ids:
    """Returns int32 [1 or triple, candidate] in lasting ids. None is skipped, since that would improve the ranks."""
    is_padding = candidates == MISSING
    ids = table[candidates]
    ids[is_padding] = MISSING
    if ((ids == MISSING) != is_padding).any():
        raise ValueError("some candidates are entities that the vocabulary lacks; pass unknown='add' to keep them")
    return ids


def _renumbered_shared(load_table: Kept, shared: Mapping[str, Columns]) -> Mapping[str, Columns]:
    table = load_table()
    return {
        split: {side: _renumbered_candidates(row, table) for side, row in sides.items()}
        for split, sides in shared.items()
    }


def check_same_columns(old: ChunkedGraph, new: ChunkedGraph) -> None:
    """Raises a `ValueError` unless the rows of `new` can follow those of `old`."""
    if old.vocabulary.has_time != new.vocabulary.has_time:
        remedy = "name the new rows' with time=" if old.vocabulary.has_time else "leave out time="
        raise ValueError(f"only one of the graph and its new rows has a time; {remedy}")
    if set(old.extra) != set(new.extra):
        raise ValueError(
            f"the graph has the extra columns {list(old.extra)}, but its new rows have {list(new.extra)}; pass the "
            "extra= that gives the same"
        )
    shapes = [{name: each.shape[1:] for name, each in graph.vocabulary.features.items()} for graph in (old, new)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"the graph's features have rows of the shapes {shapes[0]}, but those of its new rows {shapes[1]}; pass "
            "the features= that gives the same"
        )
    for name in old.extra:
        if old.vocabulary.column_type(name) is None and new.vocabulary.column_type(name) is not None:
            raise ValueError(f"the extra column {name!r} holds numbers in the graph, but not in its new rows")


def appended(old: ChunkedGraph, new: ChunkedGraph) -> ChunkedGraph:
    """Returns, in memory, each split's rows of `old` and then those of `new`, which has taken over its ids."""
    splits = {}
    for split in dict.fromkeys([*old.splits, *new.splits]):
        runs = [graph.load(split) for graph in (old, new) if split in graph.splits]
        runs = [rows for rows in runs if len(rows["triples"])] or runs[:1]
        candidates = {side: _joined_candidates(split, side, runs) for side in set().union(*runs) & {*CANDIDATE_COLUMNS}}
        names = [name for name in runs[0] if name != ORIGINAL_IDS and name not in candidates]
        splits[split] = {**joined([Chunk.of({name: rows[name] for name in names}) for rows in runs]), **candidates}
    both, false_triples = ChunkedGraph.of(new.vocabulary, old.extra, splits), dict(old.false_triples)
    for split, load in new.false_triples.items():
        false_triples[split] = (
            constant(np.concatenate([false_triples[split](), load()])) if split in false_triples else load
        )
    return replace(
        new,
        false_triples=false_triples,
        extra=both.extra,
        splits=both.splits,
        shared_candidates=both.shared_candidates,
        has_candidates=both.has_candidates,
    )


def _joined_candidates(split: str, side: str, runs: Sequence[Columns]) -> Ids:
    """Candidates that all the old triples share serve the new ones too, unless those bring their own."""
    first = runs[0].get(side)
    if first is not None and len(first) == 1 and all(np.array_equal(rows.get(side, first), first) for rows in runs):
        return first
    if not all(side in rows for rows in runs):
        raise ValueError(f"only the old or only the new triples of {split} have {side}, but all or none must")
    width = max(rows[side].shape[1] for rows in runs)
    padded = [np.pad(rows[side], ((0, 0), (0, width - rows[side].shape[1])), constant_values=MISSING) for rows in runs]
    return np.concatenate([np.broadcast_to(each, (len(rows["triples"]), width)) for each, rows in zip(padded, runs)])


def warn_of_unknown(skipped: Mapping[str, int], n_false: int = 0, stacklevel: int = 1) -> None:
    """Warns of the triples that `unknown="skip"` left out, by split, and of false triples with unknown labels."""
    if n_false:
        warnings.warn(
            f"skipped {n_false:,} of the false triples, whose labels the graph lacks", stacklevel=stacklevel + 1
        )
    for split, n in skipped.items():
        left_out = "1 triple" if n == 1 else f"{n:,} triples"
        warnings.warn(f"skipped {left_out} of {split} with labels that the vocabulary lacks", stacklevel=stacklevel + 1)


def _named(space: IdSpace, number: Any) -> str:
    return shorten(space.look_up([int(number)]).get(int(number), int(number)))
