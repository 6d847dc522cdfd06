"""Calling the user's `score` function: what it gets, keeping its model in eval mode, and checks on its result."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import logging
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from raykg.collation.fields import assemble, is_compiling, register_pytree
from raykg.collation.sample_list import Batch, HeadQueries, SampleList, TailQueries
from raykg.evaluation.arguments import EvaluationOptions
from raykg.evaluation.known import RankingQueries
from raykg.evaluation.rivals import RivalChunk
from raykg.graph.whole import WholeGraph
from raykg.ids.sharding import check_in_id_order
from raykg.kernels.kernel import Array
from raykg.ranks import Ranks, ranks_apart, ranks_together

Score = Callable[..., Tensor]
"""`score(queries, candidates)`, or if it is pairwise, `score(triples)`."""

_NAN_ADVICE = "If training has diverged, lower the learning rate; to rule out a candidate, score it -inf"


class _WatchedBatch(Batch):
    """The `queries` that `score` gets. Reading its `side`, or a copy's, is noted."""

    @property
    def side(self) -> Any:
        """The end to predict: "tail" or "head"."""
        for scorer in _running:
            scorer.has_read_side = True
        return self._side


class TailsToScore(_WatchedBatch, TailQueries):
    """Queries for tails."""


class HeadsToScore(_WatchedBatch, HeadQueries):
    """Queries for heads."""


register_pytree(TailsToScore, keep_notes=True)
register_pytree(HeadsToScore, keep_notes=True)
# A batch cannot carry its scorer along, since torch rebuilds batches from their fields.
_running: list[Scorer] = []


