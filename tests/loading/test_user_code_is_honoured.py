"""A user's code and tables are served fresh or refused, and alike with and without actors."""

import gc
import itertools
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from torch.utils.data import DataLoader

import raykg
from helpers import assert_same_steps, in_process, one_epoch, partitioned, rigid_sampler, uniform_negatives

TRIPLES = partitioned()
FIRST_ROWS = np.broadcast_to(TRIPLES.triple_offsets[..., None], (2, 4, 4, 16))
SETTINGS = {"shard_bs": 64, "batches_per_step": 2, "seed": 0}


class FromTable(raykg.ShardedNegativeSampler):
    corruption_scheme, flat_negative_format = "t", True

    def __init__(self):
        self.table = np.zeros(3, int)

    def __call__(self, sample_idx):
        return {"negative_entities": np.broadcast_to(self.table, (2, 4, 4, 1, 3))}


@pytest.mark.parametrize("n_steps", [None, 2], ids=["whole epochs", "after a break"])
@pytest.mark.parametrize("rank", [(0, 1), (1, 2)], ids=str)
def test_negatives_follow_a_table_that_changes_between_epochs(either_way, n_steps, rank):
    negatives = FromTable()
    sampler = rigid_sampler(TRIPLES, raykg.FilteredNegativeSampler(negatives), **SETTINGS)
    with raykg.Loader(sampler, **either_way) as loader, loader.for_rank(*rank) as view:
        for epoch in range(3):
            negatives.table[:] = epoch
            assert {int(id) for batch in itertools.islice(view, n_steps) for id in batch.negative.unique()} == {epoch}


@pytest.mark.parametrize("device", [None, "meta"])
def test_an_epoch_is_not_sampled_before_it_starts(either_way, device):
    class Recording(raykg.RigidShardedBatchSampler):
        def sample_triples(self, idx):
            epochs.add(idx.epoch)
            return super().sample_triples(idx)

    epochs = set()
    with raykg.Loader(
        Recording(TRIPLES, uniform_negatives(TRIPLES), **SETTINGS), device=device, **either_way
    ) as loader:
        assert len(list(loader)) == len(loader)
    assert epochs == {0}


def test_positives_follow_a_change_when_an_epoch_is_resumed_in_place(either_way):
    class Shifted(raykg.ShardedBatchSampler):
        shift = 0

        def sample_triples(self, idx):
            return {"sample_idx": FIRST_ROWS + self.shift}

    sampler = Shifted(TRIPLES, uniform_negatives(TRIPLES), **SETTINGS, return_triple_idx=True)
    with raykg.Loader(sampler, **either_way) as loader:
        next(iter(loader))
        sampler.shift = 5
        loader.load_state_dict(loader.state_dict())
        assert_same_steps([{"rows": next(iter(loader)).triple_idx}], [{"rows": FIRST_ROWS + 5}])


def test_a_new_loader_on_the_same_pool_gets_a_stages_table_as_it_is_now(either_way):
    class Scores(raykg.Stage):
        def __init__(self, table):
            self.table = table

        def fields(self, layout):
            return {"score": layout.per_triple("int64")}

        def fill(self, work):
            work.put("score", self.table[work.rows])

    class Scored(raykg.RigidShardedBatchSampler):
        def batch_stages(self, layout):
            return [*super().batch_stages(layout), Scores(table)]

    table = np.zeros(len(TRIPLES), np.int64)
    for value in range(2):
        table[:] = value
        with raykg.Loader(Scored(TRIPLES, uniform_negatives(TRIPLES), **SETTINGS), **either_way) as loader:
            assert next(iter(loader)).score.unique().tolist() == [value]


@pytest.mark.parametrize("given", ["weights", "candidates", "known", "column", "lists"])
def test_built_in_samplers_keep_what_they_were_given(given):
    """Actors have a copy, so a change to the caller's array must not reach a loader without actors either."""
    array, sharding = np.arange(1, 201, dtype=np.int32), TRIPLES.sharding
    if given in ("column", "lists"):
        column = pa.array(array) if given == "column" else pa.FixedSizeListArray.from_arrays(pa.array(array), 2)
        sampler = raykg.PaddedBatchSampler(raykg.TableSamples(pa.table({"x": column}), 2), 10, 2, seed=0)
    else:
        array = TRIPLES.triples.copy() if given == "known" else array % 200
        negatives = {
            "weights": lambda: raykg.WeightedShardedNegativeSampler(array, 4, sharding, 0, "t", False),
            "candidates": lambda: raykg.TripleBasedShardedNegativeSampler(None, array, sharding, "t", 0),
            "known": lambda: raykg.FilteredNegativeSampler(uniform_negatives(TRIPLES), array),
        }
        sampler = rigid_sampler(TRIPLES, negatives[given](), **SETTINGS)
    before = one_epoch(in_process(sampler))
    array[:] = 1
    assert_same_steps(one_epoch(in_process(sampler)), before)


