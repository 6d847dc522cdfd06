"""Extra columns, as the pieces give them."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

from raykg.readers.inputs import open_input
from raykg.readers.interface import extra_column
from readers.graphs import AB, ROLES, arrow, delimited, json_lines, npy, parquet, table

DATED = [(*AB[0], "2014-01-02"), (*AB[1], "")]
NAMES = (*ROLES, "when")


def columns_of(source, **options):
    opened = open_input(source, **options)
    batches = [batch for piece in opened.splits["train"] for batch in piece.batches()]
    assert all(batch.schema.names[-len(opened.extra) :] == list(map(extra_column, opened.extra)) for batch in batches)
    return {name: [batch[extra_column(name)] for batch in batches] for name in opened.extra}


@pytest.fixture
def kept(write):
    def kept(name, content, **options):
        columns = columns_of(write({name: content}) / name, **options)
        return {name: pa.concat_arrays(chunks) for name, chunks in columns.items()}

    return kept


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("g.tsv", delimited(DATED), {"extra": {"time": 3}}),
        ("g.tsv", delimited(DATED) + " \n", {"extra": {"time": 3}}),
        ("g.tsv", delimited([NAMES, *DATED]), {"extra": {"time": 3}}),
        ("g.tsv", delimited([("x", "y", "z", "time"), *DATED]), {"extra": ["time"]}),
        ("g.csv", delimited([(*ROLES, "WHEN"), *DATED], ";"), {"extra": {"time": "when"}}),
        ("g.csv", delimited([row[::-1] for row in DATED], ","), {"extra": {"time": 0}, "columns": (3, 2, 1)}),
        ("g.tsv", delimited([(*row, "t", "t") for row in DATED]), {"extra": {"time": 3}, "type_columns": (4, 5)}),
    ],
)
def test_a_column_of_text_is_null_where_it_is_empty(kept, name, content, options):
    assert kept(name, content, **options) == {"time": pa.array(["2014-01-02", None], pa.large_string())}


@pytest.mark.parametrize(
    "column",
    [
        pa.array([0.5, None], pa.float32()),
        pa.array([True, False]),
        pa.array([datetime.date(2014, 1, 2), None]),
        pa.array(["x", "x"]).dictionary_encode(),
    ],
)
def test_a_typed_column_keeps_its_type(kept, column):
    data = table(AB).append_column("w", column)
    expected = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    for name, save in [("g.parquet", parquet), ("g.arrow", arrow)]:
        assert kept(name, save(data), extra={"b": "w", "a": 3}) == {"b": expected, "a": expected}
    assert columns_of(data.to_pandas(), extra=["w"])["w"][0].to_pylist() == expected.to_pylist()


@pytest.mark.usefixtures("tiny_pieces")
@pytest.mark.parametrize("values", [[1, None, 2**53 + 1], [1] * 150 + [0.5], [True, False], ["2014-01-02", None]])
def test_json_values_stay_as_they_are(write, values):
    path = write({"g.jsonl": json_lines([(*AB[0], value) for value in values], NAMES)}) / "g.jsonl"
    assert [value for chunk in columns_of(path, extra=["when"])["when"] for value in chunk.to_pylist()] == values


def test_columns_beside_ids(kept, write):
    ids, expected = np.array([[0, 0, 1, 2**40], [1, 0, 0, -7]]), pa.array([2**40, -7])
    assert columns_of(ids, extra={"t": 3}) == {"t": [expected]}
    assert kept("g.npy", npy(ids.astype(">i8")), extra={"t": 3}) == {"t": expected}
    files = {"entities.dict": "0\ta\n1\tb\n2\tc\n", "relations.dict": "0\tr\n1\ts\n", "train.txt": delimited(DATED)}
    assert columns_of(write(files), extra={"t": 3})["t"][0].to_pylist() == ["2014-01-02", None]


def test_a_skipped_row_takes_its_values_along(kept):
    rows = [("a", "", "b", "bad"), *DATED]
    for name, content in [("g.tsv", delimited(rows)), ("g.parquet", parquet(table(rows, NAMES)))]:
        assert kept(name, content, extra={"t": 3}, skip_bad_rows=True)["t"][0].as_py() == "2014-01-02"


@pytest.mark.parametrize(
    ("extra", "error"),
    [
        ("when", TypeError),
        ([3], TypeError),
        ({"t": 3.0}, TypeError),
        (["when", "when"], ValueError),
        (["absent"], ValueError),
        ({"t": -1}, ValueError),
        ({"t": 1}, ValueError),
        ({"t": 4}, ValueError),
    ],
)
def test_a_bad_choice_is_refused(kept, extra, error):
    with pytest.raises(error, match="extra"):
        kept("g.tsv", delimited([NAMES, *DATED]), extra=extra)


def test_json_values_of_two_types_are_shown(kept):
    with pytest.raises(ValueError, match=r"g\.jsonl': the column 'when' .* one type, but it has \[True, 'n/a'\]"):
        kept("g.jsonl", json_lines([(*AB[0], True), (*AB[1], "n/a")], NAMES), extra=["when"])


@pytest.mark.parametrize("values", [[0.5, "n/a"], [2, None], [2, "NA"]])
def test_json_numbers_may_be_missing(load, values):
    dataset = load("g.jsonl", json_lines([(*AB[0], value) for value in values], NAMES), extra=["when"])
    np.testing.assert_array_equal(dataset.extra["train"]["when"], [values[0], np.nan])


def test_a_long_json_integer_among_floats_is_not_rounded(load):
    with pytest.raises(ValueError, match="float64 would round"):
        load("g.jsonl", json_lines([(*AB[0], 0.5), (*AB[1], 2**53 + 1)], NAMES), extra=["when"])


@pytest.mark.parametrize(
    ("number", "decimal"),
    [("1327,5", ","), ("1.327,50", ","), ("1\u00a0327,5", ","), ("1,327.5", "."), ("1'327.5", ".")],
)
def test_numbers_with_other_marks_need_the_option_decimal(load, number, decimal):
    content, extra = delimited([(*AB[0], number, "1.2.2014"), (*AB[1], number, "a, b")]), {"weight": 3, "note": 4}
    with pytest.raises(ValueError, match=r"looks like numbers.*decimal="):
        load("g.tsv", content, extra=extra)
    dataset = load("g.tsv", content, extra=extra, decimal=decimal)
    assert dataset.extra["train"]["weight"].tolist() == [1327.5, 1327.5]
    assert list(dataset.extra_dict["note"]) == ["1.2.2014", "a, b"]


def test_in_ragged_rows_a_column_may_start_far_down(load):
    dataset = load("g.tsv", delimited([*AB * 60, (*AB[0], "since", 1999)]), extra={"year": 4}, ragged=True)
    np.testing.assert_array_equal(dataset.extra["train"]["year"], [np.nan] * 120 + [1999])
