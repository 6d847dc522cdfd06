"""The metrics equal those of PyKEEN's evaluator and of OGB's."""

import sys

import numpy as np
import pytest
import torch

import raykg
from evaluation.plain_ranks import TableModel, small_graph


@pytest.fixture(scope="module")
def trained():
    """A PyKEEN DistMult, part of the way through learning the generated graph."""
    models, triples = pytest.importorskip("pykeen.models"), pytest.importorskip("pykeen.triples")
    graph = raykg.generated_graph()
    sizes = triples.KGInfo(graph.n_entity, graph.n_relation_type, create_inverse_triples=False)
    model = models.DistMult(triples_factory=sizes, embedding_dim=8, random_seed=0, regularizer=None)
    optimizer, train = torch.optim.Adam(model.parameters(), 0.1), torch.tensor(graph.triples["train"]).long()
    for _ in range(60):
        corrupted = torch.column_stack([train[:, :2], torch.randint(graph.n_entity, (len(train),))])
        optimizer.zero_grad()
        torch.nn.functional.softplus(model.score_hrt(corrupted) - model.score_hrt(train)).mean().backward()
        optimizer.step()
    # Eighths multiply and add up without rounding, so both evaluators see the same scores, and many ties.
    for weight in model.parameters():
        weight.data = (8 * weight.data).round() / 8
    return raykg.KGDataset(
        graph.n_entity, graph.n_relation_type, {**graph.triples, "test": graph.triples["test"][:300]}
    ), model.eval()


@pytest.mark.parametrize("filter", ["all", "test"])
def test_pykeen_agrees(trained, filter):
    from pykeen.evaluation import RankBasedEvaluator

    graph, model = trained
    splits = {name: torch.tensor(triples).long() for name, triples in graph.triples.items()}
    known = list(splits.values()) if filter == "all" else [splits[filter]]
    theirs = RankBasedEvaluator().evaluate(
        model, splits["test"], batch_size=64, use_tqdm=False, additional_filter_triples=known
    )

    def score(queries, candidates):
        if queries.side == "tail":
            return model.score_t(torch.stack([queries.entity, queries.relation], 1), tails=candidates)
        return model.score_h(torch.stack([queries.relation, queries.entity], 1), heads=candidates)

    mean_ranks = []
    for ties in ("optimistic", "realistic", "pessimistic"):
        result = raykg.evaluate(score, graph, filter=filter, ties=ties, batch_size=64, chunk_size=1000)
        for side, ours in {"head": result["head"], "tail": result["tail"], "both": result}.items():
            metrics = {"mrr": ours.mrr, "mr": ours.mean_rank, **{f"hits@{k}": ours.hits(k) for k in (1, 3, 10)}}
            assert metrics == pytest.approx({name: theirs.get_metric(f"{side}.{ties}.{name}") for name in metrics})
        mean_ranks.append(result.mean_rank)
    assert mean_ranks[0] < mean_ranks[2] < graph.n_entity / 8


@pytest.mark.parametrize("side", ["tail", "head"])
def test_ogb_agrees_on_given_candidates(side, monkeypatch):
    monkeypatch.setitem(sys.modules, "outdated", None)  # or importing ogb asks the network for its latest version
    evaluator = pytest.importorskip("ogb.linkproppred").Evaluator("ogbl-wikikg2")
    ragged = small_graph(n_test=200)
    full = {"test": np.random.default_rng(0).integers(23, size=(200, 7))}  # OGB knows no padding
    graph = raykg.KGDataset(23, 3, ragged.triples, neg_heads=ragged.neg_heads, neg_tails=full)
    model, (h, r, t) = TableModel(graph), graph.triples["test"].T[:, :, None]
    rivals = (
        model.scores[h, r, graph.neg_tails["test"]] if side == "tail" else model.scores[graph.neg_heads["test"], r, t]
    )
    theirs = evaluator.eval(
        {"y_pred_pos": torch.tensor(model.scores[h, r, t][:, 0]), "y_pred_neg": torch.tensor(rivals)}
    )

    ours = raykg.evaluate(model, graph, sides=[side], candidates="given", chunk_size=3)
    np.testing.assert_allclose(1 / ours.ranks, theirs["mrr_list"], rtol=1e-6)
    for k in (1, 3, 10):
        assert ours.hits(k) == pytest.approx(theirs[f"hits@{k}_list"].mean().item())