class Scorer:
    """Wraps `score` for one evaluation or prediction, which goes inside `running`.

    If the ranks divide the candidates, `score` may exchange rows between them. A rank that has failed then goes on
    calling it, and raises its error at the end, or the others would wait for ever.
    """

    def __init__(
        self, score: Score, graph: WholeGraph, options: EvaluationOptions, ranks: Ranks, is_divided: bool
    ) -> None:
        if not callable(score):
            takes = "triples" if options.pairwise else "queries and candidates"
            raise TypeError(f"score must be a function of {takes}, not {type(score).__name__}")
        self._score, self._graph, self._options, self._ranks = score, graph, options, ranks
        self._must_go_on = is_divided and ranks.size > 1
        self._error: Exception | None = None
        self._device_of_scores = options.device
        self._sides_called: set[str] = set()
        self.has_read_side = False

    @contextlib.contextmanager
    def running(self, title: str, n_queries: int, asks_for_heads: bool) -> Iterator[None]:
        """Turns training off, draws the bar on the first rank, and raises any rank's error on all of them."""
        self._must_read_side = asks_for_heads and self._options.inverse is None and not self._options.pairwise
        in_notebook, is_drawn = "ipykernel" in sys.modules, self._options.progress
        if is_drawn is None:
            is_drawn = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
        is_drawn = is_drawn and self._ranks.rank == 0
        tqdm = importlib.import_module("tqdm.auto" if is_drawn and in_notebook else "tqdm").tqdm
        self._bar = tqdm(desc=title, total=n_queries, unit="query", leave=False, disable=not is_drawn)
        with self._ranks.failing_together(), self._bar, torch.no_grad(), contextlib.ExitStack() as stack:
            stack.enter_context(eval_mode(self._score))
            stack.enter_context(ranks_together(self._ranks) if self._must_go_on else ranks_apart())
            _running.append(self)
            stack.callback(_running.remove, self)
            yield
            if self._error:
                raise self._error

    def __call__(self, queries: RankingQueries, rows: Array, candidates: Array) -> Tensor:
        """Scores some rows of `queries` against global ids, [column] or [row, column].

        Returns:
            [row, column], as float32 or float64, which hold the scores exactly. It may be the user's own tensor.
        """
        is_inverted = bool(self._options.inverse) and queries.side == "head"
        relation = queries.relation[rows].astype(np.int64) + is_inverted * self._graph.n_relation_type
        kind = TailsToScore if is_inverted or queries.side == "tail" else HeadsToScore
        batch = self._batch(kind, {"entity": queries.entity[rows], "relation": relation}, queries, rows)
        inputs = batch, on_device(candidates.astype(np.int64), self._options.device)
        return self._call(inputs, (len(rows), candidates.shape[-1]), queries, rows[0])

    def triples(self, queries: RankingQueries, rows: Array, answers: Array) -> Tensor:
        """float64 [row], on the CPU: a pairwise `score` of each row's query with that answer. Rows may repeat."""
        parts, size = [], self._options.batch_size
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            ends = queries.entity[some], answers[start : start + size]
            head, tail = ends if queries.side == "tail" else ends[::-1]
            ids = {"head": head, "relation": queries.relation[some], "tail": tail}
            # A copy, since `score` may write its next result into the same tensor.
            parts.append(
                self._call([self._batch(SampleList, ids, queries, some)], (len(some),), queries, some[0]).clone()
            )
        scores = (torch.cat(parts).cpu() if parts else torch.empty(0)).double()
        if len(bad := np.flatnonzero(np.isnan(scores.numpy()))):
            triple = self._describe(queries, rows[bad[0]], answers[bad[0]])
            raise ValueError(f"score returned NaN for the triple {triple}. {_NAN_ADVICE}")
        return scores

    def pairwise(self, queries: RankingQueries, rows: Array, chunk: RivalChunk, first: Array | None = None) -> Tensor:
        """float64 [row, column], from a pairwise `score`. It is not asked about the excluded cells, which hold 0.

        `first` [row] has the entities of one more column, before those of `chunk`.
        """
        is_asked = np.ones((len(rows), chunk.entities.shape[-1]), np.bool_)
        is_asked.reshape(-1)[chunk.excluded] = False
        entities = np.broadcast_to(chunk.entities, is_asked.shape)
        if first is not None:
            entities, is_asked = np.column_stack([first, entities]), np.insert(is_asked, 0, True, axis=1)
        asked = np.repeat(rows, is_asked.sum(axis=1)), entities[is_asked]
        scores = np.zeros(is_asked.shape)
        scores[is_asked] = self.triples(queries, *asked).numpy()
        return torch.from_numpy(scores)

    def _call(self, inputs: Any, shape: tuple[int, ...], queries: RankingQueries, first_row: int) -> Tensor:
        # Only each side's first call is watched, since that turns off torch's fused layers. After an error all are.
        is_watched = queries.side not in self._sides_called or self._error is not None
        self._sides_called.add(queries.side)
        entity_ids = [inputs[0][name] for name in ("entity", "head", "tail") if name in inputs[0]] + list(inputs[1:])
        try:
            with RefuseMistakes(entity_ids) if is_watched else contextlib.nullcontext():
                scores = self._score(*inputs)
            if not isinstance(scores, Tensor) or scores.is_complex():
                found = scores.dtype if isinstance(scores, Tensor) else type(scores).__name__
                raise TypeError(f"score must return a tensor of real numbers, not {found}")
            if scores.shape != shape:
                axes = "a row for each query and a column for each candidate" if shape[1:] else "one for each triple"
                raise ValueError(
                    f"score must return the shape {list(shape)}, {axes}, but it returned {list(scores.shape)} for the "
                    f"batch that starts with the query {self._describe(queries, first_row)}"
                )
        except Exception as error:
            self._fail(error)
        if self._error:
            return torch.zeros(shape, device=self._device_of_scores)
        self._device_of_scores = scores.device
        is_wide = scores.dtype == torch.float64 or not scores.is_floating_point()
        return scores.detach().to(torch.float64 if is_wide else torch.float32)

    def finish_batch(self, queries: RankingQueries, rows: Array, had_nan: Array) -> None:
        """Moves the bar on. Fails if any of `rows` had a NaN among its scores, or `score` takes heads for tails."""
        self._bar.update(len(rows))
        if had_nan.any():
            query = self._describe(queries, rows[had_nan.argmax()])
            self._fail(ValueError(f"score returned NaN for the query {query}, and NaN has no rank. {_NAN_ADVICE}"))
        if self._must_read_side and not self.has_read_side:
            self._fail(
                ValueError(
                    "score did not read queries.side, so it would score head queries as if they asked for tails. "
                    "Give inverse=True if the model was trained with inverse relations, or inverse=False if it is "
                    "symmetric, as DistMult is. Any other model must look at queries.side"
                )
            )

    def _fail(self, error: Exception) -> None:
        if not self._must_go_on:
            raise error
        if self._error is None:
            # Said now, since a rank whose `score` failed before its exchange is out of step whatever it does.
            logging.getLogger(__name__).error("%r; this rank goes on calling score until the others finish", error)
            self._error = error

    def _batch(
        self, kind: type[SampleList], ids: Mapping[str, Array], queries: RankingQueries, rows: Array
    ) -> SampleList:
        """`ids` and the rows' extra columns. Every call gets new tensors, so `score` may change them."""
        fields = {name: values.astype(np.int64) for name, values in ids.items()}
        fields.update({name: values[rows] for name, values in queries.extra.items()})
        wanted, device = fields if self._options.fields is None else self._options.fields, self._options.device
        return assemble(kind, {name: on_device(fields[name], device) for name in wanted if name in fields}, {})

    def _describe(self, queries: RankingQueries, row: int, answer: int | None = None) -> str:
        """Such as `('aspirin', 'treats', ?), in row 7`."""
        entities, relations = self._graph.entity_dict, self._graph.relation_dict
        parts = [
            "?" if each is None else str(each) if labels is None else repr(labels[int(each)])
            for each, labels in [
                (queries.entity[row], entities),
                (queries.relation[row], relations),
                (answer, entities),
            ]
        ]
        number = row if queries.split_rows is None else queries.split_rows[row]
        return f"({', '.join(parts if queries.side == 'tail' else parts[::-1])}), in row {number}"


