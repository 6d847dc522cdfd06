"""`raykg prepare`, and `raykg run` on what it wrote."""

import re

import pytest

import raykg
from helpers import random_triples
from raykg.cli.main import main
from stores import assert_holds, write_rows

ROWS = [(f"e{h}", f"r{r}", f"e{t}") for h, r, t in random_triples(400, 30, 2)]


@pytest.fixture
def command(capsys):
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("raw") / "g.tsv", ROWS)


@pytest.fixture(scope="module")
def store(cluster, raw):
    raykg.prepare(raw, raw.with_name("store"), 2)
    return raw.with_name("store")


@pytest.mark.usefixtures("cluster")
def test_prepare_reads_as_its_flags_say(command, raw, tmp_path):
    status, out, _ = command("prepare", raw, tmp_path, "--shards=2", "--seed=3", "--drop-duplicates", "--columns=2,1,0")
    assert status == 0
    assert "30 entities, 2 relations" in out
    assert re.search(rf"Triples +train {len(set(ROWS))}\nRemoved +{400 - len(set(ROWS))} duplicates", out)
    assert_holds(raykg.open_store(tmp_path), raykg.KGDataset.read(raw, columns=(2, 1, 0), drop_duplicates=True), 2, 3)


@pytest.mark.usefixtures("cluster")
def test_prepare_splits(command, raw, tmp_path):
    assert command("prepare", raw, tmp_path, "--shards=1", "--split=0.7,0,0.3")[0] == 0
    sizes = raykg.open_store(tmp_path).splits
    assert (sizes["valid"], sizes["train"] + sizes["test"]) == (0, 400)
    assert 80 < sizes["test"] < 160


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("prepare {raw} {new}", "Missing option '--shards'"),
        ("prepare {raw} {new} --shards=2000", "--shards must be at most 1024"),
        ("prepare {raw} {new} --shards=2 --split=most", "three numbers"),
        ("prepare {raw} {new} --shards=2 --split=0.9,0.1", "three shares"),
        ("prepare {new} {new} --shards=2", "there is no file or folder"),
        ("prepare {raw} {store} --shards=2", "holds a store already"),
        ("prepare {store} {new} --shards=2", "is a store"),
        ("run {store} --shards=4", "--shards does not apply to a store, and this one has 2"),
        ("run {store} --header=true", "--header does not apply to a store"),
    ],
)
def test_mistakes_get_one_line_before_any_ray(command, raw, store, tmp_path, arguments, text):
    status, out, err = command(*arguments.format(raw=raw, store=store, new=tmp_path / "new").split())
    assert (bool(status), out) == (True, "")
    assert re.fullmatch(rf"raykg: error: .*{re.escape(text)}.*\n", err)


def test_an_unfinished_store_is_not_taken_for_raw_files(command, tmp_path):
    (tmp_path / f"data-{'0' * 16}").mkdir()
    assert "there is no store at" in command("run", tmp_path)[2]


@pytest.mark.parametrize(
    ("arguments", "n_triple"),
    [
        ("--actors=1 --shards=2 --negative-sampler=degree --filter --hrt-freq-weighting", 400),
        ("--actors=0 --partition-mode=t_shard --add-inverse-triples --layout=global", 800),
    ],
)
def test_run_serves_and_checks_a_store(command, store, arguments, n_triple):
    status, out, err = command("run", store, "--shard-bs=16", *arguments.split())
    assert status == 0, err
    assert "on 2 shards" in out
    assert f"held every triple once: {n_triple} triples" in out
