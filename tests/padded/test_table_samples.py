from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import torch

import raykg
from helpers import assert_same_steps, in_process, one_epoch
from samples import random_table, real_samples

TABLE = random_table(300)
PADDING = {"id": -1, "score": 0, "tokens": -7, "flags": True, "trace": float("inf")}
DTYPES = {"id": torch.int64, "score": torch.float32, "tokens": torch.int64, "flags": torch.bool, "trace": torch.float32}


def steps_of(table, n_shard=4, padding_values=None, **options):
    source = raykg.TableSamples(table, n_shard, padding_values)
    return one_epoch(in_process(raykg.PaddedBatchSampler(source, 6, 2, seed=0, **options)))


@pytest.mark.parametrize("options", [{}, {"read_ahead": 3}, {"min_length": 20}, {"min_length": 2, "max_length": 5}])
def test_actor_side_padding_equals_the_collate_function(options):
    limits, rows = {name: value for name, value in options.items() if name != "read_ahead"}, TABLE.to_pylist()
    for step in steps_of(TABLE, padding_values=PADDING, **options):
        real = step["sample_mask"]
        samples = [{k: torch.tensor(v, dtype=DTYPES[k]) for k, v in rows[i].items()} for i in step["id"][real]]
        masks = [{f"{k}_mask": torch.ones(len(v), dtype=torch.bool) for k, v in s.items() if v.ndim} for s in samples]
        expected = {
            **raykg.padding_collate_fn(samples, PADDING, **limits),
            **raykg.padding_collate_fn(masks, dict.fromkeys(masks[0], False), **limits),
        }
        assert step.keys() == {*expected, "sample_mask"}
        assert_same_steps([{k: step[k][real] for k in expected}], [{k: v.numpy() for k, v in expected.items()}])
        assert all((step[name][~real] == value).all() for name, value in PADDING.items())
        assert not step["tokens_mask"][~real].any()


@pytest.mark.parametrize(("n_row", "n_shard"), [(300, 1), (299, 7), (2, 4)])
def test_rows_are_dealt_by_a_range_book(n_row, n_shard):
    samples, book = real_samples(steps_of(TABLE[:n_row], n_shard)), raykg.build_partition_book(n_row, 0, n_shard)
    assert sorted((s["id"], s["shard"]) for s in samples) == list(enumerate(book[np.arange(n_row)].tolist()))


def test_chunks_slices_and_parquet_give_the_same_batches(tmp_path):
    pq.write_table(TABLE[:100], tmp_path / "part-0.parquet", row_group_size=30)
    pq.write_table(TABLE[100:], tmp_path / "part-1.parquet")
    chunked = pa.concat_tables([TABLE[:9], TABLE[:77], TABLE[77:]])[9:]
    for form in (chunked, TABLE.to_batches()[0], tmp_path, str(tmp_path), ds.dataset(tmp_path)):
        assert_same_steps(steps_of(form), steps_of(TABLE))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "float16", "float64"])
def test_dtypes_are_kept(dtype):
    lists = pa.ListArray.from_arrays([0, 2], pa.array(np.array([1, 2], dtype)))
    (step,) = steps_of(pa.table({"x": lists}), 1, {"x": 9}, min_length=3)
    np.testing.assert_array_equal(step["x"][step["sample_mask"]], np.array([[1, 2, 9]], dtype), strict=True)


def test_tables_without_lists_or_with_only_empty_ones():
    assert sorted(s["id"] for s in real_samples(steps_of(TABLE.select(["id"]), read_ahead=2))) == list(range(300))
    (step,) = steps_of(pa.table({"x": pa.array([[], []], pa.list_(pa.int32()))}), 2)
    assert step["x"].shape == step["x_mask"].shape == (2, 2, 6, 0)


def test_columns_of_text_are_left_out_with_a_warning():
    with pytest.warns(UserWarning, match=r"\['name', 'words'\]"):
        (step,) = steps_of(pa.table({"name": ["a"], "x": [1], "words": [["a"]]}))
    assert list(step) == ["x", "sample_mask"]


