"""Shardings: how they are made, saved and applied to tables."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raykg import RangePartitionBook, Sharding

ARRAYS = [
    *("entity_to_shard", "entity_to_idx", "shard_and_idx_to_entity", "shard_counts"),
    *("entity_type_counts", "entity_type_offsets"),
]


def members(sharding):
    return {name: getattr(sharding, name) for name in ["n_shard", *ARRAYS]}


def assert_describes(sharding, table, n_entity, firsts=None):
    """Every attribute follows from the table of each shard's entities."""
    rows = [[e for e in row if e < n_entity] for row in table]
    assert sharding.shard_and_idx_to_entity.tolist() == table
    assert (sharding.n_entity, sharding.n_shard, sharding.max_entity_per_shard) == (n_entity, *np.shape(table))
    assert sharding.shard_counts.tolist() == [len(row) for row in rows]
    places = sorted((e, shard, index) for shard, row in enumerate(rows) for index, e in enumerate(row))
    assert list(zip(range(n_entity), sharding.entity_to_shard, sharding.entity_to_idx)) == places
    assert [getattr(sharding, name).dtype for name in ARRAYS[:4]] == [np.int32, np.int32, np.int32, np.int64]
    if firsts is None:
        assert sharding.entity_type_counts is sharding.entity_type_offsets is None
        return
    types = list(zip(firsts, [*firsts[1:], n_entity]))
    assert sharding.entity_type_counts.tolist() == [[sum(a <= e < b for e in row) for a, b in types] for row in rows]
    assert sharding.entity_type_offsets.tolist() == [[sum(e < a for e in row) for a in firsts] for row in rows]
    assert sharding.entity_type_counts.dtype == sharding.entity_type_offsets.dtype == np.int64


@given(st.integers(1, 300), st.integers(1, 9), st.integers(0, 2**64), st.data())
def test_create_follows_the_seed_formula(n_entity, n_shard, seed, data):
    firsts = data.draw(st.none() | st.lists(st.integers(0, n_entity), max_size=4).map(lambda ids: [0, *sorted(ids)]))
    size = -(-n_entity // n_shard)
    table = np.sort(np.random.default_rng(seed).permutation(n_shard * size).reshape(n_shard, size))
    assert_describes(Sharding.create(n_entity, n_shard, seed, firsts), table.tolist(), n_entity, firsts)


def test_a_range_book_pads_to_the_largest_shard():
    sharding = Sharding.from_partition_book(RangePartitionBook([2, 2, 5, 6, 6], 0))
    assert_describes(sharding, [[0, 1, 6], [7, 8, 9], [2, 3, 4], [5, 10, 11], [12, 13, 14]], 6)


def test_a_tensor_of_owners_keeps_each_shard_in_order():
    sharding = Sharding.from_partition_book(torch.tensor([2, 0, 2, 1, 2, 0]), [0, 3])
    assert_describes(sharding, [[1, 5, 6], [3, 7, 8], [0, 2, 4]], 6, [0, 3])


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_are_read_only(name):
    with pytest.raises(ValueError, match="read-only"):
        getattr(Sharding.create(9, 2, 0, [0, 4]), name)[0] = 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Sharding.create(0, 2, 0), ValueError, "n_entity must be at least 1, not 0"),
        (lambda: Sharding.create(2**31 + 1, 2, 0), ValueError, "n_entity must be at most"),
        (lambda: Sharding.create(9, 0, 0), ValueError, "n_shard must be at least 1, not 0"),
        (lambda: Sharding.create(9, 2.0, 0), TypeError, "n_shard must be an integer"),
        (lambda: Sharding.create(9, 2, None), TypeError, "seed must be an integer, not None"),
        (lambda: Sharding.create(9, 2, 0, [1, 4]), ValueError, r"ascending from 0, not \[1, 4\]"),
        (lambda: Sharding.create(9, 2, 0, [0, 5, 4]), ValueError, "ascending from 0"),
        (lambda: Sharding.create(9, 2, 0, []), ValueError, "ascending from 0"),
        (lambda: Sharding.create(9, 2, 0, [0, 10]), ValueError, "type_offsets holds 10"),
        (lambda: Sharding.from_partition_book(RangePartitionBook([0], 0)), ValueError, "entities in the book"),
        (lambda: Sharding.from_partition_book(torch.tensor([0, 10**6])), ValueError, "ranks in the book"),
        (lambda: Sharding.create(9, 2, 0).shard_table(np.zeros((10, 3))), ValueError, r"9 entities, not \[10, 3\]"),
        (lambda: Sharding.create(2, 2, 0).shard_table([0.5, 1]), TypeError, "table must be a NumPy array.*not list"),
        (lambda: Sharding.create(2, 2, 0).unshard_table([[0], [1]]), TypeError, "shards must be a NumPy array"),
        (lambda: Sharding.create(9, 2, 0).unshard_table(np.zeros((5, 2))), ValueError, r"shape \[2, 5, ...\]"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("tail", [(), (3,), (2, 2)])
@pytest.mark.parametrize("n_entity", [12, 10, 1])
def test_tables_go_to_shards_and_back(n_entity, tail, convert):
    sharding = Sharding.create(n_entity, 4, seed=1)
    values = 1 + np.random.default_rng(0).random((n_entity, *tail)).astype(np.float16)
    table = convert(values.copy())
    shards = sharding.shard_table(table)
    assert (type(shards), shards.dtype) == (type(table), table.dtype)
    padded = np.concatenate([values, np.zeros((3, *tail))])
    np.testing.assert_array_equal(shards, padded[sharding.shard_and_idx_to_entity])
    np.testing.assert_array_equal(table, values)
    back = sharding.unshard_table(shards)
    assert type(back) is type(table)
    np.testing.assert_array_equal(np.asarray(back), values, strict=True)


def test_gradients_flow_through_both_moves():
    sharding, table = Sharding.create(10, 4, seed=1), torch.nn.Parameter(torch.ones(10, 2))
    shards = sharding.shard_table(table)
    (shards.sum() + sharding.unshard_table(shards).sum()).backward()
    assert (table.grad == 2).all()


@pytest.mark.parametrize("firsts", [None, [0, 4, 4, 9]])
@pytest.mark.parametrize("name", ["sharding.npz", "no-suffix"])
def test_a_saved_sharding_replaces_the_file_and_loads_back(tmp_path, name, firsts):
    sharding = Sharding.create(23, 4, 7, firsts)
    Sharding.create(5, 1, 0).save(tmp_path / name)
    sharding.save(str(tmp_path / name))
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert_describes(Sharding.load(tmp_path / name), sharding.shard_and_idx_to_entity.tolist(), 23, firsts)
    with np.load(tmp_path / name, allow_pickle=False) as saved:
        assert sorted(saved) == sorted(["n_shard", *(ARRAYS if firsts else ARRAYS[:4])])


def test_a_version_1_file_still_loads():
    sharding = Sharding.load(Path(__file__).with_name("sharding-v1.npz"))
    assert_describes(sharding, [[1, 5, 7], [3, 6, 8], [0, 2, 4]], 7, [0, 3])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("firsts", [None, [0, 9]])
def test_besskges_files_load_with_their_wide_ids_and_pickled_none(tmp_path, firsts, save):
    sharding = Sharding.create(23, 4, 7, firsts)
    save(tmp_path / "s.npz", **{k: v if v is None else np.int64(v) for k, v in members(sharding).items()})
    assert_describes(Sharding.load(tmp_path / "s.npz"), sharding.shard_and_idx_to_entity.tolist(), 23, firsts)


class LeavesATrace:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    sharding, pickled = Sharding.create(23, 4, 7), LeavesATrace(tmp_path / "trace")
    np.savez(tmp_path / "scalar.npz", **{**members(sharding), "entity_type_counts": pickled})
    np.savez(tmp_path / "array.npz", **{**members(sharding), "entity_type_counts": [pickled]})
    assert Sharding.load(tmp_path / "scalar.npz").entity_type_counts is None
    with pytest.raises(ValueError, match="cannot load a sharding"):
        Sharding.load(tmp_path / "array.npz")
    assert not pickled.path.exists()


def test_a_newer_file_asks_for_an_upgrade(tmp_path):
    Sharding.create(23, 4, 7).save(tmp_path / "s.npz")
    with zipfile.ZipFile(tmp_path / "s.npz", "a") as archive:
        archive.comment = b"raykg sharding 2"
    with pytest.raises(ValueError, match=r"s\.npz.*raykg sharding 2.*upgrade raykg"):
        Sharding.load(tmp_path / "s.npz")


@pytest.mark.parametrize("compressed", [False, True])
def test_a_damaged_file_is_refused_by_name_or_loads_unharmed(tmp_path, compressed):
    sharding, path = Sharding.create(23, 4, 7, [0, 9]), tmp_path / "s.npz"
    np.savez_compressed(path, **members(sharding)) if compressed else sharding.save(path)
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :] for at in range(0, len(whole), 3)]
    refusals = []
    for content in [b"", b"head,relation,tail", whole[:100], whole[:-30], *flipped]:
        path.write_bytes(content)
        try:
            loaded = Sharding.load(path)
        except ValueError as error:
            refusals.append(str(error))
        else:
            assert_describes(loaded, sharding.shard_and_idx_to_entity.tolist(), 23, [0, 9])
    assert len(refusals) > len(flipped) / 2
    assert all(message.startswith(f"cannot load a sharding from {path}") for message in refusals)


