"""Neighbourhoods of the past, from a loader and from `NeighborSampler`."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import chi_square
import raykg
from helpers import assert_same_steps, one_epoch
from raykg.negatives import InBatch, Uniform
from whole_graphs import loader

N_RELATION = 3
FAN_OUTS = st.lists(st.integers(-1, 4), min_size=1, max_size=3)


def events(rng, n_row, n_entity=25):
    """[row, 4]: head, relation, tail and time, with hubs, loops and repeats."""
    return (rng.random((n_row, 4)) ** [3, 2, 1, 1] * [n_entity, N_RELATION, n_entity, 12]).astype(int) - [0, 0, 0, 4]


def graph_of(splits, n_entity=25, scale=1):
    triples, time = ({name: rows[:, part] for name, rows in splits.items()} for part in (slice(3), 3))
    return raykg.KGDataset(n_entity, N_RELATION, triples, time={name: scale * each for name, each in time.items()})


def check_past(batch, rows, fan_outs, order="uniform", window=None):
    incoming = {}
    for row, (h, r, t, time) in enumerate(rows):
        incoming.setdefault(t, []).append((time, row, r, h))
        incoming.setdefault(h, []).append((time, row, r + N_RELATION, t))
    nodes = list(zip(batch["n_id"].tolist(), batch["n_time"].tolist()))
    edges = list(zip(*(batch[name].tolist() for name in ("edge_time", "e_id", "edge_type")), *batch["edge_index"]))
    node_ends, edge_ends = (np.cumsum([0, *batch[f"num_sampled_{kind}"]]) for kind in ("nodes", "edges"))
    assert (len(set(nodes)), node_ends[-1], edge_ends[-1]) == (len(nodes), len(nodes), len(edges))
    for hop, fan_out in enumerate(fan_outs):
        added, drawn = edges[edge_ends[hop] : edge_ends[hop + 1]], {}
        for *edge, source, target in added:
            assert nodes[source][1] == nodes[target][1]
            drawn.setdefault(target, []).append((*edge, nodes[source][0]))
        for node in range(node_ends[hop], node_ends[hop + 1]):
            (entity, now), own = nodes[node], sorted(drawn.pop(node, []))
            allowed = sorted(edge for edge in incoming.get(entity, []) if now - (window or np.inf) <= edge[0] < now)
            count = len(allowed) if fan_out < 0 else min(fan_out, len(allowed))
            assert len(own) == len(set(own) & set(allowed)) == count
            assert order == "uniform" or own == allowed[len(allowed) - count :]
        assert not drawn
        new = {edge[3] for edge in added if edge[3] >= node_ends[hop + 1]}
        assert new == set(range(node_ends[hop + 1], node_ends[hop + 2]))


@settings(max_examples=80)
@given(
    st.integers(0, 1000),
    FAN_OUTS,
    st.sampled_from([("train", ["train"]), ("test", ["train", "valid", "test"]), ("other", ["train"])]),
    st.fixed_dictionaries({"neighbor_order": st.sampled_from(["uniform", "latest"]), "inverse": st.booleans()}),
    st.sampled_from([None, 1, 2.5]),
    st.sampled_from([(25, 1), (25, 0.5), (5000, 2**40)]),
    st.sampled_from([None, 2]),
)
def test_subgraphs_match_an_oracle(seed, fan_outs, splits, options, window, size_and_scale, negatives):
    rng, (split, history), scale = np.random.default_rng(seed), splits, size_and_scale[1]
    parts = {name: events(rng, rng.integers(1, 50)) for name in ("test", "train", "valid", "other")}
    rows = [(*row[:3], row[3] * scale) for name in history for row in parts[name].tolist()]
    options = {**options, "neighbors": fan_outs, "window": window and window * scale, "negatives": negatives}
    for batch in one_epoch(loader(graph_of(parts, *size_and_scale), split, **options)):
        seeds = [name for name in ("head", "tail", "negative") if name in batch]
        for name in seeds:
            np.testing.assert_array_equal(batch["n_id"][batch[f"{name}_index"]], batch[name])
            assert (batch["time"] == batch["n_time"][batch[f"{name}_index"]].T).all()
        assert len({place for name in seeds for place in batch[f"{name}_index"].flat}) == batch["num_sampled_nodes"][0]
        check_past(batch, rows, fan_outs, options["neighbor_order"], options["window"])


@settings(max_examples=60)
@given(st.integers(0, 1000), FAN_OUTS, st.sampled_from([None, 3]))
def test_no_row_at_or_after_a_rows_time_changes_its_latest_neighbourhood(seed, fan_outs, window):
    def of_the_first_row(rows):
        options = {"neighbors": fan_outs, "neighbor_order": "latest", "window": window, "shuffle": False}
        batch = next(iter(loader(graph_of({"train": rows}), batch_size=1, **options)))
        batch["e_id"] = torch.from_numpy(rows)[batch.e_id]  # since added rows shift the numbers
        return {name: tensor.tolist() for name, tensor in batch.items()}

    rng = np.random.default_rng(seed)
    rows = events(rng, 30, n_entity=8)
    now, is_other = rows[0, 3], np.arange(len(rows)) > 0
    is_later, others = is_other & (rows[:, 3] >= now), events(rng, len(rows), n_entity=8)
    others[:, 3] = now + rng.integers(3, size=len(rows))
    changed = np.where((is_later & (rng.random(len(rows)) < 0.5))[:, None], others, rows)
    changed = changed[~is_later | (rng.random(len(rows)) < 0.7)]
    changed = np.insert(changed, rng.integers(1, len(changed) + 1, size=10), others[:10], axis=0)
    assert of_the_first_row(changed) == of_the_first_row(rows)


def test_every_pair_of_the_edges_in_a_window_is_equally_likely():
    star = np.array([(source, 0, 0, source) for source in range(1, 9)])
    graph = graph_of({"train": star, "other": np.tile([9, 0, 0, 7], (1500, 1))})
    pairs = [sorted(batch.e_id.tolist()) for batch in loader(graph, "other", neighbors=[2], window=4, batch_size=1)]
    chances = np.zeros((8, 8))
    chances[tuple(np.transpose(list(itertools.combinations([2, 3, 4, 5], 2))))] = 1
    assert chi_square.fit(np.dot(pairs, [8, 1]), chances) > chi_square.PLAUSIBLE


def test_times_at_the_ends_of_int64():
    times = [-(2**63), -(2**63) + 1, 2**63 - 2]
    graph = raykg.KGDataset(2, 1, {"train": [(0, 0, 1)] * 3}, time={"train": times})
    sampler = raykg.NeighborSampler(graph, neighbors=[-1], window=5)
    assert sampler([1, 1], [-(2**63) + 2, 2**63 - 1]).edge_time.tolist() == times


@pytest.fixture(scope="module")
def graph():
    return graph_of({"train": events(np.random.default_rng(0), 200)})


def test_times_are_padded_with_zeros(graph):
    options = {"neighbors": [2, 1], "batch_size": 7}
    with pytest.raises(ValueError, match=r"Every batch fits pad_to=\(71, 56\)"):
        list(loader(graph, pad_to=(10, 56), **options))
    for padded, batch in zip(one_epoch(loader(graph, pad_to=(71, 56), **options)), one_epoch(loader(graph, **options))):
        for name, length in ("n_time", 71), ("edge_time", 56):
            assert padded[name].tolist() == batch[name].tolist() + [0] * (length - len(batch[name]))


def test_by_time_gives_shared_negatives_the_batchs_time(graph):
    rows = np.column_stack([graph.triples["train"], graph.extra["train"]["time"]]).tolist()
    negatives = [Uniform(2), Uniform(3, shared=True), InBatch(), Uniform(2, group=4)]
    for batch in one_epoch(loader(graph, neighbors=[2, -1], negatives=negatives, by_time=True)):
        assert set(batch["n_time"]) == {batch["time"][0]}
        for name in "negative", "shared_negative", "group_negative":
            np.testing.assert_array_equal(batch["n_id"][batch[f"{name}_index"]], batch[name])
        check_past(batch, rows, [2, -1])


@pytest.mark.usefixtures("cluster")
def test_actors_give_the_same_subgraphs(graph):
    options = {"neighbors": [3, -1], "window": 4, "negatives": 2}
    with loader(graph, num_actors=1, **options) as served:
        assert_same_steps(one_epoch(served), one_epoch(loader(graph, **options)))


def test_the_sampler_takes_one_time_or_one_for_each(graph):
    rows = np.column_stack([graph.triples["train"], graph.extra["train"]["time"]]).tolist()
    sampler, entities = raykg.NeighborSampler(graph, neighbors=[3, 2]), torch.tensor([[0, 4, 0], [1, 0, 9]])
    for time in 3, torch.tensor([[5], [-9]]), [[1, 2, 3], [4, 1, 99]]:
        subgraph = sampler(entities, time)
        assert subgraph.n_id[subgraph.seed_index].equal(entities)
        assert (subgraph.n_time[subgraph.seed_index] == torch.as_tensor(time)).all()
        check_past({name: tensor.numpy() for name, tensor in subgraph.items()}, rows, [3, 2])
        assert sampler(entities, time).e_id.equal(subgraph.e_id)
    assert not raykg.NeighborSampler(graph, neighbors=[3, 2], seed=1)(entities, time).e_id.equal(subgraph.e_id)
    assert sampler([], 3).edge_index.shape == (2, 0)
    for time, message in (None, "pass time="), ([1, 2, 3], "shape"), (0.5, "cannot hold"), ("2014-03-02", "is a date"):
        with pytest.raises(ValueError, match=message):
            sampler(entities, time)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neighbors": [2], "negatives": Uniform(2, shared=True)}, "by_time=True"),
        ({"neighbors": [2], "negatives": InBatch()}, "by_time=True"),
        ({"neighbors": [2], "negatives": Uniform(2, group=4)}, "by_time=True"),
        ({"neighbors": [50, 50], "buffer_bytes": 20_000}, "by_time=True with shared negatives"),
        ({"neighbors": [2], "window": 0}, "above 0"),
        ({"window": 3}, "needs neighbors"),
        ({"return_hidden_edges": True}, "future"),
    ],
)
def test_mistakes_are_named(graph, options, message):
    with pytest.raises(ValueError, match=message):
        loader(graph, **options)


@pytest.mark.parametrize("change", [{"window": 3}, {"neighbor_order": "latest"}])
def test_a_saved_position_knows_the_options(graph, change):
    with pytest.raises(ValueError, match=f"{next(iter(change))} was"):
        loader(graph, neighbors=[2], **change).load_state_dict(loader(graph, neighbors=[2]).state_dict())
