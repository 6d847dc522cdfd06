import collections
import copy
import dataclasses
import gc
import operator
import pickle
import types
import weakref

import numpy as np
import pytest
import torch
from torch.distributed.utils import _recursive_to
from torch.utils import _pytree
from torch.utils.data import DataLoader, default_collate, default_convert
from torch.utils.data._utils.pin_memory import pin_memory

from raykg import Sample, SampleList, detach_tensor
from raykg.collation.sample_list import step_batch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_recent_torch = pytest.mark.skipif(torch.__version__ < "2.3", reason="needs torch 2.3")

REBUILDS = {
    "copy": lambda batch: batch.copy(),
    "to": lambda batch: batch.to("cpu"),
    "get_fields": lambda batch: batch.get_fields(batch.fields()),
    "detach": lambda batch: batch.detach(),
    "pin_memory": lambda batch: batch.pin_memory(),
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)),
    "copy.copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "or": lambda batch: batch | {},
}
TORCH_HELPERS = {"pin_memory helper": pin_memory, "default_convert": default_convert}
ROUND_TRIPS = {**REBUILDS, **TORCH_HELPERS, "pytree": lambda batch: _pytree.tree_map(lambda leaf: leaf, batch)}


@pytest.fixture
def pinned(monkeypatch):
    """Makes pinning a plain copy, so that it needs no GPU, and lists the addresses of those copies."""
    addresses = []

    def pin(tensor, device=None):
        result = tensor.clone()
        addresses.append(result.data_ptr())
        return result

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    return addresses


def samples():
    return [{"x": torch.full((2,), i), "name": str(i), "inner": {"y": torch.tensor(float(i))}} for i in range(3)]


def step(position=(1, 7)):
    return step_batch(SampleList, {"head": torch.arange(3), "tail": torch.ones(3)}, position)


def test_a_samples_keys_are_attributes():
    sample = Sample({"b": 1, "inner": {"c": {"d": 2}}})
    sample.a = {"e": 3}
    assert (sample.fields(), sample.inner.c.d, sample.a.e) == (["b", "inner", "a"], 2, 3)
    del sample.b
    assert not hasattr(sample, "b")
    with pytest.raises(AttributeError, match="no field 'b'"):
        del sample.b
    restored = pickle.loads(pickle.dumps(sample))
    assert (restored, type(restored.inner)) == (sample, Sample)


def test_collation_stacks_nests_and_lists():
    batch = SampleList(samples())
    assert (batch.fields(), batch.get_batch_size(), batch.position) == (["x", "name", "inner"], 3, None)
    assert (batch.x.tolist(), batch.get_field("name")) == ([[0, 0], [1, 1], [2, 2]], ["0", "1", "2"])
    assert (type(batch.inner), batch.inner.y.tolist()) == (SampleList, [0, 1, 2])
    assert type(batch.to_dict()) is type(batch.to_dict()["inner"]) is dict
    assert SampleList() == SampleList([]) == {}


def test_arrays_become_tensors_if_torch_has_their_dtype():
    batch = SampleList([{"ids": np.arange(3, dtype=np.int16), "words": np.array(["a"])}] * 2)
    assert (batch.ids.dtype, batch.ids.shape) == (torch.int16, (2, 3))
    assert (type(batch.words), batch.words.shape) == (np.ndarray, (2, 1))


def test_samples_may_order_their_keys_differently():
    assert SampleList([{"a": 1, "b": 2}, Sample({"b": 4, "a": 3})]) == {"a": [1, 3], "b": [2, 4]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": 1}, "sample 2 has field 'extra', which sample 0 lacks"),
        ({"inner": {}}, r"sample 2 lacks field 'inner\.y'"),
        ({"inner": {"y": torch.tensor(1)}}, r"field 'inner\.y' has dtype torch.int64 in sample 2"),
        ({"x": torch.tensor([1])}, r"field 'x' has shape \[1\] in sample 2, but \[2\] in sample 0"),
        ({"x": torch.tensor([1, 1], device="meta")}, "field 'x' has device meta in sample 2"),
        ({"x": np.array([1, 1])}, "field 'x' has type ndarray in sample 2"),
        ({"inner": None}, "field 'inner' has type NoneType in sample 2"),
        ({"name": torch.tensor(1)}, "field 'name' has type Tensor in sample 2, but str in sample 0"),
    ],
)
def test_an_odd_sample_is_named(change, message):
    odd = samples()
    odd[2].update(change)
    with pytest.raises(ValueError, match=message):
        SampleList(odd)


