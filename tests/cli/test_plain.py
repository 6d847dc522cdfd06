"""`raykg run --plain`."""

import re

import pytest

import raykg
from helpers import assert_same_steps, copied, one_epoch, random_triples
from raykg.cli.main import main
from raykg.negatives import SameType, Uniform, Weighted


@pytest.fixture
def run(capsys):
    return lambda line: (main(["run", "--actors=0", *line.split()]), *capsys.readouterr())


def tamper(monkeypatch, change):
    honest = raykg.Loader.__iter__
    monkeypatch.setattr(raykg.Loader, "__iter__", lambda loader: map(change, honest(loader)))


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("--negatives=32 --filter", {"negatives": Uniform(32), "corrupt": "tail", "filter": "test"}),
        ("--negative-sampler=typed --corruption-scheme=h", {"negatives": SameType(32), "corrupt": "head"}),
        (
            "--negative-sampler=degree --negatives=5 --flat-negative-format --corruption-scheme=ht --neighbors=3,-1",
            {"negatives": Weighted(5, shared=True), "corrupt": "both", "neighbors": [3, -1]},
        ),
        (
            "--negative-sampler=none --add-inverse-triples --hrt-freq-weighting --no-shuffle",
            {"inverse": True, "subsampling_weights": True, "shuffle": False},
        ),
    ],
)
def test_it_serves_and_checks_the_same_bytes_as_the_api(run, monkeypatch, line, arguments):
    graph = raykg.generated_graph()
    expected = one_epoch(raykg.TripleLoader(graph, "test", batch_size=300, seed=7, num_actors=0, **arguments))
    served = []
    tamper(monkeypatch, lambda batch: served.append(copied(batch)) or batch)
    status, out, err = run(f"--plain --split=test --seed=7 --batch-size=300 {line}")
    assert (status, err) == (0, "")
    assert_same_steps(served[-len(expected) :], expected)
    n_triple = sum(len(batch["head"]) for batch in expected)
    assert f"the epoch held every triple once: {n_triple:,} triples" in out
    assert f"triples a second ({n_triple:,} in" in out


def spoil(batch):
    if batch.position == (1, 0):
        batch.relation[0] ^= 1
    return batch


def test_one_wrong_triple_fails_the_run(run, monkeypatch):
    tamper(monkeypatch, spoil)
    status, _, err = run("--plain --epochs=2")
    assert status == 1
    assert "epoch 2 of 2 did not hold every triple once: some are not the graph's" in err


@pytest.mark.usefixtures("cluster")
def test_a_store_is_served_from_actors_and_checked(run, monkeypatch, tmp_path):
    raykg.prepare(raykg.KGDataset(30, 2, {"train": random_triples(400, 30, 2)}), tmp_path, 2)
    status, out, err = run(f"{tmp_path} --plain --actors=1 --add-inverse-triples --filter --batch-size=64")
    assert status == 0, err
    assert "held every triple once: 800 triples" in out
    tamper(monkeypatch, spoil)
    assert "some are not the graph's" in run(f"{tmp_path} --plain --epochs=2")[2]


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("--batch-size=8", "--batch-size does not apply without --plain"),
        ("--neighbors=5", "--neighbors does not apply without --plain"),
        ("--plain --shards=4", "--shards does not apply to --plain"),
        ("--plain --layout=global", "--layout does not apply to --plain"),
        ("--plain --negative-sampler=none --filter", "--filter does not apply"),
        ("--plain --neighbors=some", "as 15,10 does"),
        ("--plain --split=dev", "not 'dev'"),
    ],
)
def test_bad_usage_gets_one_line(run, line, text):
    status, out, err = run(line)
    assert (status, out) == (2, "")
    assert re.fullmatch(rf"raykg: error: .*{re.escape(text)}.*\n", err)


def test_types_that_are_not_ranges_need_plain_batches(run, tmp_path):
    graph = raykg.KGDataset(200, 5, {"train": random_triples()}, entity_types=[0, 1] * 100)
    graph.save(tmp_path)
    status, _, err = run(f"{tmp_path} --negative-sampler=typed")
    assert status == 2
    assert re.search("one range of ids.*--plain.*SameType", err)
    assert run(f"{tmp_path} --negative-sampler=typed --plain")[0] == 0
