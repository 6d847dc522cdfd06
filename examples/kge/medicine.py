"""An invented graph of drugs, genes and diseases, for trying drug repurposing without any data."""

from __future__ import annotations

import itertools
import random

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
