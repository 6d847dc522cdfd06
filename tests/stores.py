"""A graph with everything that a store can hold, and comparisons of a store with the same data in memory."""

import datetime

import numpy as np

import raykg
from helpers import random_triples

N_SHARD, SEED = 3, 4
MODES = ["ht_shardpair", "h_shard", "t_shard"]

# What store/version-2 and graph/saved-1 hold.
FIXTURE_WITH_COLUMNS = raykg.KGDataset(
    n_entity=9,
    n_relation_type=2,
    triples={"train": [[i * i % 9, i % 2, i * 5 % 7] for i in range(24)]},
    entity_dict=[f"entité {i}" for i in range(9)],
    relation_dict=["near", "far"],
    neg_tails={"train": [[0, 8]]},
    entity_types=[i % 2 for i in range(9)],
    type_dict=["town", "river"],
    extra={
        "train": {
            "day": [datetime.date(2014, 1, i % 5) if i % 5 else None for i in range(24)],
            "weight": np.arange(24, dtype=np.float32) / 4,
        }
    },
)


# What store/version-3 and graph/saved-2 hold.
FIXTURE_WITH_FEATURES = raykg.KGDataset(
    n_entity=9,
    n_relation_type=2,
    triples={"train": [[i * i % 9, i % 2, i * 5 % 7] for i in range(24)]},
    entity_dict=[f"entité {i}" for i in range(9)],
    relation_dict=["near", "far"],
    time={"train": [datetime.date(2014, 1, 1 + i % 5) for i in range(24)]},
    features={"x": np.arange(36, dtype=np.float16).reshape(9, 2, 2) / 4, "is/odd": np.arange(9) % 2 == 1},
    false_triples={"train": [[8, 1, 8], [2, 0, 3]]},
)


def rich_dataset():
    """Labels, types, duplicates, candidates for each triple and shared ones, and an empty split."""
    sizes = {"train": 600, "valid": 40, "test": 50, "empty": 0}
    triples = {name: random_triples(size, 61, 4, seed) for seed, (name, size) in enumerate(sizes.items())}
    triples["train"][-20:] = triples["train"][:20]
    rng = np.random.default_rng(9)
    heads, tails = ({"valid": rng.integers(61, size=(1, 7)), "test": rng.integers(61, size=(50, 5))} for _ in range(2))
    entities, relations = [f"é{i * 7 % 61}" for i in range(61)], list("wxyz")
    return raykg.KGDataset(61, 4, triples, None, entities, relations, {"b": 0, "a": 2, "c": 30}, heads, tails)


def grown_dataset():
    """Every kind of extra column, types that are no ranges, and triples that differ only in a column."""
    base, rng = rich_dataset(), np.random.default_rng(3)
    extra = {
        split: {
            "day": [None if day == 0 else datetime.date(2014, 1, 1 + day) for day in rng.integers(9, size=size)],
            "source/é": [f"page {page}" for page in rng.integers(2, size=size)],
            "weight": rng.choice(np.array([0.5, np.nan], np.float32), size),
            "count": np.full(size, 2**60 + 1),
            "is_true": base.triples[split][:, 0] % 2 == 0,
        }
        for split, size in base.splits.items()
        if size
    }
    for values in extra["train"].values():
        values[-5:] = values[15:20]  # so that 5 of the 20 repeated triples are duplicates still
    given = {name: getattr(base, name) for name in ("entity_dict", "relation_dict", "neg_heads", "neg_tails")}
    types = {"entity_types": np.arange(61) % 3, "type_dict": ["b", "a", "c"]}
    return raykg.KGDataset(61, 4, base.triples, **given, **types, extra=extra)


def in_memory(dataset, split="train", mode="ht_shardpair", inverse=False, n_shard=N_SHARD, seed=SEED):
    sharding = raykg.Sharding.create(dataset.n_entity, n_shard, seed, dataset.type_offsets)
    return raykg.PartitionedTripleSet.create_from_dataset(dataset, split, sharding, mode, inverse)


