"""Keeping a model in eval mode while it is evaluated, though all that raykg has of it is a function."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from raykg.ids.sharding import check_in_id_order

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
_is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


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
        if not _is_compiling() and threading.get_ident() == thread:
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
        if not _is_compiling() and function in _LOOK_UPS and any(a is b for a in args for b in self._global_ids):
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