def has_nan(scores: Tensor) -> Tensor:
    """bool [row]. A maximum passes NaN on, and unlike a sum it makes none out of infinities."""
    return scores.amax(1).isnan() if scores.shape[1] else scores.new_zeros(len(scores), dtype=torch.bool)


def on_device(values: Array, device: torch.device | None) -> Tensor:
    """A copy to CUDA is queued behind the device's work, and the host does not wait for that."""
    tensor = torch.from_numpy(values)
    return tensor if device is None else tensor.to(device, non_blocking=device.type == "cuda")


_SEARCH_DEPTH, _LONGEST_SEARCHED = 5, 64
_DROPOUTS = (
    "dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_dropout", "feature_alpha_dropout",
    "native_dropout",
)  # fmt: skip
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
# Every way to call the functions that work differently in training, also in place and as an exported model does.
_NAME_OF = {
    getattr(function, "default", function): name
    for name in (*_DROPOUTS, *_RECURRENT, *_ATTENTION, "batch_norm", "instance_norm", "rrelu")
    for space in (torch, nn.functional, torch.ops.aten)
    for function in (getattr(space, name, None), getattr(space, f"{name}_", None))
    if function is not None
}
_LOOK_UPS = {torch.Tensor.__getitem__, torch.Tensor.index_select, torch.index_select, nn.functional.embedding}


@contextlib.contextmanager
def eval_mode(score: Callable[..., Any]) -> Iterator[None]:
    """Puts in eval mode the modules that `score` refers to, and any that this thread calls. Each gets its mode back."""
    thread, seen = threading.get_ident(), {}

    def switch(module: nn.Module) -> None:
        if id(module) in seen and not _is_training(module):
            return
        modes = [(each, _is_training(each)) for each in module.modules()]
        seen.update({id(each): each for each, _ in modes})
        if any(was_training for _, was_training in modes):
            undo.callback(_set_modes, modes)
            _set_modes([(each, False) for each, _ in modes])

    def before_forward(module: nn.Module, inputs: Any) -> None:
        if not is_compiling() and threading.get_ident() == thread:
            switch(module)

    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        # torch warns that a compiled module runs global hooks twice, which does this one no harm.
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        undo.callback(nn.modules.module.register_module_forward_pre_hook(before_forward).remove)
        # No hook sees a method such as `model.score`, which may read `self.training` all the same.
        for module in _modules_behind(score):
            switch(module)
        yield


