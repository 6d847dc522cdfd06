"""Parquet, Arrow and JSON Lines."""

import datetime
import gzip
import json

import pyarrow as pa
import pytest

from raykg import KGDataset
from readers.graphs import AB, ROLES, arrow, json_lines, labelled, parquet, table

ROW = '{"head": "a", "relation": "r", "tail": "b"}\n'
SAVERS = {
    "g.parquet": lambda rows, names: parquet(table(rows, names)),
    "g.arrow": lambda rows, names: arrow(table(rows, names)),
    "g.jsonl": json_lines,
    "g.json": lambda rows, names: json.dumps([dict(zip(names, row)) for row in rows], indent=2),
}


@pytest.fixture(params=SAVERS)
def load_rows(request, load):
    return lambda rows, names=ROLES, **options: load(request.param, SAVERS[request.param](rows, names), **options)


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["Object", "score", "Subject", "Predicate"], {}),
        (["y", "score", "x", "kind"], {"columns": ("x", "kind", "y")}),
        (["y", "score", "x", "kind"], {"columns": (2, 3, 0)}),
    ],
)
def test_columns_by_name_or_position(load_rows, names, options):
    assert labelled(load_rows([(t, 0.5, h, r) for h, r, t in AB], names, **options)) == AB


def test_labels_are_text_as_written(load_rows):
    assert labelled(load_rows([(" nan ", 7, "2020-01-01"), ("007", 10, "2020-01-02")])) == [
        (" nan ", "7", "2020-01-01"),
        ("007", "10", "2020-01-02"),
    ]


@pytest.mark.parametrize(
    ("rows", "names", "options", "message"),
    [
        (AB, "xyz", {}, r"\['x', 'y', 'z'\] have no known names. Pass columns="),
        (AB, "xyz", {"columns": ("x", "y", "w")}, "must have each of columns="),
        (AB, "xyz", {"columns": (0, 1, 3)}, "three different columns"),
        ([*AB, ("a", None, "b")], ROLES, {}, "(row|line) 3: the relation is null"),
        ([("a", "r", 1.0)], ROLES, {}, "tail.* integer"),
        ([("a", "r", True)], ROLES, {}, "tail.* integer"),
        ([("a", "r", "x" * (2**20 + 1))], ROLES, {}, "(row|line) 1: the tail is longer than the limit"),
    ],
)
def test_refusals(load_rows, rows, names, options, message):
    with pytest.raises(ValueError, match=rf"g\.\w+'.*{message}"):
        load_rows(rows, names, **options)


def test_an_option_for_text_is_not_ignored(load_rows):
    with pytest.raises(ValueError, match="delimiter=';' does not apply"):
        load_rows(AB, delimiter=";")


@pytest.mark.parametrize(("name", "save"), [("g.parquet", parquet), ("g.arrow", arrow)])
class TestBinary:
    def test_dictionaries_and_large_strings(self, load, name, save):
        head, relation, tail = table(AB).columns
        columns = [head.cast(pa.large_string()), relation.dictionary_encode(), tail]
        assert labelled(load(name, save(pa.table(columns, names=ROLES)))) == AB

    def test_a_truncated_file_is_named(self, load, name, save):
        with pytest.raises(ValueError, match=f"{name}': could not be read as"):
            load(name, save(table(AB))[:-9])

    def test_text_that_is_not_utf_8_is_refused(self, load, name, save):
        bad = table(AB).set_column(0, "head", pa.array([b"a", b"\xe9"]).view(pa.string()))
        with pytest.raises(ValueError, match=f"{name}'.*UTF8"):
            load(name, save(bad))

    def test_an_empty_test_split_is_fine(self, write, name, save):
        folder = write({f"train/{name}": save(table(AB)), f"test/{name}": save(table(AB)[:0])})
        assert labelled(KGDataset.read(folder), "test") == []


def test_a_parquet_folder_is_one_table(write):
    files = {f"g.parquet/part-{n}.snappy.parquet": parquet(table([row])) for n, row in enumerate(AB)}
    assert labelled(KGDataset.read(write({**files, "g.parquet/_SUCCESS": ""}) / "g.parquet")) == AB


@pytest.mark.parametrize("name", SAVERS)
def test_hive_folders_give_columns(write, name):
    files = {f"relation={r}%2F/{name}": SAVERS[name]([(h, t, 0.5)], ("head", "tail", "score")) for h, r, t in AB}
    assert labelled(KGDataset.read(write(files))) == [(h, f"{r}/", t) for h, r, t in AB]


def test_json_strings_among_integers_stay_as_written(load):
    rows = [("007", 1, 2**70), *[(7, 1, 2)] * 150]
    assert labelled(load("g.jsonl", json_lines(rows)))[:2] == [("007", "1", str(2**70)), ("7", "1", "2")]


