"""Which rows each rank gets, and their own values."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raykg
from helpers import assert_same_steps, one_epoch
from whole_graphs import graphs, joined, loader, served_rows, skewed_graph

GRAPH = skewed_graph()


@given(graphs(), st.booleans(), st.integers(1, 50), st.booleans())
def test_an_epoch_has_every_row_once_with_its_values(graph, inverse, batch_size, shuffle):
    settings = {"inverse": inverse, "batch_size": batch_size, "shuffle": shuffle}
    batches = one_epoch(loader(graph, return_triple_idx=True, subsampling_weights=True, **settings))
    rows, found = served_rows(graph, "train", inverse), joined(batches)
    assert [len(batch["head"]) for batch in batches[:-1]] == [batch_size] * (len(batches) - 1)
    order = found["triple_idx"].tolist()
    assert (sorted(order) if shuffle else order) == list(range(len(rows)))
    assert list(zip(*(found[name].tolist() for name in ("head", "relation", "tail", "time")))) == [
        rows[i] for i in order
    ]
    fronts, backs = Counter(row[:2] for row in rows), Counter(row[1:3] for row in rows)
    weights = [(fronts[rows[i][:2]] + backs[rows[i][1:3]] + 6) ** -0.5 for i in order]
    np.testing.assert_allclose(found["triple_weight"], weights, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:with drop_last")
@given(st.integers(20, 700), st.booleans(), st.integers(1, 7), st.integers(1, 7), st.integers(0, 5))
def test_ranks_take_turns_and_a_state_resumes_on_any_number(batch_size, drop_last, before, after, n_rounds):
    settings = {"batch_size": batch_size, "negatives": 2}
    every, whole = one_epoch(loader(GRAPH, **settings)), loader(GRAPH, drop_last=drop_last, **settings)

    def numbers(first, rank, world_size):
        rounds = [range(start, start + world_size) for start in range(first, len(every), world_size)]
        rounds = [each for each in rounds if not drop_last or each.stop * batch_size <= 600]
        return [each[rank] % len(every) for each in rounds]

    states, n_rounds = [], min(n_rounds, max(len(numbers(0, 0, before)) - 1, 0))
    for rank in range(before):
        view = whole.for_rank(rank, before)
        assert len(view) == len(numbers(0, rank, before))
        assert [batch.position[1] for _, batch in zip(range(n_rounds), view)] == numbers(0, rank, before)[:n_rounds]
        states.append(json.dumps(view.state_dict()))
    assert len(set(states)) == 1
    for rank in range(after):
        resumed, expected = loader(GRAPH, drop_last=drop_last, rank=rank, world_size=after, **settings), []
        resumed.load_state_dict(json.loads(states[0]))
        batches, expected = list(resumed), numbers(n_rounds * before, rank, after)
        assert [batch.position for batch in batches] == [(0, number) for number in expected]
        turns = range(n_rounds * before + rank, 10**6, after)
        assert [batch.is_repeat for batch in batches] == [turn >= len(every) for turn in turns[: len(batches)]]
        for batch, number in zip(batches, expected):
            assert_same_steps([batch], [every[number]])
        assert (resumed.state_dict()["epoch"], resumed.state_dict()["step"]) == (1, 0)


@given(st.integers(1, 120), st.integers(1, 9), st.integers(0, 3), st.booleans())
def test_the_last_round_of_another_split_is_dealt_evenly(batch_size, world_size, n_done, shuffle):
    negatives = [2, raykg.negatives.InBatch()]
    settings = {"negatives": negatives, "filter": "all", "return_triple_idx": True, "neighbors": [2]}
    whole = loader(GRAPH, "valid", batch_size=batch_size, shuffle=shuffle, **settings)
    every, n_done = one_epoch(whole), min(n_done, len(whole) - 1)
    whole.load_state_dict({**whole.state_dict(), "epoch": 0, "step": n_done})
    ranks = [list(whole.for_rank(rank, world_size)) for rank in range(world_size)]
    assert len(set(map(len, ranks))) == 1
    *earlier, last = zip(*ranks)
    earlier = [batch for each in earlier for batch in each]
    for batch in earlier:
        assert_same_steps([batch], [every[batch.position[1]]])
    fresh = [batch for batch in (*earlier, *last) if not batch.is_repeat]
    assert [batch.position[1] for batch in fresh] == list(range(n_done, n_done + len(fresh)))
    assert [row for batch in fresh for row in batch.triple_idx] == list(joined_rows(every[n_done:]))
    sizes = [0 if batch.is_repeat else len(batch.head) for batch in last]
    assert max(sizes) - min(sizes) <= 1
    for batch in last:
        assert batch.shared_negative_mask.shape == (len(batch.head),) * 2 != (0, 0)
        assert batch.n_id[batch.tail_index].tolist() == GRAPH.triples["valid"][batch.triple_idx.numpy(), 2].tolist()


def joined_rows(batches):
    return np.concatenate([batch["triple_idx"] for batch in batches])


def test_dealt_queries_come_once_with_their_answers():
    def pairs(served):
        return [
            (int(batch.entity[row]), int(batch.relation[row]), answer)
            for batch in served
            for row, answer in batch.answer_index.T.tolist()
        ]

    whole = raykg.QueryLoader(GRAPH, "valid", batch_size=16, known="all", num_actors=0)
    dealt = [pair for rank in range(7) for pair in pairs(whole.for_rank(rank, 7))]
    assert sorted(dealt) == sorted(pairs(whole))


def test_drop_last_deals_nothing():
    served = loader(GRAPH, "valid", batch_size=30, drop_last=True, rank=1, world_size=2)
    assert [(batch.position, len(batch.head)) for batch in served] == [((0, 1), 30)]


def test_epochs_and_seeds_differ_and_can_be_repeated():
    first = loader(GRAPH, return_triple_idx=True)
    orders = [
        joined(one_epoch(each))["triple_idx"] for each in (first, first, loader(GRAPH, return_triple_idx=True, seed=1))
    ]
    assert np.mean(orders[0] == orders[1]) < 0.02
    assert np.mean(orders[0] == orders[2]) < 0.02
    first.set_epoch(1)
    np.testing.assert_array_equal(joined(one_epoch(first))["triple_idx"], orders[1])


def test_dtype_and_fields_change_no_value():
    settings = {"negatives": 3, "filter": "all"}
    wide, narrow = loader(GRAPH, **settings), loader(GRAPH, dtype=torch.int32, **settings)
    narrow.load_state_dict(wide.state_dict())
    wide, narrow = joined(one_epoch(wide)), joined(one_epoch(narrow))
    assert [narrow[name].dtype for name in ("head", "negative")] == [np.int32] * 2
    assert all(np.array_equal(wide[name], narrow[name]) for name in wide)
    for name in wide:
        assert_same_steps([joined(one_epoch(loader(GRAPH, fields=[name], **settings)))], [{name: wide[name]}])


def test_statistics_count_the_short_batch_as_it_is():
    served = loader(GRAPH, batch_size=256, negatives=3)
    n_bytes = sum(tensor.numel() * tensor.element_size() for batch in served for tensor in batch.values())
    assert {name: served.stats()[name] for name in ("steps", "triples", "bytes")} == {
        "steps": 3,
        "triples": 600,
        "bytes": n_bytes,
    }


def test_a_batch_size_beyond_the_split_costs_nothing():
    assert [len(batch.head) for batch in loader(GRAPH, batch_size=10**12, negatives=4)] == [600]


def test_an_empty_epoch_is_warned_of():
    with pytest.warns(UserWarning, match="lower batch_size"):
        assert not list(loader(GRAPH, batch_size=601, drop_last=True))
