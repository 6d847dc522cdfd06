"""What each distribution draws, and the chances that it reports."""

import enum
import threading

import numpy as np
import pytest
import torch

import chi_square
import raykg
from helpers import assert_same_steps, one_epoch
from raykg.negatives import Custom, FromTable, InBatch, SameRelation, SameType, Uniform, Weighted
from whole_graphs import joined, loader, served_rows, skewed_graph

GRAPH = skewed_graph()
TRAIN = GRAPH.triples["train"]
DEGREES = np.bincount(TRAIN[:, ::2].ravel(), minlength=60)
WEIGHTS = np.arange(60) % 4


def epoch(negatives, **settings):
    found = joined(one_epoch(loader(GRAPH, negatives=negatives, **{"batch_size": 250, **settings})))
    return {**found, "replaced": np.where(found["corrupt_head"], found["head"], found["tail"])}


def assert_drawn_with(chances, ids, log_probs):
    assert chi_square.fit(ids, chances) > chi_square.PLAUSIBLE
    np.testing.assert_allclose(np.exp(log_probs), (chances / chances.sum())[ids], rtol=1e-5)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("kind", "arguments", "chances"),
    [
        (Uniform, {}, np.ones(60)),
        (Weighted, {}, DEGREES**0.75),
        (Weighted, {"weights": WEIGHTS, "power": 0}, 1.0 * (WEIGHTS > 0)),
        (Weighted, {"weights": torch.tensor(WEIGHTS * 1e300), "power": 2}, WEIGHTS**2),
        (Weighted, {"weights": WEIGHTS.tolist(), "power": -1}, np.array([0, 1, 1 / 2, 1 / 3])[WEIGHTS]),
    ],
)
def test_distributions_over_all_entities(kind, arguments, chances, shared):
    found, name = epoch(kind(5000 if shared else 30, shared=shared, **arguments), log_prob=True), "shared_" * shared
    assert_drawn_with(chances, found[f"{name}negative"], found[f"{name}negative_log_prob"])


def test_same_type():
    found = epoch(SameType(20), log_prob=True)
    for kind in range(3):
        rows = found["replaced"] % 3 == kind
        assert_drawn_with(1.0 * (np.arange(60) % 3 == kind), found["negative"][rows], found["negative_log_prob"][rows])


def test_same_relation_with_inverses():
    found, served = epoch(SameRelation(40), log_prob=True, inverse=True), np.array(served_rows(GRAPH, "train", True))
    for relation in range(8):
        for column in (0, 2):
            rows = (found["relation"] == relation) & (found["corrupt_head"] == (column == 0))
            chances = 1.0 * np.isin(np.arange(60), served[served[:, 1] == relation, column])
            assert_drawn_with(chances, found["negative"][rows], found["negative_log_prob"][rows])


@pytest.mark.parametrize(
    ("corrupt", "inverse", "columns"),
    [("tail", False, [2]), ("head", False, [0]), ("both", False, [0, 2]), ("tail", True, [0, 2])],
)
def test_in_batch(corrupt, inverse, columns):
    shares = np.bincount(TRAIN[:, columns].ravel(), minlength=60) / (600 * len(columns))
    settings = {"corrupt": corrupt, "inverse": inverse, "log_prob": True, "batch_size": 250}
    for batch in one_epoch(
        loader(GRAPH, negatives=[Uniform(2, shared=True), InBatch(), Uniform(3, shared=True)], **settings)
    ):
        replaced = np.where(batch["corrupt_head"], batch["head"], batch["tail"])
        np.testing.assert_array_equal(batch["shared_negative"][2:-3], replaced)
        np.testing.assert_array_equal(batch["shared_negative_mask"], batch["shared_negative"] != replaced[:, None])
        np.testing.assert_allclose(np.exp(batch["shared_negative_log_prob"][2:-3]), shares[replaced], rtol=1e-5)


