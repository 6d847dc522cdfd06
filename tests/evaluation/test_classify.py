"""`classify`, against trying every threshold, and against scikit-learn."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raykg

SCORES = torch.tensor([-torch.inf, -1, -0.0, 0, 0.5, 2, torch.inf])
ROWS = st.lists(st.tuples(st.just(0), st.integers(0, 3), st.integers(0, 6)), min_size=1, max_size=12)
SPLITS = st.fixed_dictionaries({"valid": ROWS, "test": ROWS})


def by_tail(triples):
    return SCORES[triples.tail]


def labelled(true, false):
    """Rows of a relation, a score and the truth."""
    return [(r, SCORES[t].item(), is_true) for rows, is_true in ((true, True), (false, False)) for _, r, t in rows]


def best_threshold(rows):
    tried = sorted({np.inf, *(score for _, score, _ in rows)})
    return max(tried, key=lambda threshold: sum((score >= threshold) == is_true for _, score, is_true in rows))


def plain_metrics(rows, thresholds):
    true, false = ([score for _, score, is_true in rows if is_true == kind] for kind in (True, False))
    calls = [(score >= thresholds[relation], is_true) for relation, score, is_true in rows]
    n_called, n_found = sum(call for call, _ in calls), calls.count((True, True))
    pairs = [(high > low) + (high == low) / 2 for high in true for low in false]
    precisions = [np.mean([is_true for _, score, is_true in rows if score >= level]) for level in true]
    return {
        "n_true": len(true),
        "n_false": len(false),
        "accuracy": np.mean([call == is_true for call, is_true in calls]),
        "f1": 2 * n_found / (n_called + len(true)) if n_called + len(true) else np.nan,
        "auroc": np.mean(pairs) if pairs else np.nan,
        "average_precision": np.mean(precisions) if true else np.nan,
    }


@given(SPLITS, SPLITS, st.integers(1, 9))
def test_the_result_equals_the_plain_one(true, false, batch_size):
    result = raykg.classify(by_tail, raykg.KGDataset(7, 4, true, false_triples=false), batch_size=batch_size)
    valid, test = (labelled(true[split], false[split]) for split in ("valid", "test"))
    thresholds = [best_threshold([row for row in valid if row[0] == relation] or valid) for relation in range(4)]
    assert result.thresholds.tolist() == thresholds
    assert result.scores.tolist() == [score for _, score, _ in test]
    assert result.to_dict() == pytest.approx(plain_metrics(test, thresholds))
    table = result.by_relation().to_pylist()
    assert [row["relation"] for row in table] == sorted({relation for relation, _, _ in test})
    for row in table:
        relation = row.pop("relation")
        expected = plain_metrics([each for each in test if each[0] == relation], thresholds)
        assert row == pytest.approx({"threshold": thresholds[relation], **expected}, nan_ok=True)


def random_graph(n_relation=300):
    true, false = np.random.default_rng(0).integers([50, n_relation, 50], size=(2, 2, 900, 3))
    true, false = (dict(zip(["valid", "test"], each)) for each in (true, false))
    return raykg.KGDataset(50, n_relation, true, relation_dict=map(str, range(n_relation)), false_triples=false)


def test_the_areas_are_those_of_scikit_learn():
    metrics = pytest.importorskip("sklearn.metrics")
    result, is_true = raykg.classify(lambda triples: triples.head // 3, random_graph()), np.arange(1800) < 900
    assert result.auroc == pytest.approx(metrics.roc_auc_score(is_true, result.scores))
    assert result.average_precision == pytest.approx(metrics.average_precision_score(is_true, result.scores))
    assert result.by_relation()["relation"][0].as_py() == "0"
    assert repr(result).startswith(f"test: accuracy {result.accuracy:.4f}")


def test_the_model_runs_in_eval_mode_on_small_batches_and_a_split_is_scored_once():
    dropout, sizes = torch.nn.Dropout(0.5), []

    def score(triples):
        assert {name: ids.dtype for name, ids in triples.items()} == dict.fromkeys(
            ["head", "relation", "tail"], torch.int64
        )
        assert not torch.is_grad_enabled()
        sizes.append(len(triples.head))
        return dropout(torch.ones(len(triples.head)))

    assert set(raykg.classify(score, random_graph(), "valid", batch_size=100).scores) == {1}
    assert sizes == 18 * [100]
    assert dropout.training


@pytest.mark.parametrize(
    ("score", "options", "message"),
    [
        (by_tail, {"split": "train"}, "'train' has no false triples"),
        (by_tail, {"thresholds": "train"}, "'train' has no false triples"),
        (by_tail, {"thresholds": "dev"}, "thresholds must be one of"),
        (by_tail, {"split": "test"}, "'test' has no true triples"),
        (lambda triples: triples.tail[:, None], {}, r"shape \[2\]"),
        (lambda triples: 0 / (triples.tail - 2), {}, r"NaN for the triple \(0, 0, 2\)"),
    ],
)
def test_refusals(score, options, message):
    true = {"train": [[0, 0, 1]], "valid": [[0, 0, 1]], "test": np.empty((0, 3), int)}
    graph = raykg.KGDataset(3, 1, true, false_triples={"valid": [[0, 0, 2]], "test": [[0, 0, 2]]})
    with pytest.raises(ValueError, match=message):
        raykg.classify(score, graph, **{"split": "valid", **options})
