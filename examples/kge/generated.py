"""Invented graphs, on which the examples run without any data."""

from __future__ import annotations

import itertools
import random

import raykg

N_PATHWAYS, MEMBERS = 20, {"drug": 12, "gene": 15, "disease": 6}
# For each relation, the types at its ends, and the chance of a link between two entities of one pathway.
RELATIONS = {
    "targets": ("drug", "gene", 0.3),
    "is associated with": ("disease", "gene", 0.5),
    "treats": ("drug", "disease", 0.6),
}
STRAY_CHANCE = 0.001  # of a link between two pathways


def invented_medicine(seed: int = 0) -> list[tuple[str, str, str, str, str]]:
    """Rows of head, relation, tail, head's type and tail's type. "gene 3.14" is gene 14 of pathway 3.

    As in many real graphs, each treatment is stated twice, so a careless split leaves the answers in train.
    """
    rng, rows = random.Random(seed), []
    for relation, (head_type, tail_type, chance) in RELATIONS.items():
        for here, i, there, j in itertools.product(
            *map(range, (N_PATHWAYS, MEMBERS[head_type], N_PATHWAYS, MEMBERS[tail_type]))
        ):
            if rng.random() < (chance if here == there else STRAY_CHANCE):
                head, tail = f"{head_type} {here}.{i}", f"{tail_type} {there}.{j}"
                rows.append((head, relation, tail, head_type, tail_type))
                if relation == "treats":
                    rows.append((tail, "is treated by", head, tail_type, head_type))
    return rows


def families(seed: int, n_family: int = 30) -> list[tuple[str, str, str]]:
    """Three generations of each family. Two seeds give the same relations, and no person in common."""
    rng, rows = random.Random(seed), []
    for family in range(n_family):
        founder = f"person {seed}.{family}"
        children = [f"{founder}.{child}" for child in range(rng.randint(2, 3))]
        rows += [(one, "sibling of", other) for one, other in itertools.permutations(children, 2)]
        for child in children:
            grandchildren = [f"{child}.{grandchild}" for grandchild in range(rng.randint(1, 3))]
            rows += [(founder, "parent of", child), *((child, "parent of", each) for each in grandchildren)]
            rows += [(founder, "grandparent of", each) for each in grandchildren]
            rows += [(one, "sibling of", other) for one, other in itertools.permutations(grandchildren, 2)]
            rows += [(aunt, "aunt or uncle of", each) for aunt in children if aunt != child for each in grandchildren]
    return rows


def events(n_day: int = 100, n_each_day: int = 100) -> raykg.KGDataset:
    """The generated graph's facts as events, all in train. Each fact is in the news for ten days."""
    graph, rng = raykg.generated_graph(), random.Random(0)
    facts = graph.triples["train"].tolist()
    rng.shuffle(facts)
    days = [day for day in range(n_day) for _ in range(n_each_day)]
    rows = [facts[30 * day + rng.randrange(300)] for day in days]
    return raykg.KGDataset(graph.n_entity, graph.n_relation_type, {"train": rows}, time={"train": days})
