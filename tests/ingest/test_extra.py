"""Extra columns and entity types that are given to `KGDataset` as arrays."""

import datetime

import numpy as np
import pandas as pd
import pytest
import torch

import raykg

TRIPLES = {"train": [[0, 0, 1], [1, 0, 2], [2, 0, 0]], "test": [[0, 0, 2]], "valid": np.empty((0, 3), int)}


def with_column(train, test, name="x", **arguments):
    return raykg.KGDataset(3, 1, TRIPLES, extra={"train": {name: train}, "test": {name: test}}, **arguments)


def test_without_columns_every_split_has_an_empty_dict():
    dataset = raykg.KGDataset(3, 1, TRIPLES)
    assert dataset.extra == {"train": {}, "test": {}, "valid": {}}
    assert (dataset.extra_dict, dataset.extra_dtypes, dataset.entity_types, dataset.type_dict) == ({}, {}, None, None)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "uint64", "float16", "float32", ">f8"])
def test_numbers_keep_their_dtype_in_every_split(dtype):
    dataset = with_column(np.array([1, 0, 1], dtype), np.array([0], dtype))
    native = np.dtype(dtype).newbyteorder("=")
    for split, values in {"train": [1, 0, 1], "test": [0], "valid": []}.items():
        np.testing.assert_array_equal(dataset.extra[split]["x"], np.array(values, native), strict=True)
        assert not dataset.extra[split]["x"].flags.writeable
    assert (dataset.extra_dtypes, dataset.extra_dict) == ({"x": native}, {})


@pytest.mark.parametrize("kind", [list, np.array, pd.Series, torch.tensor])
def test_splits_of_different_dtypes_get_one_that_holds_both(kind):
    dataset = with_column(kind([1, 2, 3]), kind([0.5]))
    assert [dataset.extra[split]["x"].tolist() for split in ("train", "test")] == [[1, 2, 3], [0.5]]
    assert dataset.extra["train"]["x"].dtype == dataset.extra["test"]["x"].dtype


def test_text_and_dates_get_ids_in_order_of_value():
    dataset = with_column(["b", None, "c"], ["a"])
    assert (dataset.extra["train"]["x"].tolist(), dataset.extra_dict["x"]) == ([1, -1, 2], ["a", "b", "c"])
    dataset = with_column(np.array(["2014-02-01", "NaT", "1999-01-01"], "M8[D]"), [datetime.date(2000, 1, 1)])
    np.testing.assert_array_equal(dataset.extra["train"]["x"], np.array([2, -1, 0], np.int32), strict=True)
    assert [day.year for day in dataset.extra_dict["x"]] == [1999, 2000, 2014]


def test_ids_may_come_with_their_values():
    dataset = with_column([1, -1, 0], [1], extra_dict={"x": ["z", "007"]})
    assert dataset.extra_dict["x"][dataset.extra["train"]["x"]] == ["007", None, "z"]
    assert dataset.extra_dtypes == {"x": np.int32}
    with pytest.raises(ValueError, match=r"extra\['test'\]\['x'\] holds 2, but ids run from 0 to 1"):
        with_column([1, -1, 0], [2], extra_dict={"x": ["z", "007"]})
    with pytest.raises(ValueError, match="extra_dict has values for 'y'"):
        with_column([1, 1, 0], [1], extra_dict={"y": ["z", "007"]})


@pytest.mark.parametrize("name", ["head", "negative_mask", "edge_type", "entity", "position", "side", "_x", ""])
def test_a_name_that_batches_use_is_refused(name):
    with pytest.raises(ValueError, match="choose another"):
        with_column([1, 2, 3], [4], name)


@pytest.mark.parametrize(
    ("extra", "error", "message"),
    [
        ({"train": {"x": [1, 2, 3]}}, ValueError, "'test' has no 'x'"),
        ({"train": {"x": [1, 2]}}, ValueError, r"must have shape \[3\].* not \[2\]"),
        ({"train": {"x": np.ones((3, 2))}}, ValueError, r"must have shape \[3\].* not \[3, 2\]"),
        ({"train": {"x": np.ones(3, complex)}}, TypeError, "numbers, bools, text or dates"),
        (
            {"train": {"x": [True, None, True]}, "test": {"x": [True]}},
            ValueError,
            "1 missing values, which bool cannot hold",
        ),
        ({"x": [1, 2, 3]}, ValueError, "a split of extra must be one of"),
        ({"train": [1, 2, 3]}, TypeError, "must be a dict"),
    ],
)
def test_bad_columns_are_refused(extra, error, message):
    with pytest.raises(error, match=message):
        raykg.KGDataset(3, 1, TRIPLES, extra=extra)


def test_types_are_ranges_only_if_they_never_descend():
    ranges = raykg.KGDataset(3, 1, TRIPLES, entity_types=[0, 2, 2], type_dict=["a", "b", "c"])
    assert (ranges.type_offsets, ranges.entity_types.tolist()) == ({"a": 0, "b": 1, "c": 1}, [0, 2, 2])
    scattered = raykg.KGDataset(3, 1, TRIPLES, entity_types=[0, 1, 0])
    assert (scattered.type_offsets, scattered.type_dict) == (None, ["0", "1"])
    np.testing.assert_array_equal(scattered.entity_types, np.array([0, 1, 0], np.int32), strict=True)
    with pytest.raises(ValueError, match="pass only one"):
        raykg.KGDataset(3, 1, TRIPLES, type_offsets={"a": 0}, entity_types=[0, 0, 0])
    with pytest.raises(ValueError, match="entity_types holds 1"):
        raykg.KGDataset(3, 1, TRIPLES, entity_types=[0, 1, 0], type_dict=["a"])
