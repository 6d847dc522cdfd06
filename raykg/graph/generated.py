"""An invented atlas: a small graph with labels, types and rules to learn, for trying things without any data."""

from __future__ import annotations

import itertools

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.graph.dataset import KGDataset
from raykg.readers.interface import PARTS

Ids = NDArray[np.int64]

_COUNTS = {"country": 12, "language": 6, "product": 48, "province": 96, "river": 192, "town": 2304}
_PATTERNS = {
    "country": "Republic of the {quality} {thing} Lands",
    "language": "{quality} {thing} dialect",
    "product": "{quality} {thing} {good}",
    "province": "{quality} {thing} Province",
    "river": "{quality} {thing} River",
    "town": "{quality} {thing} {place}",
}
_WORDS = {
    "quality": "Broad Cold Crooked Dry Eastern Far Great High Little Lower Northern Old Quiet Southern Upper Western",
    "thing": "Acorn Badger Barley Beacon Bramble Copper Fog Granite Heron Kettle Lantern Otter Pebble Salt Thistle",
    "place": "Bridge Crossing Falls Ferry Gate Harbour Hollow Junction Landing Market Meadow Mill Quarry Springs",
    "good": "biscuits cheese cloth dye paper pottery rope soap",
}
_LOCAL_TRADE = 0.9  # the share of towns that sell their province's speciality; the rest are noise


def generated_graph(seed: int = 0) -> KGDataset:
    """Returns an invented atlas of 2,658 entities and about 21,000 triples, split 90:5:5 into train, valid and test.

    Its entities have labels and types: towns, provinces, countries, rivers, languages and products. The same `seed`
    gives the same graph. There are rules for a model to learn:

    - Hierarchy: towns lie in provinces, and provinces in countries.
    - Composition: a town is in its province's country, speaks that country's language, and mostly sells what its
      province is known for.
    - Inverses: "is in province" and "contains"; "stands on" and "flows past".
    - Symmetry: "has a road to", within a province, and "borders", within a country.

    Its rows are dealt one by one, so train has the inverse or the mirror of many test triples, for a model to learn
    those rules from. Its metrics show that training works, and are no benchmark.
    """
    rng = np.random.default_rng(checks.integer("seed", seed))
    firsts = dict(zip(_COUNTS, itertools.accumulate(_COUNTS.values(), initial=0)))
    facts = _facts(rng, {kind: np.arange(count) + firsts[kind] for kind, count in _COUNTS.items()})
    triples = [
        np.column_stack([heads, np.full_like(heads, relation), tails])
        for relation, (heads, tails) in enumerate(facts.values())
    ]
    labels = [label for kind, count in _COUNTS.items() for label in _labels(rng, _PATTERNS[kind], count)]
    whole = np.concatenate(triples)
    # Saved positions of loaders hold a digest of these splits, so they must not change.
    ends = np.rint(np.cumsum([0.9, 0.05]) * len(whole)).astype(np.int64)
    rows = dict(zip(PARTS, map(np.sort, np.split(np.random.default_rng(seed).permutation(len(whole)), ends))))
    splits = {split: whole[its_rows] for split, its_rows in rows.items()}
    return KGDataset(len(labels), len(facts), splits, rows, labels, list(facts), firsts)


def _facts(rng: np.random.Generator, ids: dict[str, Ids]) -> dict[str, tuple[Ids, Ids]]:
    """Each relation's heads and tails."""
    towns, provinces, countries = ids["town"], ids["province"], ids["country"]

    def deal(kind: str, among: Ids) -> Ids:
        """An entity of `kind` for each of `among`, in equal runs, so that groups nest inside larger groups."""
        return np.repeat(ids[kind], len(among) // len(ids[kind]))

    province, country, river = deal("province", towns), deal("country", towns), deal("river", towns)
    speciality = rng.permutation(deal("product", provinces))
    is_typical = rng.random(len(towns)) < _LOCAL_TRADE
    sold = np.where(is_typical, speciality[province - provinces[0]], rng.choice(ids["product"], len(towns)))
    return {
        "is in province": (towns, province),
        "contains": (province, towns),
        "is part of": (provinces, deal("country", provinces)),
        "is in country": (towns, country),
        "has official language": (countries, deal("language", countries)),
        "speaks": (towns, deal("language", towns)),
        "stands on": (towns, river),
        "flows past": (river, towns),
        "is known for": (provinces, speciality),
        "sells": (towns, sold),
        "has a road to": _rings(rng, towns.reshape(len(provinces), -1)),
        "borders": _rings(rng, provinces.reshape(len(countries), -1)),
    }


def _rings(rng: np.random.Generator, groups: Ids) -> tuple[Ids, Ids]:
    """Links each row of [group, member] in a random ring, in both directions."""
    members = rng.permuted(groups, axis=1)
    neighbours = np.roll(members, 1, axis=1)
    return np.append(members, neighbours), np.append(neighbours, members)


def _labels(rng: np.random.Generator, pattern: str, count: int) -> list[str]:
    slots = {slot: words.split() for slot, words in _WORDS.items() if f"{{{slot}}}" in pattern}
    labels = [pattern.format(**dict(zip(slots, words))) for words in itertools.product(*slots.values())]
    return [labels[index] for index in rng.permutation(len(labels))[:count]]
