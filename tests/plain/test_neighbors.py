import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import chi_square
import raykg
from helpers import one_epoch
from raykg.negatives import InBatch, Uniform
from whole_graphs import graphs, loader, skewed_graph

SEEDS = ("head", "tail", "negative", "shared_negative")
EDGE_SPLITS = st.sampled_from([["train"], ["valid"], ["valid", "train"]])


def left_out(batch, n_relation, exclude):
    """(source, type, destination) of the edges that a batch must not see."""
    rows = list(zip(*(batch[name].tolist() for name in ("head", "relation", "tail"))))
    own = {*rows, *((t, (r + n_relation) % (2 * n_relation), h) for h, r, t in rows)}
    return own if exclude == "triple" else {(h, r, t) for h, _, t in own for r in range(2 * n_relation)}


def check_subgraph(batch, triples, n_relation, fan_outs, own):
    incoming = {}
    for row, (h, r, t) in enumerate(triples.tolist()):
        if (h, r, t) not in own:
            incoming.setdefault(t, set()).add((h, r, row))
            incoming.setdefault(h, set()).add((t, r + n_relation, row))
    nodes = batch["n_id"]
    edges = list(zip(*nodes[batch["edge_index"]].tolist(), batch["edge_type"].tolist(), batch["e_id"].tolist()))
    node_ends, edge_ends = (np.cumsum([0, *batch[f"num_sampled_{kind}"]]) for kind in ("nodes", "edges"))
    assert (len(set(nodes)), node_ends[-1], edge_ends[-1]) == (len(nodes), len(nodes), len(edges))
    assert set(nodes[: node_ends[1]]) == {entity for name in SEEDS if name in batch for entity in batch[name].ravel()}
    for name in filter(batch.__contains__, SEEDS):
        np.testing.assert_array_equal(nodes[batch[f"{name}_index"]], batch[name])
    for hop, fan_out in enumerate(fan_outs):
        added, frontier = edges[edge_ends[hop] : edge_ends[hop + 1]], nodes[node_ends[hop] : node_ends[hop + 1]]
        assert {edge[1] for edge in added} <= set(frontier)
        for node in frontier:
            drawn, allowed = [(h, r, row) for h, t, r, row in added if t == node], incoming.get(node, set())
            assert (
                len(drawn) == len(set(drawn) & allowed) == (len(allowed) if fan_out < 0 else min(fan_out, len(allowed)))
            )
        new = {edge[0] for edge in added} - set(nodes[: node_ends[hop + 1]])
        assert set(nodes[node_ends[hop + 1] : node_ends[hop + 2]]) == new


@settings(max_examples=100)
@given(
    graphs(60),
    st.lists(st.integers(-1, 4), min_size=1, max_size=3),
    st.sampled_from([None, 1, [Uniform(2, shared=True), InBatch()]]),
    st.tuples(st.sampled_from(["train", "valid"]), EDGE_SPLITS, st.sampled_from(["pair", "triple"])),
    st.booleans(),
    st.integers(1, 12),
)
def test_subgraphs_match_an_oracle(graph, fan_outs, negatives, splits_and_rule, inverse, batch_size):
    split, names, exclude = splits_and_rule
    options = {"negatives": negatives, "inverse": inverse, "neighbor_split": names, "neighbor_exclude": exclude}
    triples = np.concatenate([graph.triples[name] for name in names])
    for batch in one_epoch(loader(graph, split, neighbors=fan_outs, batch_size=batch_size, **options)):
        own = left_out(batch, graph.n_relation_type, exclude if split in names else "triple")
        check_subgraph(batch, triples, graph.n_relation_type, fan_outs, own)


def test_a_graph_that_is_far_larger_than_its_subgraphs():
    rng = np.random.default_rng(0)
    triples = rng.choice(10**6, 3000, replace=False)[rng.integers(3000, size=(20_000, 3))] % [10**6, 2, 10**6]
    served = loader(raykg.KGDataset(10**6, 2, {"train": triples}), neighbors=[3, 3], batch_size=9)
    for batch in itertools.islice(served, 5):
        check_subgraph(
            {name: tensor.numpy() for name, tensor in batch.items()}, triples, 2, [3, 3], left_out(batch, 2, "pair")
        )


