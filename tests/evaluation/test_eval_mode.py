"""`evaluate` and `predict` never run dropout or update batch norm, and leave each module's mode as it was."""

import collections
import copy
import functools
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import raykg
import raykg.train
from evaluation.plain_ranks import small_graph

GRAPH = small_graph()


class Model(nn.Module):
    """`use(model, rows)` transforms the queries' embeddings, [query, 8]."""

    def __init__(self, layer=None, use=lambda model, rows: model.layer(rows)):
        super().__init__()
        self.entities, self.layer, self.use = nn.Embedding(GRAPH.n_entity, 8), layer, use

    def score(self, queries, candidates):
        return self.use(self, self.entities(queries.entity)) @ self.entities(candidates).T

    forward = score


def with_dropout():
    return Model(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.5)))


MODELS = {
    "batch norm and dropout": with_dropout,
    "attention": lambda: Model(nn.MultiheadAttention(8, 2, 0.5), lambda model, x: model.layer(x, x, x)[0]),
    "transformer": lambda: Model(nn.TransformerEncoderLayer(8, 2, 8, 0.5)),
    "LSTM": lambda: Model(nn.LSTM(8, 8, 2, dropout=0.5), lambda model, x: model.layer(x)[0]),
    "GRU, through forward": lambda: Model(nn.GRU(8, 8, 2, dropout=0.5), lambda model, x: model.layer.forward(x)[0]),
    "functional dropout": lambda: Model(use=lambda model, x: F.dropout(x, 0.5, model.training)),
    "noise of its own": lambda: Model(use=lambda model, x: x + model.training * torch.randn_like(x)),
}
WAYS = {
    "module": lambda model: model,
    "method": lambda model: model.score,
    "closure": lambda model: lambda *call: model.score(*call),
    "partial": lambda model: functools.partial(Model.score, model),
    "attribute": lambda model: (lambda job: lambda *call: job.models[0].score(*call))(
        types.SimpleNamespace(models=[model])
    ),
    "global": lambda model: eval("lambda *call: model.score(*call)", {"model": model}),
    "inner function": lambda model: eval("lambda *call: (lambda: model.score(*call))()", {"model": model}),
    "class": lambda model: (lambda job: lambda *call: job.models["best"].score(*call))(
        type("Job", (), {"models": collections.OrderedDict(best=model)})
    ),
}


def ranks(score):
    return raykg.evaluate(score, GRAPH, inverse=False, batch_size=16, chunk_size=12).ranks


def out_of_sight(model):
    """A function that gives the model, but in which it cannot be found without calling it."""
    return functools.partial(next, (model for _ in iter(int, 1)))


def assert_ranks_as_in_eval_mode(model, score):
    frozen, modes = copy.deepcopy(model).eval(), [each.training for each in model.modules()]
    np.testing.assert_array_equal(ranks(score), ranks(frozen))
    assert raykg.predict(score, GRAPH, head=[0, 1], relation=0).equals(
        raykg.predict(frozen, GRAPH, head=[0, 1], relation=0)
    )
    assert all(value.equal(frozen.state_dict()[name]) for name, value in model.state_dict().items())
    assert [each.training for each in model.modules()] == modes


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_in_train_mode_is_evaluated_in_eval_mode(kind, way):
    model = MODELS[kind]()
    assert_ranks_as_in_eval_mode(model, WAYS[way](model))


@pytest.mark.parametrize("kind", ["batch norm and dropout", "attention", "transformer", "LSTM"])
def test_layers_that_are_found_only_when_called(kind):
    model = MODELS[kind]()
    get = out_of_sight(model)
    assert_ranks_as_in_eval_mode(model, lambda *call: get().score(*call))


def test_mixed_modes_come_back_after_an_error_and_no_hook_stays():
    model = with_dropout()
    model.layer[0].eval()
    with pytest.raises(ZeroDivisionError):
        ranks(lambda *call: model(*call) + 1 / 0)
    model(types.SimpleNamespace(entity=torch.arange(3)), torch.arange(3))
    assert [each.training for each in model.modules()] == [True, True, True, False, True]


def test_a_model_that_overrides_train_hears_of_both_changes():
    heard = []

    class Caching(Model):
        def train(self, mode=True):
            heard.append(mode)
            return super().train(mode)

    ranks(Caching(nn.Dropout()).score)
    assert heard == [False, True]


def test_another_thread_goes_on_training():
    model, other, modes = with_dropout(), out_of_sight(nn.Dropout()), []

    def train():
        other()(torch.ones(1))
        modes.append(other().training)

    def score(*call):
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
        return model(*call)

    ranks(score)
    assert set(modes) == {True}


def packed(x):
    return nn.utils.rnn.pack_sequence([x])