@pytest.mark.parametrize(("by", "n_rows", "key"), [("entity", 60, "replaced"), ("triple", 1200, "triple_idx")])
def test_from_table(by, n_rows, key):
    table = (np.arange(n_rows)[:, None] + [1, 2, 2, 5]) % 60
    found = epoch(FromTable(8, torch.tensor(table), by=by), inverse=True, return_triple_idx=True)
    assert chi_square.fit((found["negative"] - found[key][:, None]) % 60, [0, 1, 2, 0, 0, 1]) > chi_square.PLAUSIBLE


def test_bernoulli_replaces_the_end_that_has_fewer_entities():
    served, rows = (
        loader(GRAPH, negatives=1, corrupt="bernoulli", inverse=True, batch_size=1200),
        served_rows(GRAPH, "train", True),
    )
    found = joined([batch for _ in range(20) for batch in one_epoch(served)])
    for relation in range(8):
        pairs = {(head, tail) for head, its_relation, tail, _ in rows if its_relation == relation}
        tph, hpt = (len(pairs) / len(set(ends)) for ends in zip(*pairs))
        assert chi_square.fit(found["corrupt_head"][found["relation"] == relation], [hpt, tph]) > chi_square.PLAUSIBLE


def test_both_tosses_a_fair_coin_that_is_independent_of_the_negatives():
    found = epoch(1, inverse=True)
    assert chi_square.independence(found["corrupt_head"], found["negative"][:, 0] // 30, [1, 1]) > chi_square.PLAUSIBLE


def test_parts_of_a_list_have_streams_of_their_own():
    alone, both = epoch(Uniform(20))["negative"], epoch([20, Uniform(20)])["negative"]
    np.testing.assert_array_equal(both[:, :20], alone)
    assert chi_square.independence(both[:, :20] // 6, both[:, 20:] // 6, np.ones(10)) > chi_square.PLAUSIBLE


def test_a_users_function_sees_copies_and_a_generator_for_each_batch():
    def draw(batch, rng):
        drawn = np.column_stack([batch["time"], batch["tail"], rng.integers(60, size=len(batch["head"]))])
        batch["head"][:] = -1
        return drawn

    found = epoch([Custom(3, draw), Custom(3, draw)], batch_size=200)
    np.testing.assert_array_equal(found["negative"][:, :2], np.column_stack([found["time"], found["tail"]]))
    assert found["head"].min() == 0
    assert len({tuple(draws) for draws in found["negative"][:, 2::3].T.reshape(6, 200)}) == 6


def test_tables_and_functions_are_copied_when_they_are_given():
    table, weights, chosen = np.ones((60, 1), np.int32), 1.0 * (np.arange(60) == 2), [3]
    negatives = [
        FromTable(1, table),
        Weighted(1, weights),
        Custom(1, lambda batch, rng: np.full((len(batch["head"]), 1), chosen)),
    ]
    served = loader(GRAPH, negatives=negatives)
    table[:], weights[:], chosen[0] = 7, np.arange(60) == 8, 9
    assert (joined(one_epoch(served))["negative"] == [1, 2, 3]).all()
    served.set_negatives(negatives)
    table[:] = 0
    assert (joined(one_epoch(served))["negative"] == [7, 8, 9]).all()


def test_a_class_is_copied_with_its_function_and_the_users_own_is_left_alone():
    class Kind(enum.Enum):
        HARD = 0

    class Miner:
        offset = 0

        def __call__(self, batch, rng):
            return np.full((len(batch["head"]), 1), hardest + self.offset + Kind.HARD.value)

    loaders = []
    for hardest in range(3):
        Miner.offset = 10 * hardest
        loaders.append(loader(GRAPH, negatives=Custom(1, Miner())))
        assert [next(iter(each)).negative.unique().item() for each in loaders] == [0, 11, 22][: hardest + 1]
        assert Miner()({"head": [0]}, None).item() == 11 * hardest


def test_a_state_knows_the_types_only_if_negatives_are_drawn_by_type():
    retyped = raykg.KGDataset(60, 4, GRAPH.triples, extra=GRAPH.extra, entity_types=np.arange(60) % 2)
    served = loader(retyped, negatives=SameType(1))
    with pytest.raises(ValueError, match="entity_types was"):
        served.load_state_dict(loader(GRAPH, negatives=SameType(1)).state_dict())
    served.set_negatives(1)
    assert served.state_dict() == loader(GRAPH, negatives=1).state_dict()


def test_new_negatives_wait_for_the_next_iteration_and_leave_the_positives():
    served, other = loader(GRAPH, negatives=2, filter="train"), loader(GRAPH, negatives=SameType(5), filter="train")
    running = iter(served)
    next(running)
    served.set_negatives(SameType(5))
    assert {batch.negative.shape[1] for batch in running} == {2}
    other.load_state_dict(served.state_dict())
    assert_same_steps(one_epoch(served), one_epoch(other))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"negatives": 0}, ValueError, "None for no negatives"),
        ({"negatives": Uniform}, TypeError, r"such as Uniform\(64\)"),
        ({"negatives": raykg.PlaceholderNegativeSampler("t")}, TypeError, "raykg.negatives"),
        ({"negatives": Weighted(1, np.zeros(60))}, ValueError, "all zero"),
        ({"negatives": Weighted(1, -WEIGHTS)}, ValueError, "entity 1 has -1"),
        ({"negatives": Weighted(1, [1, 2])}, ValueError, r"shape \[60\]"),
        ({"negatives": FromTable(1, np.zeros((59, 2), int))}, ValueError, r"shape \[60, candidate\]"),
        ({"negatives": FromTable(1, np.zeros((60, 0), int))}, ValueError, "number of candidates"),
        ({"negatives": FromTable(1, np.full((60, 2), 60))}, ValueError, "holds 60"),
        ({"negatives": FromTable(1, np.zeros((60, 2)))}, TypeError, "integer ids"),
        ({"negatives": FromTable(1, np.zeros((60, 2), int)), "log_prob": True}, ValueError, "FromTable does not know"),
        ({"negatives": Custom(1, lambda batch, rng: np.zeros((16, 2), int))}, ValueError, r"batch 0 .* \[16, 1\]"),
        ({"negatives": Custom(1, lambda batch, rng: np.full((16, 1), -1))}, ValueError, "holds -1"),
        ({"negatives": Custom(1, threading.Lock().acquire)}, TypeError, "must pickle"),
        ({"negatives": 10**9}, ValueError, "buffer_bytes"),
    ],
)
def test_mistakes_are_named(settings, error, message):
    with pytest.raises(error, match=message):
        next(iter(loader(GRAPH, **settings)))


