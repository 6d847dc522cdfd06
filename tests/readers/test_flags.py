"""The readers' options as flags of `raykg run`."""

import inspect

import pytest

from raykg import KGDataset
from raykg.cli.flags import READING, SPLITTING, in_flags
from raykg.cli.main import main
from readers.graphs import delimited, ntriples, parquet, table

IDS = [(n % 7, n % 2, n % 5) for n in range(70)]
ROWS = [(f"urn:e{h}", f"urn:r{r}", f"urn:e{t}") for h, r, t in IDS]


@pytest.fixture
def run(write, capsys, monkeypatch):
    def run(files, *arguments):
        monkeypatch.chdir(write(files))
        status = main(["run", "--actors=0", *arguments])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed.out + printed.err

    return run


def test_every_option_is_a_flag():
    assert {"path", *(flag.name for flag in READING + SPLITTING)} == set(inspect.signature(KGDataset.read).parameters)


def test_a_folder_of_ids_without_its_duplicates(run):
    assert "every triple once: 70 triples" in run({"train.del": delimited(IDS * 2)}, ".", "--drop-duplicates")


def test_types_from_a_node_table(run):
    nodes = delimited([("key", "class"), *((f"urn:e{n}", n % 2) for n in range(7))])
    files = {"g.parquet": parquet(table(ROWS)), "n.tsv": nodes}
    assert "7 entities of 2 types" in run(files, "g.parquet", "--entity-types=n.tsv", "--type-columns=key,class")


def test_skipped_literals_are_reported(run):
    pytest.importorskip("pyoxigraph")
    files = {"g.nt": ntriples(ROWS) + '<urn:e0> <urn:name> "Zero" .'}
    assert "skipped 1 triple with a literal. To keep literals, pass --keep-literals\n" in run(files, "g.nt")
    assert "8 entities, 3 relations" in run(files, "g.nt", "--keep-literals")


def test_an_error_names_the_flags_that_settle_it(run, write, capsys):
    files = {"g.csv": delimited([("user_id", "item_id"), *((h, t) for h, _, t in IDS)], ",")}
    assert main(["run", "--actors=0", str(write(files) / "g.csv"), "--header=true"]) != 0
    assert "pass --id-spaces 'user','item'" in capsys.readouterr().err
    assert "12 entities of 2 types" in run(files, "g.csv", "--header=true", "--id-spaces=user,item")
    assert "7 entities" in run(files, "g.csv", "--header=true", "--id-spaces=false")


def test_false_triples_in_ragged_rows_between_spaces(run):
    rows = [(*row, " ", (1, -1)[n % 2], *["note"] * (n % 3)) for n, row in enumerate(ROWS)]
    printed = run({"g.txt": delimited(rows, " ")}, "g.txt", "--delimiter=whitespace", "--ragged", "--truth-column=3")
    assert "every triple once: 35 triples" in printed
    assert "skipped 35 triples marked as false" in printed


def test_keywords_in_a_message_become_flags():
    message = "pass columns=(0, 1), extra={'weight': 2, 'time': 'when'}, or ragged=True"
    assert in_flags(message, READING) == "pass --columns 0,1, --extra 'weight'=2,'time'='when', or --ragged"
