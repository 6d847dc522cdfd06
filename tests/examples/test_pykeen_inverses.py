"""With the moving guide's mapping of inverse relations, a PyKEEN model learns as it does from PyKEEN's own loader."""

import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import RotatE
from pykeen.training import SLCWATrainingLoop
from pykeen.triples import CoreTriplesFactory

import raykg

GUIDE = (Path(__file__).parents[2] / "docs/moving.md").read_text()
N_ENTITY, N_RELATION, N_EPOCH, N_NEGATIVE, BATCH_SIZE = 101, 5, 12, 8, 128


def pykeen_relations(relation):
    names = {}
    exec(re.search(r"^def pykeen_relations.*?(?=^```)", GUIDE, re.MULTILINE | re.DOTALL)[0], names)
    return names["pykeen_relations"](relation, N_RELATION)


def clock_triples():
    """Each relation moves round a circle of entities by its own number of places."""
    head, relation = torch.cartesian_prod(torch.arange(N_ENTITY), torch.arange(N_RELATION)).T
    triples = torch.stack([head, relation, (head + 3**relation) % N_ENTITY], 1)
    return triples[torch.randperm(len(triples), generator=torch.Generator().manual_seed(0))]


TEST, TRAIN = clock_triples().tensor_split([50])
FACTORY = CoreTriplesFactory(TRAIN, N_ENTITY, N_RELATION, create_inverse_triples=True)
GRAPH = raykg.KGDataset(N_ENTITY, N_RELATION, {"train": TRAIN.numpy(), "test": TEST.numpy()})


def new_model():
    model = RotatE(triples_factory=FACTORY, embedding_dim=32, loss="crossentropy", random_seed=0)
    return model, torch.optim.Adam(model.get_grad_params(), 0.05)


def trained_by_raykg(convert):
    model, optimizer = new_model()
    with raykg.TripleLoader(
        GRAPH, batch_size=BATCH_SIZE, negatives=N_NEGATIVE, corrupt="tail", inverse=True, num_actors=0
    ) as loader:
        for batch in (batch for _ in range(N_EPOCH) for batch in loader):
            queries = torch.stack([batch.head, convert(batch.relation)], -1)
            tails = torch.cat([batch.tail[..., None], batch.negative], -1)
            optimizer.zero_grad()
            (-model.score_t(queries, tails=tails).log_softmax(1)[:, 0].mean()).backward()
            optimizer.step()
            model.post_parameter_update()
    return model


def trained_by_pykeen():
    model, optimizer = new_model()
    negatives = {"num_negs_per_pos": N_NEGATIVE, "corruption_scheme": ["tail"]}
    loop = SLCWATrainingLoop(
        model=model,
        triples_factory=FACTORY,
        optimizer=optimizer,
        negative_sampler_kwargs=negatives,
        automatic_memory_optimization=False,
    )
    loop.train(FACTORY, N_EPOCH, BATCH_SIZE, use_tqdm=False, pin_memory=False)
    return model


def pykeen_mrr(model):
    results = RankBasedEvaluator().evaluate(model, TEST, batch_size=64, use_tqdm=False, additional_filter_triples=TRAIN)
    return results.get_metric("mrr")


@pytest.fixture(scope="module")
def model():
    return trained_by_raykg(pykeen_relations)


@pytest.mark.slow
def test_the_mapping_trains_as_well_as_pykeens_loader_and_is_needed(model):
    mapped, theirs, unmapped = map(pykeen_mrr, [model, trained_by_pykeen(), trained_by_raykg(lambda ids: ids)])
    assert theirs > 0.8
    assert mapped > theirs - 0.05
    assert unmapped < theirs / 2


def test_evaluate_agrees_through_the_models_predictions(model):
    def score(queries, candidates):
        if queries.side == "tail":
            return model.predict_t(torch.stack([queries.entity, queries.relation], 1), tails=candidates)
        return model.predict_h(torch.stack([queries.relation, queries.entity], 1), heads=candidates)

    assert raykg.evaluate(score, GRAPH).mrr == pytest.approx(pykeen_mrr(model))


def test_the_reordered_table_is_saved_with_each_relations_inverse(tmp_path):
    table = torch.arange(2.0 * N_RELATION)[:, None]
    raykg.save_embeddings(tmp_path, GRAPH, torch.zeros(N_ENTITY, 1), torch.cat([table[0::2], table[1::2]]))
    saved = pq.read_table(tmp_path / "relations.parquet").to_pydict()
    assert saved["embedding"] + saved["inverse_embedding"] == table[pykeen_relations(torch.arange(len(table)))].tolist()
