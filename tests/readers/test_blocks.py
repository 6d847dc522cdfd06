"""Parsing a whole block at once gives what the slow way does, which looks at each line."""

import numpy as np
import pytest

from raykg import KGDataset
from raykg.readers.formats import id_folders, json, rdf
from raykg.readers.text import blocks, delimited
from readers.graphs import delimited as as_text
from readers.graphs import json_lines, labelled

GOOD_IRIS = ["<u:a> <u:r> <u:b> .", "<u:é{|}> <u:s> <u:a#b#c> ."]
CASES = {
    "g.nt": (
        GOOD_IRIS,
        [
            *['<u:a> <u:r> "a <b> ." .', "_:x <u:r> <u:b> .", r"<u:\u00e9> <u:r> <u:b> .", "<u:a>\t<u:r> <u:c>.", ""],
            *["# <u:a> <u:r> <u:b> .", "  <u:d> <u:r> <u:b> .", "<u:e> <u:r> <u:b> . # note", "<> <u:r> <u:b> ."],
            *["x<u:a> <u:r> <u:b> .", "<u:a>x <u:r> <u:b> .", "<u:a> <u:r> <u:b> ,", "<u:a> <u:r> <u:b> ..", "<u:a> ."],
            *["<u:a> <u:r> x<u:b> .", "<u:a b> <u:r> <u:b> .", "<u:a> <u:r> <u:b> <u:g> ."],
        ],
    ),
    "g.nq": (["<u:a> <u:r> <u:b> <u:g> ."], [*GOOD_IRIS, '<u:a> <u:r> "a" <u:g> .', "<u:a> <u:r> <u:c> _:g ."]),
    "g.jsonl": (
        ['{"head": "a", "relation": "r", "tail": "b"}'],
        [
            *['{"head":1,"relation":"r","tail":-20}', '{"head": "a", "relation": "r", "tail": 1.5}'],
            *[r'{"head": "{\"tail\": 5}", "relation": "r", "tail": 7}', '{"head": "a", "relation": "r", "tail": -0}'],
            '{"head": "a", "x": {"tail": 3}, "relation": "r", "tail": 07}',
        ],
    ),
    "train.del": (["0\t1\t2", "3 0 007"], ["", "1  0 2 ", "1 2", "1 2 3 4", "0x1 0 1", "+1 0 1", "1 0 ", "1.0 0 1"]),
    "g.tsv": (
        ["a\tr\tb", "c d\tr\té"],
        ["", "a\tr", "a\tr\tb\tx", "b\tr\tc\t", " \t ", "a\t\tb", " e\tr\tb ", "\t\t\t\t"],
    ),
    "g.csv": (['"a",r,"b,c"', "c d,r,e"], ['" a",r,"b "', "a ,r, b", '"\t",r,b', '"a""",r,"x\ny"', "a,r", '"",r,b']),
}


def outcome(path):
    graph = KGDataset.read(path, skip_bad_rows=True)
    triples = labelled(graph, "train") if graph.entity_dict else graph.triples["train"].tolist()
    return triples, graph.skipped_rows, graph.skipped_literals


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("long_bytes", [0, 1 << 20])
def test_odd_lines_among_good_ones(tmp_path, monkeypatch, name, end, long_bytes):
    monkeypatch.setattr(blocks, "LONG_BYTES", long_bytes)
    monkeypatch.setattr(rdf, "_SHORT_BYTES", long_bytes)
    if name.startswith("g.n"):
        pytest.importorskip("pyoxigraph")
    (good, odd), rng = CASES[name], np.random.default_rng(0)
    # Most blocks have one odd line, and some have two.
    lines = [*good * 3, *(line for each in odd for line in [*good * 6, each]), *rng.choice(good + odd, 30)]
    (tmp_path / name).write_bytes(end.join(lines).encode())
    monkeypatch.setattr(blocks, "BLOCK_CHARS", 4 * len(end.join(good)))
    fast = outcome(tmp_path if name == "train.del" else tmp_path / name)
    for piece in (rdf.RdfLines, json.JsonLines):
        monkeypatch.setattr(piece, "_parse_block", blocks.LinePiece._parse_block)
    for piece in (delimited.DelimitedPiece, id_folders.IdTriples):
        monkeypatch.setattr(piece, "_read_clean", lambda *_: None)
    assert fast == outcome(tmp_path if name == "train.del" else tmp_path / name)
    assert len(fast[0]) > 6 * len(odd)


@pytest.mark.parametrize("name", ["g.tsv", "g.csv", "g.jsonl"])
def test_a_long_file_keeps_its_extra_columns_and_their_gaps(load, monkeypatch, name):
    monkeypatch.setattr(blocks, "LONG_BYTES", 0)
    names, rows = ("head", "relation", "tail", "note"), [(f"a{n}", "r", "b", ["x", "", "yz"][n % 3]) for n in range(9)]
    texts = {
        "g.tsv": as_text([names, *rows]),
        "g.csv": as_text([[f'"{field}"' for field in row] for row in (names, *rows)], ","),
        "g.jsonl": json_lines(rows, names),
    }
    graph = load(name, texts[name], extra=["note"])
    assert labelled(graph) == [row[:3] for row in rows]
    assert graph.extra_dict["note"][graph.extra["train"]["note"]] == [row[3] or None for row in rows]
