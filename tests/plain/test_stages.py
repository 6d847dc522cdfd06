"""A user's own fields in plain batches."""

import pickle
import threading
from functools import partial

import numpy as np
import pytest
import torch

import raykg
from helpers import assert_same_steps, one_epoch
from raykg import AtMost, Field, Lookup, Map
from raykg.negatives import InBatch
from whole_graphs import loader, skewed_graph

GRAPH = skewed_graph()
VECTORS = np.random.default_rng(0).random((GRAPH.n_entity, 3), np.float32)
BY_ROW = {"x": Field(("row",), "int32")}


def stage(fill, fields=BY_ROW, reads=("head",), axes=None):
    methods = {"fields": lambda *_: fields, "axes": lambda *_: axes or {}, "fill": lambda _, work: fill(work)}
    return type("Mine", (raykg.Stage,), {**methods, "reads": reads})()


def noisy(scale, batch, rng):
    heads = batch["head"]
    return {
        "noise": scale * rng.random(len(heads)),
        "odd": heads[heads % 2 == 1],
        "half": heads[::2],
        "sum": heads.sum(),
    }


def noisy_map(scale=1.0):
    shapes = {"noise": ("row",), "odd": ("odd",), "half": (lambda rows: -(-rows // 2),), "sum": ()}
    fields = {name: Field(shape, "float32" if name == "noise" else np.int64) for name, shape in shapes.items()}
    return Map(partial(noisy, scale), ["head"], fields=fields, axes={"odd": AtMost(64)})


@pytest.mark.parametrize("pad_to", [None, (300, 2000)])
def test_lookups_follow_any_field_and_change_no_other(pad_to):
    settings = {"batch_size": 64, "negatives": [2, InBatch()], "neighbors": [2], "pad_to": pad_to}
    names = ["head", "relation", "negative", "shared_negative", "n_id"]
    stages = [Lookup(f"of_{name}", torch.from_numpy(VECTORS), by=name) for name in names]
    expected = [
        {**batch, **{f"of_{name}": VECTORS[batch[name]] for name in names}}
        for batch in one_epoch(loader(GRAPH, **settings))
    ]
    assert_same_steps(one_epoch(loader(GRAPH, stages=stages, **settings)), expected)
    alone = one_epoch(loader(GRAPH, stages=stages, fields=["of_n_id"], **settings))
    assert_same_steps(alone, [{"of_n_id": batch["of_n_id"]} for batch in expected])


def test_a_map_has_axes_of_every_kind_and_depends_on_the_batch_alone(either_way):
    either_way = {"num_actors": 1} if "pool" in either_way else either_way
    expected = one_epoch(loader(GRAPH, batch_size=64, stages=[noisy_map()]))
    for batch in expected:
        heads = batch["head"]
        assert batch["odd"].tolist() == heads[heads % 2 == 1].tolist()
        assert batch["half"].tolist() == heads[::2].tolist()
        assert batch["sum"].tolist() == heads.sum()
    assert len({batch["noise"][0] for batch in expected}) == len(expected)
    with raykg.TripleLoader(GRAPH, batch_size=64, stages=[noisy_map()], **either_way) as whole:
        assert_same_steps(one_epoch(whole.for_rank(1, 2)), expected[1::2])
        copy = pickle.loads(pickle.dumps(whole))
        copy.set_negatives(3)
        assert_same_steps([{name: batch[name] for name in expected[0]} for batch in one_epoch(copy)], expected)


def test_a_stage_reads_an_earlier_ones_hidden_field_and_is_copied():
    table = np.arange(GRAPH.n_entity)
    first = stage(lambda work: work.put("h", table[work.read("head")]), {"h": Field(("row",), "int64", is_hidden=True)})
    second = stage(lambda work: np.add(work.read("h"), 1, out=work.claim("x"), casting="unsafe"), reads=["h"])
    served = loader(GRAPH, batch_size=64, stages=[first, second])
    table[:] = 0
    for batch in one_epoch(served):
        assert "h" not in batch
        assert batch["x"].tolist() == (batch["head"] + 1).tolist()


class Scaled(raykg.Stage):
    def __init__(self, values, settings):
        self.values, self.settings = values, settings

    def fields(self, layout):
        return BY_ROW

    def open(self, layout, partition):
        self.index = np.argsort(self.values)
        return self

    def fill(self, work):
        work.put("x", 0)


def test_a_saved_position_knows_the_stages():
    makers = [
        list,
        lambda: [Scaled(VECTORS.copy(), {"seed": 1})],
        lambda: [Scaled(VECTORS + 1, {"seed": 1})],
        lambda: [Scaled(VECTORS, {"seed": 2})],
        lambda: [Lookup("x", VECTORS, by="head")],
        lambda: [Lookup("x", VECTORS, by="tail")],
        lambda: [noisy_map(1)],
        lambda: [noisy_map(2)],
    ]
    for make in makers:
        used = loader(GRAPH, batch_size=64, stages=make())
        next(iter(used))
        state = used.state_dict()
        loader(GRAPH, batch_size=64, stages=make()).load_state_dict(state)
        for other in set(makers) - {make}:
            with pytest.raises(ValueError, match="the stage of"):
                loader(GRAPH, batch_size=64, stages=other()).load_state_dict(state)


def nothing(work):
    pass


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Scaled, r"write Scaled\(\.\.\.\)"),
        (lambda: nothing, "raykg.Map"),
        (raykg.Stage, "needs the method fields"),
        (lambda: stage(lambda work: LOCK), "stage Mine.*must pickle"),
        (lambda: stage(nothing, reads="head"), "tuple of names"),
        (lambda: stage(nothing, reads=["negative"]), "reads 'negative', but the batches have only head"),
        (lambda: stage(nothing, {}), "no field"),
        (lambda: stage(nothing, {"x": "int32"}), "must be like raykg.Field"),
        (lambda: stage(nothing, {"x": Field("row", "int32")}), "must be like raykg.Field"),
        (lambda: stage(nothing, {"x": Field(("rows",), "int32")}), "one of 'row'"),
        (lambda: stage(nothing, {"x": Field((AtMost(3),), "int32")}), "must be a name"),
        (lambda: stage(nothing, {"x": Field(("row",), torch.int32)}), "NumPy's"),
        (lambda: stage(nothing, {"tail": BY_ROW["x"]}), "two fields named 'tail'"),
        (lambda: stage(nothing, axes={"row": 3}), "axis 'row'"),
        (lambda: Lookup("x", VECTORS[:5], by="head"), "a row for each of the"),
        (lambda: Lookup("x", {0: 1.0}, by="head"), "numbers in order of id"),
    ],
)
def test_a_mistake_in_a_declaration_is_refused_at_construction(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loader(GRAPH, batch_size=64, stages=[make()])


TWO = {name: Field(("n",), "int64") for name in "ab"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (stage(nothing), "did not write 'x'"),
        (stage(lambda work: work.read("tail")), "add that to its reads"),
        (stage(lambda work: work.read("head").fill(0)), "read-only"),
        (stage(lambda work: work.put("head", 0)), r"its fields are \['x'\]"),
        (stage(lambda work: work.put("x", work.read("head")[0])), r"shape \[1, 64\], not \[64\]"),
        (stage(lambda work: work.put("x", work.read("head") + 0.5)), "int32 cannot hold"),
        (stage(lambda work: work.put("x", work.read("head") + 2**40)), "int32 cannot hold"),
        (stage(lambda work: work.put("x", work.read("head")), {"x": Field((64,), "int64")}), r"not \[1, 24\]"),
        (Lookup("x", [1.0], by="relation"), "by which 'x' is looked up"),
        (Map(lambda batch, rng: None, fields=BY_ROW), "must return a dict"),
        (Map(lambda batch, rng: [1, 2], fields=BY_ROW), r"shape \[64\] in batch 0"),
        (Map(lambda batch, rng: {"a": [1] * 4, "b": [1]}, fields=TWO, axes={"n": AtMost(3)}), "at most 3"),
        (Map(lambda batch, rng: {"a": [1, 2], "b": [1]}, fields=TWO, axes={"n": AtMost(3)}), "an axis of its own"),
    ],
)
def test_a_mistake_in_filling_names_its_cause(given, message):
    with pytest.raises(ValueError, match=message):
        one_epoch(loader(GRAPH, batch_size=64, stages=[given]))


@pytest.mark.parametrize("dtype", ["bool", "float16", ">i4", "complex128"])
@pytest.mark.parametrize("row_shape", [(), (0,), (3, 5), (1100,)])
def test_a_lookup_copies_rows_of_any_type_and_size(dtype, row_shape):
    rng = np.random.default_rng(0)
    graph = raykg.KGDataset(9, 1, {"train": rng.integers([9, 1, 9], size=(23, 3))})
    values = np.asfortranarray(rng.integers(3, size=(9, *row_shape)).astype(dtype))
    stages = [raykg.Lookup("x", values, by="negative")]
    for batch in raykg.TripleLoader(graph, batch_size=4, negatives=2, stages=stages, num_actors=0):
        assert np.array_equal(batch.x.numpy(), values[batch.negative.numpy()])
