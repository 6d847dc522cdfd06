"""A stored set against the same data in memory."""

import contextlib
import os
import pickle
import subprocess
import sys
from functools import partial
from unittest import mock

import numpy as np
import psutil
import pytest
import ray

import raykg
from helpers import assert_same_steps, copied, in_process, one_epoch, rank_slices, rigid_sampler
from raykg.graph.shards import Column
from raykg.store.manifest import StoreFiles
from samples import triple_text
from stores import MODES, assert_holds, assert_same_arrays, assert_same_set, grown_dataset, in_memory


def typed(triples, scheme):
    return raykg.TypeBasedShardedNegativeSampler(triples.types, 3, triples.sharding, scheme, False, 1)


def candidates(triples, scheme):
    heads, tails = triples.neg_heads, triples.neg_tails
    return raykg.TripleBasedShardedNegativeSampler(heads, tails, triples.sharding, scheme, 1, return_sort_idx=True)


def by_degree(triples, scheme):
    weights = raykg.degree_weights(triples)
    return raykg.WeightedShardedNegativeSampler(weights, 3, triples.sharding, 1, scheme, False)


def sampler_of(triples, negatives, known=None):
    filtered = raykg.FilteredNegativeSampler(negatives(triples, "ht"), known)
    return rigid_sampler(triples, filtered, 12, hrt_freq_weighting=True, weight_smoothing=0.5, return_triple_idx=True)


def text(triples):
    return triple_text(triples, cls_id=1, sep_id=2, pad_id=0, corruption_probability=0.5)


@contextlib.contextmanager
def driver_reads_no_triples():
    array = StoreFiles.array

    def only_the_sharding(files, name, shape):
        assert name.startswith("sharding.")
        return array(files, name, shape)

    with mock.patch.object(StoreFiles, "array", only_the_sharding):
        yield


def assert_same_loader(actual, expected):
    with actual, expected:
        assert_same_steps(one_epoch(actual), one_epoch(expected))
        assert actual.state_dict() == expected.state_dict()


def test_it_holds_the_dataset_and_its_sharding(store, dataset, tmp_path):
    assert_holds(store, dataset)
    names = "entity_to_shard entity_to_idx shard_and_idx_to_entity shard_counts entity_type_counts entity_type_offsets"
    expected = in_memory(dataset).sharding
    assert_same_arrays(store.sharding, expected, names)
    store.sharding.save(tmp_path / "sharding.npz")
    assert_same_arrays(raykg.Sharding.load(tmp_path / "sharding.npz"), expected, names)
    assert (repr(store.sharding), store.sharding.max_entity_per_shard) == (repr(expected), 21)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_every_attribute_is_as_in_memory(store, dataset, mode, inverse):
    for split in dataset.triples:
        assert_same_set(store.triples(split, mode, inverse), in_memory(dataset, split, mode, inverse))


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("split", "negatives"), [("train", typed), ("train", by_degree), ("valid", candidates), ("test", candidates)]
)
def test_batches_and_state_are_as_in_memory(store, dataset, split, negatives, mode, inverse):
    sets = store.triples(split, mode, inverse), in_memory(dataset, split, mode, inverse)
    assert_same_loader(*(in_process(sampler_of(triples, negatives)) for triples in sets))


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_batches_carry_the_extra_columns(store_with_columns, mode, inverse):
    dataset = grown_dataset()
    for split in dataset.triples:
        assert_same_set(store_with_columns.triples(split, mode, inverse), in_memory(dataset, split, mode, inverse))
    sets = store_with_columns.triples("train", mode, inverse), in_memory(dataset, "train", mode, inverse)
    for layout in ("bess", "global"):
        assert_same_loader(*(in_process(sampler_of(triples, by_degree), layout=layout) for triples in sets))
    for batch in one_epoch(in_process(sampler_of(sets[0], by_degree))):
        rows = sets[0].triple_sort_idx[batch["triple_idx"][batch["triple_mask"]]] % 600
        for name, values in dataset.extra["train"].items():
            np.testing.assert_array_equal(batch[name][batch["triple_mask"]], values[rows], name, strict=True)


def test_actors_read_the_extra_columns_themselves(store_with_columns):
    expected = in_process(sampler_of(in_memory(grown_dataset()), by_degree))
    with driver_reads_no_triples():
        sampler = sampler_of(store_with_columns.triples("train"), by_degree)
        assert_same_loader(raykg.Loader(sampler, num_actors=1), expected)


@pytest.mark.parametrize("mode", MODES)
def test_sets_and_rows_may_come_from_either_place(store, dataset, mode):
    stored, loaded = store.triples("test", mode), in_memory(dataset, "test", mode)
    on_disk, in_ram = [store.triples("train", "h_shard"), stored], [in_memory(dataset, "train", "h_shard"), loaded]

    def loader(triples, rows_from, known):
        return in_process(sampler_of(triples, lambda _, scheme: candidates(rows_from, scheme), known), layout="global")

    assert_same_loader(loader(stored, loaded, on_disk), loader(loaded, loaded, in_ram))
    assert_same_loader(loader(loaded, stored, on_disk), loader(stored, stored, in_ram))


