"""Columns that say something about their rows: which split they are in, and whether they are true."""

from decimal import Decimal

import numpy as np
import pytest

from raykg import KGDataset, prepare
from readers.graphs import ROLES, arrow, delimited, json_lines, labelled, npy, parquet, table

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("tiny_pieces")]

ROWS = [(f"e{n % 7}", f"r{n % 2}", f"e{n % 5}") for n in range(30)]
SAVERS = {
    "g.tsv": lambda rows, names: delimited([names, *rows]),
    "g.parquet": lambda rows, names: parquet(table(rows, names), row_group_size=7),
    "g.arrow": lambda rows, names: arrow(table(rows, names)),
    "g.jsonl": json_lines,
    "pandas": None,
}


@pytest.fixture(params=SAVERS)
def marked(request, write):
    """A source with ROWS and one more column."""

    def marked(column, values, rows=ROWS):
        rows, names, name = [(*row, value) for row, value in zip(rows, values)], (*ROLES, column), request.param
        return write({name: SAVERS[name](rows, names)}) / name if SAVERS[name] else table(rows, names).to_pandas()

    return marked


def by_split(dataset):
    return {part: labelled(dataset, part) for part in dataset.triples}


def test_a_split_column_gives_the_splits(marked):
    dataset = KGDataset.read(marked("Split", ["Train", "train", "dev"] * 10))
    assert by_split(dataset) == {"train": [row for n, row in enumerate(ROWS) if n % 3 < 2], "valid": ROWS[2::3]}


def test_a_column_of_splits_with_a_rarer_name_among_them_is_refused(marked):
    with pytest.raises(ValueError, match="'subset' has 'eval', which is not train, valid or test"):
        KGDataset.read(marked("subset", ["train", "test", "eval"] * 10))


def test_the_keys_of_joined_data_frames_give_the_splits():
    pd = pytest.importorskip("pandas")
    splits = {"train": ROWS[:20], "test": ROWS[20:]}
    joined = pd.concat({part: pd.DataFrame(rows, columns=ROLES) for part, rows in splits.items()})
    assert by_split(KGDataset.read(joined)) == splits


@pytest.mark.parametrize("truths", ["tf", "YN"])
def test_negated_may_be_written_as_databases_do(marked, truths):
    assert labelled(KGDataset.read(marked("negated", truths * 15)), "train") == ROWS[1::2]


def test_decimal_signs_are_noticed():
    with pytest.raises(ValueError, match="truth_column='y'"):
        KGDataset.read(table([(*"arb", Decimal(1)), (*"bra", Decimal(-1))], (*ROLES, "y")))


def test_a_file_of_one_split_is_train(marked):
    assert by_split(KGDataset.read(marked("split", ["test"] * 30))) == {"train": ROWS}


def test_an_unknown_split_is_refused_unless_the_column_is_kept(marked):
    source = marked("split", ["train"] * 20 + ["holdout"] * 10)
    with pytest.raises(ValueError, match=r"(row 21|line 2[12]): .*'holdout'.*extra=\['split'\]"):
        KGDataset.read(source)
    assert by_split(KGDataset.read(source, extra=["split"])) == {"train": ROWS}


def test_a_split_column_of_other_things_is_refused(marked):
    with pytest.raises(ValueError, match=r"'split' has '0'.*extra=\['split'\]"):
        KGDataset.read(marked("split", [0, 1, 2] * 10))


def test_a_bad_row_is_counted_once_however_many_splits_there_are(marked):
    source = marked("split", ["train", "valid", "test"] * 10, [*ROWS[:4], ("a", "", "b"), *ROWS[5:]])
    assert list(KGDataset.read(source, skip_bad_rows=True).skipped_rows.values()) == [1]


@pytest.mark.parametrize("values", [[False, True], ["", "True"]])
def test_negated_edges_are_left_out_and_counted(marked, values):
    source = marked("negated", values * 15)
    dataset = KGDataset.read(source)
    assert (labelled(dataset), list(dataset.skipped_false.values())) == (ROWS[::2], [15])
    assert labelled(KGDataset.read(source, extra=["negated"])) == ROWS


