"""What plain loaders do beyond the guarantees of all loaders: new negatives, old states, and torch.distributed."""

import gc
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import torch.distributed as dist

import raykg
from forking import in_forked_child
from helpers import (
    assert_same_steps,
    copied,
    eventually,
    in_process,
    one_epoch,
    process_of,
    rigid_sampler,
    shared_files,
)
from raykg.ids.hashing import digest
from raykg.negatives import Custom, FromTable, InBatch, SameRelation, SameType, Uniform, Weighted
from whole_graphs import joined, loader, skewed_graph

GRAPH = skewed_graph(3000)
TABLE = (np.arange(60)[:, None] + np.arange(30)) % 60
EVERYTHING = {
    "batch_size": 70,
    "negatives": [
        3,
        Weighted(2),
        SameType(2),
        SameRelation(2),
        FromTable(2, TABLE),
        Uniform(4, shared=True),
        InBatch(),
    ],
    "corrupt": "bernoulli",
    "filter": "all",
    "match": ["time"],
    "inverse": True,
    "subsampling_weights": True,
    "return_triple_idx": True,
    "neighbors": [3, 2],
    "neighbor_exclude": "triple",
    "seed": 4,
}
SAVED = json.loads(Path(__file__).with_name("plain-states-v1.json").read_text())


@pytest.fixture(scope="module")
def pool(cluster):
    with raykg.PartitionPool(GRAPH, 2) as pool:
        yield pool


@pytest.fixture(scope="module")
def expected():
    return one_epoch(loader(GRAPH, **EVERYTHING))


@pytest.fixture(scope="module")
def store(cluster, tmp_path_factory):
    return raykg.prepare(GRAPH, tmp_path_factory.mktemp("plain") / "store", 3)


def queries(graph=GRAPH, **options):
    return raykg.QueryLoader(graph, batch_size=50, known="all", match=["time"], inverse=True, **options)


@pytest.mark.parametrize("kind", ["triples", "queries"])
def test_saved_states_resume_to_the_same_bytes(kind):
    served = loader(GRAPH, **EVERYTHING) if kind == "triples" else queries(num_actors=0)
    served.load_state_dict(SAVED[kind]["state"])
    batches = one_epoch(served)
    assert {name: digest(*(batch[name] for batch in batches)) for name in batches[0]} == SAVED[kind]["digests"]


@pytest.fixture
def drives_a_cluster(monkeypatch):
    monkeypatch.setattr("raykg.plain.loaders.FEWEST_TO_SHARE", 0)
    monkeypatch.setattr("raykg.plain.loaders.uses_a_cluster", lambda: True)


@pytest.mark.usefixtures("drives_a_cluster")
def test_a_store_gives_the_same_bytes_and_states_and_stays_out_of_the_driver(store, pool, expected, monkeypatch):
    assert_same_steps(one_epoch(loader(store, **EVERYTHING)), expected)
    monkeypatch.setattr("raykg.store.store._scatter", None)  # which reading any whole split needs
    served, asked = raykg.TripleLoader(store, pool=pool, **EVERYTHING), queries(store, pool=pool)
    assert served.state_dict() == loader(GRAPH, **EVERYTHING).state_dict()
    assert_same_steps(one_epoch(served), expected)
    assert asked.state_dict() == queries(num_actors=0).state_dict()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has anonymous files")
@pytest.mark.usefixtures("drives_a_cluster")
def test_a_drivers_actors_build_one_copy_and_keep_it_for_new_negatives(store, pool):
    def held_by_ray():
        return set().union(*(shared_files(each.pid) for each in psutil.Process().children(recursive=True)))

    gc.collect()
    assert eventually(lambda: not held_by_ray())
    own = shared_files()
    with raykg.TripleLoader(store, batch_size=100, negatives=1, filter="valid", pool=pool) as served:
        assert eventually(lambda: not held_by_ray())  # the task that hashed the triples has let go of them
        one_epoch(served)
        first, second = (shared_files(process_of(actor).pid) for actor in pool.actors)
        assert first == second
        assert len(first) == 3  # the triples, their extra column and the index
        served.set_negatives(2)
        assert joined(one_epoch(served))["negative"].shape == (3000, 2)
        assert held_by_ray() == first
        assert shared_files() <= own
    assert eventually(lambda: not held_by_ray())


@pytest.mark.parametrize("options", [{}, {"fields": ["e_id"]}, {"fields": ["e_id"], "pad_to": (61, 0)}])
def test_subgraphs_without_edges_come_through_actors(pool, options):
    graph = raykg.KGDataset(60, 4, {**GRAPH.triples, "none": np.zeros((0, 3), int)})
    settings = {"batch_size": 700, "neighbors": [-1], "neighbor_split": "none", **options}
    batches = one_epoch(raykg.TripleLoader(graph, pool=pool, **settings))
    assert [len(batch["e_id"]) for batch in batches] == [0] * 5
    assert_same_steps(batches, one_epoch(loader(graph, **settings)))


