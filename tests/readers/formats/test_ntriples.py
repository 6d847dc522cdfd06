import sys

import pytest

from readers.graphs import labelled

GRAPH = r"""# A comment
<http://x.org/a#1> <urn:p> <urn:caf\u00E9> . # Another
_:b <urn:p> "a \"b\" . #c"@en .

_:b	<urn:p>	_:c.
<urn:a> <urn:p> "7"^^<urn:int> .
"""
LINKS = [("http://x.org/a#1", "urn:p", "urn:café"), ("_:b", "urn:p", "_:c")]
ROW = "<urn:a> <urn:p> <urn:b> .\n"


@pytest.fixture
def load_rdf(load):
    pytest.importorskip("pyoxigraph")
    return lambda content, **options: load("g.nt", content, **options)


def test_literals_are_skipped_and_counted(load_rdf, tmp_path):
    dataset = load_rdf(GRAPH)
    assert labelled(dataset) == LINKS
    assert (dataset.skipped_literals, dataset.skipped_rows) == ({str(tmp_path / "g.nt"): 2}, {})


def test_literals_are_kept_on_request(load_rdf):
    dataset = load_rdf(GRAPH, keep_literals=True)
    assert labelled(dataset)[1::2] == [("_:b", "urn:p", r'"a \"b\" . #c"@en'), ("urn:a", "urn:p", '"7"^^<urn:int>')]
    assert dataset.skipped_literals == {}


def test_bad_rows_and_literals_are_counted_apart(load_rdf):
    dataset = load_rdf("<urn:a> <urn:p> <urn:b>\n" + GRAPH, skip_bad_rows=True)
    assert labelled(dataset) == LINKS
    assert [*dataset.skipped_rows.values(), *dataset.skipped_literals.values()] == [1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ROW + "\n<urn:a> <urn:p> <urn:b>\n" + ROW, "line 3: this is not N-Triples"),
        (ROW + "<urn:a b> <urn:p> <urn:b> .", "line 2: this is not N-Triples"),
        (ROW + "<urn:a> <urn:p> <urn:b> <urn:graph> .", "line 2: this is not N-Triples"),
        (ROW + "<urn:a> <urn:p> <<( <urn:a> <urn:p> <urn:b> )>> .", "line 2: "),
        ('<urn:a> <urn:p> "x" .', "no training triples.*keep_literals=True"),
    ],
)
def test_refusals(load_rdf, content, message):
    with pytest.raises(ValueError, match=f"g.nt.*{message}"):
        load_rdf(content)


def test_a_missing_library_names_the_extra(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyoxigraph", None)
    with pytest.raises(ImportError, match=r"raykg\[rdf\]"):
        load("g.nt", ROW)