def test_kgx_has_the_key_negated_only_where_it_is_true(load):
    names = ("subject", "predicate", "object", "negated")
    assert labelled(load("g.jsonl", json_lines([*ROWS * 5, ("x", "r", "y", True)], names))) == ROWS * 5


@pytest.mark.parametrize("false", [-1, 0])
def test_a_label_column_is_refused_until_it_is_the_truth_column(marked, false):
    source = marked("label", [1] * 20 + [false] * 10)
    with pytest.raises(ValueError, match=f"has just 1 and {false}.*truth_column='label'"):
        KGDataset.read(source)
    assert labelled(KGDataset.read(source, truth_column="label")) == ROWS[:20]
    assert labelled(KGDataset.read(source, extra={"sign": 3})) == ROWS


@pytest.mark.parametrize("one", [1, 1.0])
def test_an_unread_column_of_both_signs_is_refused_whatever_its_name(marked, one):
    source = marked("y", [one] * 149 + [-one], ROWS * 5)
    with pytest.raises(ValueError, match=r"truth_column='y'.*extra=\{'sign': 'y'\}"):
        KGDataset.read(source)
    assert labelled(KGDataset.read(source, truth_column="y")) == (ROWS * 5)[:-1]


@pytest.mark.parametrize("values", [[-1] * 30, [1] * 30, [1, -1, 2] * 10, [1, 0] * 15])
def test_other_unread_numbers_mark_nothing(marked, values):
    assert labelled(KGDataset.read(marked("y", values))) == ROWS


def test_signs_beside_ids_are_refused(write):
    ids = np.array([[0, 0, 1, 1, 1], [1, 0, 0, -1, 1]])
    for source in ids, write({"g.npy": npy(ids)}) / "g.npy":
        with pytest.raises(ValueError, match="truth_column=3"):
            KGDataset.read(source, columns=(0, 1, 2))


def test_a_column_of_splits_counts_whatever_its_name(marked):
    assert by_split(KGDataset.read(marked("set", ["train", "test"] * 15))) == {"train": ROWS[::2], "test": ROWS[1::2]}


def test_a_truth_column_holds_nothing_else(marked):
    with pytest.raises(ValueError, match=r"(row 30|line 3[01]): truth_column must hold 1, -1 or 0, not '7'"):
        KGDataset.read(marked("label", [1] * 29 + [7]), truth_column=3)


def test_only_test_may_have_false_triples(write):
    test = [(*row, 1) for row in ROWS * 4] + [("x", "r", "y", -1)]
    folder = write({"train.tsv": delimited(ROWS), "test.tsv": delimited(test)})
    with pytest.raises(ValueError, match=r"found 4 columns.*truth_column=3"):
        KGDataset.read(folder)
    assert by_split(KGDataset.read(folder, truth_column=3)) == {"train": ROWS, "test": ROWS * 4}
    assert by_split(KGDataset.read(folder, truth_column=3, ragged=True)) == {"train": ROWS, "test": ROWS * 4}


@pytest.mark.filterwarnings("default")
def test_prepare_follows_the_marks_too(cluster, write, tmp_path):
    marks = [(("train", "train", "test")[n % 3], n % 5 == 0) for n in range(30)]
    rows = [(n % 11, n % 2, n, *mark) for n, mark in enumerate(marks)]
    path = write({"g.csv": delimited([(*ROLES, "split", "negated"), *rows], ",")}) / "g.csv"
    with pytest.warns(UserWarning, match="skipped 6 triples marked as false"):
        store = prepare(path, tmp_path / "store", 2, integers="ids")
    assert (store.splits, store.n_entity) == ({"train": 16, "test": 8}, 30)
    assert store.splits == KGDataset.read(path, integers="ids").splits