def assert_same_arrays(actual, expected, names):
    for name in names.split():
        found, wanted = getattr(actual, name), getattr(expected, name)
        assert (found is None) == (wanted is None), name
        if wanted is not None:
            np.testing.assert_array_equal(np.asarray(found), wanted, name, strict=True)


def assert_same_set(actual, expected):
    assert_same_arrays(
        actual, expected, "triples triple_counts triple_offsets triple_sort_idx types neg_heads neg_tails"
    )
    assert list(actual.extra) == list(expected.extra)
    for name, values in expected.extra.items():
        np.testing.assert_array_equal(np.asarray(actual.extra[name]), values, name, strict=True)
    assert (len(actual), actual.inverse_triples, actual.dummy) == (len(expected), expected.inverse_triples, "none")
    assert actual.by_shard.fingerprint() == expected.by_shard.fingerprint()


def assert_holds(store, dataset, n_shard=N_SHARD, seed=SEED):
    for name in ("n_entity", "n_relation_type", "entity_dict", "relation_dict"):
        assert getattr(store, name) == getattr(dataset, name), name
    assert list((store.type_offsets or {}).items()) == list((dataset.type_offsets or {}).items())
    assert store.splits == {name: len(triples) for name, triples in dataset.triples.items()}
    for split in dataset.triples:
        assert_same_set(store.triples(split), in_memory(dataset, split, n_shard=n_shard, seed=seed))


def assert_reads_alike(actual, expected):
    """Compares two graphs, each a dataset or a store, through all that they have in common."""
    for name in ("n_entity", "n_relation_type", "entity_dict", "relation_dict", "type_dict"):
        assert getattr(actual, name) == getattr(expected, name), name
    for name in ("type_offsets", "splits", "extra_dtypes", "extra_dict"):
        assert list((getattr(actual, name) or {}).items()) == list((getattr(expected, name) or {}).items()), name
    assert_same_arrays(actual, expected, "entity_types")
    assert (actual.has_time, actual.time_unit) == (expected.has_time, expected.time_unit)
    for name in ("features", "false_triples"):
        assert list(getattr(actual, name)) == list(getattr(expected, name)), name
        for found, wanted in zip(getattr(actual, name).values(), getattr(expected, name).values()):
            np.testing.assert_array_equal(found, wanted, name, strict=True)
            assert found.flags.c_contiguous
            assert not found.flags.writeable
    names = list(expected.extra_dtypes)
    for split in expected.splits:
        reads = [("read_triples",), ("read_candidates", "head"), ("read_candidates", "tail")]
        for method, *arguments in reads + [("read_column", name) for name in names]:
            found, wanted = (getattr(graph, method)(split, *arguments) for graph in (actual, expected))
            np.testing.assert_array_equal(found, wanted, method, strict=True)
            assert found is None or (found.flags.c_contiguous and not found.flags.writeable)
        whole = [(expected.read_triples(split), {name: expected.read_column(split, name) for name in names})]
        assert _sorted_rows(actual.iter_triples(split, names)) == _sorted_rows(expected.iter_triples(split, names))
        assert _sorted_rows(actual.iter_triples(split, names)) == _sorted_rows(whole)


def _sorted_rows(chunks):
    rows = (zip(triples.tolist(), *(each.tolist() for each in columns.values())) for triples, columns in chunks)
    return sorted(repr(row) for chunk in rows for row in chunk)


def in_input_order(triples):
    """[triple, 3] in global ids."""
    sharding = triples.sharding
    parts = map(triples.by_shard.partition, range(sharding.n_shard))
    rows = np.concatenate([part.global_triples(sharding.shard_and_idx_to_entity) for part in parts])
    return rows[np.argsort(triples.triple_sort_idx)]


def write_rows(path, rows, delimiter="\t"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(delimiter.join(row) + "\n" for row in rows), "utf-8")
    return path
