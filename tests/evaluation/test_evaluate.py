"""`evaluate` in one process, against ranking one triple at a time."""

import copy
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

import raykg
from evaluation.plain_ranks import TableModel, assert_plain_ranks, small_graph
from raykg.evaluation.evaluator import count_in_torch

GRAPH = small_graph(labelled=True)
MODEL = TableModel(GRAPH)
CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def zeros(queries, candidates):
    assert queries.side in ("tail", "head")
    return torch.zeros(len(queries.entity), candidates.shape[-1])


@settings(max_examples=150)
@given(st.data(), st.integers(1, 25), st.integers(0, 99), st.integers(1, 14), st.integers(1, 30))
def test_ranks_equal_the_plain_ones(data, n_entity, seed, batch_size, chunk_size):
    graph = small_graph(n_entity, n_test=12, seed=seed)
    model = TableModel(graph, seed)
    listed = st.lists(st.integers(0, n_entity - 1), min_size=1)
    choices = {
        "filter": st.sampled_from(["all", None, "train", ["valid", "test"], []]),
        "match": st.sampled_from([(), ["day"], ["weight"], ["weight", "day"]]),
        "candidates": st.sampled_from(["all", "type", "given"]) | listed,
        "inverse": st.booleans(),
        "ties": st.sampled_from(["optimistic", "realistic", "pessimistic"]),
    }
    options = data.draw(st.fixed_dictionaries(choices))
    result = raykg.evaluate(model, graph, batch_size=batch_size, chunk_size=chunk_size, **options)
    assert_plain_ranks(result, model, graph, **options)


@pytest.mark.parametrize("candidates", ["all", "type", "given", [4]], ids=str)
def test_counting_as_on_a_gpu_gives_the_same_ranks(monkeypatch, candidates):
    monkeypatch.setattr("raykg.evaluation.evaluator.count_on_cpu", count_in_torch)
    result = raykg.evaluate(lambda *call: MODEL(*call).T.contiguous().T, GRAPH, candidates=candidates, chunk_size=4)
    assert_plain_ranks(result, MODEL, GRAPH, candidates=candidates)
    with pytest.raises(ValueError, match="NaN"):
        raykg.evaluate(lambda *call: zeros(*call) / 0, GRAPH, candidates=candidates)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("candidates", ["all", "given"])
def test_every_float_ranks_alike_on_its_device(dtype, device, candidates):
    model = TableModel(GRAPH, dtype=dtype, device=device)
    result = raykg.evaluate(model, GRAPH, candidates=candidates, device=device, batch_size=1, chunk_size=9)
    assert_plain_ranks(result, model, GRAPH, candidates=candidates)


@CUDA
def test_scores_may_be_on_another_device_than_the_queries():
    model = TableModel(GRAPH, device="cuda")
    result = raykg.evaluate(lambda queries, candidates: model(queries.to("cuda"), candidates.cuda()), GRAPH)
    assert_plain_ranks(result, model, GRAPH)
    with pytest.raises(ValueError, match="NaN"):
        raykg.evaluate(lambda queries, candidates: zeros(queries, candidates).cuda() / 0, GRAPH)


@pytest.mark.parametrize(("dtype", "base", "step"), [(torch.float64, 1.0, 1e-12), (torch.int64, 2**40, 1)])
def test_close_scores_are_not_rounded_into_ties(dtype, base, step):
    def score(queries, candidates):
        return (base + step * candidates.to(dtype)).expand(len(queries.entity), -1)

    ranks = raykg.evaluate(score, GRAPH, filter=None, inverse=False)["tail"].ranks
    np.testing.assert_array_equal(ranks, GRAPH.n_entity - GRAPH.triples["test"][:, 2])


def test_counts_beyond_what_half_floats_hold_are_exact():
    graph = raykg.KGDataset(5001, 1, {"test": [[0, 0, 1]]})
    result = raykg.evaluate(lambda *call: zeros(*call).bfloat16(), graph, ties="pessimistic", chunk_size=10**9)
    assert result.ranks.tolist() == [5001, 5001]


def test_rivals_are_compared_with_the_true_score_of_the_same_call():
    drift = iter(range(10**6))
    result = raykg.evaluate(lambda *call: MODEL(*call) + next(drift), GRAPH, chunk_size=5)
    assert_plain_ranks(result, MODEL, GRAPH)


