"""Each `split_by` keeps what it promises, in `read` and in `prepare`, and splits last while a graph grows."""

import numpy as np
import pandas as pd
import pytest

import raykg
from raykg import KGDataset

PARTS = ("train", "valid", "test")
SHARES = (0.6, 0.2, 0.2)
N_ENTITY, N_RELATION, CHOSEN = 150, 12, [0, 2]
RULES = [(by, None) for by in ("pair", "triple", "entity", "head", "tail", "time")]
RULES += [(by, CHOSEN) for by in ("pair", "triple", "head", "tail")]

GROUPS = {
    "pair": lambda head, relation, tail: frozenset((head, tail)),
    "triple": lambda *triple: triple,
    "head": lambda head, relation, tail: head,
    "tail": lambda head, relation, tail: tail,
}


def rows_of(seed, n_row=500):
    """[row, 4] with a time. It has mirrors, copies, loops, rare entities, and relations that only one row has."""
    rng = np.random.default_rng(seed)
    triples = (rng.random((n_row, 3)) ** [1, 1, 2] * [N_ENTITY, 4, N_ENTITY]).astype(np.int32)
    mirrors, parallel = triples[: n_row // 3, ::-1], triples[n_row // 4 : n_row // 2].copy()
    parallel[:, 1] = rng.integers(4, size=len(parallel))
    parallel[: N_RELATION - 4, 1] = np.arange(4, N_RELATION)
    triples = np.concatenate([triples, mirrors, parallel, triples[-20:], [[7, 0, 7], [7, 1, 7]]])
    return rng.permutation(np.column_stack([triples, rng.integers(40, size=len(triples))]))


def graph_of(rows, has_time=False):
    times = {"time": {"train": rows[:, 3]}} if has_time else {"extra": {"train": {"time": rows[:, 3]}}}
    return KGDataset(N_ENTITY, N_RELATION, {"train": rows[:, :3]}, **times)


def listed(graph):
    return {
        split: list(map(tuple, np.column_stack([graph.read_triples(split), graph.read_column(split, "time")]).tolist()))
        for split in graph.splits
    }


def groups(by, rows):
    return {GROUPS[by](*row[:3]) for row in rows}


def ends(rows):
    return {end for row in rows for end in (row[0], row[2])}


def assert_apart(by, splits):
    each = [groups(by, splits[part]) for part in PARTS]
    assert sum(map(len, each)) == len(set().union(*each))


def assert_follows_its_rule(splits, rows, by, chosen):
    rows = list(map(tuple, rows.tolist()))
    assert sorted(row for its_rows in splits.values() for row in its_rows) == sorted(rows)
    assert list(splits) == [*PARTS, *["withheld"] * bool(chosen and by != "triple")]
    train, valid, test = (splits[part] for part in PARTS)
    assert all([valid, test])
    if by == "time":
        assert max(row[3] for row in train) < min(row[3] for row in valid)
        assert max(row[3] for row in valid) < min(row[3] for row in test)
        return
    assert {row[1] for row in train} == {row[1] for row in rows}
    if by in ("pair", "triple"):
        assert ends(train) == ends(rows)
    if by == "entity":
        assert all(ends([row]) - ends(train) for row in valid)
        assert all(ends([row]) - ends(train + valid) for row in test)
    else:
        of_chosen = {part: [row for row in splits[part] if row[1] in (chosen or range(N_RELATION))] for part in PARTS}
        assert_apart(by, of_chosen)
        assert (of_chosen["valid"], of_chosen["test"]) == (valid, test)
    if "withheld" in splits:
        held_out = groups("pair", valid + test)
        assert splits["withheld"] == [r for r in rows if r[1] not in chosen and groups("pair", [r]) <= held_out]


@pytest.mark.parametrize(("by", "chosen"), RULES)
def test_read_follows_each_rule_whatever_the_order_and_the_chunks(by, chosen, monkeypatch):
    for seed in range(8):
        rows, options = rows_of(seed), {"split": SHARES, "split_by": by, "split_relations": chosen, "seed": seed}
        graph = KGDataset.read(graph_of(rows, by == "time"), **options)
        assert_follows_its_rule(listed(graph), rows, by, chosen)
        for split, places in graph.original_triple_ids.items():
            np.testing.assert_array_equal(graph.triples[split], rows[places, :3])
        with monkeypatch.context() as patch:
            patch.setattr("raykg.ingest.in_memory.MemoryDriver.task_bytes", 2000)
            backwards = KGDataset.read(graph_of(rows[::-1], by == "time"), **options)
        assert {split: its_rows[::-1] for split, its_rows in listed(backwards).items()} == listed(graph)


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(("by", "chosen"), RULES)
def test_prepare_gives_the_splits_of_read(by, chosen, tmp_path, monkeypatch):
    monkeypatch.setattr("raykg.store.prepare.TASK_BYTES", 8000)
    rows, options = rows_of(9), {"split": SHARES, "split_by": by, "split_relations": chosen, "seed": 3}
    stored = listed(raykg.prepare(graph_of(rows, by == "time"), tmp_path, 1, **options))
    assert_follows_its_rule(stored, rows, by, chosen)
    assert stored == listed(KGDataset.read(graph_of(rows, by == "time"), **options))


@pytest.mark.parametrize("by", ["pair", "triple", "head", "tail"])
def test_the_sizes_are_near_the_shares_and_follow_the_seed(by):
    triples = np.random.default_rng(0).integers([3000, 3, 3000], size=(40_000, 3))
    one, other = (KGDataset.from_triples(triples, SHARES, seed, split_by=by) for seed in (1, 2))
    assert [size / len(triples) for size in one.splits.values()] == pytest.approx(SHARES, abs=0.03)
    assert len(np.intersect1d(*(each.original_triple_ids["test"] for each in (one, other)))) < 0.3 * one.splits["test"]


def test_seeded_splits_never_change():
    graph = graph_of(rows_of(0))
    found = {
        by: int(KGDataset.read(graph, split=SHARES, split_by=by, seed=5).original_triple_ids["test"].sum())
        for by in ("pair", "triple", "entity", "head", "tail")
    }
    assert found == {"pair": 82_058, "triple": 64_191, "entity": 136_995, "head": 79_559, "tail": 84_577}


def test_every_way_in_splits_by_pair_unless_there_is_a_time():
    rows = rows_of(1)
    frame = pd.DataFrame(rows, columns=["h", "r", "t", "when"])
    for graph in (
        KGDataset.read(rows[:, :3], split=SHARES),
        KGDataset.from_triples(rows[:, :3]),
        KGDataset.from_dataframe(frame, "h", "r", "t"),
    ):
        assert [graph.audit()["test"][count] for count in ("linked_in_train", "unseen_entities")] == [0, 0]
    assert KGDataset.from_triples(rows[:, :3], split_by="triple").audit()["test"]["linked_in_train"] > 0
    assert "withheld" in KGDataset.from_dataframe(frame, "h", "r", "t", split_relations=["2"]).splits
    assert KGDataset.from_dataframe(frame, "h", "r", "t", time="when").audit()["test"]["not_after_train"] == 0
    at = KGDataset.from_dataframe(frame, "h", "r", "t", time="when", split_at=(20, 30))
    assert at.splits["test"] == np.count_nonzero(rows[:, 3] >= 30)


@pytest.mark.parametrize("seed", range(20))
def test_a_split_by_time_cuts_at_the_nearest_changes(seed, monkeypatch):
    monkeypatch.setattr("raykg.ingest.in_memory.MemoryDriver.task_bytes", 5000)
    monkeypatch.setattr("raykg.ingest.split_rules._SAMPLED_TIMES", 100)
    rng = np.random.default_rng(seed)
    times = np.floor(rng.random(1000) ** 2 * rng.choice([15, 100, 10**6])) / rng.choice([1, 4]) - 3
    times = np.sort(times) if seed % 2 else times
    shares = [(0.7, 0.15, 0.15), (0.5, 0, 0.5), (0.6, 0.4, 0)][seed % 3]
    graph = KGDataset.read(KGDataset(2, 1, {"train": [[0, 0, 1]] * 1000}, time={"train": times}), split=shares)
    changes = np.flatnonzero(np.diff(np.sort(times))) + 1
    cuts = [1000 if at == 1000 else changes[np.abs(changes - at).argmin()] for at in np.cumsum(shares[:2]) * 1000]
    assert list(graph.splits.values()) == np.diff([0, *cuts, 1000]).tolist()


def test_split_at_takes_dates_and_ticks():
    rows = [("a", "meets", f"b{day}", f"2014-03-{day:02}") for day in range(1, 11)]
    for first_of_valid in ("2014-03-06", 16_135):
        graph = KGDataset.read(rows, time=3, split_at=(first_of_valid, np.datetime64("2014-03-09")))
        assert graph.splits == {"train": 5, "valid": 3, "test": 2}
    assert KGDataset.read(rows, time=3, split_at=("2014-03-09",) * 2).splits == {"train": 8, "valid": 0, "test": 2}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"split_by": "pair"}, ValueError, "pass the shares too"),
        ({"split": SHARES, "split_by": "row"}, ValueError, "split_by"),
        ({"split": SHARES, "split_by": "time"}, ValueError, "needs a graph with a time"),
        ({"split_at": (1, 2)}, ValueError, "needs a graph with a time"),
        ({"split": SHARES, "split_relations": "likes"}, TypeError, "must be a list"),
        ({"split": SHARES, "split_relations": []}, ValueError, "a relation to hold out"),
        ({"split": SHARES, "split_relations": ["like"]}, ValueError, "Did you mean 'likes'"),
        ({"split": SHARES, "split_relations": [1]}, ValueError, "split_relations: an id"),
        ({"split": SHARES, "split_relations": [0], "split_by": "entity"}, ValueError, "does not combine"),
        ({"split": SHARES, "split_relations": [0], "time": 3}, ValueError, "does not combine"),
        ({"split": SHARES}, ValueError, "leaves valid empty.*every entity and relation"),
        ({"split": (0.9, 0.05, 0.05), "time": 3}, ValueError, "leaves valid empty.*too few times"),
        ({"split": SHARES, "split_at": (1, 2), "time": 3}, ValueError, "pass only one"),
        ({"split_at": (2, 1), "time": 3}, ValueError, "valid before that of test"),
        ({"split_at": (0, 2), "time": 3}, ValueError, "leaves train empty"),
        ({"split_at": (1, 3), "time": 3}, ValueError, "leaves test empty"),
        ({"split_at": "2014", "time": 3}, ValueError, "two times"),
    ],
)
def test_refusals(options, error, message):
    rows = [(f"a{i}", "likes", f"b{i}", str(i % 3)) for i in range(60)]
    with pytest.raises(error, match=message):
        KGDataset.read(rows, columns=(0, 1, 2), **options)


