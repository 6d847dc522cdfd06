"""Whole batches never change: a saved position means the same under every release with this stream version.

The graph is arithmetic, so that the digests depend on no generator but raykg's.
"""

import hashlib

import numpy as np
import pytest
import torch

import raykg
from helpers import in_process
from raykg.kernels.streams import STREAM_VERSION

PINNED = {
    "rigid": "5a0b3f8226b93d5d",
    "random": "fc725c12f3ce5a4b",
    "uniform": "086c7a3540b63b1e",
    "flat": "300005e013b621de",
    "typed": "84f0c80571f37ce1",
    "weighted": "b3d0de6eb6c1e98b",
    "candidates": "33101dc020b39b0b",
    "filtered": "1997458a6eb6694b",
}
# Local negatives are the same draws as uniform ones. Only this layout shows that they go to other triples.
PINNED_GLOBAL = {"uniform": "369a10ed5cc46bf0", "local": "9a93786c8bd4f66c"}


def sampler_named(name):
    i, types = np.arange(700), {"a": 0, "b": 31}
    graph = np.column_stack([i * i % 83, i % 3, (i * i * i + 5 * i) % 89])
    sharding = raykg.Sharding.from_partition_book(torch.arange(89) % 3, types)
    dataset = raykg.KGDataset(89, 3, {"train": graph}, type_offsets=types)
    triples = raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding)
    uniform = raykg.RandomShardedNegativeSampler(5, sharding, 7, "ht", name == "local", name == "flat")
    lists = np.arange(700 * 6).reshape(700, 6) ** 2 % 89
    negatives = {
        **dict.fromkeys(["rigid", "random"], raykg.PlaceholderNegativeSampler("ht")),
        **dict.fromkeys(["uniform", "flat", "local"], uniform),
        "typed": raykg.TypeBasedShardedNegativeSampler(triples.types, 5, sharding, "ht", False, 7),
        "weighted": raykg.WeightedShardedNegativeSampler(np.arange(89) % 5, 5, sharding, 7, "ht", False),
        "candidates": raykg.TripleBasedShardedNegativeSampler(lists, lists[::-1], sharding, "ht", 7, False, True),
        "filtered": raykg.FilteredNegativeSampler(uniform),
    }
    kind = raykg.RandomShardedBatchSampler if name == "random" else raykg.RigidShardedBatchSampler
    return kind(triples, negatives[name], 24, 2, 9, return_triple_idx=True)


def digest_of_two_epochs(sampler, layout):
    state = hashlib.sha256()
    with in_process(sampler, layout=layout) as loader:
        for batch in [*loader, *loader]:
            for name in sorted(batch.keys()):
                state.update(f"{name} {batch[name].numpy().dtype} {batch[name].tolist()}".encode())
    return state.hexdigest()[:16]


@pytest.mark.filterwarnings("ignore:partitions differ")
@pytest.mark.parametrize("name", PINNED)
def test_batches_are_those_of_stream_version_1(name):
    assert (STREAM_VERSION, digest_of_two_epochs(sampler_named(name), "bess")) == (1, PINNED[name])


@pytest.mark.filterwarnings("ignore:partitions differ")
@pytest.mark.parametrize("name", PINNED_GLOBAL)
def test_global_batches_are_those_of_stream_version_1(name):
    assert digest_of_two_epochs(sampler_named(name), "global") == PINNED_GLOBAL[name]


def test_each_digest_pins_something_of_its_own():
    assert len({*PINNED.values(), *PINNED_GLOBAL.values()}) == len(PINNED) + len(PINNED_GLOBAL)