def test_same_type_needs_types():
    with pytest.raises(ValueError, match="SameRelation"):
        loader(raykg.KGDataset(60, 4, {"train": TRAIN}), negatives=SameType(1))


TABLE = np.zeros((60, 1), int)


@pytest.mark.parametrize(
    ("name", "saved", "other"),
    [
        ("power", Weighted(2), Weighted(2, power=0.0)),
        ("weights", Weighted(2), Weighted(2, np.ones(60))),
        ("weights", Weighted(2, np.ones(60)), Weighted(2, np.arange(60))),
        ("by", FromTable(2, TABLE), FromTable(2, TABLE, by="triple")),
    ],
)
def test_a_state_knows_the_settings_of_its_negatives_unless_it_is_older(name, saved, other):
    graph = raykg.KGDataset(60, 4, {"train": GRAPH.triples["train"][:60]})
    state, resumed = loader(graph, negatives=[1, saved]).state_dict(), loader(graph, negatives=[1, other])
    with pytest.raises(ValueError, match=rf"settings: {name} was \[None, "):
        resumed.load_state_dict(state)
    resumed.set_negatives([1, saved])
    resumed.load_state_dict(state)
    resumed.set_negatives(1)
    assert resumed.state_dict() == loader(graph, negatives=1).state_dict()
    del state["fingerprint"][name]
    loader(graph, negatives=[1, other]).load_state_dict(state)


def test_a_state_shares_nothing_with_its_loader():
    served = loader(GRAPH, negatives=Weighted(2))
    state = served.state_dict()
    state["fingerprint"]["power"][0] = 1.0
    state["fingerprint"]["negatives"].clear()
    assert served.state_dict() == loader(GRAPH, negatives=Weighted(2)).state_dict()