@pytest.mark.parametrize("method", [12, 14, 93], ids=["bzip2", "lzma", "zstd"])
def test_a_file_that_claims_another_compression_is_damaged(tmp_path, method):
    Sharding.create(23, 4, 7).save(tmp_path / "s.npz")
    content = bytearray((tmp_path / "s.npz").read_bytes())
    content[content.index(b"PK\1\2") + 10] = method
    (tmp_path / "s.npz").write_bytes(content)
    with pytest.raises(ValueError, match=r"damaged.*compression"):
        Sharding.load(tmp_path / "s.npz")


def test_a_missing_file_is_not_called_damaged(tmp_path):
    with pytest.raises(FileNotFoundError):
        Sharding.load(tmp_path / "absent.npz")


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("entity_to_idx", lambda array: array[::-1], "contradict"),
        ("entity_to_shard", lambda array: array + 1, "entity_to_shard holds 4"),
        ("shard_counts", lambda array: array + 1, "contradict"),
        ("shard_and_idx_to_entity", lambda array: np.where(array < 23, array, 0), "contradict"),
        ("n_shard", lambda n: n + 1, r"must have shape \[5, "),
        ("entity_type_offsets", lambda array: array + 1, "do not add up"),
        ("entity_type_counts", lambda array: array[:, :0], "do not add up"),
        ("entity_type_counts", lambda array: None, "entity_type_counts"),
        ("entity_to_idx", lambda array: None, "entity_to_idx"),
    ],
)
def test_arrays_that_disagree_are_refused(tmp_path, name, spoil, message):
    arrays = members(Sharding.create(23, 4, 7, [0, 9]))
    arrays[name] = spoil(arrays[name])
    np.savez(tmp_path / "s.npz", **{key: array for key, array in arrays.items() if array is not None})
    with pytest.raises(ValueError, match=f"cannot load a sharding from .*{message}"):
        Sharding.load(tmp_path / "s.npz")