def test_a_graphs_pool_also_serves_sharded_and_padded_loaders(pool):
    triples = raykg.PartitionedTripleSet.create_from_dataset(GRAPH, "train", raykg.Sharding.create(60, 4, seed=0))
    for sampler in rigid_sampler(triples), raykg.PaddedBatchSampler(raykg.AnswerLists(triples), 8, 2, 0):
        assert_same_steps(one_epoch(raykg.Loader(sampler, pool=pool)), one_epoch(in_process(sampler)))
    with pytest.raises(ValueError, match="other data"):
        raykg.TripleLoader(skewed_graph(n_entity=61), batch_size=8, pool=pool)


def test_a_handle_is_small_and_can_set_its_own_negatives(pool):
    served = raykg.TripleLoader(GRAPH, batch_size=500, negatives=FromTable(2, TABLE), filter="train", pool=pool)
    assert len(pickle.dumps(served)) < 10_000 < GRAPH.triples["train"].nbytes

    @ray.remote(num_cpus=0)
    def second_epoch(handle):
        view = handle.for_rank(1, 2)
        list(view)
        view.set_negatives([SameRelation(3), Custom(1, lambda batch, rng: batch["head"][:, None])])
        return [copied(batch) for batch in view]

    alone = loader(GRAPH, batch_size=500, filter="train", rank=1, world_size=2)
    alone.set_negatives([SameRelation(3), Custom(1, lambda batch, rng: batch["head"][:, None])])
    alone.set_epoch(1)
    assert_same_steps(ray.get(second_epoch.remote(served)), one_epoch(alone))


@pytest.mark.usefixtures("drives_a_cluster")
def test_a_forked_child_makes_a_stores_batches_with_the_latest_negatives(store, pool, expected):
    served = raykg.TripleLoader(store, pool=pool, **{**EVERYTHING, "negatives": 1})
    served.set_negatives(EVERYTHING["negatives"])
    view = served.for_rank(1, 2)
    assert_same_steps(in_forked_child(lambda: one_epoch(view)), expected[1::2])
    assert_same_steps(one_epoch(served), expected)


def test_new_negatives_are_never_served_stale(pool):
    served = raykg.TripleLoader(GRAPH, batch_size=500, pool=pool)
    for entity in range(3):
        served.set_negatives(FromTable(2, np.full((60, 1), entity)))
        assert (joined(one_epoch(served))["negative"] == entity).all()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"batch_size": 71}, "batch_size"),
        ({"negatives": 3}, "negatives"),
        ({"filter": "train"}, "filter"),
        ({"neighbors": [3]}, "neighbors"),
    ],
)
def test_a_state_from_other_settings_is_refused(change, named):
    with pytest.raises(ValueError, match=f"{named} was"):
        loader(GRAPH, **{**EVERYTHING, **change}).load_state_dict(SAVED["triples"]["state"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_workers": 2}, TypeError, "num_actors is what"),
        ({"layout": "global"}, TypeError, "no argument 'layout'"),
        ({"dtype": np.int32}, ValueError, "torch.int32"),
        ({"world_size": 2}, ValueError, "pass rank"),
        ({"rank": 1}, ValueError, "pass world_size"),
        ({"rank": 2, "world_size": 2}, ValueError, "at most 1"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        loader(GRAPH, **options)


@pytest.mark.slow
def test_ddp_stops_on_two_ranks_and_resumes_on_three(tmp_path):
    def train(world_size, n_rounds):
        program = [sys.executable, str(Path(__file__).with_name("ddp_rank.py")), str(tmp_path), str(n_rounds)]
        ranks = [subprocess.Popen([*program, str(rank), str(world_size)]) for rank in range(world_size)]
        assert [rank.wait(120) for rank in ranks] == [0] * world_size
        results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(world_size)]
        assert all(result["weights"] == results[0]["weights"] for result in results)
        return results

    before, after = train(2, n_rounds=2), train(3, n_rounds=100)
    assert [result["batches"] for result in before + after] == [[0, 2], [1, 3], [4, 7], [5, 8], [6, 9]]
    assert sorted(row for result in before + after for row in result["rows"]) == list(range(600))
    assert after[0]["weights"] != before[0]["weights"]


def test_ranks_that_come_from_a_real_group(cluster, tmp_path):
    @ray.remote(num_cpus=0, max_calls=1)
    def member(rank, graph):
        dist.init_process_group("gloo", (tmp_path / "group").as_uri(), rank=rank, world_size=2)
        own = raykg.TripleLoader(graph, batch_size=750, num_actors=0)
        assert len(own) == 2
        view = own.for_rank(2, 3)
        with pytest.raises(ValueError, match="one rank already"):
            view.for_rank(0, 2)
        with pytest.raises(ValueError, match=r"has 2 ranks.*pass rank"):
            raykg.TripleLoader(graph, batch_size=750, num_actors=0, world_size=4)
        copies = [own, view]
        dist.broadcast_object_list(copies, 0)
        return [[batch.position[1] for batch in each] for each in copies]

    assert ray.get([member.remote(rank, GRAPH) for rank in range(2)]) == [[[0, 2], [2, 1]], [[1, 3], [2, 1]]]