@pytest.mark.parametrize(
    ("name", "layer", "use"),
    [
        ("dropout", None, lambda model, x: F.dropout(x, 0.5)),
        ("dropout", None, lambda model, x: torch.dropout_(x, 0.5, True)),
        ("dropout1d", None, lambda model, x: F.dropout1d(x, 0.5)),
        ("alpha_dropout", None, lambda model, x: F.alpha_dropout(x, 0.5, True)),
        ("rrelu", None, lambda model, x: F.rrelu(x, training=True)),
        ("scaled_dot_product_attention", None, lambda model, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)),
        ("batch_norm", nn.BatchNorm1d(8), lambda model, x: model.layer.forward(x)),
        ("instance_norm", nn.InstanceNorm1d(8, track_running_stats=True), lambda model, x: model.layer.forward(x.T).T),
        (
            "multi_head_attention_forward",
            nn.MultiheadAttention(8, 2, 0.5),
            lambda model, x: model.layer.forward(x, x, x)[0],
        ),
        ("lstm", nn.LSTM(8, 8, 2, dropout=0.5), lambda model, x: model.layer.forward(x)[0]),
        ("gru", nn.GRU(8, 8, 2, dropout=0.5), lambda model, x: model.layer.forward(packed(x))[0].data),
    ],
)
def test_training_that_no_mode_turns_off_is_refused(name, layer, use):
    get = out_of_sight(Model(layer, use))
    with pytest.raises(ValueError, match=f"score calls {name} as in training"):
        ranks(lambda *call: get().score(*call))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_scripted_layer_is_put_in_eval_mode_and_a_frozen_one_has_no_mode(is_frozen):
    model = with_dropout()
    expected, model.layer = ranks(model), torch.jit.script(model.layer)
    if is_frozen:
        model.layer = torch.jit.freeze(model.layer.eval(), optimize_numerics=False)
    np.testing.assert_array_equal(ranks(model), expected)
    assert model.training


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="older versions export other operators, or none")
def test_an_exported_layer_is_refused_if_it_was_exported_in_train_mode():
    def exported(layer):
        return torch.export.export(layer, (torch.ones(4, 8),), dynamic_shapes=({0: torch.export.Dim("rows")},)).module()

    model = Model(nn.Dropout())
    expected, model.layer = ranks(model), exported(nn.Dropout().eval())
    np.testing.assert_array_equal(ranks(model), expected)
    with pytest.raises(ValueError, match="calls dropout"):
        ranks(Model(exported(nn.Dropout())))


def test_a_dead_weak_proxy_within_reach_does_no_harm():
    model, job = with_dropout(), types.SimpleNamespace(trainer=weakref.proxy(nn.Identity()))
    assert_ranks_as_in_eval_mode(model, lambda *call: job and model(*call))


def test_dropout_on_one_side_alone_is_refused():
    model = Model(nn.Identity())
    with pytest.raises(ValueError, match="calls dropout"):
        raykg.evaluate(lambda queries, ids: F.dropout(model(queries, ids), 0.5, queries.side == "head"), GRAPH)


@pytest.mark.parametrize(
    "model",
    [
        Model(use=lambda model, x: F.dropout(x, 0.0)),
        Model(use=lambda model, x: F.scaled_dot_product_attention(x, x, x)),
        Model(nn.BatchNorm1d(8, track_running_stats=False)),
        Model(nn.InstanceNorm1d(8), lambda model, x: model.layer(x.T).T),
    ],
)
def test_calls_that_change_nothing_are_allowed(model):
    assert_ranks_as_in_eval_mode(model, model.score)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="older versions cannot compile through a function mode")
@pytest.mark.parametrize("way", ["module", "closure"])
def test_a_compiled_model_stays_whole_and_its_reading_of_the_side_counts(way):
    class Sided(Model):
        def score(self, queries, candidates):
            return super().score(queries, candidates) * (1 if queries.side == "tail" else -1)

        forward = score

    model = Sided(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.5)))
    torch.compiler.reset()
    compiled = torch.compile(WAYS[way](model), backend="eager", fullgraph=True)
    for _ in range(2):
        np.testing.assert_array_equal(raykg.evaluate(compiled, GRAPH).ranks, raykg.evaluate(model, GRAPH).ranks)
    assert model.layer[1].training
    if way == "closure":
        spoilt = torch.compile(lambda *call: F.dropout(model.score(*call), 0.5), backend="eager")
        with pytest.raises(ValueError, match="calls dropout"):
            raykg.evaluate(spoilt, GRAPH)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="older versions may hide indexing from a function mode")
@pytest.mark.parametrize(
    "rows_of", [lambda table, ids: table.weight.detach()[ids], lambda table, ids: F.embedding(ids, table.weight)]
)
def test_a_sharded_weight_cannot_be_indexed_by_global_ids(rows_of):
    table = raykg.train.ShardedEmbedding(raykg.Sharding.create(GRAPH.n_entity, 4, seed=0), 8)
    with pytest.raises(ValueError, match=r"order of its shards.*lookup"):
        ranks(lambda queries, ids: rows_of(table, queries.entity) @ rows_of(table, ids).T)
    whole = table.gather_table()
    np.testing.assert_array_equal(
        ranks(lambda queries, ids: whole[queries.entity] @ whole[ids].T),
        ranks(lambda queries, ids: table.lookup(queries.entity) @ table.lookup(ids).T),
    )
