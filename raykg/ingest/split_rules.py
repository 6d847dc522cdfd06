"""The rules that give each row its split, as a *part*: 0 for train, 1 for valid and 2 for test.

A rule first makes its `tables`, in one pass over all the chunks. With those, `parts` deals any chunk by itself. Nothing
depends on the order of the rows, since whatever must stay together *draws* one number from the seed and its own ids.
Low draws go to train.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.ids.arrays import Columns
from raykg.ids.hashing import bits, cached_runs, hash_triples, mix, pair_keys, seeded_hash
from raykg.ids.labels import MISSING, find
from raykg.ids.times import TIME
from raykg.ingest.chunks import Chunk, Driver, RowValues
from raykg.readers.interface import extra_column

TRAIN, VALID, TEST, WITHHELD = range(4)

Triples = NDArray[np.int32]
Parts = NDArray[np.int16]

_SAMPLED_TIMES = 1 << 16


class Links(NamedTuple):
    """What the other rows between the same two entities say about each row of a chunk. All are int16 [row]."""

    of_triple: Parts
    """The earlier graph's part for this row, or failing that, its first part with this triple; or `MISSING`."""
    of_pair: Parts
    """The earlier graph's first part that links these entities, or `MISSING`."""
    forward: Parts
    """1 if a chosen relation leads from the row's head to its tail."""
    backward: Parts
    """1 if one leads the other way."""


@dataclass(frozen=True)
class RandomRule(ABC):
    """Deals chunks in given shares."""

    by: str
    shares: Sequence[float]
    seed: int
    counts: tuple[int, int]
    """Of entities and of relations."""
    chunks: Sequence[Chunk]
    is_chosen: NDArray[np.bool_] | None
    """[relation]: true for those to hold out. None stands for all."""
    earlier: Sequence[tuple[int, Chunk]]
    """The chunks of a graph whose splits last, each with its part, in order of part."""
    keeps_earlier: bool
    """Whether the result has the earlier graph's rows too, so that its train need not be repeated."""
    links: RowValues | None
    """From `find_links`, if there are `earlier` chunks or rows to withhold."""

    @abstractmethod
    def tables(self) -> Columns:
        """Goes through all the chunks, holding a few bytes for each entity."""

    @abstractmethod
    def _parts(self, triples: Triples, links: Links | None, tables: Columns) -> Parts: ...

    def parts(self, place: int, rows: Columns, tables: Columns) -> Parts:
        """Deals the chunk at `place`, which has these `rows`."""
        triples, links = rows["triples"], self._links(place)
        parts = self._parts(triples, links, tables)
        if links and self.is_chosen is not None:
            is_held_out = (parts == VALID) | (parts == TEST)
            parts[is_held_out & ~self.is_chosen[triples[:, 1]] & (links.of_triple == MISSING)] = WITHHELD
        return parts

    def parts_of_false(self, triples: Triples, tables: Columns) -> Parts:
        """Deals false triples as it would true ones, so that nothing but their truth tells the two apart in a split."""
        parts = self._parts(triples, None, tables)
        return parts if self.is_chosen is None else parts * self.is_chosen[triples[:, 1]]

    def _links(self, place: int) -> Links | None:
        return Links(*self.links(len(self.earlier) + place).T) if self.links else None

    def _loaded(self) -> Iterator[tuple[Triples, Links | None]]:
        return ((chunk.load()["triples"], self._links(place)) for place, chunk in enumerate(self.chunks))

    def _earlier_train(self) -> Iterator[Triples]:
        return (chunk.load()["triples"] for part, chunk in self.earlier if part == TRAIN and self.keeps_earlier)

    def _parts_of_draws(self, draws: NDArray[np.uint32]) -> Parts:
        first_valid, first_test = np.ceil(np.cumsum(self.shares[:2]) / sum(self.shares) * 2**32).tolist()
        parts = np.zeros(len(draws), np.int16)
        for first in (first_valid, first_test):
            if first < 2**32:
                parts += draws >= np.uint32(first)
        return parts


