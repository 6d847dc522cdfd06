"""The command, in this process and without Ray."""

import re
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

import raykg
from helpers import assert_same_steps, copied, in_process, one_epoch
from raykg import generated_graph
from raykg.cli.main import main
from raykg.kernels.positives import gather

ROWS = [(f"e{i % 37}", f"r{i % 3}", f"e{i * 7 % 41}") for i in range(200)]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys):
    return lambda *arguments: Outcome(main(["run", "--actors=0", *map(str, arguments)]), *capsys.readouterr())


@pytest.fixture
def write(tmp_path):
    def write(name="train.tsv", rows=ROWS, delimiter="\t", encoding="utf-8"):
        (tmp_path / name).write_text("".join(delimiter.join(row) + "\n" for row in rows), encoding)
        return tmp_path / name

    return write


def tamper(monkeypatch, change):
    """Passes each batch that a loader hands out through `change`."""
    honest = raykg.Loader.__iter__
    monkeypatch.setattr(raykg.Loader, "__iter__", lambda loader: map(change, honest(loader)))


def assert_one_error(outcome, status, text):
    assert outcome.status == status
    assert re.fullmatch(r"raykg: error: .*\n", outcome.err)
    assert text in outcome.err


def test_without_data_it_serves_the_generated_graph(run):
    n_triple = len(generated_graph().triples["train"])
    status, out, err = run("--epochs=3")
    assert (status, err) == (0, "")
    assert f"each of 3 epochs held every triple once: {n_triple:,} triples" in out
    assert f"triples a second ({3 * n_triple:,} in" in out
    assert re.search(r"negative +int32 +\[8, 4, 4, 512, 32\]", out)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--shards=2 --shard-bs=64 --batches-per-step=3 --negatives=5", r"negative +int32 +\[3, 2, 2, 64, 5\]"),
        ("--flat-negative-format --corruption-scheme=ht", r"negative +int32 +\[8, 4, 4, 2, 32\]"),
        ("--negative-sampler=none", r"\A(?!.*negative)"),
        ("--filter", r"negative_mask +bool"),
        ("--hrt-freq-weighting", r"triple_weight +float32 +\[8, 4, 512\]"),
        ("--layout=ipu", r"head +int32 +\[32, 4, 128\]"),
        ("--layout=global", r"corrupt_head +bool"),
        ("--partition-mode=t_shard", r"head +int32 +\[8, 4, 512\]"),
        ("--split=valid --add-inverse-triples", r"of valid and its inverses"),
    ],
)
def test_flags_shape_the_batches(run, arguments, expected):
    status, out, err = run(*arguments.split())
    assert (status, err) == (0, "")
    assert re.search(expected, out, re.DOTALL)
    assert "the epoch held every triple once" in out


@pytest.mark.parametrize("kind", ["random", "degree", "typed"])
def test_it_serves_the_same_bytes_as_the_api(run, monkeypatch, kind):
    dataset = generated_graph()
    sharding = raykg.Sharding.create(dataset.n_entity, 4, 7, dataset.type_offsets)
    triples = raykg.PartitionedTripleSet.create_from_dataset(dataset, "test", sharding)
    negatives = {
        "random": raykg.RandomShardedNegativeSampler(32, sharding, 7, "h", True),
        "degree": raykg.WeightedShardedNegativeSampler(raykg.degree_weights(triples), 32, sharding, 7, "h", True),
        "typed": raykg.TypeBasedShardedNegativeSampler(triples.types, 32, sharding, "h", True, 7),
    }
    with in_process(raykg.RigidShardedBatchSampler(triples, negatives[kind], 16, 8, 7), shuffle=False) as loader:
        expected = one_epoch(loader)

    served = []
    tamper(monkeypatch, lambda batch: served.append(copied(batch)) or batch)
    arguments = "--split=test --seed=7 --shard-bs=16 --corruption-scheme=h --local-sampling --no-shuffle"
    assert run(f"--negative-sampler={kind}", *arguments.split()).status == 0
    assert_same_steps(served[-len(expected) :], expected)


def test_a_run_with_an_empty_cache_says_that_kernels_are_compiled(run, monkeypatch, tmp_path):
    assert run().status == 0
    assert "compiling" not in run().out
    monkeypatch.setattr(gather._cache, "_cache_path", str(tmp_path))
    assert "compiling" in run().out


def test_the_check_does_not_apply_to_the_random_sampler(run):
    status, out, _ = run("--sampler=random")
    assert status == 0
    assert "does not apply" in out
    assert "triple_mask" not in out


def test_one_wrong_triple_in_a_later_epoch_fails_the_run(run, monkeypatch):
    def spoil(batch):
        if batch.position == (1, 0):
            batch.relation[tuple(np.argwhere(batch.triple_mask.numpy())[0])] += 1
        return batch

    tamper(monkeypatch, spoil)
    outcome = run("--epochs=3")
    assert_one_error(outcome, 1, "epoch 2 of 3 did not hold every triple once: some are not the graph's")
    assert "held every triple once" not in outcome.out


