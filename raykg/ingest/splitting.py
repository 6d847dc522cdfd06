"""Splits a graph that is all train into train, valid and test, by one of the rules in `raykg.ingest.split_rules`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.ids.arrays import Columns
from raykg.ids.times import as_ticks
from raykg.ids.vocabulary import RELATIONS, IdSpace
from raykg.ingest.chunks import ORIGINAL_IDS, Chunk, ChunkedGraph, Driver, Kept, take
from raykg.ingest.split_rules import ByEntity, ByPair, ByTime, RandomRule, find_links
from raykg.readers.interface import PARTS

WITHHELD = "withheld"

# For each `split_by`, what it keeps together, for messages.
_GROUPS = {
    "pair": "pairs of entities",
    "triple": "distinct triples",
    "entity": "entities",
    "head": "heads",
    "tail": "tails",
    "time": "times",
}


class AlreadySplitError(ValueError):
    """An input that was to be split has splits of its own."""


class EarlierRows(NamedTuple):
    """The rows of the graph that was given as `vocabulary`."""

    sizes: Mapping[str, int]
    extra: Sequence[str]
    read: Callable[[str], Iterable[Columns]]
    """Goes through a split in runs, each with "triples" and the `extra_column` of each name."""


@dataclass(frozen=True)
class SplitOptions:
    """The options `split`, `split_at`, `split_by` and `split_relations`. It has either `shares` or `times`."""

    shares: Sequence[float] | None
    times: Sequence[Any] | None
    by: str | None
    relations: Sequence[str | int] | None

    @classmethod
    def checked(cls, split: Any, split_at: Any, split_by: Any, split_relations: Any) -> SplitOptions | None:
        """Checks what can be checked without the graph. Returns None if there is to be no split."""
        if split is None and split_at is None:
            if split_by is not None or split_relations is not None:
                name = "split_relations" if split_by is None else "split_by"
                raise ValueError(f"{name} says how to split, so pass the shares too, as in split=(0.8, 0.1, 0.1)")
            return None
        by = None if split_by is None else checks.choice("split_by", split_by, _GROUPS)
        if split_at is not None:
            if split is not None:
                raise ValueError("split and split_at both say where to cut; pass only one")
            if by not in (None, "time"):
                raise ValueError(f"split_at cuts by time, so it does not combine with split_by={by!r}")
            if isinstance(split_at, (str, bytes)) or not hasattr(split_at, "__len__") or len(split_at) != 2:
                raise ValueError(f"split_at must be two times, the first of valid and of test, not {split_at!r}")
        options = cls(
            None if split is None else _checked_shares(split),
            None if split_at is None else list(split_at),
            by if split_at is None else "time",
            None if split_relations is None else _checked_relations(split_relations),
        )
        options.rule(has_time=options.by == "time")
        return options

    def rule(self, has_time: bool) -> str:
        """Returns the `split_by` that applies to a graph with or without a time."""
        by = self.by or ("time" if has_time else "pair")
        if by == "time" and not has_time:
            option = "split_at" if self.times else "split_by='time'"
            raise ValueError(f"{option} needs a graph with a time; name its column, as in time=3")
        if self.relations and by in ("entity", "time"):
            raise ValueError(
                f"split_relations does not combine with a split by {by}, which holds out triples of every relation; "
                "pass split_by='pair', 'triple', 'head' or 'tail'"
            )
        return by


def _checked_shares(split: Sequence[float]) -> list[float]:
    if np.shape(split) != (3,):
        raise ValueError(f"split must be three shares, for train, valid and test, not {split!r}")
    shares = [checks.number(f"split's {part} share", share, maximum=1.0) for part, share in zip(PARTS, split)]
    if not math.isclose(sum(shares), 1.0, abs_tol=1e-6):
        raise ValueError(f"split must add up to 1, but {split!r} adds up to {sum(shares):g}")
    if not shares[0]:
        raise ValueError(f"split={split!r} leaves no training triples")
    return shares


def _checked_relations(given: Any) -> list[str | int]:
    listed = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(listed, (str, bytes)) or not isinstance(listed, Iterable):
        raise TypeError(f"split_relations must be a list of labels or ids, such as [{given!r}], not {given!r}")
    relations = [each if isinstance(each, str) else checks.integer("an id in split_relations", each) for each in listed]
    if not relations:
        raise ValueError("split_relations must have a relation to hold out, or be None for all of them")
    return relations


def check_all_train(filled: Iterable[str], has_candidates: bool) -> None:
    """Refuses to split an input that is split already. `filled` names its splits that have triples."""
    if has_candidates:
        raise ValueError("split cannot apply to an input with candidates, which belong to its own splits")
    if others := " and ".join(name for name in filled if name != "train"):
        raise AlreadySplitError(f"split needs an input that is all train, and this one has {others} already")


def split_train(
    driver: Driver,
    graph: ChunkedGraph,
    options: SplitOptions,
    seed: int,
    earlier: EarlierRows | None = None,
    keeps_earlier: bool = False,
) -> ChunkedGraph:
    """Replaces the splits of a graph, of which only train has triples, with train, valid and test.

    Args:
        driver: Runs the tasks.
        graph: In the ids of `earlier`, if that is given.
        options: How to split.
        seed: For the draws.
        earlier: A graph whose splits last, if it has valid or test triples, and unless the split is by time.
        keeps_earlier: Whether the caller will add the rows of `earlier`, whose splits then last in any case.
    """
    by = options.rule(graph.vocabulary.has_time)
    if not graph.sizes.get("train"):
        raise ValueError("there are no triples to split")
    if any(chunk.n_bytes > 2 * driver.task_bytes for chunk in graph.chunks):
        graph = graph.rewritten(driver, "Cutting chunks", lambda rows, _: rows, {})
    if by == "time" or (earlier and not (keeps_earlier or any(map(earlier.sizes.get, PARTS[1:])))):
        earlier = None
    chunks, names = graph.splits["train"], list(dict.fromkeys([*PARTS, WITHHELD, *(earlier.sizes if earlier else ())]))

    rule: RandomRule | ByTime
    if by == "time":
        rule, tables = _time_rule(driver, graph, options), {}
    else:
        rule = _random_rule(driver, graph, options, seed, earlier, keeps_earlier, names)
        tables = driver.run_one("Splitting (1/2)", partial(_keep_tables, driver), rule)
    firsts = np.cumsum([0, *map(len, chunks)]).tolist()
    groups = driver.grouped(list(zip(range(len(chunks)), firsts, chunks)), lambda item: item[2].n_bytes)
    by_group = driver.run("Splitting (2/2)", partial(_deal, driver, rule, tables, len(names)), groups)

    always = [*PARTS, WITHHELD] if options.relations and by != "triple" else PARTS
    dealt = zip(names, zip(*(parts for group in by_group for parts in group)))
    splits = {name: list(filter(len, its)) or its[:1] for name, its in dealt if name in always or any(its)}
    has_valid = not isinstance(rule, ByTime) or rule.cuts[0] != rule.cuts[1]
    for name, is_wanted in zip(PARTS, options.shares or (True, has_valid, True)):
        if is_wanted and not any(splits[name]) and not (earlier and keeps_earlier and earlier.sizes.get(name)):
            raise _empty_split(name, options, by, firsts[-1], earlier is not None)
    if isinstance(rule, ByTime):
        graph = graph.with_chunks(splits)
        return split_timeless_false(driver, graph, options.shares or [graph.sizes[name] for name in PARTS], seed)
    return _split_false(driver, graph, rule, tables).with_chunks(splits)


def split_timeless_false(driver: Driver, graph: ChunkedGraph, shares: Sequence[float], seed: int) -> ChunkedGraph:
    """False triples have no time, so a split by time deals them by pair."""
    if "train" not in graph.false_triples:
        return graph
    rule = ByPair("pair", shares, seed, graph.counts, [], None, [], False, None)
    return _split_false(driver, graph, rule, driver.run_one("Splitting by pair", partial(_keep_tables, driver), rule))


def _split_false(driver: Driver, graph: ChunkedGraph, rule: RandomRule, tables: Mapping[str, Kept]) -> ChunkedGraph:
    """Deals the false triples to train, valid and test, if only train has any."""
    if "train" not in graph.false_triples:
        return graph
    deal = partial(_deal_false, driver, rule, tables)
    return replace(graph, false_triples=driver.run_one("Splitting false triples", deal, graph.false_triples))


def _deal_false(
    driver: Driver, rule: RandomRule, tables: Mapping[str, Kept], false: Mapping[str, Kept]
) -> Mapping[str, Kept]:
    if any(len(load()) for split, load in false.items() if split != "train"):
        return false
    triples = false["train"]()
    parts = rule.parts_of_false(triples, {name: load() for name, load in tables.items()})
    return {name: driver.keep(triples[parts == part]) for part, name in enumerate(PARTS)}


def _time_rule(driver: Driver, graph: ChunkedGraph, options: SplitOptions) -> ByTime:
    if options.shares:
        return ByTime.nearest(driver, graph.splits["train"], options.shares)
    valid, test = (as_ticks("split_at", time, graph.vocabulary.time_unit).item() for time in options.times or ())
    if valid > test:
        raise ValueError(f"split_at must have the first time of valid before that of test, not {options.times}")
    return ByTime([(valid, False), (test, False)])


def _random_rule(
    driver: Driver,
    graph: ChunkedGraph,
    options: SplitOptions,
    seed: int,
    earlier: EarlierRows | None,
    keeps_earlier: bool,
    names: Sequence[str],
) -> RandomRule:
    by, chunks = options.rule(graph.vocabulary.has_time), graph.splits["train"]
    is_chosen = _chosen(options.relations, graph.vocabulary.spaces[RELATIONS]) if options.relations else None
    old_chunks, columns = [], []
    if earlier:
        if by == "entity":
            raise ValueError(
                "split_by='entity' cannot keep an earlier graph's splits, since a new triple may join a held-out "
                "entity to train. Choose another split_by, or split all the triples afresh, and train a new model"
            )
        runs = ((part, rows) for part, name in enumerate(names) if name in earlier.sizes for rows in earlier.read(name))
        old_chunks = [(part, chunk) for part, rows in runs for chunk in driver.keep_rows(rows)]
        columns = [name for name in graph.extra if name in earlier.extra]
    needs_links = old_chunks or (is_chosen is not None and by != "triple")
    links = find_links(driver, old_chunks, chunks, is_chosen, columns) if needs_links else None
    kind = ByPair if by in ("pair", "triple") else ByEntity
    return kind(by, options.shares or (), seed, graph.counts, chunks, is_chosen, old_chunks, keeps_earlier, links)


def _chosen(relations: Sequence[str | int], space: IdSpace) -> NDArray[np.bool_]:
    """Returns [relation]: true for those that `split_relations` names. Without labels, digits name an id."""
    labels, is_chosen = space.labels(), np.zeros(space.size, bool)
    try:
        for each in relations:
            if isinstance(each, str) and labels is None and not each.isdecimal():
                raise ValueError(f"{each!r} is a label, but the relations have only ids")
            number = labels.index(each) if labels and isinstance(each, str) else int(each)
            is_chosen[checks.integer("an id", number, maximum=space.size - 1)] = True
    except ValueError as error:
        raise ValueError(f"split_relations: {error}") from None
    return is_chosen


def _keep_tables(driver: Driver, rule: RandomRule) -> dict[str, Kept]:
    return {name: driver.keep(table) for name, table in rule.tables().items()}


def _deal(
    driver: Driver,
    rule: RandomRule | ByTime,
    tables: Mapping[str, Kept],
    n_part: int,
    chunks: Sequence[tuple[int, int, Chunk]],
) -> list[list[Chunk]]:
    """Each of `chunks` comes after its place and its first row's number, and gives a chunk for each part."""
    loaded, dealt = {name: load() for name, load in tables.items()}, []
    for place, first_row, chunk in chunks:
        rows = {name: values for name, values in chunk.load().items() if name != ORIGINAL_IDS}
        parts, its_chunks = rule.parts(place, rows, loaded), []
        for places in (np.flatnonzero(parts == part) for part in range(n_part)):
            numbers = {ORIGINAL_IDS: places + first_row} if driver.keeps_original_ids else {}
            its_chunks.append(driver.keep_chunk({**take(rows, places), **numbers}))
        dealt.append(its_chunks)
    return dealt


def _empty_split(name: str, options: SplitOptions, by: str, n_row: int, has_earlier: bool) -> ValueError:
    if options.times:
        return ValueError(
            f"split_at={options.times} leaves {name} empty: none of the {n_row:,} triples is of its times"
        )
    causes = [f"the {n_row:,} triples have too few {_GROUPS[by]}, each of which stays in one split"]
    if options.relations:
        causes.append(f"only those with {options.relations} can be held out")
    if has_earlier:
        causes.append("those of the earlier graph keep their splits")
    if by != "time":
        needed = "entity and relation" if by in ("pair", "triple") else "relation"
        causes.append(f"those that train needs, to have every {needed}, stay there")
    remedy = "choose the times with split_at" if by == "time" else "try another seed or split_by"
    return ValueError(
        f"split={tuple(options.shares or ())} leaves {name} empty: {'; '.join(causes)}. Give {name} a larger share or "
        f"a share of 0, or {remedy}"
    )
