"""`prepare` keeps ids as `KGDataset.read` does, and a store's shards and rows too."""

import numpy as np
import pytest

import raykg
from helpers import random_triples
from stores import assert_reads_alike, grown_dataset, write_rows

pytestmark = pytest.mark.usefixtures("cluster")

OPTIONS = {"extra": {"day": 3}, "entity_types": {f"e{i}": "ab"[i % 2] for i in range(200)}}


def write_graph(path, n_entity, seed):
    rows = random_triples(150, n_entity, n_entity // 20, seed)
    return write_rows(path, [(f"e{h}", f"r{r}", f"e{t}", f"day {h // 3}" * bool(t % 5)) for h, r, t in rows])


@pytest.fixture(scope="module")
def old(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("raykg.store.prepare.TASK_BYTES", 12_000)
        return raykg.prepare(write_graph(folder / "g.tsv", 100, 0), folder / "store", 3, **OPTIONS)


@pytest.fixture
def larger(tmp_path):
    return write_graph(tmp_path / "g.tsv", 200, 1)


@pytest.mark.usefixtures("small_tasks")
def test_a_grown_store_keeps_ids_shards_and_rows(old, larger, tmp_path):
    new = raykg.prepare(larger, tmp_path / "store", 3, seed=9, vocabulary=old, **OPTIONS)
    assert_reads_alike(new, raykg.KGDataset.read(larger, vocabulary=old, **OPTIONS))
    assert new.entity_dict[: old.n_entity] == list(old.entity_dict) != list(new.entity_dict)
    assert (old.type_offsets is None, new.type_offsets) == (False, None)
    for table in ("entity_to_shard", "entity_to_idx"):
        np.testing.assert_array_equal(getattr(new.sharding, table)[: old.n_entity], getattr(old.sharding, table))
    assert new.sharding.fingerprint == old.sharding.extend(new.n_entity).fingerprint


def test_unknown_labels_are_refused_or_skipped_on_request(old, larger, tmp_path):
    options = {"vocabulary": old, "extra": {"day": 3}}
    with pytest.raises(ValueError, match="the vocabulary lacks"):
        raykg.prepare(larger, tmp_path / "store", 3, unknown="error", **options)
    dataset = raykg.KGDataset.read(larger, unknown="skip", **options)
    with pytest.warns(UserWarning, match=f"skipped {dataset.skipped_unknown['train']} triples of train"):
        store = raykg.prepare(larger, tmp_path / "store", 3, unknown="skip", **options)
    assert_reads_alike(store, dataset)
    assert (store.type_offsets, store.sharding.fingerprint) == (old.type_offsets, old.sharding.fingerprint)
    np.testing.assert_array_equal(store.sharding.entity_type_counts, old.sharding.entity_type_counts)


def test_candidates_and_dates_are_renumbered_too(tmp_path):
    dataset = grown_dataset()
    dataset.save(tmp_path / "saved")
    days = {"extra": {"train": {"day": [0]}}, "extra_dict": {"day": dataset.extra_dict["day"][::-2]}}
    types = {"entity_types": dataset.entity_types[[9, 4]], "type_dict": dataset.type_dict}
    old = raykg.KGDataset(2, 1, {"train": [[0, 0, 1]]}, None, dataset.entity_dict[[9, 4]], ["z"], **days, **types)
    store = raykg.prepare(dataset, tmp_path / "store", 1, vocabulary=old)
    assert_reads_alike(store, raykg.KGDataset.read(tmp_path / "saved", vocabulary=old))
    for split in ("valid", "test"):
        assert store.entity_dict[store.read_candidates(split, "tail")] == dataset.entity_dict[dataset.neg_tails[split]]
    days = [graph.extra_dict["day"][graph.read_column("test", "day")] for graph in (store, dataset)]
    assert days[0] == days[1]


def test_another_number_of_shards_keeps_only_the_ids(old, tmp_path):
    store = raykg.prepare(np.array([[5, 0, 1]]), tmp_path, 2, seed=1, vocabulary=old)
    assert (store.entity_dict, store.read_triples("train").tolist()) == (old.entity_dict, [[5, 0, 1]])
    assert store.sharding.fingerprint == raykg.Sharding.create(old.n_entity, 2, 1).fingerprint
