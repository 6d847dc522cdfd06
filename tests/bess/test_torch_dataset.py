"""A sampler as a torch dataset, and `get_dataloader`, give the Loader's batches."""

import pickle
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader, Sampler

import raykg
from bess.cases import CASES, build, users_picks
from helpers import assert_same_steps, copied, in_process, one_epoch, partitioned, random_triples, rigid_sampler

SAMPLERS = {
    "rigid": {"known": "default", "smoothing": 0.0, "scheme": "ht"},
    "random": {"positives": "random", "negatives": "typed"},
    "user": {"positives": users_picks, "negatives": "user"},
}


def torch_loader(sampler, shuffle=True, **options):
    order = sampler.get_dataloader_sampler(shuffle)
    return DataLoader(sampler, batch_size=None, sampler=order, worker_init_fn=sampler.worker_init_fn, **options)


def two_epochs(loader):
    return one_epoch(loader) + one_epoch(loader)


@pytest.mark.parametrize("label", list(CASES["gaps"])[::2])
def test_indexing_gives_the_oracles_batch(label):
    sampler, oracle = build("gaps", **CASES["gaps"][label])
    order = sampler.get_dataloader_sampler(oracle.settings.shuffle)
    order.set_epoch(5)
    batch = sampler[list(order)[-1]]
    assert batch.position == (5, oracle.n_steps - 1)
    oracle.assert_matches(batch, oracle.step(*batch.position))


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_dataloader_gives_the_loaders_batches_epoch_after_epoch(name, workers, persistent):
    sampler, _ = build("pairs", **SAMPLERS[name])
    expected = two_epochs(in_process(sampler))
    assert_same_steps(two_epochs(torch_loader(sampler, num_workers=workers, persistent_workers=persistent)), expected)


def test_a_pickled_sampler_and_list_give_the_same_batch():
    sampler = rigid_sampler(partitioned())
    idx = list(sampler.get_dataloader_sampler(True))[3]
    expected = copied(sampler[idx])
    sampler, idx = pickle.loads(pickle.dumps((sampler, idx)))
    assert_same_steps([sampler[idx]], [expected])


def test_an_epoch_is_claimed_by_its_first_list():
    sampler = rigid_sampler(partitioned())
    order = sampler.get_dataloader_sampler(shuffle=True)
    iter(order)
    assert isinstance(order, Sampler)
    assert [sampler[next(iter(order))].position for _ in range(2)] == [(0, 0), (1, 0)]


def test_lengths_and_unshuffled_lists():
    triples = partitioned()
    rigid = rigid_sampler(triples, batches_per_step=3)
    random = raykg.RandomShardedBatchSampler(triples, rigid.negative_sampler, 16, 3, 0)
    n_steps = -(-triples.triple_counts.max() // 12)
    assert (rigid.positive_per_partition, rigid.partition_sample_size) == (4, 12)
    assert (len(rigid), len(random)) == (12 * n_steps, n_steps)
    assert len(torch_loader(rigid)) == len(torch_loader(random)) == n_steps
    assert list(rigid.get_dataloader_sampler(False)) == np.arange(len(rigid)).reshape(-1, 12).tolist()


@pytest.mark.parametrize("convert", [list, tuple, np.array])
def test_a_plain_list_names_its_positions_and_keys_the_draws(convert):
    triples = partitioned()
    sampler = rigid_sampler(triples, return_triple_idx=True)
    idx = [5, 0, 5, 7, 1, 2, 3, len(sampler) - 1]
    batch, positions, counts = sampler[convert(idx)], np.reshape(idx, (2, 1, 1, 4)), triples.triple_counts[..., None]
    np.testing.assert_array_equal(batch.triple_idx, triples.triple_offsets[..., None] + positions % counts)
    np.testing.assert_array_equal(batch.triple_mask, positions < counts)
    np.testing.assert_array_equal(batch.head, triples.triples[batch.triple_idx.numpy(), 0])
    assert_same_steps([sampler[idx]], [copied(batch)])
    assert not sampler[idx[::-1]].negative.equal(batch.negative)


def test_a_plain_list_keys_the_random_samplers_triples():
    sampler, _ = build("pairs", positives="random")
    assert_same_steps([sampler[[0]]], [copied(sampler[[0]])])
    assert not sampler[[0]].triple_idx.equal(sampler[[1]].triple_idx)


@pytest.mark.parametrize(
    ("idx", "error", "message"),
    [
        ([0, 1], ValueError, r"idx must have shape \[8\], not \[2\]"),
        ([10**6] * 8, ValueError, "idx holds 1000000"),
        ([-1] * 8, ValueError, "idx holds -1"),
        ([0.5] * 8, TypeError, "integer positions"),
    ],
)
def test_a_bad_list_is_refused(idx, error, message):
    with pytest.raises(error, match=message):
        rigid_sampler(partitioned())[idx]


@pytest.mark.parametrize("shuffle", [False, True])
def test_get_dataloader_without_workers_is_a_loader_in_this_process(shuffle):
    sampler, _ = build("pairs")
    with sampler.get_dataloader(shuffle=shuffle) as loader:
        assert loader.pool.actors == []
        assert_same_steps(two_epochs(loader), two_epochs(torch_loader(sampler, shuffle)))


@pytest.mark.usefixtures("cluster")
def test_get_dataloader_keeps_its_actors_between_epochs():
    sampler = rigid_sampler(partitioned(random_triples(300)))
    steps, actors = [], []
    with sampler.get_dataloader(num_workers=1, persistent_workers=False) as loader:
        for _ in range(2):
            epoch = iter(loader)
            steps += map(copied, islice(epoch, 1))
            actors += loader.pool.actors
            steps += map(copied, epoch)
    assert_same_steps(steps, two_epochs(in_process(sampler)))
    first, second = actors
    assert first is second
