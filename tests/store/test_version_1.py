"""`version-1` is a store as the first release wrote it. Every release must open it, so it is never written again.

It holds `DATASET`, in 2 shards with seed 0.
"""

from pathlib import Path

import numpy as np
import pytest

import raykg
from helpers import assert_same_steps, in_process, one_epoch, rigid_sampler
from stores import MODES, assert_holds, assert_same_set, in_memory

FIXTURE = Path(__file__).with_name("version-1")
DATASET = raykg.KGDataset(
    n_entity=9,
    n_relation_type=2,
    triples={"train": [[i * i % 9, i % 2, i * 5 % 7] for i in range(24)], "test": [[8, 0, 1], [2, 1, 7], [3, 1, 3]]},
    entity_dict=[f"entité {i}" for i in range(9)],
    relation_dict=["near", "far"],
    type_offsets={"town": 0, "river": 6},
    neg_heads={"test": [[0, 8]]},
    neg_tails={"test": np.arange(6).reshape(3, 2)},
)


def test_it_holds_what_was_written():
    assert_holds(raykg.open_store(FIXTURE), DATASET, n_shard=2, seed=0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("split", ["train", "test"])
def test_it_gives_the_same_batches(split, mode):
    sets = raykg.open_store(FIXTURE).triples(split, mode, True), in_memory(DATASET, split, mode, True, 2, 0)
    assert_same_set(*sets)
    assert_same_steps(
        *(one_epoch(in_process(rigid_sampler(each, shard_bs=4, hrt_freq_weighting=True))) for each in sets)
    )
