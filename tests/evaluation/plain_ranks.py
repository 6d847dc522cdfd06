"""Small graphs, a model that is a table of scores, and ranking done the obvious slow way."""

import numpy as np
import torch

import raykg

WEIGHT_OF_A_TIE = {"optimistic": 0, "realistic": 0.5, "pessimistic": 1}


def small_graph(n_entity=23, n_relation=3, n_triple=150, n_test=30, seed=0, labelled=False, timed=False):
    """Hubs, duplicates and loops; interleaved types; ragged candidates; a day and a weight, which may be missing."""
    rng = np.random.default_rng(seed)
    sizes = {"train": n_triple, "valid": n_test // 2, "test": n_test}
    triples = {
        split: (rng.random((size, 3)) ** [1.5, 2, 3] * [n_entity, n_relation, n_entity]).astype(int)
        for split, size in sizes.items()
    }
    extra = {
        split: {"day": rng.integers(-1, 2, size), "weight": rng.choice([0.0, -0.0, 0.5, np.nan], size)}
        for split, size in sizes.items()
    }
    return raykg.KGDataset(
        n_entity,
        n_relation,
        triples,
        entity_dict=[f"entity {i}" for i in range(n_entity)] if labelled else None,
        relation_dict=[f"relation {i}" for i in range(n_relation)] if labelled else None,
        neg_tails={"test": [rng.integers(n_entity, size=size) for size in [7, *rng.integers(8, size=n_test - 1)]]},
        neg_heads={"test": rng.integers(n_entity, size=(1, 5))},
        extra=extra,
        entity_types=rng.integers(3, size=n_entity),
        type_dict=["a", "b", "c"],
        time={split: 10 * rng.integers(3, size=size) for split, size in sizes.items()} if timed else None,
    )


class TableModel:
    """Scores [head, relation or inverse, tail] from a few values, infinities among them, so that many are tied."""

    def __init__(self, graph, seed=0, dtype=torch.float32, device="cpu"):
        shape = graph.n_entity, 2 * graph.n_relation_type, graph.n_entity
        self.scores = np.random.default_rng(seed).choice([-np.inf, -1, -0.0, 0, 0.5, 1, 2, np.inf], shape)
        self._table = torch.tensor(self.scores).to(device, dtype)

    def __call__(self, queries, candidates):
        given, relation = queries.entity[:, None], queries.relation[:, None]
        return self._table[(given, relation, candidates) if queries.side == "tail" else (candidates, relation, given)]

    def pairwise(self, triples):
        return self._table[triples.head, triples.relation, triples.tail]

    def row(self, side, given, relation, inverse):
        if side == "tail" or inverse:
            return self.scores[given, relation + (side == "head") * self.scores.shape[1] // 2]
        return self.scores[:, relation, given]


def facts(graph, split, match):
    """Tuples of head, relation, tail and the matched columns, in which a missing value is None."""
    columns = [[None if value != value else value for value in graph.extra[split][name].tolist()] for name in match]
    return list(zip(*graph.triples[split].T.tolist(), *columns))


def known_facts(graph, filter, match):
    splits = graph.triples if filter == "all" else [filter] if isinstance(filter, str) else filter or []
    return {fact for split in splits for fact in facts(graph, split, match)}


def plain_ranks(model, graph, side, filter="all", match=(), candidates="all", inverse=False, ties="realistic"):
    known, ranks = known_facts(graph, filter, match), []
    for row, (h, r, t, *columns) in enumerate(facts(graph, "test", match)):
        given, answer = (h, t) if side == "tail" else (t, h)
        if candidates == "given":
            rows = (graph.neg_tails if side == "tail" else graph.neg_heads)["test"]
            rivals = [entity for entity in rows[row % len(rows)] if entity != -1]
        else:
            rivals = [
                entity
                for entity in (range(graph.n_entity) if isinstance(candidates, str) else set(candidates))
                if entity != answer
                and (*((h, r, entity) if side == "tail" else (entity, r, t)), *columns) not in known
                and (candidates != "type" or graph.entity_types[entity] == graph.entity_types[answer])
            ]
        scores = model.row(side, given, r, inverse)
        higher, equal = (scores[rivals] > scores[answer]).sum(), (scores[rivals] == scores[answer]).sum()
        ranks.append(1 + higher + WEIGHT_OF_A_TIE[ties] * equal)
    return np.array(ranks, np.float64)


def assert_plain_ranks(result, model, graph, **options):
    assert list(result) == ["tail", "head"]
    for side in result:
        np.testing.assert_array_equal(result[side].ranks, plain_ranks(model, graph, side, **options), side, strict=True)