def test_a_call_gets_what_is_promised():
    seen = []

    def score(queries, candidates):
        assert isinstance(queries, raykg.SampleList)
        assert not torch.is_grad_enabled()
        assert {name: field.dtype for name, field in queries.items()} == {
            **dict.fromkeys(["entity", "relation", "day"], torch.int64),
            "weight": torch.float64,
        }
        assert candidates.dtype == torch.int64
        assert len(queries.entity) <= 7
        assert len(candidates) <= len(queries.entity) + 12
        seen.append((queries.to("cpu").side, queries.day))
        return zeros(queries, candidates)

    raykg.evaluate(score, GRAPH, batch_size=7, chunk_size=12)
    assert [side for side, _ in seen] == 10 * ["tail"] + 10 * ["head"]
    assert torch.cat([days for _, days in seen[::2]]).tolist() == 2 * GRAPH.extra["test"]["day"].tolist()


def test_score_may_change_its_inputs_and_its_result_is_left_alone():
    returned = []

    def score(queries, candidates):
        scores = MODEL(queries, candidates)
        returned.append((scores, scores.clone()))
        for tensor in (queries.entity, queries.relation, candidates):
            tensor.zero_()
        return scores

    evaluator = raykg.Evaluator(GRAPH, chunk_size=6)
    for _ in range(2):
        assert_plain_ranks(evaluator(score), MODEL, GRAPH)
    assert all(torch.equal(*pair) for pair in returned)


def test_an_evaluator_says_what_it_ranks():
    assert (
        repr(raykg.Evaluator(GRAPH))
        == f"<Evaluator of the tails and heads of {GRAPH.splits['test']} triples in 'test'>"
    )


def test_an_evaluator_pickles_and_keeps_its_own_candidates():
    candidates = torch.tensor([1, 5, 9])
    evaluator = raykg.Evaluator(GRAPH, candidates=candidates)
    candidates.zero_()
    with torch.inference_mode():
        result = pickle.loads(pickle.dumps(evaluator))(MODEL)
    assert_plain_ranks(result, MODEL, GRAPH, candidates=[1, 5, 9])


@pytest.mark.parametrize("candidates", ["all", "type", "given"])
def test_a_store_ranks_as_its_dataset(cluster, tmp_path, candidates):
    plain = small_graph()
    parts = {"neg_heads": plain.neg_heads, "neg_tails": plain.neg_tails, "type_offsets": {"a": 0, "b": 9}}
    graph = raykg.KGDataset(plain.n_entity, plain.n_relation_type, plain.triples, **parts)
    raykg.prepare(graph, tmp_path / "store", 2)
    result = raykg.evaluate(MODEL, tmp_path / "store", candidates=candidates)
    assert_plain_ranks(result, MODEL, graph, candidates=candidates)