def test_a_rank_gets_its_slice(store, dataset):
    expected = one_epoch(in_process(rigid_sampler(in_memory(dataset), shard_bs=12)))
    sampler = rigid_sampler(store.triples("train"), shard_bs=12)
    assert_same_steps(one_epoch(in_process(sampler, rank=1, world_size=3)), rank_slices(expected, 1, 3))


def test_a_shard_reads_only_its_own_files(store, monkeypatch):
    opened, column = [], StoreFiles.column
    monkeypatch.setattr(StoreFiles, "column", lambda files, name: opened.append(name) or column(files, name))
    triples = store.triples("train", add_inverse_triples=True)
    sampler = rigid_sampler(triples, shard_bs=12, hrt_freq_weighting=True)
    assert one_epoch(in_process(sampler, rank=2, world_size=3))
    assert {name.split(".")[2] for name in opened} == {"0002"}


@pytest.mark.parametrize(
    ("mode", "split", "negatives"), [("t_shard", "train", by_degree), (MODES[0], "test", candidates)]
)
def test_with_actors_the_driver_reads_no_triples(store, dataset, mode, split, negatives):
    expected = in_process(sampler_of(in_memory(dataset, split, mode), negatives))
    with driver_reads_no_triples():
        assert_same_loader(raykg.Loader(sampler_of(store.triples(split, mode), negatives), num_actors=1), expected)


@pytest.mark.parametrize("mode", ["ht_shardpair", "h_shard"])
@pytest.mark.parametrize("source", [raykg.AnswerLists, partial(raykg.AnswerLists, side="head"), text])
def test_padded_sources_are_measured_elsewhere(store, dataset, source, mode):
    def padded(triples):
        return raykg.PaddedBatchSampler(source(triples), 8, 2, seed=0, read_ahead=2)

    with driver_reads_no_triples():
        stored = padded(store.triples("train", mode, add_inverse_triples=True))
    assert_same_loader(in_process(stored), in_process(padded(in_memory(dataset, "train", mode, inverse=True))))


def test_a_killed_actor_reopens_its_partitions_without_torch(store, dataset):
    expected = one_epoch(in_process(sampler_of(in_memory(dataset), typed)))
    with raykg.Loader(sampler_of(store.triples("train"), typed), num_actors=1, buffer_size=2) as loader:

        def ask_actor(question):
            return ray.get(loader.pool.actors[0].__ray_call__.remote(question))

        batches = iter(loader)
        steps = [copied(next(batches))]
        first = psutil.Process(ask_actor(lambda _: os.getpid()))
        first.kill()
        steps += map(copied, batches)
        assert_same_steps(steps, expected)
        assert loader.stats()["restarts"] >= 1
        assert ask_actor(lambda _: os.getpid()) != first.pid
        assert not ask_actor(lambda _: "torch" in sys.modules)


def test_it_pickles_to_its_location(store):
    triples = store.triples("train", "t_shard", True)
    loaded = triples.triples, np.asarray(triples.types), store.entity_dict, store.sharding.entity_to_shard
    for handle in (store, store.sharding, triples, triples.types):
        assert len(pickle.dumps(handle)) < 1000
    assert_same_set(pickle.loads(pickle.dumps(triples)), triples)
    with in_process(rigid_sampler(triples, shard_bs=12, hrt_freq_weighting=True)) as loader:
        assert len(pickle.dumps(loader)) < triples.triples.nbytes / 2
        assert_same_steps(one_epoch(pickle.loads(pickle.dumps(loader))), one_epoch(loader))
    assert pickle.loads(pickle.dumps(store)).entity_dict == loaded[2]


def test_lazy_rows_read_like_an_array(store, dataset):
    types, expected = store.triples("train").types, in_memory(dataset).types
    assert isinstance(types, Column)
    assert (types.shape, types.dtype, types.ndim, len(types)) == (expected.shape, expected.dtype, 2, 600)
    np.testing.assert_array_equal(types[5:9, 1], expected[5:9, 1])
    assert not np.asarray(types).flags.writeable


def test_serving_in_process_needs_no_ray(store_path):
    code = f"""
import sys, raykg
triples = raykg.open_store({str(store_path)!r}).triples("train", "h_shard")
raykg.degree_weights(triples)
assert triples.by_shard.digest and "ray" not in sys.modules and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("arguments", "message"), [(["dev"], "split must be one of 'train'"), (["train", "rows"], "partition_mode")]
)
def test_bad_arguments_are_refused(store, arguments, message):
    with pytest.raises(ValueError, match=message):
        store.triples(*arguments)