def _is_training(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # A frozen TorchScript module has no mode.


def _set_modes(modes: Sequence[tuple[nn.Module, bool]]) -> None:
    """Parents come before their children. It goes through `train`, which a model may override, as to clear a cache."""
    for module, is_training in modes:
        if _is_training(module) != is_training:
            with contextlib.suppress(NotImplementedError):  # An exported module keeps the mode that it was traced in.
                module.train(is_training)


def _modules_behind(score: Any) -> Iterator[nn.Module]:
    """The modules that are within a few references of `score`."""
    level, seen = [score], {id(score): score}
    for _ in range(_SEARCH_DEPTH):
        yield from (each for each in level if isinstance(each, nn.Module))
        found = {id(each): each for holder in level for each in _referred_to(holder) if id(each) not in seen}
        seen.update(found)
        level = [each for each in found.values() if type(each) not in weakref.ProxyTypes]  # A dead one would raise.


def _referred_to(holder: Any) -> list[Any]:
    if isinstance(holder, (nn.Module, torch.Tensor, type)) or inspect.ismodule(holder):
        return []
    if inspect.ismethod(holder):
        return [holder.__self__, holder.__func__]
    if isinstance(holder, functools.partial):
        return [holder.func, *holder.args, *holder.keywords.values()]
    if inspect.isfunction(holder):
        names = _names_in(holder.__code__)
        found = [holder.__globals__.get(name) for name in names]
        for cell in holder.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                found.append(cell.cell_contents)
        spaces = [vars(each) for each in found if issubclass(type(each), (type, ModuleType))]  # as in `Config.model`
        found += [space.get(name) for space in spaces for name in names]
        return [*found, *(holder.__defaults__ or ()), *(holder.__kwdefaults__ or {}).values()]
    attributes = getattr(holder, "__dict__", None)
    found = list(attributes.values()) if isinstance(attributes, dict) else []
    if isinstance(holder, (list, tuple, dict)) and len(holder) <= _LONGEST_SEARCHED:  # A longer one is data.
        found += holder.values() if isinstance(holder, dict) else holder
    return found


def _names_in(code: CodeType) -> list[str]:
    """The globals and attributes that code names, also in its comprehensions and inner functions."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


class RefuseMistakes(TorchFunctionMode):
    """Raises a `ValueError` before a torch function drops values at random or updates running statistics.

    So it does if a `ShardedEmbedding`'s weight, which is in the order of its shards, is indexed by the `global_ids`.
    """

    def __init__(self, global_ids: Sequence[Any]) -> None:
        super().__init__()
        self._global_ids = global_ids

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = _NAME_OF.get(function)
        if name is not None and _is_training_call(name, args, kwargs or {}):
            raise ValueError(
                f"score calls {name} as in training, so its scores would be random or it would change the model. "
                "Pass training=self.training there (to attention, dropout_p=0 unless self.training), and if that is "
                "so already, call model.eval() first"
            )
        if not is_compiling() and function in _LOOK_UPS and any(a is b for a in args for b in self._global_ids):
            for table in args:
                if isinstance(table, torch.Tensor) and table.is_floating_point():
                    check_in_id_order("a table that score indexes by id", table, "call its lookup(ids)")
        return function(*args, **(kwargs or {}))


def _is_training_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """`torch.nn.functional` passes its options on by keyword. The places are those of the operators in `torch`."""

    def argument(place: int, *keywords: str) -> Any:
        for keyword in keywords:
            if keyword in kwargs:
                return kwargs[keyword]
        return args[place] if place < len(args) else None

    if name in _DROPOUTS:
        return bool(argument(2, "training", "train") and argument(1, "p"))
    if name in ("batch_norm", "instance_norm"):
        running_mean = argument(1 if "training" in kwargs else 3, "running_mean")
        return bool(argument(5, "training", "use_input_stats")) and running_mean is not None
    if name == "rrelu":
        return bool(argument(3, "training"))
    if name == "scaled_dot_product_attention":
        return bool(argument(4, "dropout_p"))
    if name == "multi_head_attention_forward":
        return bool(argument(13, "training") and argument(10, "dropout_p"))
    if name in _RECURRENT and len(args) == 9:
        n_layers, dropout, is_training = args[4:7] if isinstance(args[3], bool) else args[5:8]  # the second if packed
        return bool(is_training and dropout and n_layers > 1)
    return False
