"""Small files are parsed together, and give what they would one by one."""

import pytest

from raykg import KGDataset
from readers.graphs import delimited, labelled

PARTS = [[(f"e{part + row}", f"r{row % 3}", f"e{part * row}") for row in range(30)] for part in range(6)]


def folder_with(write, fourth):
    files = {f"part-{number}.tsv": delimited(rows) for number, rows in enumerate(PARTS)}
    return str(write({**files, "part-3.tsv": fourth}) / "*.tsv")


@pytest.mark.parametrize(
    "spelled",
    [
        str.rstrip,
        "\ufeff{}\n\n".format,
        "head\trelation\ttail\n{}".format,
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\n\n", 2),
        lambda text: text.replace("\t", " \t"),
    ],
)
def test_each_file_keeps_its_own_habits(write, spelled):
    graph = KGDataset.read(folder_with(write, spelled(delimited(PARTS[3]))))
    assert labelled(graph) == [row for rows in PARTS for row in rows]


@pytest.mark.parametrize(
    ("fourth", "message"),
    [
        (delimited([*PARTS[3], ("a", "r0")]), "part-3.tsv', line 31: expected 3 fields"),
        (delimited([*PARTS[3] * 20, ("a", "", "b")]), "part-3.tsv', line 601: the relation is empty"),
        (delimited(PARTS[3] * 20).encode() + b"\xff\tr\tb\n", "part-3.tsv', line 601: this is not utf-8"),
        (delimited((h, t, r) for h, r, t in PARTS[3]), "part-3.tsv': the relations of .* are in its column 2"),
        (delimited(PARTS[3], end=" .\n"), "part-3.tsv': the tails all end in dots"),
    ],
    ids=range(5),
)
def test_a_fault_is_blamed_on_its_file(write, fourth, message):
    with pytest.raises(ValueError, match=message):
        KGDataset.read(folder_with(write, fourth))


def test_skipped_rows_are_counted_by_file(write, tmp_path):
    graph = KGDataset.read(folder_with(write, delimited([*PARTS[3], ("a", "r0")])), skip_bad_rows=True)
    assert (len(labelled(graph)), graph.skipped_rows) == (180, {str(tmp_path / "part-3.tsv"): 1})