@pytest.mark.parametrize("odd", [[1, 2], [(torch.ones(1), torch.ones(1))], [("a", 1), ("a", 2)], [(0, 5), (1, 6)]])
def test_samples_must_be_mappings(odd):
    with pytest.raises(ValueError, match="sample 0 must be a mapping"):
        SampleList(odd)


@pytest.mark.parametrize(
    "put",
    [
        SampleList.add_field,
        SampleList.setdefault,
        operator.setitem,
        setattr,
        lambda batch, name, value: batch.update({"fine": 1, name: value}),
        lambda batch, name, value: batch.update(**{name: value}),
        lambda batch, name, value: operator.ior(batch, {name: value}),
        lambda batch, name, value: batch | {name: value},
        lambda batch, name, value: SampleList({**batch, name: value}),
    ],
)
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, lambda tensor: {"nested": tensor}])
def test_every_write_checks_the_batch_size(put, wrap):
    batch = step()
    with pytest.raises(ValueError, match="field 'new' has a first axis of 4, but the batch size is 3"):
        put(batch, "new", wrap(torch.ones(4)))
    assert batch.fields() == ["head", "tail"]
    put(batch, "new", wrap(torch.ones(3)))


def test_only_an_update_of_every_field_changes_the_batch_size():
    batch = SampleList({"x": torch.ones(3)})
    with pytest.raises(ValueError, match="batch size is 3"):
        batch.x = torch.ones(4)
    batch.update(x=torch.ones(4), y=torch.ones(4))
    assert batch.get_batch_size() == 4


def test_the_batch_size_comes_from_tensors_with_an_axis():
    batch = SampleList({"loss": torch.tensor(0.5), "names": ["a"]})
    with pytest.raises(ValueError, match="no batch size"):
        batch.get_batch_size()
    batch.inner = {"x": torch.ones(5)}
    assert batch.get_batch_size() == 5


def test_selections_share_values():
    batch = SampleList(samples())
    assert batch.get_fields(["name", "x"]).fields() == ["name", "x"]
    assert batch.get_item_list("inner").inner is batch.inner
    assert step().get_item_list("head").position == (1, 7)
    with pytest.raises(KeyError, match="missing"):
        batch.get_fields(["missing"])
    with pytest.raises(TypeError, match="list of names"):
        batch.get_fields("x")


def test_a_copy_has_new_containers_and_the_same_tensors():
    batch = SampleList(samples())
    clone = batch.copy()
    assert (clone.x is batch.x, clone.inner.y is batch.inner.y) == (True, True)
    assert (clone.name is batch.name, clone.inner is batch.inner) == (False, False)


def test_to_moves_every_tensor_of_a_new_list():
    batch = SampleList(samples())
    batch.ragged = [[torch.ones(1)], (torch.ones(2),), {"z": torch.ones(3)}]
    moved = batch.to("meta")
    assert [leaf.is_meta for leaf in _pytree.tree_flatten(moved)[0] if torch.is_tensor(leaf)] == [True] * 5
    assert (moved.name, batch.x.is_meta, batch.inner.y.is_meta) == (batch.name, False, False)


def test_detach_and_pin_memory_work_in_place(pinned):
    batch = SampleList(samples())
    batch.inner.y.requires_grad_()
    assert batch.detach() is batch
    assert not batch.inner.y.requires_grad
    assert batch.pin_memory() is batch
    assert pinned == [batch.x.data_ptr(), batch.inner.y.data_ptr()]


def test_detach_tensor():
    assert not detach_tensor(torch.ones(1, requires_grad=True)).requires_grad
    assert detach_tensor("text") == "text"