@pytest.mark.parametrize("name", ["__getitem__", "get_dataloader_sampler"])
@pytest.mark.parametrize("way", [in_process, lambda sampler: sampler.get_dataloader()], ids=["Loader", "method"])
def test_an_override_that_actors_would_not_call_is_refused(name, way):
    parent = type("Parent", (raykg.RandomShardedBatchSampler,), {name: lambda self, argument: None})
    with pytest.raises(TypeError, match=f"without calling Child.{name}.*DataLoader"):
        way(type("Child", (parent,), {})(TRIPLES, uniform_negatives(TRIPLES), **SETTINGS))


@pytest.mark.parametrize("name", ["__getitem__", "__len__"])
def test_overrides_of_a_padded_sampler_are_refused(name):
    kind = type("Mine", (raykg.PaddedBatchSampler,), {name: lambda *_: 1})
    with pytest.raises(TypeError, match="without calling Mine's __len__ or __getitem__"):
        in_process(kind(raykg.AnswerLists(TRIPLES), 5, 2, seed=0))


def with_length(base, length):
    kind = type("Mine", (base,), {"length": length, "__len__": lambda self: self.length})
    return kind(TRIPLES, uniform_negatives(TRIPLES), **SETTINGS)


@pytest.mark.parametrize("n_steps", [2, 20])
@pytest.mark.parametrize(("base", "unit"), [(raykg.RandomShardedBatchSampler, 1), (raykg.RigidShardedBatchSampler, 32)])
def test_an_override_of_the_length_sets_the_epoch_as_under_a_torch_loader(either_way, base, unit, n_steps):
    sampler = with_length(base, n_steps * unit)
    by_torch = one_epoch(DataLoader(sampler, batch_size=None, sampler=sampler.get_dataloader_sampler(True)))
    with raykg.Loader(sampler, **either_way) as loader:
        assert len(loader) == n_steps
        assert_same_steps(one_epoch(loader), by_torch)
        with pytest.raises(ValueError, match="steps in an epoch"):
            in_process(base(TRIPLES, uniform_negatives(TRIPLES), **SETTINGS)).load_state_dict(loader.state_dict())


def test_a_length_that_is_not_whole_steps_is_refused():
    with pytest.raises(ValueError, match="multiple of partition_sample_size, 32, and 33 is not"):
        in_process(with_length(raykg.RigidShardedBatchSampler, 33))


def test_a_length_that_changes_is_refused_wherever_it_would_be_ignored():
    sampler = with_length(raykg.RandomShardedBatchSampler, 3)
    loader, order = in_process(sampler), sampler.get_dataloader_sampler(True)
    view, sampler.length = loader.for_rank(0, 2), 5
    for use in (
        lambda: list(loader),
        lambda: list(view),
        lambda: in_process(sampler),
        lambda: sampler[next(iter(order))],
    ):
        with pytest.raises(ValueError, match=r"len\(Mine\) was 3 and is now 5.*Make a new sampler"):
            use()


class Mixture(raykg.ShardedNegativeSampler):
    corruption_scheme = "t"

    def __init__(self, *parts):
        self.parts = parts

    def __call__(self, sample_idx):
        return {"negative_entities": np.concatenate([part(sample_idx)["negative_entities"] for part in self.parts], -1)}


class OwnDraws(raykg.ShardedNegativeSampler):
    def __call__(self, sample_idx):
        return {"negative_entities": self.rng.integers(50, size=(2, 4, 4, 64, 4))}


def test_samplers_inside_a_sampler_each_draw_anew_at_every_step(either_way):
    def sampler():
        twice, twin = uniform_negatives(TRIPLES), uniform_negatives(TRIPLES)
        return rigid_sampler(TRIPLES, Mixture(twice, twice, Mixture(twin, OwnDraws()), OwnDraws()), **SETTINGS)

    with raykg.Loader(sampler(), **either_way) as loader:
        steps = one_epoch(loader) + one_epoch(loader)
    parts = [part.tobytes() for step in steps for part in np.split(step["negative"], 5, axis=-1)]
    assert len(set(parts)) == len(parts)
    later = in_process(sampler())
    later.set_epoch(1)
    assert_same_steps(one_epoch(later), steps[len(later) :])


def test_a_batch_sampler_may_call_a_built_in_one():
    class Delegating(raykg.ShardedBatchSampler):
        def sample_triples(self, idx):
            return inner.sample_triples(idx)

    inner = rigid_sampler(TRIPLES, **SETTINGS)
    outer = Delegating(TRIPLES, inner.negative_sampler, **SETTINGS)
    assert_same_steps(one_epoch(in_process(outer)), one_epoch(in_process(inner)))


def test_what_is_sampled_ahead_for_one_rank_stays_within_buffer_bytes(either_way):
    class Wide(raykg.ShardedNegativeSampler):
        corruption_scheme = "t"

        def __call__(self, sample_idx):
            return {"negative_entities": np.zeros((2, 4, 4, 16, 128), np.int32)}

    step_bytes, sampler = 256 << 10, rigid_sampler(TRIPLES, Wide())
    with raykg.Loader(sampler, rank=0, world_size=4, buffer_bytes=6 * step_bytes, **either_way) as loader:
        next(iter(loader))
        gc.collect()
        tracemalloc.start()
        try:
            held = max(tracemalloc.get_traced_memory()[0] for _ in loader)
        finally:
            tracemalloc.stop()
        assert held + loader.stats()["ring_bytes"] <= 6 * step_bytes < len(loader) * step_bytes / 3
