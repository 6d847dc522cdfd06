"""Entity types from columns, a node table or a mapping."""

import pandas as pd
import pytest

from raykg import KGDataset
from readers.graphs import AB, ROLES, delimited, json_lines, labelled, parquet, table

TYPES = {"a": "gene", "b": "drug", "c": "gene"}
NODES = [*TYPES.items(), ("unused", "other")]
TYPED = [(*row, TYPES[row[0]], TYPES[row[2]]) for row in AB]
NAMES = (*ROLES, "x", "y")


def assert_typed(dataset):
    assert (dataset.entity_dict, dataset.type_offsets) == (["b", "a", "c"], {"drug": 0, "gene": 1})
    assert labelled(dataset) == AB


@pytest.mark.parametrize(
    ("name", "content", "type_columns"),
    [
        ("g.tsv", delimited([NAMES, *TYPED]), ("x", "y")),
        ("g.tsv", delimited(TYPED), (3, 4)),
        ("g.jsonl", json_lines(TYPED, NAMES), ("x", "y")),
        ("g.parquet", parquet(table(TYPED, NAMES)), (3, "y")),
        (
            "kg.csv",
            "relation,display_relation,x_index,x_id,x_type,y_index,y_id,y_type\nr,,a,1,gene,b,1,drug\ns,,b,1,drug,c,2,gene",
            ("x_type", "y_type"),
        ),
    ],
    ids=["header", "no header", "jsonl", "parquet", "primekg"],
)
def test_from_columns(load, name, content, type_columns):
    assert_typed(load(name, content, type_columns=type_columns))


@pytest.mark.parametrize(
    ("name", "content", "type_columns"),
    [
        ("n.tsv", delimited([("id", "name", "kind"), *((label, "", kind) for label, kind in NODES)]), None),
        ("n.csv", delimited(NODES, ";"), None),
        ("n.csv", delimited([("class", "key"), *(row[::-1] for row in NODES)], ","), ("key", "class")),
        ("n.csv", delimited([("Nodes, May",), (), ("type", "id"), *(row[::-1] for row in NODES)], ","), None),
        ("n.parquet", parquet(table(NODES, ("Entity", "Type"))), None),
        ("n.tsv", delimited([f'"{field}"' for field in row] for row in [("id", "type"), *NODES]), None),
        ("n.tsv", delimited([("id", "category", "taxon"), *NODES[1:], (*NODES[0], "human")]), None),
        ("n.jsonl", json_lines([(label, [kind]) for label, kind in NODES], ("id", "category")), None),
        ("n.jsonl", json_lines([NODES[0], *((label, [kind]) for label, kind in NODES)], ("id", "category")), None),
        ("n.csv", delimited([("key:ID", ":LABEL"), *NODES], ","), None),
    ],
    ids=["hetionet", "no header", "named", "title", "parquet", "quoted", "short rows", "lists", "some lists", "neo4j"],
)
def test_from_a_node_table(write, load, name, content, type_columns):
    assert_typed(load("g.tsv", delimited(AB), entity_types=write({name: content}) / name, type_columns=type_columns))


@pytest.mark.parametrize(
    ("name", "content", "in_nodes"),
    [("g.txt", delimited(AB, "|"), "|"), ("g.txt", delimited(AB, "|"), "\t"), ("g.jsonl", json_lines(AB), "|")],
    ids=["both", "only the triples", "only the nodes"],
)
def test_the_delimiter_may_be_the_node_tables(write, load, name, content, in_nodes):
    nodes = write({"n.txt": delimited(NODES, in_nodes)}) / "n.txt"
    assert_typed(load(name, content, entity_types=nodes, delimiter="|"))


def test_the_encoding_may_be_only_the_node_tables(write):
    nodes = write({"n.tsv": delimited(NODES).encode("utf-16")}) / "n.tsv"
    assert_typed(KGDataset.read(table(AB), entity_types=nodes, encoding="utf-16"))
    with pytest.raises(ValueError, match="encoding='utf-16' does not apply"):
        KGDataset.read(table(AB), entity_types=TYPES, encoding="utf-16")


@pytest.mark.parametrize("types", [TYPES, pd.Series(TYPES), pd.DataFrame(NODES), table(NODES, ("id", "type"))])
def test_from_memory(types):
    assert_typed(KGDataset.read(table(AB), entity_types=types))


@pytest.mark.parametrize(
    ("rows", "type_columns", "message"),
    [
        ([*TYPED, ("b", "r", "a", "gene", "gene")], ("x", "y"), r"'b' more than one type: \['drug', 'gene'\]"),
        ([*TYPED, ("b", "r", "a", "drug", "")], ("x", "y"), "line 4: the tail_type is empty"),
        (TYPED, ("x", "z"), "line 1: type_columns=.*two more columns"),
        (TYPED, ("x", "head"), "line 1: type_columns=.*two more columns"),
        (TYPED, (3, 5), "line 1: type_columns=.*two more columns"),
    ],
)
def test_bad_type_columns(load, rows, type_columns, message):
    with pytest.raises(ValueError, match=message):
        load("g.tsv", delimited([NAMES, *rows]), type_columns=type_columns)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (delimited(NODES[1:]), "no type for 1 or more of the entities, such as 'a'"),
        ("", "no type for 3 or more of the entities"),
        (delimited([*NODES, ("d", "")]), r"n\.tsv', line 5: the type is empty"),
        ("key\tname\tclass\na\tA\tgene\n", r"n\.tsv', line 1: .*Pass type_columns=\(label, type\)"),
    ],
)
def test_bad_node_table(write, content, message):
    with pytest.raises(ValueError, match=message):
        KGDataset.read(table(AB), entity_types=write({"n.tsv": content}) / "n.tsv")
