"""The filter, and the answers of queries."""

import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raykg
from helpers import one_epoch
from raykg.negatives import InBatch, Uniform
from whole_graphs import graphs, loader, served_rows, skewed_graph

SPLITS = st.sampled_from(["train", "valid"])
KNOWN = st.sampled_from([["train"], ["valid"], ["train", "valid"]])


@settings(max_examples=100)
@given(graphs(40), SPLITS, KNOWN, st.sampled_from(["tail", "head", "both", "bernoulli"]), st.booleans(), st.booleans())
def test_a_mask_is_false_exactly_for_known_triples_and_the_rows_own(graph, split, names, corrupt, inverse, by_time):
    known = {row[: 3 + by_time] for name in names for row in served_rows(graph, name, inverse)}
    drawing = {"negatives": [5, Uniform(3, shared=True), InBatch()], "corrupt": corrupt, "inverse": inverse}
    batches = one_epoch(loader(graph, split, filter=names, match=["time"] * by_time, **drawing))
    for batch, unfiltered in zip(batches, one_epoch(loader(graph, split, **drawing))):
        for name in ("negative", "shared_negative"):
            np.testing.assert_array_equal(batch[name], unfiltered[name])
            mask = batch[f"{name}_mask"]
            for row, ids in enumerate(np.broadcast_to(batch[name], mask.shape).tolist()):
                own = h, r, t, time = tuple(batch[field][row] for field in ("head", "relation", "tail", "time"))
                made = [(each, r, t, time) if batch["corrupt_head"][row] else (h, r, each, time) for each in ids]
                assert mask[row].tolist() == [each != own and each[: 3 + by_time] not in known for each in made]


def test_a_hub_is_filtered_exactly():
    tails = np.random.default_rng(0).choice(100_000, 300, replace=False)
    graph = raykg.KGDataset(100_000, 1, {"train": np.column_stack([0 * tails, 0 * tails, tails])})
    (batch,) = one_epoch(loader(graph, negatives=1000, corrupt="tail", filter="train", batch_size=300))
    assert not batch["negative_mask"].all()
    np.testing.assert_array_equal(batch["negative_mask"], ~np.isin(batch["negative"], tails))


@given(graphs(), SPLITS, st.none() | KNOWN, st.sampled_from(["tail", "head"]), *[st.booleans()] * 3, st.integers(1, 30))
def test_each_query_comes_once_with_all_its_answers(graph, split, names, side, inverse, by_time, shuffle, batch_size):
    def asked(row):
        return (row[0 if side == "tail" else 2], row[1], row[3])[: 2 + by_time]

    expected = {asked(row): set() for row in served_rows(graph, split, inverse)}
    for row in (row for name in names or [split] for row in served_rows(graph, name, inverse)):
        expected.get(asked(row), set()).add(row[2 if side == "tail" else 0])
    options = {"inverse": inverse, "shuffle": shuffle, "batch_size": batch_size, "num_actors": 0}
    found = []
    if names is None and split != "train":
        with pytest.raises(ValueError, match=f"of '{split}' needs known"):
            raykg.QueryLoader(graph, split, **options)
        names = split
    for batch in raykg.QueryLoader(graph, split, side=side, known=names, match=["time"] * by_time, **options):
        assert batch.side == side
        assert batch.answer_index.is_contiguous()
        rows, answers = batch.answer_index.numpy()
        queries = zip(*(batch[name].tolist() for name in ("entity", "relation", "time")[: 2 + by_time]))
        found += [(query, answers[rows == row].tolist()) for row, query in enumerate(queries)]
    wanted = [(query, sorted(answers)) for query, answers in expected.items()]
    assert sorted(found) == sorted(wanted) if shuffle else found == wanted


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"filter": "tests"}, ValueError, "'train', 'valid'"),
        ({"filter": True}, TypeError, "must name splits"),
        ({"filter": np.zeros((2, 3), int)}, TypeError, "must name splits"),
        ({"filter": []}, ValueError, "at least one"),
        ({"match": ["time"]}, ValueError, "needs filter"),
        ({"filter": "all", "match": "time"}, TypeError, r"\['time'\]"),
        ({"filter": "all", "match": 3}, TypeError, "match must be a list"),
        ({"filter": "all", "match": ["year"]}, ValueError, "'time'"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        loader(skewed_graph(), negatives=1, **options)


def test_an_iterator_of_queries_does_not_keep_its_batch():
    running = iter(raykg.QueryLoader(skewed_graph(), batch_size=8, num_actors=0))
    batch = weakref.ref(next(running))
    assert batch() is None


@pytest.mark.parametrize(
    "time",
    [
        np.array([np.nan, np.nan, 0.0, -0.0], np.float16),
        np.array([np.nan, -np.nan, np.inf, np.inf]),
        np.array([2**62, 2**62, 2**62 + 1, 2**62 + 1]),
        np.array([True, True, False, False]),
        [None, None, "2014", "2014"],
        [None, None, "May", "May"],
    ],
)
def test_equal_or_missing_values_match_alike_in_masks_queries_and_ranks(time):
    graph = raykg.KGDataset(4, 1, {"train": [[0, 0, tail] for tail in range(4)]}, extra={"train": {"time": time}})
    (batch,) = loader(graph, negatives=InBatch(), corrupt="tail", filter="train", match=["time"], shuffle=False)
    assert batch.shared_negative_mask.tolist() == 2 * [[False, False, True, True]] + 2 * [[True, True, False, False]]
    (batch,) = raykg.QueryLoader(graph, batch_size=4, match=["time"], shuffle=False, num_actors=0)
    assert batch.answer_index.tolist() == [[0, 0, 1, 1], [0, 1, 2, 3]]
    result = raykg.evaluate(lambda _, ids: ids.float().expand(4, -1), graph, "train", sides=["tail"], match=["time"])
    assert result.ranks.tolist() == [3, 3, 1, 1]
