"""Ids, types, shards and rows that last as a graph grows."""

import datetime

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raykg
from helpers import one_epoch, random_triples, rigid_sampler
from raykg import KGDataset, Sharding


def read(text, **options):
    """Each word is a triple of one-letter labels, and perhaps a time."""
    rows = np.array([list(word) for word in text.split()])
    return KGDataset.read(rows, extra={"time": 3} if rows.shape[1] > 3 else None, **options)


def words(dataset):
    entities, relations = dataset.entity_dict, dataset.relation_dict
    return " ".join(entities[h] + relations[r] + entities[t] for h, r, t in dataset.triples["train"])


def test_old_labels_keep_their_ids_even_if_unused_and_new_ones_follow_in_order(tmp_path):
    old = read("mrn osp")
    old.save(tmp_path)
    for vocabulary in (old, tmp_path, str(tmp_path)):
        new = read("zqm nra", vocabulary=vocabulary)
        assert (new.entity_dict, new.relation_dict) == (list("mnopaz"), list("rsq"))
        assert (words(new), new.skipped_unknown) == ("zqm nra", {})


def test_a_columns_values_keep_their_ids_and_stay_text():
    new = read("arb1 arbx arb0", vocabulary=read("arbx arby"))
    assert new.extra_dict["time"] == list("xy01")
    assert new.extra["train"]["time"].tolist() == [3, 0, 2]
    assert read("arb1", vocabulary=new).extra["train"]["time"].tolist() == [3]


def test_a_time_of_day_is_not_cut_to_match_a_vocabulary_of_dates():
    def dated(value, **options):
        table = pa.table({"head": ["a"], "relation": ["r"], "tail": ["b"], "time": [value]})
        return KGDataset.read(table, extra=["time"], **options)

    old = dated(datetime.date(2014, 1, 1))
    with pytest.raises(ValueError, match="'time' must hold date32"):
        dated(datetime.datetime(2014, 1, 1, 12), vocabulary=old)


@pytest.mark.parametrize(("row", "label"), [("zrbx", "'z'"), ("azbx", "'z'"), ("arbz", "'z'")])
def test_unknown_labels_are_refused_or_skipped_on_request(row, label):
    old = read("arbx brcy")
    with pytest.raises(ValueError, match=f"the vocabulary lacks 1 .* such as {label}"):
        read(f"cray {row}", vocabulary=old, unknown="error")
    new = read(f"{row} cray {row}", vocabulary=old, unknown="skip")
    assert (words(new), new.skipped_unknown, new.extra["train"]["time"].tolist()) == ("cra", {"train": 2}, [1])
    assert (new.entity_dict, new.relation_dict, new.extra_dict) == (old.entity_dict, old.relation_dict, old.extra_dict)
    with pytest.raises(ValueError, match="leaves no training triples"):
        read(row, vocabulary=old, unknown="skip")


