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
    lists = pa.FixedSizeListArray.from_arrays(pa.array(np.array([1, 2], dtype)), 2)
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