def test_json_as_people_write_it(load):
    content = "\ufeff\r\n" + ROW + '\n {"tail": 7, "x": [{}], "head": "\\u00e9", "relation": "r"}'
    assert labelled(load("g.jsonl", content)) == [("a", "r", "b"), ("é", "r", "7")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"head": "a"\n}', "line 1: expected an array of triples, or one whole object on each line"),
        (f"[\n{ROW[:-1]}\n{ROW}]", "line 3: this is not JSON"),
        (f"[{ROW}, 7]", "row 2: expected all objects or all arrays"),
        ('[["a", "r", "b"], ["a", "r"]]', "row 2: expected 3 fields"),
        (ROW * 200 + ROW.replace("}", ', "split": "test"}'), "line 201: this row names its split"),
        (ROW + '\n{"head": "a", "relation": "r"}', "line 3: there is no 'tail'"),
        (ROW + '{"head": "a", "relation": "r", "tail', "line 2: this is not JSON"),
        (ROW + '["a", "r", "b"]', "line 2: this is no JSON object"),
        ("null\n" + ROW, "line 1: this is no JSON object"),
        (ROW + "null\n", "line 2: this is no JSON object"),
        (ROW + ROW.replace('"b"', '"\\udc00"'), "line 2: .*surrogate"),
    ],
)
def test_bad_json(load, content, message):
    with pytest.raises(ValueError, match=f"g.jsonl', {message}"):
        load("g.jsonl", content)


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(AB),
        "\ufeff\n" + json.dumps(AB, indent=1),
        json.dumps([ROLES[::-1], *(row[::-1] for row in AB)]),
        "\n".join(map(json.dumps, AB)),
    ],
)
def test_json_arrays_of_triples(load, content):
    assert labelled(load("g.json", content)) == AB
    assert labelled(load("g.json.gz", gzip.compress(content.encode("utf-16")), encoding="utf-16")) == AB


def test_a_json_array_may_mix_integers_and_text(load):
    assert labelled(load("g.json", '[[7, "r", "007"], ["a", "r", 7]]')) == [("7", "r", "007"), ("a", "r", "7")]


def test_a_negated_edge_is_noticed_far_down(load):
    assert len(labelled(load("g.jsonl", ROW * 200 + ROW.replace("}", ', "negated": true}')))) == 200


@pytest.mark.parametrize("name", ["parquet.gz", "parquet.gzip", "parquet.snappy", "snappy.parquet", "parquet.zstd"])
def test_a_name_may_tell_of_the_compression_inside_parquet(write, name):
    assert labelled(KGDataset.read(write({f"train.{name}": parquet(table(AB), compression="gzip")}))) == AB


def test_parquet_that_was_compressed_afterwards_is_refused(load):
    with pytest.raises(ValueError, match="unpack this first"):
        load("g.parquet.gz", gzip.compress(parquet(table(AB))))


@pytest.mark.parametrize("store_schema", [False, True])
def test_int96_times_neither_wrap_nor_merge(load, store_schema):
    def read(times):
        rows = table(AB).append_column("time", times)
        content = parquet(rows, use_deprecated_int96_timestamps=True, store_schema=store_schema)
        return load("g.parquet", content, extra=["time"])

    far = read(pa.array([datetime.datetime(year, 1, 1) for year in (9999, 1066)]))
    assert [far.extra_dict["time"][each].year for each in far.extra["train"]["time"]] == [9999, 1066]
    assert read(pa.array([2, 1], pa.timestamp("ns"))).extra["train"]["time"].tolist() == [1, 0]


def test_the_types_that_polars_writes(tmp_path):
    pl = pytest.importorskip("polars")
    triples = pl.from_arrow(table(AB)).with_columns(
        pl.col("relation").cast(pl.Categorical), pl.col("head").cast(pl.Enum(["b", "a"])), note=pl.col("tail")
    )
    triples.with_columns(pl.col("note").cast(pl.Categorical)).write_ipc(tmp_path / "g.feather")
    for kind in pl.List(pl.String), pl.List(pl.Categorical), pl.Array(pl.String, 2):
        nodes = pl.DataFrame(
            {"id": list("abc"), "category": pl.Series([list("xy"), list("xz"), list("xy")]).cast(kind)}
        )
        nodes.write_ipc(tmp_path / "nodes.feather")
        for types in nodes, tmp_path / "nodes.feather", nodes.to_dicts():
            dataset = KGDataset.read(tmp_path / "g.feather", entity_types=types, extra=["note"])
            assert (labelled(dataset), dataset.type_offsets) == (AB, {"x|y": 0, "x|z": 2})
            assert list(dataset.extra_dict["note"]) == ["b", "c"]


@pytest.mark.parametrize(
    ("log", "kind"),
    [("_delta_log/0.json", "Delta Lake"), (".hoodie/0.commit", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
@pytest.mark.parametrize("path", ["", "train/data", "train/data/y=1", "train/data/*/*.parquet", "**/*.parquet"])
def test_a_table_with_old_versions_is_refused(write, log, kind, path):
    folder = write({"train/data/y=1/0.parquet": parquet(table(AB)), f"train/{log}": "{}"})
    with pytest.raises(ValueError, match=f"train': this is a table of {kind}.*live rows"):
        KGDataset.read(folder / path)


@pytest.mark.parametrize("name", ["g.txt", "g.tsv.gz", "g.parquet", "g.json"])
def test_a_git_lfs_pointer_is_named(load, name):
    with pytest.raises(ValueError, match="Git LFS pointer"):
        load(name, "version https://git-lfs.github.com/spec/v1\noid sha256:3f\nsize 48211\n")