@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ({}, []),
        ({"name": "train.dat", "delimiter": "|"}, ["--format=csv", "--delimiter=|"]),
        ({"name": "train.csv"}, [r"--delimiter=\t"]),
        ({"encoding": "utf-16"}, ["--encoding=utf-16"]),
        ({"rows": [("from", "how", "to"), *ROWS]}, ["--header=True"]),
        ({"rows": [("Title",), ("from", "how", "to"), *ROWS]}, ["--header=2"]),
        ({"rows": [("head", "relation", "tail"), *ROWS]}, ["--header=true"]),
        ({"rows": [("x", h, t, r) for h, r, t in ROWS]}, ["--columns=1,3,2", "--header=false"]),
        ({"rows": [("a", "b, c", "d"), *ROWS]}, ['--columns=a, "b, c", d']),
    ],
)
def test_the_readers_flags(run, write, file, arguments):
    status, out, err = run(write(**file), *arguments)
    assert (status, err) == (0, "")
    assert "41 entities, 3 relations" in out
    assert "held every triple once: 200 triples" in out


def test_a_bad_row_is_an_error_or_if_skipped_a_warning(run, write):
    path = write(rows=[*ROWS, ("a", "b")])
    assert_one_error(run(path), 1, "line 201")
    status, _, err = run(path, "--skip-bad-rows")
    assert (status, err) == (0, f"raykg: warning: '{path}': skipped 1 bad row\n")


@pytest.mark.parametrize(
    ("file", "arguments", "text"),
    [
        (
            {"rows": [*ROWS, ("header=2", "it's")]},
            [],
            """['header=2', "it's"]. To leave out bad rows, pass --skip-bad-rows\n""",
        ),
        ({"name": "format=1.tsv", "encoding": "utf-16"}, [], "/format=1.tsv', line 1"),
        ({"encoding": "utf-16"}, [], "the file's own encoding, such as --encoding 'utf-16' or"),
        ({"delimiter": ","}, [], "pass --delimiter ','"),
        ({"rows": [("from", "how", "to"), *ROWS]}, [], "pass --header true, and --columns unless the order"),
        ({"rows": ["wxyz"]}, [], "no known header: ['w', 'x', 'y', 'z']. Pass --columns head,relation,tail, as"),
        ({}, ["--columns=0,1,1"], "--columns 0,1,1 must pick"),
    ],
)
def test_a_readers_error_names_flags(run, write, file, arguments, text):
    assert_one_error(run(write(**file), *arguments), 1, text)


def test_a_samplers_warning_is_one_line(run):
    status, _, err = run("--shards=3")
    assert status == 0
    assert re.fullmatch(r"raykg: warning: each device gets 513 triples, not --shard-bs 512; .*\n", err)


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("--shards=0", 2, "--shards"),
        ("--epochs=many", 2, "'many' is not a valid integer."),
        ("--shard", 2, "--shard"),
        ("--layout=wide", 2, "'bess', 'global', 'ipu'"),
        ("--split=dev", 2, "('train', 'valid', 'test'), not 'dev'"),
        ("--header=maybe", 2, "true, false or"),
        ("--skip-bad-rows", 2, "--skip-bad-rows does not apply without DATA"),
        ("--negative-sampler=none --filter", 2, "--filter does not apply"),
        ("--negative-sampler=none --negatives=32", 2, "--negatives does not apply"),
        ("--negative-sampler=typed --flat-negative-format", 2, "--flat-negative-format does not apply"),
        ("--buffer-bytes=100", 1, "more than --buffer-bytes 100. "),
        ("--timeout=0", 1, "error: --timeout must be"),
        ("no/such/folder", 1, "no/such/folder"),
    ],
)
def test_bad_arguments_get_one_line(run, arguments, status, text):
    assert_one_error(run(*arguments.split()), status, text)


def test_typed_negatives_need_types(run, write):
    assert_one_error(run(write(), "--negative-sampler=typed"), 2, "needs entity types")


@pytest.mark.parametrize(
    ("error", "text"),
    [(TimeoutError("no answer\n  in time"), ": no answer in time"), (KeyError("x"), ": KeyError: 'x'")],
)
def test_a_loaders_error_gets_one_line(run, monkeypatch, error, text):
    def fail(batch):
        raise error

    tamper(monkeypatch, fail)
    assert_one_error(run(), 1, text)


def test_names_and_contents_of_files_cannot_act_on_the_terminal(run, write):
    hostile = "\x1b]0;title\x07\x9b2J\u202e"
    good = run(write(f"{hostile}\r.tsv"))
    bad = run(write(rows=[*ROWS, (hostile, "b")]))
    for text in (good.out, bad.err):
        assert r"\x1b]0;title\x07\x9b2J\u202e" in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "arguments", [[], ["--help"], ["run", "--help"], ["prepare", "--help"], ["inspect", "--help"], ["--version"]]
)
def test_help_imports_nothing_slow(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "raykg", *arguments]
    child = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in child.stderr.splitlines()}
    assert "raykg" in child.stdout
    assert "click" in imported
    assert not imported & {"numpy", "pyarrow", "ray", "torch"}


def test_it_shows_the_held_out_triples_that_train_links(run):
    linked = generated_graph().audit()["test"]["linked_in_train"]
    assert linked > 0
    assert f"{linked:,} of 1,057 in test" in run("--plain")[1]