class ByPair(RandomRule):
    """Each pair draws, or each triple. If train would lack an entity or relation, its lowest draw goes there."""

    def tables(self) -> Columns:
        """For each entity and relation, its lowest draw among the held-out rows; or 0, if train has it anyway."""
        entities, relations = (np.full(size, 2**32 - 1, np.uint32) for size in self.counts)
        has_entity, has_relation = (np.zeros(size, bool) for size in self.counts)  # bytes, to stay in the cache

        def add_to_train(triples: Triples) -> None:
            for ids, has in zip(triples.T, (has_entity, has_relation, has_entity)):
                has[ids.astype(np.intp)] = True

        for triples in self._earlier_train():
            add_to_train(triples)
        for triples, links in self._loaded():
            parts, movable, draws = self._drawn(triples, links)
            add_to_train(triples.compress(parts == TRAIN, axis=0))
            tables = zip((entities, relations, entities), (has_entity, has_relation, has_entity))
            for ids, (lowest, has) in zip(triples.take(movable, axis=0).T, tables):
                lacking = np.flatnonzero(~has.take(ids))
                np.minimum.at(lowest, ids[lacking], draws[lacking])
        entities[has_entity] = relations[has_relation] = 0
        return {"entities": entities, "relations": relations}

    def _parts(self, triples: Triples, links: Links | None, tables: Columns) -> Parts:
        parts, movable, draws = self._drawn(triples, links)
        (heads, kinds, tails), entities, relations = triples.take(movable, 0).T, tables["entities"], tables["relations"]
        # A pair that goes to train for one relation takes its other rows along.
        for_relation = relations[kinds] == draws if self.by == "triple" else np.isin(draws, relations[relations > 0])
        parts[movable[(entities.take(heads) == draws) | (entities.take(tails) == draws) | for_relation]] = TRAIN
        return parts

    def _drawn(self, triples: Triples, links: Links | None) -> tuple[Parts, NDArray[np.int64], NDArray[np.uint32]]:
        """Returns the parts as drawn; the held-out rows that may still move to train; and the draws of those."""
        is_pair, draws = self.by == "pair", np.empty(len(triples), np.uint32)
        for run in cached_runs(len(triples)):
            some = triples[run]
            draws[run] = _draws(seeded_hash(pair_keys(some), self.seed) if is_pair else hash_triples(some, self.seed))
        parts = self._parts_of_draws(draws)
        if self.is_chosen is not None:
            parts *= links.forward | links.backward if links and is_pair else self.is_chosen[triples[:, 1]]
        is_movable = parts != TRAIN
        if links:
            lasting = (
                np.where(links.of_triple == MISSING, links.of_pair, links.of_triple) if is_pair else links.of_triple
            )
            parts, is_movable = np.where(lasting == MISSING, parts, lasting), is_movable & (lasting == MISSING)
        movable = np.flatnonzero(is_movable)
        return parts, movable, draws[movable]


