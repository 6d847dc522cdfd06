"""What `KGDataset.read` makes of extra columns, and its random split."""

import warnings

import numpy as np
import pytest

from helpers import random_triples
from raykg import KGDataset
from stores import write_rows


@pytest.fixture
def read(tmp_path):
    def read(values, **options):
        return KGDataset.read(write_rows(tmp_path / "g.tsv", [(*"arb", value) for value in values]), **options)

    return read


@pytest.mark.parametrize(
    ("written", "expected", "labels"),
    [
        (["9007199254740993", "-4"], np.array([9007199254740993, -4]), None),
        (["1", "", "3"], np.array([1, np.nan, 3]), None),
        (["0.1", "1e3"], np.array([0.1, 1000]), None),
        (["2014-10-01", "", "2014-02-11"], np.array([1, -1, 0], np.int32), ["2014-02-11", "2014-10-01"]),
    ],
)
def test_text_becomes_integers_floats_or_ids(read, written, expected, labels):
    dataset = read(written, extra={"x": 3})
    np.testing.assert_array_equal(dataset.extra["train"]["x"], expected, strict=True)
    assert dataset.extra_dict.get("x") == labels
    assert repr(dataset).endswith("extra ['x']>")


def test_numbers_with_a_decimal_comma_are_not_taken_for_labels_in_silence(read):
    with pytest.warns(UserWarning, match="'x' looks like numbers, but '0,5' is none"):
        read(["0,5", "1", "2"], extra={"x": 3})


def test_a_fields_name_is_refused(read):
    with pytest.raises(ValueError, match="cannot be called 'tail'"):
        read(["1"], extra={"tail": 3})


def test_triples_that_differ_in_a_column_are_no_duplicates(read):
    written = ["1", "", "2", "1.0", "", "0", "-0.0"]
    assert read(written, extra={"x": 3}).audit()["train"]["duplicates"] == 3
    np.testing.assert_array_equal(
        read(written, extra={"x": 3}, drop_duplicates=True).extra["train"]["x"], [1, np.nan, 2, 0]
    )


def test_a_split_keeps_every_entity_and_relation_in_train_and_takes_the_columns_along():
    triples = np.concatenate([random_triples(980, 40, 3), [[40 + i, 3 + i, 60 + i] for i in range(20)]])
    dataset = KGDataset.read(np.column_stack([triples, np.arange(1000)]), extra={"row": 3}, split=(0.5, 0.2, 0.3))
    assert list(dataset.splits.values()) == pytest.approx([500, 200, 300], abs=60)
    for split, rows in dataset.original_triple_ids.items():
        np.testing.assert_array_equal(dataset.triples[split], triples[rows])
        np.testing.assert_array_equal(dataset.extra[split]["row"], rows)
    assert sorted(np.concatenate(list(dataset.original_triple_ids.values()))) == list(range(1000))
    for split in ("valid", "test"):
        assert [dataset.audit()[split][count] for count in ("unseen_entities", "unseen_relations", "in_train")] == [
            0
        ] * 3
    with pytest.raises(ValueError, match="has test already"):
        KGDataset.read({"train": triples, "test": triples}, split=(0.5, 0.2, 0.3))


def test_the_exact_split_warns_only_if_train_lacks_something():
    with pytest.warns(UserWarning, match=r"3 of the 3 valid and test triples.*read\(data, split=") as caught:
        KGDataset.from_triples([[2 * i, 0, 2 * i + 1] for i in range(10)])
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert KGDataset.from_triples(random_triples(500, 10)).splits == {"train": 350, "valid": 75, "test": 75}
