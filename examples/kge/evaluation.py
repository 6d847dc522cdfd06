"""Filtered ranking of a split's triples against all entities, with the known answers served by actors."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

import raykg
from kge.models import Model


@torch.no_grad()
def evaluate(model: Model, table: Tensor, graph: raykg.KGDataset, sharding: raykg.Sharding, split: str) -> str:
    """MRR and Hits@k of the tails, of the heads, and of both."""
    model.eval()
    sets = {
        name: raykg.PartitionedTripleSet.create_from_dataset(graph, name, sharding, add_inverse_triples=True)
        for name in graph.triples
    }
    n_relation = graph.n_relation_type
    limits = graph.n_entity, 2 * n_relation, graph.n_entity
    h, r, t = graph.triples[split].T
    wanted = np.concatenate([np.ravel_multi_index(ids, limits) for ids in [(h, r, t), (t, r + n_relation, h)]])

    tails, heads = [], []
    queries = raykg.AnswerLists(sets[split], known=list(sets.values()))
    with raykg.Loader(raykg.PaddedBatchSampler(queries, 64, 1, seed=0), shuffle=False, num_actors=1) as loader:
        for batch in loader:
            real = batch.sample_mask
            head, relation, is_answer = batch.head[real], batch.relation[real], batch.answers_mask[real]
            query, answer = is_answer.nonzero()[:, 0], batch.answers[real][is_answer]
            triples = head[query].numpy(), relation[query].numpy(), answer.numpy()
            is_wanted = torch.from_numpy(np.isin(np.ravel_multi_index(triples, limits), wanted))

            scores = model.score(model.query(table[head], model.relations(relation)), table)
            ranks = filtered_ranks(scores, query, answer, is_wanted)
            is_inverse = relation[query[is_wanted]] >= n_relation
            tails.append(ranks[~is_inverse])
            heads.append(ranks[is_inverse])
    directions = {"tails": tails, "heads": heads, "both": tails + heads}
    return "\n".join(f"{split} {name:5}  {summary(torch.cat(ranks))}" for name, ranks in directions.items())


def filtered_ranks(scores: Tensor, query: Tensor, answer: Tensor, is_wanted: Tensor) -> Tensor:
    """The rank in `scores` [query, entity] of each wanted pair of all the true (query, answer) pairs.

    Other true answers are no rivals. A tie counts half, so a model that scores all alike lands in the middle, and NaN
    always loses.
    """
    own = scores[query[is_wanted], answer[is_wanted]].unsqueeze(1)
    rivals = scores.index_put((query, answer), torch.tensor(-torch.inf))[query[is_wanted]]
    return 1 + (~(rivals <= own)).sum(1) + (rivals == own).sum(1) / 2


def summary(ranks: Tensor) -> str:
    hits = (f"Hits@{k} {(ranks <= k).float().mean():.3f}" for k in (1, 3, 10))
    return "  ".join([f"MRR {ranks.reciprocal().mean():.3f}", *hits])