@pytest.mark.parametrize("column", [0, -1], ids=["the true answer", "a rival"])
def test_nan_names_its_query(column):
    head, relation, tail = GRAPH.triples["test"][0]

    def score(queries, candidates):
        scores = MODEL(queries, candidates)
        scores[0, column] = torch.nan
        return scores

    with pytest.raises(
        ValueError, match=rf"NaN for the query \('entity {head}', 'relation {relation}', \?\), in row 0"
    ):
        raykg.evaluate(score, GRAPH)
    with pytest.raises(ValueError, match=rf"NaN for the query \(\?, {relation}, {tail}\)"):
        raykg.evaluate(score, small_graph(), sides=["head"], inverse=True)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda scores: scores.T, ValueError, r"shape \[30, 53\].* returned \[53, 30\].* query \('entity"),
        (lambda scores: scores[:, :23], ValueError, r"returned \[30, 23\]"),
        (lambda scores: scores[..., None], ValueError, r"returned \[30, 53, 1\]"),
        (lambda scores: scores.cfloat(), TypeError, "real numbers, not torch.complex64"),
        (lambda scores: None, TypeError, "not NoneType"),
    ],
)
def test_a_bad_result_is_refused(spoil, error, message):
    with pytest.raises(error, match=message):
        raykg.evaluate(lambda *call: spoil(zeros(*call)), GRAPH)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"split": "dev"}, ValueError, "split must be one of 'train', 'valid', 'test', not 'dev'"),
        ({"sides": ["both"]}, ValueError, "sides names 'both', but the sides are 'tail', 'head'"),
        ({"sides": []}, ValueError, "sides must name"),
        ({"filter": ["train", "dev"]}, ValueError, "filter names 'dev'"),
        ({"filter": True}, TypeError, "filter must be a name or a list"),
        ({"match": ["time"]}, ValueError, "match names 'time', but the extra columns are 'day', 'weight'"),
        ({"candidates": "typed"}, ValueError, "candidates must be one of"),
        ({"candidates": [23]}, ValueError, "candidates holds 23"),
        ({"candidates": []}, ValueError, "at least one"),
        ({"candidates": [0.5]}, TypeError, "integer ids"),
        ({"candidates": [[0]]}, ValueError, "candidates must have shape"),
        ({"split": "valid", "candidates": "given"}, ValueError, "needs neg_tails for the split 'valid'"),
        ({"candidates": {"tail": "a"}}, ValueError, "nothing for 'head'"),
        ({"candidates": {"tails": "a"}}, ValueError, "candidates names 'tails'"),
        ({"relations": ["relation 3"]}, ValueError, "relations: 'relation 3' is not"),
        ({"relations": [3]}, ValueError, "relations holds 3"),
        ({"relations": []}, ValueError, "no triples of the relations"),
        ({"rows": [30]}, ValueError, "rows holds 30"),
        ({"rows": []}, ValueError, "at least one index"),
        ({"rows": 30 * [True]}, TypeError, "rows must hold integer"),
        ({"by_time": True}, ValueError, "by_time needs a graph with a time"),
        ({"pairwise": True, "own_entities": [0]}, ValueError, "cannot go with own_entities"),
        ({"ties": "mean"}, ValueError, "ties must be one of"),
        ({"inverse": "yes"}, TypeError, "inverse"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"chunk_size": 1.5}, TypeError, "chunk_size"),
        ({"own_entities": [-1]}, ValueError, "own_entities holds -1"),
        ({"world_size": 0}, ValueError, "world_size"),
        ({"device": "abacus"}, ValueError, "device"),
        ({"progress": "yes"}, TypeError, "progress"),
        ({"batchsize": 4}, TypeError, "keyword argument 'batchsize'"),
        ({"num_actors": 0}, TypeError, "keyword argument 'num_actors'"),
        ({"fields": ["head"]}, ValueError, "fields names 'head'"),
    ],
)
def test_a_bad_argument_is_refused_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        raykg.Evaluator(GRAPH, **options)


def test_what_the_graph_or_the_process_lacks_is_refused():
    graph = raykg.KGDataset(3, 1, {"valid": np.empty((0, 3), int), "test": [[0, 0, 1]]})
    with pytest.raises(ValueError, match="'valid' has no triples"):
        raykg.Evaluator(graph, "valid")
    with pytest.raises(ValueError, match="needs a graph with entity types"):
        raykg.Evaluator(graph, candidates="type")
    with pytest.raises(ValueError, match="world_size is 2, but"):
        raykg.evaluate(zeros, graph, world_size=2)
    with pytest.raises(ValueError, match="each of the 3 candidates to exactly one rank"):
        raykg.evaluate(zeros, graph, own_entities=[0, 1])
    with pytest.raises(TypeError, match="score must be a function"):
        raykg.evaluate("model", graph)


RING = raykg.KGDataset(20, 1, {"test": [[each, 0, (each + 1) % 20] for each in range(20)]})


def knows_inverses(queries, candidates):
    return ((queries.entity + 1 - 2 * queries.relation)[:, None] % 20 == candidates).float()


def test_heads_are_refused_if_score_ignores_the_side_and_inverse_is_not_given():
    calls = []
    for sides in (["tail", "head"], ["head"]):
        with pytest.raises(ValueError, match=r"inverse=True .* inverse=False"):
            raykg.evaluate(lambda *call: calls.append(1) or knows_inverses(*call), RING, sides=sides, batch_size=2)
    assert len(calls) == 2
    with pytest.raises(ValueError, match=r"did not read queries\.side"):
        raykg.predict(knows_inverses, RING, tail=3, relation=0)
    assert raykg.evaluate(knows_inverses, RING, inverse=True).mrr == 1
    assert raykg.evaluate(knows_inverses, RING, sides=["tail"]).mrr == 1
    assert raykg.evaluate(knows_inverses, RING, inverse=False)["head"].hits(1) == 0
    assert raykg.predict(knows_inverses, RING, head=3, relation=0, k=1, filter=None)["tail"].to_pylist() == [4]


def test_an_evaluator_asks_each_score_whether_it_reads_the_side():
    evaluator = raykg.Evaluator(RING)
    assert evaluator(zeros).n_queries == 40
    with pytest.raises(ValueError, match="inverse"):
        evaluator(knows_inverses)