def test_an_input_of_ids_is_taken_to_have_the_vocabularys():
    assert words(KGDataset.read(np.array([[2, 0, 0]]), vocabulary=read("arb brc crd"))) == "cra"
    assert KGDataset.read(np.array([[6, 0, 0]]), vocabulary=KGDataset(3, 5, {"train": [[0, 0, 0]]})).n_entity == 7
    with pytest.raises(ValueError, match=r"lacks 1 of the input's entity ids.*give labels"):
        KGDataset.read(np.array([[2, 0, 0]]), vocabulary=read("arb"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"unknown": "skip"}, ValueError, "pass vocabulary= too"),
        ({"unknown": "drop"}, ValueError, "unknown must be one of"),
        ({"vocabulary": ["a", "b"]}, TypeError, "vocabulary must be a KGDataset"),
        ({"vocabulary": "no such folder"}, FileNotFoundError, "is no saved dataset.*raykg.open_store"),
        ({"vocabulary": KGDataset(2, 1, {"train": [[0, 0, 1]]})}, ValueError, "the vocabulary has only ids"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        read("arb", **options)


def test_types_survive_growth_and_are_ranges_while_they_can_be():
    old = read("arb", entity_types={"a": "drug", "b": "gene"})
    assert read("bra", vocabulary=old).type_offsets == {"drug": 0, "gene": 1}
    longer = read("crd", vocabulary=old, entity_types={"c": "gene", "d": "virus"})
    assert longer.type_offsets == {"drug": 0, "gene": 1, "virus": 3}
    mixed = read("arc", vocabulary=old, entity_types={"c": "drug"})
    assert (mixed.type_offsets, mixed.type_dict) == (None, ["drug", "gene"])
    np.testing.assert_array_equal(mixed.entity_types, np.array([0, 1, 0], np.int32), strict=True)
    with pytest.raises(ValueError, match="no type for 1 of the entities, such as 'c'"):
        read("arc", vocabulary=old)
    with pytest.raises(ValueError, match="'a' has the type 'drug' in the vocabulary, but 'gene' in the input"):
        read("arb", vocabulary=old, entity_types={"a": "gene"})


@given(st.integers(1, 40), st.integers(1, 7), st.lists(st.integers(0, 30), min_size=1, max_size=3))
def test_extending_keeps_every_place_and_fills_the_smallest_shards_first(n_entity, n_shard, additions):
    old = Sharding.create(n_entity, n_shard, seed=1)
    for n_new in additions:
        new, counts = old.extend(old.n_entity + n_new), old.shard_counts.copy()
        places = list(zip(old.entity_to_shard, old.entity_to_idx))
        for _ in range(n_new):
            places.append((counts.argmin(), counts.min()))
            counts[counts.argmin()] += 1
        assert list(zip(new.entity_to_shard, new.entity_to_idx)) == places
        assert new.max_entity_per_shard == -(-new.n_entity // n_shard)
        old = new


def test_extending_takes_the_grown_types_and_never_shrinks():
    old = Sharding.create(10, 2, 0, [0, 4])
    assert old.extend(13).entity_type_counts is None
    assert old.extend(13, {"a": 0, "b": 4, "c": 11}).entity_type_counts.sum(0).tolist() == [4, 7, 2]
    with pytest.raises(ValueError, match="n_entity must be at least 10"):
        old.extend(9)


def train(dataset, sharding, table, n_epoch):
    """Pulls the ends of each triple together, in a table [shard, local id, feature]. Returns each epoch's loss."""
    triples = raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding)
    steps = one_epoch(raykg.Loader(rigid_sampler(triples), num_actors=0))
    shards, losses = torch.arange(sharding.n_shard).view(1, -1, 1, 1), []
    optimiser = torch.optim.SGD([table], lr=0.02)
    for _ in range(n_epoch):
        losses.append(0.0)
        for step in steps:
            heads, tails = (table[shards, torch.tensor(step[end]).long()] for end in ("head", "tail"))
            loss = (heads - tails.transpose(1, 2))[torch.tensor(step["triple_mask"])].square().sum()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses[-1] += loss.item()
    return losses


def test_training_goes_on_from_the_old_table_when_the_graph_grows():
    def labelled(n_triple, prefix, seed):
        return np.array(
            [[f"{prefix}{h}", f"r{r}", f"{prefix}{t}"] for h, r, t in random_triples(n_triple, 30, 3, seed)]
        )

    first = labelled(200, "m", 0)
    old = KGDataset.read(first)
    sharding = Sharding.create(old.n_entity, 4, seed=0)
    table = torch.randn(4, sharding.max_entity_per_shard, 8, generator=torch.Generator().manual_seed(0))
    untrained, *_ = train(old, sharding, table.requires_grad_(), 5)
    learnt = dict(zip(old.entity_dict, sharding.unshard_table(table.detach())))

    # The new labels sort before the old ones, so without the vocabulary every id would change.
    new = KGDataset.read(np.concatenate([labelled(200, "a", 1), first]), vocabulary=old)
    grown = sharding.extend(new.n_entity)
    ids = new.entity_dict.ids(old.entity_dict)
    assert (new.n_entity, ids.tolist()) == (60, list(range(30)))
    np.testing.assert_array_equal(grown.entity_to_shard[ids], sharding.entity_to_shard)
    np.testing.assert_array_equal(grown.entity_to_idx[ids], sharding.entity_to_idx)

    larger = torch.randn(4, grown.max_entity_per_shard, 8, generator=torch.Generator().manual_seed(1))
    larger[:, : table.shape[1]] = table.detach()
    rows = dict(zip(new.entity_dict, grown.unshard_table(larger)))
    assert all(torch.equal(rows[label], row) for label, row in learnt.items())
    losses = train(new, grown, larger.requires_grad_(), 5)
    assert losses[-1] < losses[0] / 5
    old_facts = KGDataset.read(first, vocabulary=new)
    assert train(old_facts, grown, larger, 1)[0] < untrained / 20


def test_extend_adds_rows_after_the_old_ones_and_keeps_the_ids():
    old = KGDataset.read({"train": [("b", "r", "c", "x")], "test": [("c", "r", "b", "y")]}, extra={"kind": 3})
    rows = [("a", "q", "b", "w"), ("b", "r", "c", "x")]
    new = old.extend({"train": rows, "valid": rows[:1]}, extra={"kind": 3})
    assert (new.entity_dict, new.relation_dict, new.extra_dict["kind"]) == (
        ["b", "c", "a"],
        ["r", "q"],
        ["x", "y", "w"],
    )
    assert {split: triples.tolist() for split, triples in new.triples.items()} == {
        "train": [[0, 0, 1], [2, 1, 0], [0, 0, 1]],
        "test": [[1, 0, 0]],
        "valid": [[2, 1, 0]],
    }
    assert new.extra["train"]["kind"].tolist() == [0, 2, 0]
    assert old.extend(rows, extra={"kind": 3}, drop_duplicates=True).splits == {"train": 2, "test": 1}
    with pytest.raises(ValueError, match=r"the extra columns \['kind'\], but its new rows have \[\]"):
        old.extend([("a", "q", "b")])


@pytest.mark.parametrize("row", [("c", "r", "d"), ("d", "r", "c")], ids=["copy", "mirror"])
def test_extend_refuses_to_put_a_held_out_triple_in_train_unasked(row):
    old = KGDataset.read({"train": [("a", "r", "b")], "test": [("c", "r", "d"), ("b", "r", "a")]})
    harmless = [("a", "r", "b"), ("c", "q", "a")]  # train has had the first all along
    assert old.extend(harmless).splits == {"train": 3, "test": 2}
    with pytest.raises(ValueError, match="would give test away, since it has 1 of them"):
        old.extend([*harmless, row, row])
    with pytest.raises(ValueError, match="would give test away"):
        old.extend(harmless[:1]).extend([row], drop_duplicates=True)
    assert old.extend({"train": [row]}).splits == {"train": 2, "test": 2}
    kept = old.extend([("c", "q", "a"), row], split=(1, 0, 0)).splits
    assert (kept["train"], kept["test"]) == (2, 3)


def test_extend_keeps_candidates_with_their_triples():
    def graph(**candidates):
        return KGDataset(4, 1, {"train": [[0, 0, 1]], "test": [[1, 0, 2], [2, 0, 3]]}, **candidates)

    shared, own = graph(neg_tails={"test": [[0, 3]]}), graph(neg_tails={"test": [[1], [2]]})
    assert shared.extend(graph()).neg_tails["test"].tolist() == [[0, 3]]
    assert own.extend([[3, 0, 0]]).neg_tails["test"].tolist() == [[1], [2]]
    assert shared.extend(own).neg_tails["test"].tolist() == [[0, 3], [0, 3], [1, -1], [2, -1]]
    with pytest.raises(ValueError, match="only the old or only the new triples of test have neg_tails"):
        own.extend(graph())
