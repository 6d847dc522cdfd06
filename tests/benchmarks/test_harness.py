"""What the figures rest on: the graphs, the counting, and peers that do the same work."""

import numpy as np
import pytest

from benchmarks.filter import with_hubs
from benchmarks.harness import timing
from benchmarks.harness.graphs import N_SHARD, Size, partition, skewed_graph, write_labelled
from benchmarks.harness.scale import Scale
from benchmarks.harness.tables import Table, at_least, at_most, figure
from benchmarks.harness.workloads import WORKLOADS
from benchmarks.peers.numpy_plain import NumpyBatches, PlainWorkload
from benchmarks.peers.numpy_sampler import NumpySampler
from helpers import in_process
from raykg import KGDataset

SIZE = Size(n_entity=20_000, n_relation=20, n_triple=100_000)


@pytest.fixture(scope="module")
def graph():
    return skewed_graph(SIZE)


def test_the_graph_has_hubs_and_the_sharding_spreads_them(graph):
    assert np.bincount(graph.triples["train"][:, 2]).max() > SIZE.n_triple / 20
    counts = partition(graph).triple_counts
    assert counts.max() < 2 * counts.min()


def test_the_labelled_file_holds_the_graph(graph, tmp_path):
    read = KGDataset.read(write_labelled(graph, tmp_path))
    entity_ids = np.array([int(label[1:]) for label in read.entity_dict])
    np.testing.assert_array_equal(entity_ids[read.triples["train"][:, ::2]], graph.triples["train"][:, ::2])


def test_each_shard_gets_a_hub_of_distinct_tails(graph):
    hubbed = with_hubs(graph, SIZE, degree=10_000)
    queries, degrees = np.unique(np.unique(hubbed.triples["train"], axis=0)[:, :2], axis=0, return_counts=True)
    shards = partition(hubbed).sharding.entity_to_shard[queries[degrees >= 10_000, 0]]
    assert sorted(shards) == list(range(N_SHARD))


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_numpy_peer_makes_the_same_fields(graph, name):
    def layout(batch):
        return {field: (tensor.shape, tensor.dtype, tensor.is_contiguous()) for field, tensor in batch.items()}

    triples = partition(graph)
    theirs = NumpySampler(triples, WORKLOADS[name]).step(0, np.random.default_rng(0))
    assert layout(theirs) == layout(next(iter(in_process(WORKLOADS[name].sampler(triples)))))


def test_the_numpy_peers_typed_negatives_have_their_tails_type(graph):
    triples = partition(graph)
    batch = NumpySampler(triples, WORKLOADS["typed"]).step(0, np.random.default_rng(0))

    def types(shard, local_ids):
        ids = triples.sharding.shard_and_idx_to_entity[shard, local_ids.numpy()]
        return np.searchsorted(list(graph.type_offsets.values()), ids, side="right")

    # The peer's first block is the only one that is sure to start where the real one does.
    tails = types(0, batch["tail"][:, 0, 0])
    for shard in range(N_SHARD):
        assert (types(shard, batch["negative"][:, shard, 0, : tails.shape[1]]) == tails[..., None]).all()


@pytest.mark.parametrize("searches_each", [False, True])
def test_the_plain_peers_filters_are_exact(searches_each):
    triples = np.random.default_rng(0).integers([30, 2, 30], size=(900, 3))
    peer = NumpyBatches(KGDataset(30, 2, {"train": triples}), PlainWorkload(800, 8, "int32", True), searches_each)
    batch, known = peer.step(0, np.random.default_rng(0)), set(map(tuple, triples.tolist()))
    rows = zip(*(batch[name].tolist() for name in ("head", "relation", "negative")))
    assert batch["negative_mask"].tolist() == [[(h, r, t) not in known for t in tails] for h, r, tails in rows]


def test_padding_is_left_out_of_a_rate(graph, monkeypatch):
    loader = in_process(WORKLOADS["rigid"].sampler(partition(graph)))
    assert len(loader) * WORKLOADS["rigid"].rows_per_step(N_SHARD) > SIZE.n_triple

    def an_epoch_a_second(steps, _scale):
        return len([next(steps) for _ in range(len(loader))])

    monkeypatch.setattr(timing, "step_rate", an_epoch_a_second)
    assert timing.triple_rate(loader, Scale(1)) == pytest.approx(SIZE.n_triple)


def test_a_reading_is_the_median_after_a_warm_up():
    assert timing.typical(iter([100, 1, 9, 2]).__next__, Scale(1)) == 2


def test_a_verdict_is_of_the_unrounded_value():
    assert (at_least(7, 7), at_least(7, 6.999)) == ("≥ 7, met", "≥ 7, missed")
    assert (at_most(1.5, 1.5), at_most(1.5, 1.501)) == ("≤ 1.5, met", "≤ 1.5, missed")


def test_tables_are_aligned_markdown():
    table = Table("Rates", [{"Name": "a", "Rate": figure(12345.6)}, {"Rate": figure(0.012345)}])
    assert str(table).splitlines() == [
        "Rates:",
        "",
        "| Name | Rate   |",
        "| ---- | ------ |",
        "| a    | 12,346 |",
        "|      | 0.0123 |",
    ]
