"""A `Batch` keeps its position and side wherever trainers take it."""

import copy
import pickle
import weakref

import pytest
import torch
from torch.distributed.utils import _recursive_to
from torch.utils import _pytree
from torch.utils.data import default_convert

from raykg import SampleList
from raykg.collation.sample_list import Batch, origin_of, step_batch, with_side

needs_recent_torch = pytest.mark.skipif(torch.__version__ < "2.3", reason="needs torch 2.3")
ORIGIN = ("digest", 2, False, ("head",), 7)


def query_batch(given, side):
    return with_side(Batch(given), side)


def fields():
    return {"head": torch.arange(3), "shared_negative": torch.arange(5), "t": torch.ones(3)}


def step(number=7, is_repeat=False):
    return step_batch(Batch, fields(), (1, number), ORIGIN, is_repeat)


def through_ddp(batch):
    if torch.__version__ < "2.1":  # Here the target can only be a GPU, so leave the tensors out.
        return _recursive_to(_pytree.tree_map(str, batch), 0, False)[0]
    ((moved,),) = _recursive_to((batch,), torch.device("meta"), False)
    assert all(tensor.is_meta for tensor in moved.values())
    return moved


def through_lightning(batch):
    return pytest.importorskip("lightning.fabric.utilities").move_data_to_device(batch, "meta")


def through_lightnings_precision(batch):
    return pytest.importorskip("lightning.fabric.plugins").DoublePrecision().convert_input(batch)


@pytest.mark.parametrize(
    "move",
    [
        through_ddp,
        through_lightning,
        through_lightnings_precision,
        pytest.param(default_convert, marks=needs_recent_torch),
        Batch,
        Batch.copy,
        copy.deepcopy,
        lambda batch: batch.to("meta"),
        lambda batch: pickle.loads(pickle.dumps(batch)),
        lambda batch: _pytree.tree_map(torch.clone, [batch])[0],
    ],
)
def test_position_origin_and_side_survive_twice(move):
    batch, queries = move(move(step())), move(move(query_batch(fields(), "head")))
    assert (type(batch), batch.position, origin_of(batch), batch.side) == (Batch, (1, 7), ORIGIN, None)
    assert (queries.position, origin_of(queries), queries.side) == (None, None, "head")
    assert isinstance(queries, Batch)
    assert (batch.is_repeat, queries.is_repeat, move(move(step(is_repeat=True))).is_repeat) == (False, False, True)
    assert batch.fields() == queries.fields() == list(fields())
    assert move(step().get_item_list("t")).position == (1, 7)


def test_batches_taken_apart_together_keep_their_own_positions():
    items = [list(step(number).items()) for number in range(3)]
    assert [Batch(pairs).position for pairs in items] == [(1, 0), (1, 1), (1, 2)]
    assert {type(name) for name, _ in items[0]} == {str}
    assert Batch(fields()).position is Batch(fields().items()).position is None


def test_taking_a_batch_apart_holds_none_of_its_tensors():
    batch = step()
    head = weakref.ref(batch.head)
    Batch(batch.items())
    del batch
    assert head() is None


def test_fields_need_not_share_their_first_axis():
    batch = Batch(fields())
    batch.edge_index = torch.ones(2, 9)
    batch.update(inner=fields())
    assert isinstance(batch, SampleList)
    assert (batch.get_batch_size(), batch.inner.shared_negative.shape) == (3, (5,))


def test_a_field_may_be_called_side():
    own, queries = step(), query_batch({}, "tail")
    own.side = queries["side"] = field = torch.ones(3)
    assert (own.side is field, queries.side) == (True, "tail")
    assert str(queries) == "Batch of tail queries\n  side  float32 [3]"
    with pytest.raises(AttributeError, match="set the field by key"):
        queries.side = field


def test_every_step_has_the_same_pytree_structure():
    (leaves, first), (_, second) = _pytree.tree_flatten(step(0)), _pytree.tree_flatten(step(1, is_repeat=True))
    assert (first, len(leaves)) == (second, 3)


def test_each_side_has_a_pytree_structure_of_its_own():
    tails, heads = (query_batch(fields(), side) for side in ("tail", "head"))
    plain, tail, head, rebuilt = (_pytree.tree_flatten(each)[1] for each in (step(), tails, heads, Batch(heads)))
    assert plain != tail != head == rebuilt


def test_is_repeat_is_no_field():
    batch = step(is_repeat=True)
    assert ("is_repeat" in batch, str(batch).splitlines()[0]) == (False, "Batch of epoch 1, step 7, a repeat")
    with pytest.raises(AttributeError, match="set the field by key"):
        batch.is_repeat = False
    assert (SampleList().is_repeat, SampleList({"is_repeat": "own"}).is_repeat) == (False, "own")


class Score(torch.nn.Module):
    def forward(self, batch):
        return batch.head + batch["t"] + sum(value.sum() for _, value in batch.items())


@needs_recent_torch
@pytest.mark.parametrize("prepare", [lambda batch: batch, lambda batch: Batch(batch.items())])
def test_steps_share_one_compiled_graph(prepare):
    graphs = []
    torch.compiler.reset()
    model = torch.compile(Score(), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert [model(prepare(step(number))).tolist() for number in range(3)] == [[17, 18, 19]] * 3
    assert len(graphs) == 1


@needs_recent_torch
def test_compiled_code_sees_each_side():
    model = torch.compile(lambda queries: queries.head * (1 if queries.side == "tail" else -1), backend="eager")
    assert [model(query_batch(fields(), side))[1] for side in ("tail", "head")] == [1, -1]


class Signed(torch.nn.Module):
    def forward(self, queries):
        return queries.head * {"tail": 1, "head": -1, None: 0}[queries.side]


@needs_recent_torch
@pytest.mark.parametrize(
    "rebuild", [lambda batch: _pytree.tree_map(torch.clone, batch), lambda batch: type(batch)(batch.items()), Batch]
)
def test_side_survives_a_rebuild_in_compiled_code(rebuild):
    torch.compiler.reset()
    model = torch.compile(lambda queries: Signed().forward(rebuild(queries)), backend="eager")
    assert [model(query_batch(fields(), side))[1] for side in ("tail", "head")] == [1, -1]


@needs_recent_torch
def test_an_exported_model_has_its_side_and_refuses_the_other():
    model = torch.export.export(Signed(), (query_batch(fields(), "head"),)).module()
    assert model(query_batch(fields(), "head"))[1] == -1
    with pytest.raises(ValueError, match="TailQueries"):
        model(query_batch(fields(), "tail"))


@needs_recent_torch
def test_an_exported_model_accepts_other_steps():
    assert torch.export.export(Score(), (step(0),)).module()(step(1)).tolist() == [17, 18, 19]


@pytest.mark.parametrize(
    ("device", "options", "queued"),
    [("cuda", {}, False), ("cuda", {"non_blocking": True}, True), ("cpu", {"non_blocking": True}, False)],
)
def test_a_copy_blocks_unless_asked_not_to(monkeypatch, device, options, queued):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking: non_blocking)
    assert step().to(device, **options).head is queued
