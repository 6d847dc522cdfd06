"""Epochs, saved positions and the loader's arguments. None of it depends on actors."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import raykg
from helpers import in_process, partitioned, random_triples, rigid_sampler, uniform_negatives
from raykg.ids.hashing import digest
from samples import BERT_IDS, random_table

TRIPLES = partitioned()
SAMPLER = rigid_sampler(TRIPLES)
STATES_V1 = Path(__file__).with_name("states-v1.json")


def positions(loader, n=None):
    return [batch.position for batch in itertools.islice(loader, n)]


def test_an_iteration_claims_the_next_epoch_at_its_first_step():
    loader = in_process(SAMPLER)
    unused = iter(loader)
    assert positions(loader, 2) == [(0, 0), (0, 1)]
    assert positions(loader) == [(1, step) for step in range(len(loader))]
    assert (next(unused).position, loader.epoch) == ((2, 0), 3)
    loader.set_epoch(9)
    assert positions(loader, 1) == [(9, 0)]


def test_the_usual_resume_loop_replays_nothing():
    loader, resumed = in_process(SAMPLER), in_process(SAMPLER)
    positions(loader, 5)
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(0)
    assert positions(resumed.for_rank(0, 2), 1) == positions(resumed)[:1] == [(0, 5)]
    assert (resumed.state_dict()["epoch"], resumed.state_dict()["step"]) == (1, 0)


def test_stats_count_what_was_handed_out():
    loader = in_process(SAMPLER)
    batches = [*loader, *itertools.islice(loader, 3)]
    stats = loader.stats()
    assert stats["steps"] == len(batches)
    assert stats["triples"] == sum(int(batch.triple_mask.sum()) for batch in batches)
    assert stats["bytes"] == sum(tensor.numpy().nbytes for batch in batches for tensor in batch.values())


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (lambda: in_process(rigid_sampler(TRIPLES, seed=3)), "seed was 2 and is 3"),
        (lambda: in_process(rigid_sampler(TRIPLES, shard_bs=32)), "shard_bs was 16 and is 32"),
        (lambda: in_process(rigid_sampler(TRIPLES, uniform_negatives(TRIPLES, 5))), "n_negative was 4 and is 5"),
        (lambda: in_process(rigid_sampler(partitioned(random_triples(seed=1)))), "triples was"),
        (lambda: in_process(rigid_sampler(partitioned(n_shard=2))), "n_shard was 4 and is 2"),
        (lambda: in_process(SAMPLER, shuffle=False), "shuffle was True and is False"),
        (lambda: in_process(raykg.PaddedBatchSampler(raykg.AnswerLists(TRIPLES), 16, 2, 2)), "is 'padded'"),
    ],
)
def test_a_state_from_other_data_or_settings_names_the_difference(other, difference):
    with pytest.raises(ValueError, match=difference):
        other().load_state_dict(in_process(SAMPLER).state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 2}, "upgrade"), ({"stream_version": 2}, "upgrade"), ({"step": 10**6}, "at most")],
)
def test_a_state_that_cannot_be_resumed_is_refused(change, message):
    loader = in_process(SAMPLER)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict({**loader.state_dict(), **change})
    with pytest.raises(ValueError, match="no loader's state"):
        loader.load_state_dict({"model": 1})


def fixed_samplers():
    """Built without NumPy's random streams, which may change."""
    numbers = np.arange(600)
    dataset = raykg.KGDataset(50, 3, {"train": np.stack([numbers**2 % 47, numbers % 3, numbers**3 % 50], axis=1)})
    sharding = raykg.Sharding.from_partition_book(raykg.build_partition_book(50, 0, 2))
    triples = raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding)
    tokens = [[200 + entity] * (1 + entity % 4) for entity in range(50)]
    text = raykg.TripleText(triples, tokens, tokens[:3], mask_probability=0.3, corruption_probability=0.3, **BERT_IDS)
    return {
        "triples": rigid_sampler(triples, raykg.FilteredNegativeSampler(uniform_negatives(triples, scheme="ht"))),
        "answers": raykg.PaddedBatchSampler(raykg.AnswerLists(triples), 2, 2, seed=1, read_ahead=3),
        "text": raykg.PaddedBatchSampler(text, 8, 2, seed=1, read_ahead=4, max_length=12, buckets=[8, 12]),
    }


@pytest.mark.parametrize("kind", ["triples", "answers", "text"])
def test_version_1_states_resume_at_the_same_batch(kind):
    saved, loader = json.loads(STATES_V1.read_text())[kind], in_process(fixed_samplers()[kind])
    loader.load_state_dict(saved["state"])
    assert digest(*(tensor.numpy() for tensor in next(iter(loader)).values())) == saved["next batch"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layout": "flat"}, ValueError, "layout must be one of"),
        ({"fields": ["heads"]}, ValueError, "only head, relation"),
        ({"fields": "head"}, TypeError, "list of names"),
        ({"world_size": 3}, ValueError, "must divide the 4 shards"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank must be at most 1"),
        ({"buffer_size": 0}, ValueError, "buffer_size must be at least 1"),
        ({"buffer_bytes": 100}, ValueError, "raise buffer_bytes"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"num_actors": -1}, ValueError, "num_actors"),
        ({"num_actors": 1.5}, TypeError, "num_actors"),
        ({"pool": raykg.PartitionPool(TRIPLES, 0)}, ValueError, "pool has its actors already"),
        (
            {"num_actors": None, "pool": raykg.PartitionPool(raykg.TableSamples(random_table(9), 4), 0)},
            ValueError,
            "other data",
        ),
        ({"num_actors": 1, "actor_options": {"max_task_retries": 3}}, ValueError, "retries calls itself"),
        ({"num_actors": 1, "actor_options": {"num_cpu": 1}}, ValueError, "num_cpu"),
    ],
)
def test_bad_arguments_are_refused_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        raykg.Loader(SAMPLER, **{"num_actors": 0, **options})
