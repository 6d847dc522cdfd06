"""A sampler cannot be led astray once it is made."""

import numpy as np
import pytest

import raykg
from helpers import assert_same_steps, in_process, one_epoch, partitioned, random_triples, rigid_sampler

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


def test_known_triples_without_the_inverses_give_a_warning():
    dataset = raykg.KGDataset(200, 5, {"train": random_triples(300)})
    both = raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", TRIPLES.sharding, add_inverse_triples=True)
    with pytest.warns(UserWarning, match="known has none"):
        raykg.AnswerLists(both, known=dataset.triples["train"])
