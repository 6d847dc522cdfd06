"""What `KGDataset.read` makes of extra columns, and its random split."""

import datetime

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
        (["0.1", "1e3", "\u22122"], np.array([0.1, 1000, -2]), None),
        (["2014-10-01", "", "2014-02-11"], np.array([1, -1, 0], np.int32), ["2014-02-11", "2014-10-01"]),
    ],
)
def test_text_becomes_integers_floats_or_ids(read, written, expected, labels):
    dataset = read(written, extra={"x": 3})
    np.testing.assert_array_equal(dataset.extra["train"]["x"], expected, strict=True)
    assert dataset.extra_dict.get("x") == labels
    assert repr(dataset).endswith("extra ['x']>")


@pytest.mark.parametrize("missing", ["NA", "n/a", "NULL", "None", r"\N", "#N/A", "NaN", " "])
def test_a_word_for_a_missing_number_is_nan(read, missing):
    dataset = read(["0.5", "10", missing, missing, missing], extra={"x": 3})
    np.testing.assert_array_equal(dataset.extra["train"]["x"], [0.5, 10, np.nan, np.nan, np.nan])


def test_among_words_those_for_a_missing_value_are_words_too(read):
    assert read(["NA", "DE", "None", "7"], extra={"x": 3}).extra_dict["x"] == ["7", "DE", "NA", "None"]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (["0,5", "10,5", "2"], "looks like numbers, but '0,5' is none.*decimal=','"),
        (["1", "#DIV/0!", "2"], "'#DIV/0!' is none"),
        (["0.5", "?", "?", "10", "?"], r"'\?' is none"),
        (["12%", "7%"], "'12%' is none"),
        (["$1,200", "$7"], "is none"),
        (["(0.5)", "2-"], "is none"),
        (["007", "7", "12"], "has both '007' and '7'"),
        (["1700000000000000001", "1700000000000000002", ""], "float64 would round, and also 1 missing"),
        (["1700000000000000001", "0.5"], "float64 would round"),
        (["18446744073709551614", "18446744073709551615"], "float64 would round"),
        (["1700000000.000000001", "1700000000.000000002"], "float64 cannot tell apart"),
        (["1e-400", "0"], "float64 cannot tell apart"),
    ],
)
def test_numbers_that_would_merge_or_become_ids_are_refused_unless_they_are_text(read, written, message):
    with pytest.raises(ValueError, match=rf"g\.tsv': the extra column 'x' .*{message}.*text_columns=\['x'\]"):
        read(written, extra={"x": 3})
    dataset = read(written, extra={"x": 3}, text_columns=["x"])
    assert dataset.extra_dict["x"][dataset.extra["train"]["x"]] == [value or None for value in written]


@pytest.mark.parametrize(
    "written",
    [["01", "12", "09", "100"], ["0.1", "0.10000000000000001", "1.000000000000000056e-01", "0.33333333333333333333"]],
)
def test_even_padding_and_needless_digits_are_still_numbers(read, written):
    assert read(written, extra={"x": 3}).extra["train"]["x"].tolist() == list(map(float, written))


def test_a_decimal_comma_applies_to_any_format_and_only_to_columns_of_numbers():
    rows = [(*"arb", "1.327,5", "1.000"), (*"arb", "NA", "1000"), (*"arb", "-2e1", "a"), (*"arb", "0,5", "b")]
    dataset = KGDataset.read([*rows, rows[-1]], extra={"x": 3, "note": 4}, decimal=",")
    np.testing.assert_array_equal(dataset.extra["train"]["x"], [1327.5, np.nan, -20, 0.5, 0.5])
    assert dataset.extra_dict["note"] == ["1.000", "1000", "a", "b"]
    with pytest.raises(ValueError, match=r"'0\.500' is none"):
        KGDataset.read([(*"arb", "0.500"), (*"arb", "1.500")], extra={"x": 3}, decimal=",")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"text_columns": "x"}, TypeError),
        ({"text_columns": ["y"]}, ValueError),
        ({"decimal": ";"}, ValueError),
        ({"date_format": True}, TypeError),
        ({"date_format": "DD/MM/YYYY"}, ValueError),
        ({"date_format": "%Y-%Q"}, ValueError),
    ],
)
def test_bad_options_for_text_are_refused(read, options, error):
    with pytest.raises(error, match=next(iter(options))):
        read(["1"], extra={"x": 3}, **options)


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


@pytest.mark.parametrize("way_in", ["read", "constructor"])
def test_dates_as_objects_of_several_kinds_stay_apart(way_in):
    pd = pytest.importorskip("pandas")
    day, evening = datetime.date(2014, 1, 2), datetime.datetime(2014, 1, 2, 18)
    for values, ids in [
        ([day, evening, None], [0, 1, -1]),
        ([evening, day, "n/a"], [1, 0, -1]),
        ([pd.Timestamp(2), pd.NaT, pd.Timestamp(1)], [1, -1, 0]),
    ]:
        if way_in == "read":
            rows = [{"head": "a", "relation": "r", "tail": "b", "x": value} for value in values]
            dataset = KGDataset.read(rows, extra=["x"])
        else:
            dataset = KGDataset(1, 1, {"train": np.zeros((3, 3), int)}, extra={"train": {"x": values}})
        assert dataset.extra["train"]["x"].tolist() == ids
