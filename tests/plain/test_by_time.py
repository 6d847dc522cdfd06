"""Batches of one time, and the time as the default of `match`."""

import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raykg
from helpers import assert_same_steps, one_epoch
from raykg.negatives import InBatch, Uniform
from whole_graphs import joined, loader, served_rows, skewed_graph

UNTIMED = skewed_graph()


def timed(n_times, scale=1):
    rng = np.random.default_rng(n_times)
    times = {name: scale * (rng.random(n) ** 2 * n_times).astype(int) for name, n in UNTIMED.splits.items()}
    return raykg.KGDataset(UNTIMED.n_entity, UNTIMED.n_relation_type, UNTIMED.triples, time=times)


@given(st.sampled_from([1, 7, 90]), st.sampled_from([1, -0.5]), st.integers(1, 40), st.booleans(), st.booleans())
def test_each_time_is_cut_into_full_batches_and_a_shorter_one(n_times, scale, batch_size, inverse, shuffle):
    graph = timed(n_times, scale)
    settings = {"batch_size": batch_size, "inverse": inverse, "shuffle": shuffle, "return_triple_idx": True}
    served, rows = loader(graph, "valid", by_time=True, **settings), served_rows(graph, "valid", inverse)
    batches = one_epoch(served)
    sizes = [
        (time, min(batch_size, count - first))
        for time, count in sorted(Counter(row[3] for row in rows).items())
        for first in range(0, count, batch_size)
    ]
    found = [(*set(batch["time"].tolist()), len(batch["time"])) for batch in batches]
    assert len(served) == len(sizes)
    assert (sorted(found, key=lambda each: (each[0], -each[1])) if shuffle else found) == sizes
    every = joined(batches)
    order = every["triple_idx"].tolist()
    assert sorted(order) == list(range(len(rows)))
    assert shuffle or order == sorted(order, key=lambda i: (rows[i][3], i))
    assert list(zip(*(every[name].tolist() for name in ("head", "relation", "tail", "time")))) == [
        rows[i] for i in order
    ]


def test_each_epoch_shuffles_the_batches_and_the_rows_of_each_time():
    served = loader(timed(7), by_time=True, return_triple_idx=True)
    first, second = one_epoch(served), one_epoch(served)
    assert [batch["time"][0] for batch in first] != [batch["time"][0] for batch in second]
    members = [{frozenset(batch["triple_idx"].tolist()) for batch in each} for each in (first, second)]
    assert not members[0] & members[1]


def test_ranks_take_whole_batches_and_resume_anywhere(either_way):
    settings = {"negatives": [2, Uniform(3, group=4), InBatch()], "filter": "all", "by_time": True, "batch_size": 8}
    expected = one_epoch(loader(timed(30), "valid", **settings))
    options = {"num_actors": 1} if "pool" in either_way else either_way
    with loader(timed(30), "valid", **settings, **options) as whole:
        n_ranks = next(n for n in (2, 3, 5) if len(expected) % n)
        for rank in range(n_ranks):
            batches = list(whole.for_rank(rank, n_ranks))
            numbers = range(rank, len(whole) + -len(whole) % n_ranks, n_ranks)
            assert_same_steps(batches, [expected[number % len(expected)] for number in numbers])
            assert [batch.is_repeat for batch in batches] == [number >= len(expected) for number in numbers]
        for step in (1, len(expected) - 1):
            whole.load_state_dict({**whole.state_dict(), "step": step})
            assert_same_steps(one_epoch(pickle.loads(pickle.dumps(whole))), expected[step:])
        with pytest.raises(ValueError, match="by_time"):
            loader(timed(30), "valid", **{**settings, "by_time": False}).load_state_dict(whole.state_dict())


def test_what_by_time_refuses():
    with pytest.raises(ValueError, match="by_time needs a graph with a time"):
        loader(UNTIMED, by_time=True)
    with pytest.raises(ValueError, match="drop_last"):
        loader(timed(7), by_time=True, drop_last=True)


@pytest.mark.parametrize("make", [lambda *a, **k: loader(*a, negatives=20, filter="all", **k), raykg.QueryLoader])
def test_match_defaults_to_the_time_of_a_graph_that_has_one(make):
    for graph, default in ((timed(7), ["time"]), (UNTIMED, [])):
        states = {
            len(match): make(graph, batch_size=16, num_actors=0, match=match).state_dict() for match in (["time"], [])
        }
        assert make(graph, batch_size=16, num_actors=0).state_dict() == states[len(default)] != states[1 - len(default)]