@pytest.mark.usefixtures("pinned")
@pytest.mark.parametrize("how", [*REBUILDS, *(pytest.param(name, marks=needs_recent_torch) for name in TORCH_HELPERS)])
def test_the_position_survives(how):
    batch = ROUND_TRIPS[how](step())
    assert (type(batch), batch.position, batch.fields()) == (SampleList, (1, 7), ["head", "tail"])


def test_a_field_may_be_called_position():
    own, loaded = SampleList(), step()
    own.position = loaded["position"] = field = torch.arange(3)
    assert own.position is own["position"] is loaded["position"] is field
    assert loaded.position == (1, 7)
    with pytest.raises(AttributeError, match="set the field by key"):
        loaded.position = field


@pytest.mark.usefixtures("pinned")
@pytest.mark.parametrize("how", ROUND_TRIPS)
def test_fields_may_be_named_like_methods(how):
    names = ["items", "keys", "values", "copy", "update", "to", "pin_memory", "self", "_position"]
    batch = ROUND_TRIPS[how](SampleList([Sample({name: torch.tensor(i) for i, name in enumerate(names)})]))
    assert (type(batch), batch.position) == (SampleList, None)
    assert {name: value.item() for name, value in dict(**batch).items()} == {n: i for i, n in enumerate(names)}
    with pytest.raises(AttributeError, match="set the field by key"):
        batch.items = torch.ones(1)


@pytest.mark.usefixtures("pinned")
@pytest.mark.parametrize("how", [*REBUILDS, *TORCH_HELPERS])
def test_tensors_are_freed_without_the_garbage_collector(how):
    gc.disable()
    try:
        batch = step()
        batch.inner = {"y": torch.ones(3)}
        result = ROUND_TRIPS[how](batch)
        tensors = [weakref.ref(tensor) for tensor in (batch.head, batch.inner.y, result.head, result.inner.y)]
        del batch, result
        assert [tensor() for tensor in tensors] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("num_workers", [0, 1])
def test_as_a_data_loaders_collate_fn(num_workers):
    batches = list(DataLoader(samples(), batch_size=2, collate_fn=SampleList, num_workers=num_workers))
    assert [(batch.name, batch.inner.y.tolist()) for batch in batches] == [(["0", "1"], [0, 1]), (["2"], [2])]


def test_default_collate():
    assert default_collate([Sample(sample) for sample in samples()]).inner.y.tolist() == [0, 1, 2]
    stacked = default_collate([SampleList(samples())] * 2)
    assert (type(stacked), stacked.get_batch_size(), stacked.inner.y.shape) == (SampleList, 2, (2, 3))


def test_distributed_data_parallel_moves_the_tensors():
    batch = SampleList(samples())
    batch.by_id = {5: torch.ones(3)}
    if torch.__version__ < "2.1":  # Here the target can only be a GPU, so leave the tensors out.
        (moved,) = _recursive_to(_pytree.tree_map(str, batch), 0, False)
    else:
        (moved,) = _recursive_to(batch, torch.device("meta"), False)
        assert (moved.x.is_meta, moved.inner.y.is_meta) == (True, True)
    assert (type(moved), moved.fields(), moved.name) == (SampleList, batch.fields(), batch.name)
    assert moved.by_id.fields() == [5]


def test_every_step_has_the_same_pytree_structure():
    leaves, structure = _pytree.tree_flatten(step((0, 0)))
    assert structure == _pytree.tree_flatten(step((0, 1)))[1]
    assert _pytree.tree_unflatten(leaves, structure).position is None
    assert _pytree.tree_map(lambda _: torch.ones(1), Sample({"a": {"b": 0}})).a.b.tolist() == [1]


class Score(torch.nn.Module):
    def forward(self, batch):
        return batch.head + batch["tail"]


@needs_recent_torch
def test_steps_share_one_compiled_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model = torch.compile(Score(), backend=backend, fullgraph=True)
    assert [model(step((0, i))).tolist() for i in range(3)] == [[1, 2, 3]] * 3
    assert len(graphs) == 1


@needs_recent_torch
def test_an_exported_model_accepts_other_steps():
    assert torch.export.export(Score(), (step((0, 0)),)).module()(step((0, 1))).tolist() == [1, 2, 3]


