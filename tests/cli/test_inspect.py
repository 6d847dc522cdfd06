"""`raykg inspect`."""

import collections
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import raykg
from helpers import in_process, one_epoch, random_triples, rigid_sampler
from raykg.cli.main import main
from stores import MODES, in_memory, write_rows

HOSTILE = "\x1b[2J\u202e$\\frac{$<b>&"
TRAIN = [(f"e{h}", f"r{r}", f"e{t}") for h, r, t in random_triples(300, 25, 2)] + [(HOSTILE, "r0", "e1")] * 60
TEST = [*TRAIN[:3], *(row[::-1] for row in TRAIN[3:9]), ("new", "r0", "e1"), ("e2", "novel", "newer"), TRAIN[0]]


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    for name, rows in {"train": TRAIN, "valid": [], "test": TEST}.items():
        write_rows(folder / f"{name}.tsv", rows)
    return folder


@pytest.fixture
def inspect(capsys):
    def inspect(*arguments):
        status, (out, err) = main(["inspect", *map(str, arguments)]), capsys.readouterr()
        assert (status, err) == (0, "")
        return json.loads(out) if "--json" in arguments else out

    return inspect


@pytest.mark.parametrize("n_shard", [1, 4, 32])
def test_the_counts_are_those_of_plain_sets(inspect, raw, n_shard):
    facts = inspect(raw, "--json", f"--shards={n_shard}")
    assert facts["splits"]["train"] == {"triples": 360, "duplicates": 360 - len(set(TRAIN))}
    assert facts["splits"]["test"] == {
        "triples": 12,
        "duplicates": 12 - len(set(TEST)),
        "unseen_entities": 2,
        "unseen_relations": 1,
        "in_train": sum(row in TRAIN for row in TEST),
        "mirror_in_train": sum(row[::-1] in TRAIN for row in TEST),
        "linked_in_train": sum({*row[::2]} in [{*other[::2]} for other in TRAIN] for row in TEST),
    }
    assert set(facts["splits"]["valid"].values()) == {0}
    degrees = collections.Counter(entity for head, _, tail in TRAIN for entity in (head, tail))
    histogram = {row["degree"]: row["entities"] for row in facts["degrees"]}
    assert histogram == {0: 2, **collections.Counter(degrees.values())}
    hubs = sorted(degrees.items(), key=lambda hub: (-hub[1], hub[0]))[:5]
    assert [(hub["label"], hub["degree"]) for hub in facts["hubs"]] == hubs


@pytest.mark.parametrize("mode", MODES)
def test_the_padding_is_that_of_a_real_epoch(inspect, raw, mode):
    found = inspect(raw, "--json", f"--partition-mode={mode}", "--shard-bs=16", "--batches-per-step=2")["partitions"]
    triples = in_memory(raykg.KGDataset.read(raw), mode=mode, n_shard=4, seed=0)
    masks = np.stack([step["triple_mask"] for step in one_epoch(in_process(rigid_sampler(triples)))])
    assert (found["counts"], found["steps"]) == (triples.triple_counts.tolist(), len(masks))
    assert found["padding"] == pytest.approx(1 - masks.mean())
    assert 0 < found["padding_from_imbalance"] <= found["padding"]


def test_memory_follows_the_flags(inspect, raw):
    plain, more = (inspect(raw, "--json", "--shards=1", *flags)["memory"] for flags in ([], ["--hrt-freq-weighting"]))
    assert more["largest_actor"] - plain["largest_actor"] == 4 * 360
    assert plain["total"] == plain["largest_actor"] + plain["driver"] + plain["ring"] + plain["tables"]
    assert inspect(raw, "--json", "--shards=1", "--buffer-size=8")["memory"]["ring"] * 2 == plain["ring"]
    assert inspect(raw, "--json", "--filter")["memory"]["tables"] == 0  # blocks have local ids alone
    assert inspect(raw, "--json", "--filter", "--partition-mode=h_shard")["memory"]["tables"] == 2 * 4 * 28


@pytest.mark.usefixtures("cluster")
def test_a_store_gives_what_its_files_do(inspect, raw, tmp_path):
    raykg.prepare(raw, tmp_path, 4)
    stored, read = (inspect(data, "--json", "--split=test") for data in (tmp_path, raw))
    assert stored["memory"]["driver"] < read["memory"]["driver"]
    assert {**stored, "name": "", "memory": ""} == {**read, "name": "", "memory": ""}


def test_the_table_is_inert(inspect, raw):
    out = inspect(raw)
    assert re.search(r"\n +test +12 +1 +2 +1\n", out)
    assert r"\x1b[2J\u202e$\frac{$<b>&: degree 60" in out
    assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize("mode", MODES)
def test_the_picture_draws_a_label_as_plain_text(inspect, tmp_path, mode):
    matplotlib = pytest.importorskip("matplotlib")
    file = write_rows(tmp_path / "$x^$.tsv", [(HOSTILE, "r", f"e{i}") for i in range(50)])
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        inspect(file, f"--partition-mode={mode}", "--plot", tmp_path / "picture.svg")
    texts = list(ElementTree.parse(tmp_path / "picture.svg").getroot().itertext())
    assert r"Largest hub: \x1b[2J\u202e$\frac{$<b>&, degree 50" in texts
    assert any("$x^$.tsv: 50 triples in train" in text for text in texts)


@pytest.mark.parametrize("n_shard", [3, 64, 200])
def test_any_number_of_shards_is_reported_on(inspect, capsys, n_shard):
    assert main(["inspect", "--json", f"--shards={n_shard}"]) == 0
    assert json.loads(capsys.readouterr().out)["splits"] == inspect("--json")["splits"]


def test_a_step_that_is_too_large_for_the_ring_is_a_remark(inspect, raw):
    step = inspect(raw, "--json")["memory"]["step"]
    assert f"a run needs --buffer-bytes {step}," in inspect(raw, f"--buffer-bytes={step - 1}")
    assert "a run needs" not in inspect(raw, f"--buffer-bytes={step}")
