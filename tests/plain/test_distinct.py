"""A batch's distinct entities, and their features."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import raykg
from helpers import assert_same_steps, one_epoch
from raykg.negatives import InBatch, Uniform
from whole_graphs import loader

NAMES = ["head", "tail", "negative", "shared_negative", "group_negative"]


@given(st.sampled_from([1, 2, 2048, 2049, 2**22 + 1, 2**31 - 1]), st.sampled_from([torch.int32, torch.int64]))
def test_n_id_has_each_entity_once_and_the_indices_point_into_it(n_entity, dtype):
    triples = np.random.default_rng(0).choice([0, n_entity // 2, n_entity - 1], (50, 3)) * [1, 0, 1]
    graph = raykg.KGDataset(n_entity, 1, {"train": triples})
    negatives = [Uniform(9), InBatch() if n_entity < 3000 else Uniform(3, shared=True), Uniform(4, group=4)]
    expected = one_epoch(loader(graph, negatives=negatives, dtype=dtype))
    for batch in expected:
        batch["n_id"] = np.unique(np.concatenate([batch[name].ravel() for name in NAMES]))
        for name in NAMES:
            batch[f"{name}_index"] = np.searchsorted(batch["n_id"], batch[name]).astype(batch[name].dtype)
    assert_same_steps(one_epoch(loader(graph, negatives=negatives, dtype=dtype, distinct=True)), expected)