def test_every_pair_of_a_hubs_remaining_edges_is_equally_likely():
    star = np.array([(source, 0, 0) for source in (1, 2, 3, 3, 4, 5, 6)])
    graph = raykg.KGDataset(7, 1, {"train": star, "test": np.tile([(3, 0, 0), (1, 0, 0)], (1500, 1))})
    pairs = [sorted(batch.e_id.tolist()) for batch in loader(graph, "test", neighbors=[2], batch_size=2, shuffle=False)]
    chances = np.zeros((7, 7))
    chances[tuple(np.transpose(list(itertools.combinations([1, 4, 5, 6], 2))))] = 1
    assert chi_square.fit(np.dot(pairs, [7, 1]), chances) > chi_square.PLAUSIBLE


def test_padding_and_the_size_that_always_fits():
    graph, options = skewed_graph(n_entity=600), {"neighbors": [2, 1], "batch_size": 7}
    with pytest.raises(ValueError, match=r"Every batch fits pad_to=\(71, 56\)"):
        list(loader(graph, pad_to=(10, 56), **options))
    for padded, batch in zip(one_epoch(loader(graph, pad_to=(71, 56), **options)), one_epoch(loader(graph, **options))):
        assert padded["n_id"].shape == (71,)
        assert padded["edge_index"].shape == (2, 56)
        np.testing.assert_array_equal(padded["n_id"][padded["node_mask"]], batch["n_id"])
        for name in ("edge_index", "edge_type", "e_id"):
            np.testing.assert_array_equal(padded[name][..., padded["edge_mask"]], batch[name])
        assert (padded["edge_index"][:, ~padded["edge_mask"]] == 70).all()
        assert not padded["node_mask"][70]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"neighbors": 10}, TypeError, r"such as \[15, 10\]"),
        ({"neighbors": [-2]}, ValueError, "at least -1"),
        ({"neighbors": [2], "neighbor_exclude": "all"}, ValueError, "'pair', 'triple'"),
        ({"neighbors": [2], "window": 2}, ValueError, "window needs a graph with a time"),
        ({"neighbors": [2], "neighbor_order": "latest"}, ValueError, "needs a graph with a time"),
        ({"pad_to": (10, 10)}, ValueError, "needs neighbors"),
        ({"neighbors": [2], "pad_to": 10}, TypeError, "pair"),
        ({"neighbors": [2], "neighbor_split": "all"}, ValueError, "neighbor_split"),
        ({"neighbors": [-1], "buffer_bytes": 20_000}, ValueError, "Lower neighbors"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        loader(skewed_graph(), **options)


@settings(max_examples=60)
@given(graphs(), st.sampled_from(["train", "valid"]), EDGE_SPLITS, st.sampled_from(["pair", "triple"]), st.booleans())
def test_hidden_edges_are_those_that_a_subgraph_lacks(graph, split, names, exclude, inverse):
    options = {"neighbor_split": names, "neighbor_exclude": exclude, "inverse": inverse, "return_hidden_edges": True}
    (source, target), edge_type = (each.tolist() for each in graph.edges(names))
    for batch in one_epoch(loader(graph, split, batch_size=7, **options)):
        own = left_out(batch, graph.n_relation_type, exclude if split in names else "triple")
        assert batch["hidden_edges"].tolist() == [i for i, e in enumerate(zip(source, edge_type, target)) if e in own]


def test_a_saved_position_knows_the_rule():
    graph = skewed_graph()
    for options in {"neighbors": [2]}, {"return_hidden_edges": True}:
        state = loader(graph, neighbor_exclude="triple", **options).state_dict()
        for _ in "as it is saved now", "as release 0.2 saved it":
            loader(graph, neighbor_exclude="triple", **options).load_state_dict(state)
            with pytest.raises(ValueError, match="neighbor_exclude was 'triple' and is 'pair'"):
                loader(graph, **options).load_state_dict(state)
            state["fingerprint"].pop("neighbor_exclude", None)


def test_the_sampler_leaves_nothing_out():
    graph, entities = skewed_graph(), torch.tensor([[3, 7], [3, 0]])
    sampler = raykg.NeighborSampler(graph, neighbors=[3, -1], neighbor_split=["valid", "train"], dtype=torch.int32)
    subgraph = sampler(entities)
    assert subgraph.n_id.dtype == subgraph.seed_index.dtype == torch.int32
    batch = {name: tensor.numpy() for name, tensor in subgraph.items()}
    batch.update(head=entities.numpy(), head_index=batch["seed_index"])
    check_subgraph(batch, np.concatenate([graph.triples["valid"], graph.triples["train"]]), 4, [3, -1], own=set())
    assert sampler([]).n_id.tolist() == []
    assert sampler(entities.tolist()).e_id.equal(subgraph.e_id)
    with pytest.raises(ValueError, match="ids run from 0 to 59"):
        sampler([-1])
    with pytest.raises(ValueError, match="needs a graph with a time"):
        sampler([0], time=1)
