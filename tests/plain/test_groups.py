"""Negatives that a run of rows shares."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import one_epoch
from raykg.negatives import Uniform, Weighted
from whole_graphs import graphs, joined, loader, served_rows, skewed_graph

GRAPH = skewed_graph()


@given(graphs(), st.sampled_from([1, 3, 12]), st.sampled_from(["train", "valid"]), st.booleans())
def test_each_row_is_filtered_against_its_groups_negatives(graph, group, known_split, inverse):
    negatives = [Uniform(3, group=group), 2, Weighted(2, group=group), Uniform(1, shared=True)]
    known = {row[:3] for row in served_rows(graph, known_split, inverse)}
    for batch in one_epoch(loader(graph, batch_size=12, negatives=negatives, filter=known_split, inverse=inverse)):
        rows = list(zip(*(batch[name].tolist() for name in ("head", "relation", "tail"))))
        assert batch["group_negative"].shape == (-(-len(rows) // group), 5)
        for i, (h, r, t) in enumerate(rows):
            made = [(e, r, t) if batch["corrupt_head"][i] else (h, r, e) for e in batch["group_negative"][i // group]]
            assert batch["group_negative_mask"][i].tolist() == [each not in known | {(h, r, t)} for each in made]


def test_groups_follow_their_weights_and_differ_from_one_another():
    weights = np.arange(GRAPH.n_entity) % 3
    negatives = Weighted(200, weights, power=1, group=4)
    found = joined(one_epoch(loader(GRAPH, negatives=negatives, log_prob=True)))
    ids = found["group_negative"]
    assert len(np.unique(ids, axis=0)) == len(ids) == 150
    np.testing.assert_allclose(np.bincount(ids.ravel() % 3) / ids.size, [0, 1 / 3, 2 / 3], atol=0.01)
    np.testing.assert_allclose(found["group_negative_log_prob"], np.log(weights[ids] / weights.sum()), rtol=1e-5)


def test_a_subgraph_starts_from_them_too():
    for batch in loader(GRAPH, negatives=Uniform(3, group=8), neighbors=[2]):
        assert batch.n_id[batch.group_negative_index].equal(batch.group_negative)


def test_a_saved_position_knows_the_group():
    with pytest.raises(ValueError, match="group=4"):
        loader(GRAPH, negatives=Uniform(3)).load_state_dict(loader(GRAPH, negatives=Uniform(3, group=4)).state_dict())


@pytest.mark.parametrize("settings", [[{"group": 5}], [{"group": 2}, {"group": 4}], [{"group": 2, "shared": True}]])
def test_there_is_one_group_and_it_divides_the_batch(settings):
    with pytest.raises(ValueError, match="group"):
        loader(GRAPH, negatives=[Uniform(2, **each) for each in settings])
