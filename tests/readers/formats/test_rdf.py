import sys

import pytest

from readers.graphs import gzipped, labelled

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


XML = """<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:u="urn:">
<rdf:Description rdf:about="urn:a"><u:p rdf:resource="urn:b"/><u:name>A</u:name></rdf:Description>
</rdf:RDF>"""
TURTLE = '@prefix u: <urn:> .\nu:a u:p u:b ;\n  u:name """A\n""" .\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("g.ttl", TURTLE),
        ("g.ttl.gz", gzipped(TURTLE)),
        ("g.trig", '<urn:g> { <urn:a> <urn:p> <urn:b>, "A" }'),
        ("g.nq", '<urn:a> <urn:p> <urn:b> <urn:g> .\n<urn:a> <urn:p> "A" .'),
        ("g.rdf", XML),
    ],
)
def test_other_syntaxes(load, name, content):
    pytest.importorskip("pyoxigraph")
    dataset = load(name, content)
    assert (labelled(dataset), list(dataset.skipped_literals.values())) == ([("urn:a", "urn:p", "urn:b")], [1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("g.ttl", TURTLE + "u:a u:p .", "line 5: this is not Turtle"), ("g.rdf", XML[:-10], "line 3: this is not XML")],
)
def test_a_broken_document_is_refused(load, name, content, message):
    pytest.importorskip("pyoxigraph")
    with pytest.raises(ValueError, match=f"{name}', {message}"):
        load(name, content)


def test_unnamed_nodes_get_lasting_labels_of_their_own(load):
    pytest.importorskip("pyoxigraph")
    one, again, other = (labelled(load("g.ttl", f"<urn:a> <urn:p> [], [], _:{name} .")) for name in "xxy")
    assert one == again
    assert len({tail for _, _, tail in one + other}) == 6


def test_iris_need_only_follow_the_grammar(load_rdf):
    assert labelled(load_rdf("<fig> <urn:p> <http://x.org/#a#b%> .")) == [("fig", "urn:p", "http://x.org/#a#b%")]


def test_relative_iris_stay_relative(load):
    pytest.importorskip("pyoxigraph")
    rows = labelled(load("g.ttl", "\ufeff@prefix : <#> .\n:a :p <b>, <../b>, </b>, <//host/b>, <> ."))
    assert rows == [("#a", "#p", tail) for tail in ("b", "../b", "/b", "//host/b", "<>")]


def test_a_name_that_looks_made_up_is_kept(load):
    pytest.importorskip("pyoxigraph")
    name = "_:" + "abcdef0123456789" * 2
    assert labelled(load("g.ttl", f"{name} <urn:p> [] ."))[0][0] == name