class ByEntity(RandomRule):
    """Each entity draws, and a row follows its head, its tail, or the later of the two.

    If train would lack a relation, the entities that hold out one of its rows go there.
    """

    def tables(self) -> Columns:
        """The part of each entity, and then train's for a row that follows no entity."""
        (n_entity, n_relation), end = self.counts, 0 if self.by == "head" else 2
        table = np.append(self._parts_of_draws(_draws(seeded_hash(np.arange(n_entity), self.seed))), np.int16(TRAIN))
        is_lasting, is_needed = np.zeros(n_entity + 1, bool), np.zeros(n_entity + 1, bool)
        for part, chunk in reversed(self.earlier):
            if part <= TEST:
                triples = chunk.load()["triples"]
                ends = triples[:, end] if self.is_chosen is None else triples[self.is_chosen[triples[:, 1]], end]
                table[ends], is_lasting[ends] = part, True

        none = np.iinfo(np.int64).max
        is_in_train, lowest_ends = np.zeros(n_relation, bool), np.full(n_relation, none)
        for triples in self._earlier_train():
            is_in_train[triples[:, 1]] = True
        for triples, links in self._loaded():
            (first, second), relations = self._followed(triples, links), triples[:, 1]
            is_train = self._parts(triples, links, {"parts": table}) == TRAIN
            is_in_train[relations[is_train]] = True
            movable = np.flatnonzero(~is_train & ~is_in_train[relations])
            movable = movable[~is_lasting[first[movable]] & ~is_lasting[second[movable]]]
            np.minimum.at(lowest_ends, relations[movable], first[movable].astype(np.int64) << 32 | second[movable])
            if links and self.is_chosen is not None:  # The earlier train's rows can no longer be withheld.
                is_needed[triples[(links.of_pair == TRAIN) & self.is_chosen[relations], end]] = True
        brought = lowest_ends[~is_in_train & (lowest_ends != none)]
        is_needed[brought >> 32] = is_needed[brought & 0xFFFFFFFF] = True
        table[is_needed & ~is_lasting] = TRAIN
        return {"parts": table}

    def _parts(self, triples: Triples, links: Links | None, tables: Columns) -> Parts:
        first, second = self._followed(triples, links)
        parts: Parts = np.maximum(tables["parts"][first], tables["parts"][second])
        if not links:
            return parts
        if self.is_chosen is not None:
            parts = np.where(self.is_chosen[triples[:, 1]], parts, np.maximum(parts, links.of_pair))
        return np.where(links.of_triple == MISSING, parts, links.of_triple)

    def _followed(self, triples: Triples, links: Links | None) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Returns the two entities whose later part each row takes. The number of entities stands for none."""
        own, other = (triples[:, 2], triples[:, 0]) if self.by == "tail" else (triples[:, 0], triples[:, 2])
        if self.by == "entity":
            return own, other
        if self.is_chosen is None or not links:
            return own, own
        # A row of another relation follows the chosen rows between its two entities.
        follows_other = (links.backward == 1) & ~self.is_chosen[triples[:, 1]]
        return np.where(links.forward == 1, own, self.counts[0]), np.where(follows_other, other, self.counts[0])


def _draws(hashes: NDArray[np.uint64]) -> NDArray[np.uint32]:
    return (hashes >> np.uint64(32)).astype(np.uint32)


def find_links(
    driver: Driver,
    earlier: Sequence[tuple[int, Chunk]],
    chunks: Sequence[Chunk],
    is_chosen: NDArray[np.bool_] | None,
    columns: Sequence[str],
) -> RowValues:
    """Brings the rows of each pair together, and returns int16 [row, 4] of `Links`, for `earlier` and then `chunks`.

    Two rows are the same if their triples and these extra `columns` are.
    """
    items = [*earlier, *((MISSING, chunk) for chunk in chunks)]
    rows_of, n_bytes = partial(_pairs, is_chosen, columns), 24 * sum(len(chunk) for _, chunk in items)
    return driver.across_chunks("Finding linked triples", items, rows_of, _hash_of_pair, _links, n_bytes)


def _pairs(is_chosen: NDArray[np.bool_] | None, columns: Sequence[str], item: tuple[int, Chunk]) -> pa.Table:
    part, rows = item[0], item[1].load()
    heads, relations, tails = rows["triples"].T
    table = {
        "pair": pair_keys(rows["triples"]),
        "relation": relations.copy(),
        "is_reversed": heads > tails,
        "is_chosen": np.zeros(len(heads), bool) if is_chosen is None else is_chosen[relations],
        "part": np.full(len(heads), part, np.int16),
    }
    for name in columns:  # as floats, since one more value can make a column of integers one of floats
        table["columns"] = mix(bits(rows[extra_column(name)].astype(np.float64)) ^ table.get("columns", np.uint64(0)))
    return pa.table(table)


def _hash_of_pair(rows: pa.RecordBatch) -> NDArray[np.uint64]:
    return mix(rows["pair"].to_numpy())


def _links(table: pa.Table) -> Parts:
    rows = {name: table[name].to_numpy() for name in table.column_names}
    is_earlier, is_chosen, direction = rows["part"] != MISSING, rows["is_chosen"], rows["is_reversed"].view(np.int8)
    # Pairs with neither an earlier nor a chosen row share the number `MISSING`, and find nothing.
    of_interest = rows["pair"][is_earlier | is_chosen]
    pair = find(pa.array(rows["pair"]), pa.array(of_interest))
    has_chosen = np.zeros((len(of_interest) + 1, 2), bool)
    has_chosen[pair[is_chosen], direction[is_chosen]] = True
    links = np.full((len(pair), len(Links._fields)), MISSING, np.int16)
    links[:, 2], links[:, 3] = has_chosen[pair, direction], has_chosen[pair, 1 - direction]
    if is_earlier.any():
        parts = np.append(rows["part"][is_earlier], np.int16(MISSING))

        def first_part(keys: NDArray[Any]) -> Parts:
            return parts[find(pa.array(keys), pa.array(keys[is_earlier]))]

        triple = pair.astype(np.int64) << 32 | rows["relation"].astype(np.int64) << 1 | direction
        links[:, 0], links[:, 1] = first_part(triple), first_part(pair)
        if "columns" in rows:
            of_row = first_part(mix(triple) ^ rows["columns"])
            links[:, 0] = np.where(of_row == MISSING, links[:, 0], of_row)
    return links


@dataclass(frozen=True)
class ByTime:
    """Cuts at two times. Each cut is a time, and whether the rows of that time come before the cut."""

    cuts: Sequence[tuple[Any, bool]]

    @classmethod
    def nearest(cls, driver: Driver, chunks: Sequence[Chunk], shares: Sequence[float]) -> ByTime:
        """Finds the changes of time that are nearest to the running sums of the shares, without gathering the times.

        Every `step`-th of each chunk's times, in order, narrows a cut down to a short span, whose times are counted.
        """
        n_row = sum(map(len, chunks))
        step, targets = n_row // _SAMPLED_TIMES + 1, (np.cumsum(shares[:2]) / sum(shares) * n_row).tolist()
        sample = np.sort(np.concatenate(driver.run("Sampling times", partial(_sampled_times, step), chunks)))
        reach = 2 * len(chunks) + 2  # since each chunk may be off by a step, and adds its last time
        spans = [sample.take([int(at) // step - reach, int(at) // step + reach], mode="clip") for at in targets]
        counted = driver.run("Counting times", partial(_count_times, spans), chunks)
        cuts = []
        for at, later_shares, by_chunk in zip(targets, (shares[1:], shares[2:]), zip(*counted)):
            n_before, its_times, counts = zip(*by_chunk)
            times, places = np.unique(np.concatenate(its_times), return_inverse=True)
            changes = np.cumsum([sum(n_before), *np.bincount(places, np.concatenate(counts)).astype(np.int64)])
            is_allowed = (changes > 0) & (changes < n_row) if any(later_shares) else changes == n_row
            best = int(np.where(is_allowed, np.abs(changes - at), np.inf).argmin()) if is_allowed.any() else len(times)
            cuts.append((times[best - 1], True) if best else (times[0], False))
        return cls(cuts)

    def parts(self, place: int, rows: Columns, tables: Columns) -> Parts:
        """Deals the chunk that has these `rows`."""
        times = rows[extra_column(TIME)]
        after_first, after_second = (times > time if is_before else times >= time for time, is_before in self.cuts)
        return np.asarray(np.add(after_first, after_second, dtype=np.int16))


def _sampled_times(step: int, chunk: Chunk) -> NDArray[Any]:
    times = np.sort(chunk.load()[extra_column(TIME)])
    return np.append(times[::step], times[-1:])


def _count_times(spans: Sequence[NDArray[Any]], chunk: Chunk) -> list[tuple[Any, ...]]:
    """For each span: the number of rows before it, the distinct times within it, and their numbers of rows."""
    times = chunk.load()[extra_column(TIME)]
    return [
        (np.count_nonzero(times < first), *np.unique(times[(first <= times) & (times <= last)], return_counts=True))
        for first, last in spans
    ]