@pytest.mark.parametrize(("by", "chosen"), [rule for rule in RULES if rule[0] in GROUPS])
def test_splits_last_as_a_graph_grows(by, chosen):
    for seed in range(6):
        rows, options = rows_of(seed, 900), {"split": SHARES, "split_by": by, "split_relations": chosen}
        old = KGDataset.read(graph_of(rows[:500]), **options)
        before, grown = listed(old), listed(old.extend(graph_of(rows[500:]), seed=1, **options))
        again = listed(KGDataset.read(graph_of(rows), vocabulary=old, seed=1, **options))
        for splits in (grown, again):
            assert sorted(row for its_rows in splits.values() for row in its_rows) == sorted(map(tuple, rows.tolist()))
            assert all(set(before[split]) <= set(splits[split]) for split in before)
            assert len(splits["test"]) > len(before["test"])
            assert_apart(by, {p: [row for row in splits[p] if row[1] in (chosen or range(N_RELATION))] for p in PARTS})
            if chosen:
                assert {row[1] for row in splits["valid"] + splits["test"]} <= set(chosen)
            if by == "pair":
                assert_apart(by, splits)
        assert all(grown[split][: len(before[split])] == before[split] for split in before)
        fewer = listed(KGDataset.read(graph_of(rows[100:]), vocabulary=old, seed=1, **options))
        assert sum(map(len, fewer.values())) == len(rows) - 100