@pytest.mark.parametrize(
    "move",
    [
        lambda batch: batch.to("cpu"),
        copy.deepcopy,
        lambda batch: tree_map(torch.clone, batch),
        lambda batch: type(batch)(batch.items()),
    ],
    ids=["to", "deepcopy", "pytree", "as DistributedDataParallel does"],
)
def test_the_side_counts_as_read_from_a_copy_but_not_by_copying(move):
    assert_plain_ranks(raykg.evaluate(lambda queries, ids: MODEL(move(queries), ids), GRAPH), MODEL, GRAPH)
    with pytest.raises(ValueError, match="inverse"):
        raykg.evaluate(lambda queries, ids: knows_inverses(move(queries), ids), RING)


DRUGS, DISEASES, SYMPTOMS = np.arange(300), np.arange(300, 430), np.arange(430, 500)


def medical_graph(tested):
    """Relation 0 goes from drugs to diseases, and relation 1 from diseases to symptoms."""
    rng, ends = np.random.default_rng(0), [(DRUGS, DISEASES), (DISEASES, SYMPTOMS)]
    rows = [np.column_stack([rng.choice(h, 900), np.full(900, r), rng.choice(t, 900)]) for r, (h, t) in enumerate(ends)]
    train, test = np.concatenate([each[100:] for each in rows]), np.concatenate([rows[r][:100] for r in tested])
    return raykg.KGDataset(500, 2, {"train": train, "test": test})


@pytest.mark.parametrize(
    ("tested", "candidates", "message"),
    [
        ([0], DISEASES, r"heads would be ranked among tails.*sides=\['tail'\]"),
        ([0], torch.tensor(DRUGS), r"tails would be ranked among heads.*sides=\['head'\]"),
        ([0], DISEASES[:10], "heads would be ranked among tails"),
        ([0], [*DISEASES, 0, 1], "heads would be ranked among tails"),
        ([0, 1], DISEASES, "100% of the heads of the relation 1"),
    ],
)
def test_one_side_is_not_ranked_against_the_candidates_of_the_other(tested, candidates, message):
    for inverse in (False, True):
        with pytest.raises(ValueError, match=message):
            raykg.Evaluator(medical_graph(tested), candidates=candidates, inverse=inverse)
    assert raykg.evaluate(zeros, medical_graph(tested), candidates=candidates, sides=["tail"]).n_queries == 100 * len(
        tested
    )


@pytest.mark.parametrize("tested", [[0], [0, 1]])
def test_samples_of_all_entities_suit_both_sides(tested):
    graph, rng = medical_graph(tested), np.random.default_rng(0)
    for size in 10 * [1, 3, 10, 40, 250, 500]:
        assert "tails and heads" in repr(raykg.Evaluator(graph, candidates=rng.choice(500, size, replace=False)))


def test_fields_limits_the_queries_but_not_the_match():
    def score(queries, candidates):
        assert list(queries) == ["entity", "relation"]
        return MODEL(queries, candidates)

    result = raykg.evaluate(score, GRAPH, match=["day"], fields=["entity", "relation"])
    assert_plain_ranks(result, MODEL, GRAPH, match=["day"])


def test_the_bar_is_drawn_on_request_or_on_a_terminal(capsys, monkeypatch):
    def is_drawn(**options):
        raykg.evaluate(zeros, GRAPH, **options)
        return "/60" in capsys.readouterr().err

    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    assert (is_drawn(), is_drawn(progress=True)) == (False, True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert (is_drawn(), is_drawn(progress=False)) == (True, False)


def test_memory_follows_the_chunk_and_not_the_entities_or_a_hub():
    """Every query asks about the hub, so all its answers at once would take 64 * 100,000 * 8 bytes, or 51 MB."""
    tails = np.random.default_rng(0).choice(2_500_000, 100_000, replace=False)
    triples = np.column_stack([np.zeros((len(tails), 2), int), tails])
    graph = raykg.KGDataset(2_500_000, 1, {"train": triples[64:], "test": triples[:64]})
    evaluator = raykg.Evaluator(graph, sides=["tail"], ties="pessimistic", batch_size=64, chunk_size=8192)
    tracemalloc.start()
    result = evaluator(zeros)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert set(result.ranks) == {2_400_001}
    assert peak < 4 * 64 * 8192


@pytest.mark.slow
def test_evaluation_needs_no_ray():
    program = """
import sys, raykg
raykg.evaluate(lambda q, c: q.entity[:, None] - c, raykg.generated_graph(), inverse=False)
assert "ray" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
