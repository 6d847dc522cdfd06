"""Extra columns and vocabularies on the command line, and `raykg save`."""

import json
import re
from pathlib import Path

import pytest

import raykg
from raykg.cli.main import main
from stores import assert_reads_alike, write_rows

ROWS = [
    ("head", "relation", "tail", "when", "score"),
    ("m", "r", "n", "2014-02-01", "0.5"),
    ("m", "r", "n", "2014-01-01", "inf"),
    ("m", "r", "n", "2014-02-01", "0.5"),
    ("n", "r", "o", "", ""),
]
EXTRA = "--extra=time=3,score"


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("g.tsv"), ROWS)
    write_rows(Path("more.tsv"), [("o", "r", "m"), ("a", "r", "m")])
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_inspect_shows_the_columns(command):
    _, out, _ = command(f"inspect g.tsv {EXTRA}")
    assert re.search(r"Columns +time: int32 ids of 2 values, 2014-01-01 to 2014-02-01, 1 missing\n", out)
    assert re.search(r"score: float64, 0.5 to inf, 1 missing\n", out)
    assert "Columns" not in command("inspect more.tsv")[1]


def test_flags_say_how_to_read_dates_and_codes(command):
    write_rows(Path("us.tsv"), [(*"arb", "1/2/14", "007"), (*"arb", "12/31/13", "7"), (*"arb", "-431-01-01", "7")])
    line = "inspect us.tsv --extra=day=3,code=4"
    assert "pass --text-columns 'code'" in command(line)[2]
    assert "pass --date-format false" in command(f"{line} --text-columns=code")[2]
    assert "3 values, -431-01-01 to 12/31/13" in command(f"{line} --text-columns=code --date-format=false")[1]
    assert "3 values, -0431-01-01 to 2014-01-02" in command(f"{line} --text-columns=code --date-format=%m/%d/%y")[1]


@pytest.mark.usefixtures("cluster")
def test_inspect_says_the_same_of_a_store(command):
    assert re.search(
        r"Columns +time \(int32\), score \(float64\)", command(f"prepare g.tsv store --shards=4 {EXTRA}")[1]
    )
    raw, stored = (json.loads(command(f"inspect --json {data}")[1]) for data in (f"g.tsv {EXTRA}", "store"))
    assert raw["columns"] == stored["columns"]
    assert raw["columns"]["score"] == {
        "dtype": "float64",
        "labels": None,
        "missing": 1,
        "lowest": 0.5,
        "highest": "inf",
    }
    assert raw["splits"] == stored["splits"] == {"train": {"triples": 4, "duplicates": 1}}
    assert command("prepare more.tsv grown --shards=4 --vocabulary=store")[0] == 0
    assert raykg.open_store("grown").entity_dict == list("mnoa")
    assert "4 entities" in command("inspect more.tsv --vocabulary=store")[1]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (
            "--split=0.6,0.2,0.2 --split-by=tail --split-relations=r0,r2",
            {"split": (0.6, 0.2, 0.2), "split_by": "tail", "split_relations": ["r0", "r2"]},
        ),
        ("--time=3 --split-at=6,8", {"time": 3, "split_at": (6, 8)}),
    ],
)
def test_save_splits_as_read_does(command, tmp_path, flags, options):
    (tmp_path / "long.tsv").write_text("".join(f"e{i % 37}\tr{i % 3}\te{i * 7 % 41}\t{i % 10}\n" for i in range(300)))
    assert command(f"save long.tsv saved --columns=0,1,2 {flags}")[0] == 0
    expected = raykg.KGDataset.read("long.tsv", columns=(0, 1, 2), **options)
    assert_reads_alike(raykg.KGDataset.read("saved"), expected)
    found = json.loads(command("inspect saved --json")[1])["splits"]["test"]
    assert found == {"triples": expected.splits["test"], **expected.audit()["test"]}


def test_save_keeps_a_graph_for_later_commands(command):
    assert command(f"save g.tsv saved {EXTRA} --split=1,0,0")[0] == 0
    expected = raykg.KGDataset.read("g.tsv", extra={"time": 3, "score": "score"}, split=(1, 0, 0))
    assert_reads_alike(raykg.KGDataset.read("saved"), expected)
    assert "score: float64" in command("inspect saved")[1]
    assert "4 entities" in command("inspect more.tsv --vocabulary=saved")[1]
    assert "warning: skipped 1 triple of train" in command("inspect more.tsv --vocabulary=saved --unknown=skip")[2]
    assert "such as 'a'. Pass --unknown 'skip'" in command("inspect more.tsv --vocabulary=saved --unknown=error")[2]


@pytest.mark.parametrize(
    ("flag", "text"),
    [("--extra=3", "a name of its own"), ("--extra=a=3,a=4", "a name of its own"), ("--unknown=skip", "--vocabulary")],
)
def test_mistakes_name_the_flag(command, flag, text):
    status, _, err = command(f"inspect g.tsv {flag}")
    assert status
    assert text in err
