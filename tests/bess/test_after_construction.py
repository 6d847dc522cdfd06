"""A sampler cannot be led astray once it is made."""

import numpy as np
import pytest
import torch

import raykg
from helpers import (
    assert_same_steps,
    in_process,
    one_epoch,
    partitioned,
    random_triples,
    rigid_sampler,
    uniform_negatives,
)

TRIPLES = partitioned(random_triples(300))


def test_settings_are_fixed():
    sampler, padded = rigid_sampler(TRIPLES), raykg.PaddedBatchSampler(raykg.AnswerLists(TRIPLES), 4, 1, seed=0)
    for owner, name in [
        (sampler, "batches_per_step"),
        (sampler, "positive_per_partition"),
        (sampler.negative_sampler, "n_negative"),
        (raykg.FilteredNegativeSampler(sampler.negative_sampler), "local_sampling"),
        (padded, "seed"),
        (raykg.LengthSortedBatchSampler([1], 1, 1, seed=0), "batch_size"),
    ]:
        setattr(owner, name, getattr(owner, name))
        with pytest.raises(AttributeError, match=f"{name} is fixed"):
            setattr(owner, name, 7)


def test_candidates_are_the_samplers_own():
    candidates = np.ones((300, 3), np.int32)
    sampler = rigid_sampler(
        TRIPLES, raykg.TripleBasedShardedNegativeSampler(None, candidates, TRIPLES.sharding, "t", 0)
    )
    before = one_epoch(in_process(sampler))
    candidates[:] = 2
    assert_same_steps(one_epoch(in_process(sampler)), before)


def test_an_index_past_the_epoch_is_refused():
    *_, last = rigid_sampler(partitioned()).get_dataloader_sampler(shuffle=True)
    with pytest.raises(IndexError, match="another sampler's"):
        rigid_sampler(TRIPLES)[last]


def test_known_triples_are_the_filters_own():
    known = random_triples(3000).astype(np.int32)
    negatives = raykg.FilteredNegativeSampler(uniform_negatives(TRIPLES), known)
    before = one_epoch(in_process(rigid_sampler(TRIPLES, negatives)))
    known[:] = 0
    assert_same_steps(one_epoch(in_process(rigid_sampler(TRIPLES, negatives))), before)


def read_only_view(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize("given", [np.asarray, read_only_view, torch.from_numpy])
def test_a_dataset_shares_no_memory_with_its_caller(given):
    rows, numbers = random_triples(200).astype(np.int32), np.arange(200)
    types, times, candidates = (numbers % 2).astype(np.int32), numbers.astype(np.float32), rows[:1, :1].copy()
    days = np.array(["2020-01-01", "2020-01-02"], "datetime64[s]")
    graph = raykg.KGDataset(
        200,
        5,
        {"train": given(rows)},
        {"train": given(numbers)},
        neg_tails={"train": given(candidates)},
        entity_types=given(types),
        extra={"train": {"time": given(times), "day": given(types)}},
        extra_dict={"day": days},
    )
    read = raykg.KGDataset.read(np.asarray(given(rows)), integers="ids")
    queries = raykg.PartitionedTripleSet.create_from_queries(graph, TRIPLES.sharding, [[0, 0]], "hr", None, candidates)

    def contents():
        arrays = [graph.triples, graph.original_triple_ids, graph.neg_tails, read.triples]
        arrays = [*(each["train"] for each in arrays), graph.entity_types, *graph.extra["train"].values()]
        return [each.tolist() for each in (*arrays, queries.neg_tails)], list(graph.extra_dict["day"])

    before = contents()
    for array in (rows, numbers, types, times, candidates, days):
        array += 1
    assert contents() == before


def test_arrays_that_nobody_can_change_are_not_copied():
    graph = raykg.KGDataset(200, 5, {"train": random_triples(300)})
    assert np.shares_memory(raykg.KGDataset(200, 5, graph.triples).triples["train"], graph.triples["train"])