@pytest.mark.parametrize(
    ("columns", "padding", "message"),
    [
        ({"x": [1, None]}, None, "field 'x' is null in sample 1"),
        ({"x": [[1], [2], None]}, None, "field 'x' is null in sample 2"),
        ({"x": [[1, 2], [], [None, 3]]}, None, "field 'x' has a null inside sample 2"),
        ({"x": [[[1]]]}, None, "field 'x' holds lists of lists"),
        ({"x": ["text"]}, None, "no column of numbers"),
        ({"x": [[1]], "x_mask": [1]}, None, "'x_mask', which is taken"),
        ({"sample_mask": [1]}, None, "'sample_mask', which is taken"),
        ({"_tally": [1]}, None, "'_tally', which is taken"),
        ({"x": pa.array([], pa.int64())}, None, "no samples"),
        ({"x": [[1]]}, {"y": 0}, "padding_values must be one of 'x', not 'y'"),
        ({"x": [[1]]}, {"x": 0.5}, "cannot hold the padding value 0.5"),
        ({"x": [[1]]}, {"x": float("nan")}, "cannot hold the padding value nan"),
        ({"x": [[1]]}, {"x": 2**70}, "cannot hold the padding value"),
        ({"x": [[True]]}, {"x": 2}, "cannot hold the padding value 2"),
        ({"x": pa.array([[1]], pa.list_(pa.uint8()))}, {"x": -1}, "cannot hold the padding value -1"),
        ({"x": pa.array([[1]], pa.list_(pa.float32()))}, {"x": 1e60}, "cannot hold the padding value"),
        ({"x": pa.array([[1]], pa.list_(pa.float32()))}, {"x": 1e-60}, "cannot hold the padding value"),
        ({"x": pa.array([[1]], pa.list_(pa.float32()))}, {"x": 2**24 + 1}, "cannot hold the padding value"),
    ],
)
def test_what_cannot_be_collated_is_refused(columns, padding, message):
    with pytest.raises(ValueError, match=message):
        steps_of(pa.table(columns), padding_values=padding)


def test_partition_columns_and_encoded_numbers_are_fields_too(tmp_path):
    table = pa.table({"label": [7, 8], "x": pa.array([5, 6]).dictionary_encode()})
    pq.write_to_dataset(table, tmp_path, partition_cols=["label"])
    for form in (table, tmp_path):
        assert sorted((s["label"], s["x"]) for s in real_samples(steps_of(form))) == [(7, 5), (8, 6)]


VECTORS = np.arange(300 * 10, dtype=np.float32).reshape(300, 10)


@pytest.mark.parametrize(
    "options",
    [{"max_length": 4}, {"min_length": 70}, {"min_length": 6, "max_length": 6}, {"buckets": [3, 7], "max_length": 7}],
)
@pytest.mark.parametrize("is_tensor", [False, True])
def test_fixed_size_vectors_are_neither_cut_nor_padded(options, is_tensor):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS)
    steps = steps_of(TABLE.append_column("vector", tensors if is_tensor else tensors.storage), read_ahead=3, **options)
    for step in steps:
        real = step["sample_mask"]
        np.testing.assert_array_equal(step["vector"][real], VECTORS[step["id"][real]], strict=True)
        assert (step["vector_mask"] == real[..., None]).all()
        assert options.get("min_length", 0) <= step["tokens"].shape[-1] <= options.get("max_length", 99)


def test_ordinary_lists_that_look_like_vectors_are_not_cut():
    with pytest.raises(ValueError, match="would cut field 'vector', which has 10 floats in every row"):
        steps_of(TABLE.append_column("vector", pa.array(VECTORS.tolist())), max_length=4)


def written(folder, tables):
    for name, table in (tables if isinstance(tables, dict) else dict(enumerate(tables))).items():
        (path := folder / f"{name}.parquet").parent.mkdir(exist_ok=True)
        pq.write_table(pa.table(table), path)
    return folder