def test_a_row_keeps_its_split_and_a_new_one_joins_the_earliest():
    train = [("a", "r", "b", "1"), ("b", "r", "c", "1")]
    valid, test = [("c", "r", "a", "1")], [("b", "r", "a", "1"), ("b", "r", "c", "2"), ("a", "r", "c", "1")]
    new, options = [("b", "s", "a", "1"), ("a", "s", "c", "1")], {"extra": {"n": 3}}
    old = KGDataset.read({"train": train, "valid": valid, "test": test}, **options)
    again = KGDataset.read(train + valid + test + new, vocabulary=old, split=SHARES, **options)
    rows = {split: places.tolist() for split, places in again.original_triple_ids.items()}
    assert rows == {"train": [0, 1, 6], "valid": [2, 7], "test": [3, 4, 5]}
    assert old.extend(new, split=SHARES, **options).splits == again.splits
    with pytest.raises(ValueError, match="split_by='entity' cannot keep"):
        old.extend(new, split=SHARES, split_by="entity", **options)


@pytest.mark.usefixtures("cluster")
def test_the_splits_of_a_store_and_of_a_saved_dataset_last(tmp_path, monkeypatch):
    monkeypatch.setattr("raykg.store.prepare.TASK_BYTES", 12_000)
    rows, options = rows_of(0), {"split": SHARES, "split_relations": CHOSEN}
    old = KGDataset.read(graph_of(rows[:500]), **options)
    old.save(tmp_path / "saved")
    store = raykg.prepare(old, tmp_path / "old", 2)
    expected = listed(KGDataset.read(graph_of(rows), vocabulary=old, seed=1, **options))
    for earlier in (store, tmp_path / "saved"):
        assert listed(KGDataset.read(graph_of(rows), vocabulary=earlier, seed=1, **options)) == expected
    assert listed(raykg.prepare(graph_of(rows), tmp_path / "new", 2, vocabulary=store, seed=1, **options)) == expected


def test_a_split_by_time_cuts_a_grown_graph_afresh():
    rows = rows_of(2)
    rows = rows[np.argsort(rows[:, 3], kind="stable")]
    old = KGDataset.read(graph_of(rows[:400], has_time=True), split=SHARES)
    expected = listed(KGDataset.read(graph_of(rows, has_time=True), split=SHARES))
    assert listed(old.extend(graph_of(rows[400:], has_time=True), split=SHARES)) == expected
    assert listed(KGDataset.read(graph_of(rows, has_time=True), vocabulary=old, split=SHARES)) == expected


def test_extending_does_not_put_the_future_in_train():
    old = KGDataset.read([(f"p{day}", "meets", "q", day) for day in range(10, 20)], time=3, split=SHARES)
    later = [("p10", "meets", "q", 30)]
    with pytest.raises(ValueError, match="split_at"):
        old.extend(later, time=3)
    assert old.extend({"train": later}, time=3).splits == {"train": 7, "valid": 2, "test": 2}
    assert old.extend([("p10", "meets", "q", 1)], time=3).splits == {"train": 7, "valid": 2, "test": 2}