@needs_gpu
def test_pinning_and_moving_to_a_gpu():
    batch = pin_memory(SampleList(samples()))
    assert batch.inner.y.is_pinned()
    assert batch.to("cuda").inner.y.is_cuda


@pytest.mark.parametrize(
    ("device", "options", "queued"),
    [
        ("cpu", {}, False),
        ("cpu", {"non_blocking": True}, False),
        ("mps", {}, False),
        ("cuda", {"non_blocking": False}, False),
        ("cuda:1", {"non_blocking": True}, True),
    ],
)
def test_only_a_copy_to_cuda_may_be_left_under_way(monkeypatch, device, options, queued):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking: non_blocking)
    moved = SampleList(samples()).to(device, **options)
    assert moved.x is moved.inner.y is queued


@needs_gpu
def test_a_copy_from_a_busy_gpu_has_arrived():
    batch = SampleList({"head": torch.full((1 << 24,), 7, device="cuda")})
    torch.cuda._sleep(10**9)
    assert batch.to("cpu").head[-1] == 7


def test_it_prints_one_line_a_field():
    batch = step().to("meta") | SampleList(samples()) | {"words": np.array(["a\nb"]), "note": "a\nb"}
    assert str(batch).splitlines() == [
        "SampleList of epoch 1, step 7",
        "  head     int64 [3] on meta",
        "  tail     float32 [3] on meta",
        "  x        int64 [3, 2]",
        "  name     list [3]",
        "  inner.y  float32 [3]",
        "  words    NumPy <U3 [1]",
        "  note     'a\\nb'",
    ]
    assert repr(SampleList()) == "SampleList()"


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


CONTAINERS = {
    "named tuple": (lambda x: Pair(0, x), lambda value: value.second),
    "topk": (lambda x: x.topk(1), lambda value: value.values),
    "packed": (lambda x: torch.nn.utils.rnn.pack_sequence(list(x), enforce_sorted=False), lambda value: value.data),
    "ordered dict": (lambda x: collections.OrderedDict(x=x), lambda value: value["x"]),
    "default dict": (lambda x: collections.defaultdict(list, x=x), lambda value: value["x"]),
    "user dict": (lambda x: collections.UserDict(x=x), lambda value: value["x"]),
    "mapping proxy": (lambda x: types.MappingProxyType({"x": x}), lambda value: value["x"]),
    "deque": (lambda x: collections.deque([x], 3), lambda value: value[0]),
    "list subclass": (lambda x: type("Stack", (list,), {})([x]), lambda value: value[0]),
    "set": (lambda x: {x}, lambda value: next(iter(value))),
    "dataclass": (Record, lambda value: value.x),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda value: value.x),
    "graph": (lambda x: pytest.importorskip("torch_geometric.data").Data(x=x), lambda value: value.x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("wrap", "tensor_in"), CONTAINERS.values(), ids=CONTAINERS)
def test_tensors_in_any_container_are_moved_and_detached(wrap, tensor_in):
    original = wrap(torch.ones(2, 3, requires_grad=True))
    batch = SampleList({"field": [original]})
    (moved,), (detached,) = batch.to("meta").field, batch.detach().field
    assert type(moved) is type(detached) is type(original)
    assert tensor_in(moved).is_meta
    assert not tensor_in(detached).requires_grad
    assert tensor_in(original).requires_grad
    assert not tensor_in(original).is_meta


def test_to_dict_leaves_no_sample_inside_a_list():
    plain = SampleList({"parts": [Sample({"inner": {"x": 1}})]}).to_dict()
    assert type(plain["parts"][0]) is type(plain["parts"][0]["inner"]) is dict


@pytest.mark.parametrize("kind", [str, bytes])
def test_arrays_of_strings_are_stacked_whatever_their_lengths(kind):
    rows = [np.array(["ada", "rome"], kind), np.array(["aspirin", "pain"], kind)]
    np.testing.assert_array_equal(SampleList([{"labels": row} for row in rows]).labels, np.stack(rows))
    with pytest.raises(ValueError, match="dtype"):
        SampleList([{"labels": rows[0]}, {"labels": np.array([1, 2])}])
