"""Small graphs for plain batches, and what the batches should hold, worked out with sets and loops."""

import numpy as np
from hypothesis import strategies as st

import raykg


def loader(graph, *args, **settings):
    return raykg.TripleLoader(graph, *args, **{"batch_size": 16, "num_actors": 0, **settings})


def joined(batches):
    return {name: np.concatenate([np.asarray(batch[name]) for batch in batches]) for name in batches[0]}


def skewed_graph(n_triple=600, n_entity=60, n_relation=4, seed=0):
    rng = np.random.default_rng(seed)
    sizes = {"train": n_triple, "valid": n_triple // 6}
    limits = np.array([n_entity, n_relation, n_entity])
    triples = {split: (rng.random((size, 3)) ** [1, 2, 3] * limits).astype(int) for split, size in sizes.items()}
    extra = {split: {"time": rng.integers(3, size=size)} for split, size in sizes.items()}
    types = {"entity_types": np.arange(n_entity) % 3, "type_dict": ["drug", "gene", "disease"]}
    return raykg.KGDataset(n_entity, n_relation, triples, extra=extra, **types)


@st.composite
def graphs(draw, most_entities=20):
    """They are crowded, so they have duplicates, loops and hubs, and some entities are left out."""
    n_entity, n_relation = draw(st.integers(1, most_entities)), draw(st.integers(1, 3))
    rng, used = np.random.default_rng(draw(st.integers(0, 1000))), draw(st.integers(1, n_entity))
    sizes = {"train": draw(st.integers(1, 120)), "valid": draw(st.integers(1, 20))}
    limits = np.array([used, n_relation, used])
    triples = {split: (rng.random((size, 3)) ** [4, 2, 1] * limits).astype(int) for split, size in sizes.items()}
    extra = {split: {"time": rng.integers(2, size=size)} for split, size in sizes.items()}
    return raykg.KGDataset(n_entity, n_relation, triples, extra=extra)


def served_rows(graph, split, inverse):
    """(head, relation, tail, time) for each row."""
    rows = [(*triple, time) for triple, time in zip(graph.triples[split].tolist(), graph.extra[split]["time"].tolist())]
    return rows + [(t, r + graph.n_relation_type, h, time) for h, r, t, time in rows if inverse]
