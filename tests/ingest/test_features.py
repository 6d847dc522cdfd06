"""Entity features: each kind of source, joining by label, and following the graph."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch

import raykg
from raykg import KGDataset
from raykg.cli.main import main

ROWS = [("fig", "likes", "pear"), ("pear", "likes", "007")]
VECTORS = {"pear": [0.5, 2.0], "other": [9.0, 9.0], "007": [-1.0, 0.25], "fig": [3.0, 4.0]}
EXPECTED = [VECTORS[label] for label in ("007", "fig", "pear")]
LISTS = pa.table({"label": list(VECTORS), "x": pa.array(VECTORS.values(), pa.list_(pa.float32()))})
COLUMNS = pa.table([list(VECTORS), *np.array(list(VECTORS.values()), np.float16).T.copy()], ["id", "a", "b"])


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr("raykg.readers.features.RUN_BYTES", 20)


def feature(source, rows=ROWS, **options):
    return KGDataset.read(rows, features={"x": source}, **options).features["x"]


def by_label(graph, name="x"):
    return dict(zip(graph.entity_dict, graph.features[name].tolist()))


def lines(delimiter):
    return "".join(delimiter.join(map(str, [label, *vector])) + "\n" for label, vector in VECTORS.items())


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        (VECTORS, np.float32),
        ({label: np.array(vector) for label, vector in VECTORS.items()}, np.float64),
        ({label: torch.tensor(vector).half() for label, vector in VECTORS.items()}, np.float16),
        (LISTS, np.float32),
        (COLUMNS, np.float16),
    ],
)
def test_rows_in_memory_are_joined_by_label_in_their_own_dtype(source, dtype):
    graph = KGDataset.read(ROWS, features={"x": source})
    np.testing.assert_array_equal(graph.features["x"], np.array(EXPECTED, dtype), strict=True)
    assert (graph.n_entity, graph.skipped_entities, graph.features["x"].flags.writeable) == (3, 1, False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.tsv", lines("\t")),
        ("x.txt", lines(" ")),
        ("x.txt", "4 2\n" + lines(" ")),
        ("x.tsv", lines("\t").replace("\n", "\t\n")),
        ("x.csv", "name;a;b\n\n" + lines(";")),
        ("x.csv", ",0,1\n" + lines(",")),
        ("x.csv", "name,0,1\n" + lines(",")),
        ("x.csv", "name,vector\n" + "".join(f'{label},"{vector}"\n' for label, vector in VECTORS.items())),
        ("x.tsv", "".join(f"{label}\t{a} {b}\n" for label, (a, b) in VECTORS.items())),
    ],
)
def test_text_gives_float32(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    graph = KGDataset.read(ROWS, features={"x": tmp_path / name})
    np.testing.assert_array_equal(graph.features["x"], np.array(EXPECTED, np.float32), strict=True)
    assert graph.skipped_entities == 1


def test_other_files(tmp_path, monkeypatch):
    pq.write_table(LISTS[:1], tmp_path / "part-0.parquet")
    pq.write_table(LISTS[1:], tmp_path / "part-1.parquet")
    pyarrow.feather.write_feather(COLUMNS, tmp_path / "x.arrow")
    assert feature(tmp_path / "part-*").tolist() == feature(tmp_path / "x.arrow").tolist() == EXPECTED
    monkeypatch.undo()
    (tmp_path / "x.jsonl").write_text("".join(json.dumps(row) + "\n" for row in LISTS.to_pylist()))
    assert feature(tmp_path / "x.jsonl").tolist() == EXPECTED
    raykg.save_embeddings(tmp_path / "out", KGDataset.read(ROWS), np.array(EXPECTED), np.zeros((1, 2)))
    assert feature(tmp_path / "out" / "entities.parquet").tolist() == EXPECTED


def test_a_data_frame_has_its_labels_in_the_first_column_or_the_index(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = COLUMNS.to_pandas()
    frame.set_index("id").to_parquet(tmp_path / "x.parquet")
    unnamed = pandas.DataFrame.from_dict(VECTORS, orient="index")
    for source in (frame, frame[::-1], frame.set_index("id"), tmp_path / "x.parquet", unnamed, pandas.Series(VECTORS)):
        assert feature(source).tolist() == EXPECTED
    numbered = pandas.DataFrame({"id": [5, 2, 7], "size": [50, 20, 70]})
    rows = [("2", "r", "5"), ("5", "r", "7")]
    assert feature(numbered, rows).tolist() == feature(numbered.set_index("id"), rows).tolist() == [[20], [50], [70]]
    with pytest.raises(ValueError, match="either could be the labels"):
        feature(numbered.iloc[[2, 0, 1]], rows)


def test_an_array_needs_an_input_with_its_own_ids(tmp_path):
    array, ids = np.arange(24, dtype=np.int16).reshape(4, 3, 2), np.array([[0, 0, 1], [1, 0, 3]])
    np.save(tmp_path / "c.npy", array)
    np.save(tmp_path / "f.npy", np.asfortranarray(array.astype(">i2")))
    for source in (array, torch.tensor(array), tmp_path / "c.npy", tmp_path / "f.npy"):
        np.testing.assert_array_equal(feature(source, ids), array, strict=True)
        np.testing.assert_array_equal(KGDataset(4, 1, {"train": ids}, features={"x": source}).features["x"], array)
        with pytest.raises(ValueError, match="has no labels"):
            feature(source)
    assert feature({3: 1.5, 0: 2.5}, ids, missing_features=0).tolist() == [2.5, 0, 0, 1.5]
    with pytest.raises(ValueError, match=r"has 4 rows.* 2 entities.*keep_isolated"):
        feature(array, ids[:1])
    assert len(feature(array, ids[:1], keep_isolated=True)) == 4
    graph = KGDataset(4, 1, {"train": ids}, features={"x": array})
    array[0] = -1
    assert graph.features["x"].min() == 0


def test_missing_rows_and_values_are_refused_or_filled(tmp_path):
    (tmp_path / "x.csv").write_text("fig,1,\npear,2,3\nother,,\n")
    with pytest.raises(ValueError, match=r"missing values, for '007' and 1 other entity.*missing_features"):
        feature(tmp_path / "x.csv")
    assert feature(tmp_path / "x.csv", missing_features=-2).tolist() == [[-2, -2], [1, -2], [2, 3]]
    counts = pa.table({"label": ["fig", "pear"], "n": pa.array([1, None], pa.uint8())})
    assert feature(counts, missing_features=7).tolist() == [[7], [1], [7]]
    for filler in (-1, 0.5, np.nan):
        with pytest.raises(ValueError, match="uint8, which cannot hold"):
            feature(counts, missing_features=filler)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pa.concat_tables([LISTS, LISTS[3:]]), "more than one row for 'fig'"),
        (pa.concat_tables([LISTS, LISTS[1:2]]), "more than one row for 'other'"),
        (pa.table({"label": ["fig", "pear"], "x": [[1], [1, 2]]}), "equally long"),
        (COLUMNS.append_column("name", COLUMNS["id"]), "the column 'name' has string"),
        (pa.table({"label": ["fig", None], "x": [1, 2]}), "the label is null"),
        ({}, "has no rows"),
        ({**VECTORS, "fig": None}, "no row for 'fig'"),
        ("fig,1\npear,1e60\n", "line 2: 1e60 is no finite float32"),
        ("fig,1\npear,big\n", "line 2: 'big' is no number"),
        ("fig;0,5\npear;1,5;\n", "could separate"),
        ("fig,1,2\npear,1\n", "line 2: expected 3 fields, found 2"),
    ],
)
def test_bad_sources_are_refused(tmp_path, source, message):
    if isinstance(source, str):
        (tmp_path / "x.csv").write_text(source)
        source = tmp_path / "x.csv"
    with pytest.raises(ValueError, match=message):
        feature(source)


def test_a_name_may_not_be_a_field_or_a_column():
    with pytest.raises(ValueError, match="a feature cannot be called 'head'"):
        KGDataset.read(ROWS, features={"head": VECTORS})
    with pytest.raises(ValueError, match="both called 'x'"):
        feature(VECTORS, [(*row, 1) for row in ROWS], extra={"x": 3})


def test_isolated_entities_are_counted_or_numbered_like_any_other():
    types = {"fig": "b", "pear": "a", "007": "b", "other": "a", "lonely": "c"}
    assert KGDataset.read(ROWS, entity_types=types).skipped_entities == 2
    assert KGDataset.read(ROWS, entity_types=types, features={"x": VECTORS, "y": LISTS}).skipped_entities == 2
    graph = KGDataset.read(ROWS, entity_types=types, features={"x": VECTORS}, missing_features=0, keep_isolated=True)
    assert (list(graph.entity_dict), graph.skipped_entities) == (["other", "pear", "007", "fig", "lonely"], 0)
    assert (graph.type_offsets, by_label(graph)) == ({"a": 0, "b": 2, "c": 4}, {**VECTORS, "lonely": [0, 0]})
    assert graph.triples["train"].tolist() == [[3, 0, 1], [1, 0, 2]]


def test_features_follow_a_vocabulary_and_a_dataset(tmp_path):
    old = KGDataset.read(ROWS, features={"x": VECTORS})
    old.save(tmp_path / "old")
    new, added = [("apple", "likes", "fig")], {"apple": [7.0, 8.0], "fig": [0.0, 1.0]}
    for vocabulary in (old, tmp_path / "old"):
        grown = KGDataset.read(new, vocabulary=vocabulary, features={"x": added})
        assert (grown.entity_dict[3], by_label(grown)) == ("apple", {**by_label(old), **added})
        assert by_label(KGDataset.read(ROWS[:1], vocabulary=vocabulary)) == by_label(old)
    with pytest.raises(ValueError, match="no row for 'apple'"):
        KGDataset.read(new, vocabulary=old)
    assert KGDataset.read(new, vocabulary=old, features={}).features == {}

    assert by_label(KGDataset.read(old, drop_duplicates=True)) == by_label(old)
    assert list(KGDataset.read(old, features={"y": VECTORS}).features) == ["x", "y"]
    other_ids = KGDataset.read([("pear", "likes", "zebra")])
    moved = KGDataset.read(old, vocabulary=other_ids, missing_features=0, features={"y": np.array(EXPECTED)})
    assert by_label(moved) == by_label(moved, "y") == {**by_label(old), "zebra": [0, 0]}


def test_extending_needs_only_the_new_entities():
    old, new = KGDataset.read(ROWS, features={"x": VECTORS}), [("apple", "likes", "fig")]
    assert by_label(old.extend(new, features={"x": {"apple": [7, 8]}})) == {**by_label(old), "apple": [7, 8]}
    assert by_label(old.extend(ROWS)) == by_label(old)
    with pytest.raises(ValueError, match="no row for 'apple'"):
        old.extend(new)
    for features in ({}, {"x": {"apple": [7]}}):
        with pytest.raises(ValueError, match="features= that gives the same"):
            old.extend(new, features=features, missing_features=0)


def test_a_table_beside_the_splits_and_the_flags(tmp_path):
    (tmp_path / "train.tsv").write_text("".join("\t".join(row) + "\n" for row in ROWS))
    (tmp_path / "x.tsv").write_text("fig\t1\nother\t2\n")
    (tmp_path / "wrong.tsv").write_text("pear\tlikes\tfig\n")
    flags = [f"--features=x={tmp_path}/x.tsv", "--missing-features=-1", "--keep-isolated"]
    flags += [f"--false-triples=train={tmp_path}/wrong.tsv"]
    assert main(["save", str(tmp_path), str(tmp_path / "out"), *flags]) == 0
    saved = KGDataset.read(tmp_path / "out")
    assert by_label(saved) == {"007": [-1], "fig": [1], "other": [2], "pear": [-1]}
    assert saved.false_triples["train"].tolist() == [[3, 0, 1]]


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize(("name", "gap"), [("x.csv", ","), ("x.csv", " , "), ("x.tsv", "\t"), ("x.txt", " ")])
def test_text_of_many_blocks_is_read_and_refused_as_a_short_one(tmp_path, monkeypatch, name, gap, is_long):
    monkeypatch.setattr("raykg.readers.text.blocks.BLOCK_CHARS", 256)
    monkeypatch.setattr("raykg.readers.text.blocks.LONG_BYTES", 0 if is_long else 1 << 30)
    graph = KGDataset(200, 1, {"train": [[0, 0, 1]]}, entity_dict=[f"e{n}" for n in range(200)])

    def read(*row_150, **options):
        rows = [("label", "a", "b"), *(row_150 if n == 150 else (f"e{n}", str(n), f"-{n}.5") for n in range(200))]
        (tmp_path / name).write_text("".join(gap.join(row) + "\n" for row in rows))
        return feature(tmp_path / name, graph, **options).tolist()

    assert read("e150", "150", "-150.5") == [[n, -n - 0.5] for n in range(200)]
    assert read("e150", "NaN", "2", missing_features=7)[150] == [7, 2]
    for row, problem in [(("1", "x"), "is no number"), (("1", "1e99"), "no finite"), (("1",), "expected 3 fields")]:
        with pytest.raises(ValueError, match=f"152.*{problem}"):
            read("e150", *row)