def served(table, **options):
    sampler = raykg.PaddedBatchSampler(raykg.TableSamples(table, 1, **options), 9, 1, seed=0)
    return [sample["x"] for sample in real_samples(one_epoch(in_process(sampler, shuffle=False)))]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([pa.array([0], pa.float32()), [1700000001.0]], [0, 1700000001]),
        ([pa.array([1], pa.int8()), [2**40], pa.array([3]).dictionary_encode()], [1, 2**40, 3]),
        ([[1], [0.5]], [1, 0.5]),
        ([pa.array([], pa.null()), [[1, 2]]], [[1, 2]]),
        ([pa.array([], pa.string()), [7]], [7]),
        ([[[]], pa.array([[1]], pa.large_list(pa.int8())), [[300]]], [[0], [1], [300]]),
        ([[Decimal("0.3")], [Decimal("12.25")]], [0.3, 12.25]),
    ],
)
def test_every_files_values_are_kept(tmp_path, parts, expected):
    written(tmp_path, [{"x": part} for part in parts])
    assert served(tmp_path) == served(ds.dataset(tmp_path)) == expected


def test_files_that_differ_keep_their_partitions(tmp_path):
    assert served(written(tmp_path, {"x=4/a": {"y": [1]}, "x=5/a": {"y": [0.5]}})) == [4, 5]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"y": [1]}, r"'y' is in '.*1.parquet', but not in '.*0.parquet'"),
        ({"y": ["a"]}, {"y": [1]}, "is int64 in .* but string in"),
        ({"y": [0.5]}, {"y": [2**53 + 1]}, "no one type holds all values"),
        ({"y": pa.array([[1]], pa.list_(pa.int8(), 1))}, {"y": [[1, 2]]}, "is fixed_size_list"),
        ({"y": [Decimal(2**60)]}, {"y": [Decimal(2**60)]}, "no tensor holds exactly"),
    ],
)
def test_a_column_that_cannot_be_kept_is_refused_unless_it_is_left_out(tmp_path, first, second, message):
    written(tmp_path, [{"x": [1], **first}, {"x": [2], **second}])
    with pytest.raises(ValueError, match=message):
        served(tmp_path)
    assert served(tmp_path, columns=["x"]) == [1, 2]


@pytest.mark.parametrize(
    "names",
    [
        ("train-00000-of-00001", "test-00000-of-00001"),
        ("matched-00000-of-00001", "mismatched-00000-of-00001"),
        ("wn_train", "wn_dev"),
        ("train/0", "eval/0"),
        ("trainSet", "testSet"),
    ],
)
def test_files_of_several_splits_are_refused(tmp_path, names):
    written(tmp_path, {name: {"x": [number]} for number, name in enumerate(names)})
    for form in (tmp_path, ds.dataset(tmp_path)):
        with pytest.raises(ValueError, match="named as different splits"):
            served(form)
    assert served([tmp_path / f"{names[1]}.parquet"]) == [1]


def test_the_parts_of_one_split_are_read_together(tmp_path):
    assert served(written(tmp_path, {f"train-0000{i}-of-00002": {"x": [i]} for i in range(2)})) == [0, 1]


@pytest.mark.parametrize("name", ["split", "subset"])
def test_a_column_of_several_splits_is_refused(tmp_path, name):
    table = pa.table({"x": [1, 2], name: ["train", "test"]})
    pq.write_to_dataset(table, tmp_path, partition_cols=[name])
    for form in (table, tmp_path):
        with pytest.raises(ValueError, match=r"names the splits \['test', 'train'\]"):
            served(form, columns=["x"])
    assert served(ds.dataset(tmp_path, partitioning="hive").filter(ds.field(name) == "train"), columns=["x"]) == [1]


@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("split", pa.array(["train", "test"], pa.string_view())),
        ("split", ["seen", "unseen"]),
        ("subset", ["eval", "train"]),
    ],
)
def test_splits_are_noticed_under_other_names_and_types(name, splits):
    with pytest.raises(ValueError, match="names the splits"):
        served(pa.table({"x": [1, 2], name: splits}), columns=["x"])


@pytest.mark.parametrize("log", ["_delta_log/0.json", "metadata/0.metadata.json"])
def test_a_table_with_deleted_rows_is_refused(tmp_path, log):
    written(tmp_path, {"data/0": {"x": [1]}})
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).touch()
    for form in (tmp_path, tmp_path.as_uri(), tmp_path / "data"):
        with pytest.raises(ValueError, match="also hold deleted"):
            served(form)
