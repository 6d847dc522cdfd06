"""The dict that samples and batches are built on: its keys are also attributes, and its writes can be checked.

DistributedDataParallel and Lightning rebuild a dict as `type(batch)(items)`, and pytrees from leaves and a context.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any, Dict, List, TypeVar

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree

F = TypeVar("F", bound="Fields")


class Fields(Dict[str, Any]):
    """A dict whose keys are also attributes, and whose writes all go through `__setitem__` or `update`.

    It has to be a real dict, since DistributedDataParallel moves the tensors of no other mapping. Beside its fields it
    may have notes, such as a batch's position. They are kept in the instance's `__dict__`.
    """

    def _admit(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Checks `fields`, and returns them as they are to be stored, with nested mappings converted."""
        raise NotImplementedError

    def fields(self) -> list[str]:
        """The names of the fields, in order."""
        return list(self)

    def copy(self: F) -> F:
        """A copy with new containers, nested ones too, that shares its tensors."""
        return with_fields(self, map_tensors(self, lambda tensor: tensor))

    def update(self, other: Any = (), /, **fields: Any) -> None:
        """As a dict's. If any field is refused, none is written."""
        super().update(self._admit(dict(other, **fields)))

    def setdefault(self, name: str, default: Any = None, /) -> Any:
        """As a dict's, with the checks of assignment."""
        if name not in self:
            self[name] = default
        return self[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __ior__(self: F, other: Any) -> F:  # type: ignore[override]
        self.update(other)
        return self

    def __or__(self: F, other: Any) -> F:  # type: ignore[override]
        return with_fields(self, self).__ior__(other) if isinstance(other, Mapping) else NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}; its fields are {list(self)}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if self._hides(name):
            raise AttributeError(f"{name!r} is taken by {type(self).__name__}; set the field by key, as [{name!r}]")
        self[name] = value

    def __delattr__(self, name: str) -> None:
        if name not in self:
            raise AttributeError(f"{type(self).__name__} has no field {name!r} to delete")
        del self[name]

    def _hides(self, name: str) -> bool:
        """Whether the attribute `name` means something other than the field."""
        return any(name in vars(cls) for cls in type(self).__mro__)

    def __reduce__(self) -> tuple[Any, ...]:
        return assemble, (type(self), dict(self), vars(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({super().__repr__()})"


def assemble(cls: type[F], fields: Any, notes: Mapping[str, Any]) -> F:
    """A `cls` that holds `fields`, a mapping or its items, and `notes`. Nothing is checked or converted."""
    result = dict.__new__(cls)
    dict.update(result, fields)
    vars(result).update(notes)
    return result


def with_fields(model: F, fields: Any) -> F:
    """An object with the class and notes of `model` that holds `fields`, unchecked."""
    return assemble(type(model), fields, vars(model))


def map_tensors(fields: dict[str, Any], function: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
    """A dict like `fields`, with `function` applied to every tensor, also inside containers."""

    def mapped(value: Any) -> Any:
        return function(value) if isinstance(value, torch.Tensor) else _map_items(value, mapped)

    return {name: mapped(fields[name]) for name in fields}


def as_plain_dicts(value: Any) -> Any:
    """`value`, with a plain dict in place of every sample and batch, also inside containers."""
    return _map_items(dict(value) if isinstance(value, Fields) else value, as_plain_dicts)


def _map_items(value: Any, function: Callable[[Any], Any]) -> Any:
    """A container of the same type, with `function` applied to each item. What is no container is returned as it is."""
    if isinstance(value, Fields):
        return with_fields(value, {name: function(value[name]) for name in value})
    if type(value) is dict:
        return {name: function(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(function(item) for item in value)
    if value is None or isinstance(value, (str, bytes, int, float, range, torch.Tensor)):
        return value
    if isinstance(value, PackedSequence):  # Its batch_sizes must stay on the CPU.
        return PackedSequence(function(value.data), value.batch_sizes, *map(function, value[2:]))
    if isinstance(value, (dict, UserDict, list, UserList, deque)):  # A copy keeps a subclass's own attributes.
        result = copy.copy(value)
        for key in value if isinstance(value, Mapping) else range(len(value)):
            result[key] = function(value[key])
        return result
    if isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        record = copy.copy(value)
        holder: Any = value
        for name in vars(value) if hasattr(value, "__dict__") else [each.name for each in dataclasses.fields(holder)]:
            object.__setattr__(record, name, function(getattr(value, name)))  # It may be frozen.
        return record
    if hasattr(type(value), "stores"):  # a graph of PyTorch Geometric
        return copy.copy(value).apply(function)
    return _rebuilt(value, function) if isinstance(value, (Mapping, Sequence, Set)) else value


def _rebuilt(container: Any, function: Callable[[Any], Any]) -> Any:
    """For a container that only its constructor can fill. That is left alone unless an item changes."""
    old = list(container.values() if isinstance(container, Mapping) else container)
    new = [function(item) for item in old]
    if all(map(operator.is_, old, new)):
        return container
    build = getattr(container, "_make", type(container))  # a named tuple's
    return build(dict(zip(container, new)) if isinstance(container, Mapping) else new)


_NAMES_REMEMBERED = 1024

# From the id of a name to that name, which is held so that the id stays its own, and the notes of its batch.
_marked_names: OrderedDict[int, tuple[str, dict[str, Any]]] = OrderedDict()
# Compiled code that read a position would be compiled again for every step.
is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


def with_marked_names(batch: Fields) -> dict[str, Any]:
    """The batch's fields, under names by which `notes_marked_on` can find its notes a moment later.

    The names are the only objects that reach a rebuilt dict unchanged. Each is a new copy of the string, known by its
    identity. A subclass of str would be simpler, but would end up in users' dicts, checkpoints and compiled graphs.
    """
    if is_compiling() or not vars(batch):
        return batch
    marked = {"".join((name, "")) if type(name) is str else name: batch[name] for name in batch}
    for name, original in zip(marked, batch):
        if name is not original:
            _marked_names[id(name)] = name, vars(batch)
            if len(_marked_names) > _NAMES_REMEMBERED:
                _marked_names.popitem(last=False)
    return marked


def notes_marked_on(names: Iterable[Any]) -> dict[str, Any]:
    """The notes of the batch from whose `with_marked_names` any of these names came, or no notes."""
    if is_compiling():
        return {}
    return next((found[1] for found in map(_marked_names.get, map(id, names)) if found), {})


class _Context(List[Any]):
    """A pytree context that carries notes. It compares as a plain list, so all steps have the same structure."""

    notes: dict[str, Any]


def register_pytree(cls: type[Fields], keep_notes: bool = False) -> None:
    """Makes `cls` a node of torch's pytrees. With `keep_notes`, a rebuilt one has the notes of the original."""

    def context_of(fields: Fields) -> list[Any]:
        if not keep_notes or is_compiling():
            return list(fields)
        context = _Context(fields)
        context.notes = vars(fields)
        return context

    def flatten(fields: Fields) -> tuple[list[Any], list[Any]]:
        return list(fields.values()), context_of(fields)

    def flatten_with_keys(fields: Fields) -> tuple[list[tuple[Any, Any]], list[Any]]:
        return [(_pytree.MappingKey(name), fields[name]) for name in fields], context_of(fields)

    def unflatten(values: Iterable[Any], context: list[Any]) -> Fields:
        # Unchecked, because a tree's leaves can be anything.
        return assemble(cls, zip(context, values), getattr(context, "notes", {}))

    if hasattr(_pytree, "MappingKey"):
        name = f"raykg.{cls.__name__}"
        _pytree.register_pytree_node(
            cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
        )
    else:
        _pytree._register_pytree_node(cls, flatten, unflatten)  # noqa: SLF001 (torch 2.0 has no public way)
