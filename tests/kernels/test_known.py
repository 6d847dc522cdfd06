"""The index of known triples is exact for every query and every entity, whichever way it holds the answers."""

import numpy as np
import pytest

import raykg
from raykg.graph.shards import HEAD, TAIL, query_keys_of
from raykg.kernels.answers import Answers, KnownIndex

N_SHARD = 3


def answer_sets(n_entity, rng):
    """Lists, bitmaps of ranges and bitmaps of single entities, on either side of each threshold."""
    sizes = [1, 2, 11, 12, 13, 14, 40, n_entity // 64, n_entity // 64 + 1, n_entity // 2, n_entity - 1, n_entity]
    return [rng.permutation(n_entity)[:size] for size in sizes if size] + [np.r_[:7, n_entity - 7 : n_entity]]


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("kept", [HEAD, TAIL])
@pytest.mark.parametrize("n_entity", [50, 4096, 30011])
def test_exactly_the_known_answers_are_masked(n_entity, kept, shared):
    rng = np.random.default_rng(n_entity)
    answers = answer_sets(n_entity, rng)
    known = np.concatenate([np.column_stack(np.broadcast_arrays(4, r, ends)) for r, ends in enumerate(answers)] * 2)
    keys = query_keys_of((known if kept == HEAD else known[:, ::-1]).astype(np.int32), kept)
    queries = np.array([[4, r, 4] for r in range(len(answers) + 1)], np.int32)  # the last has no answer
    index = KnownIndex(Answers.of(keys, known[:, 2].astype(np.int32)), query_keys_of(queries, kept), n_entity)

    counts = raykg.Sharding.create(n_entity, N_SHARD, seed=5).shard_counts
    rows, sources = np.array([[*range(len(queries)), -1]]), np.array([2, 0, 1])
    firsts = (counts.cumsum() - counts).astype(np.int32)[sources]
    everyone = np.tile(np.arange(counts.max()), (1, N_SHARD, 1 if shared else rows.size, 1))
    local = (rng.permuted(everyone, axis=-1) % counts[sources, None, None]).astype(np.int32)
    mask = np.empty((*rows.shape, N_SHARD * counts.max()), bool)
    index.mask(mask, rows, local, firsts)
    for row, true in enumerate([*answers, [], []]):
        entities = firsts[:, None] + local[0, :, 0 if shared else row]
        np.testing.assert_array_equal(mask[0, row], ~np.isin(entities.ravel(), true), f"query {row}")
