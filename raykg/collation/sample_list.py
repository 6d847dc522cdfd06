"""`Sample` and `SampleList`: dicts of fields that torch can move, pin and flatten. The interface is MMF's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Dict, Optional, Tuple, TypeVar

import torch
from torch.utils import _pytree

from raykg.collation.collate import stack_samples

F = TypeVar("F", bound="_Fields")
# What a batch's shapes do not show: its sharding's digest, its first shard, and whether its negatives are local.
Origin = Tuple[Optional[str], int, bool]


class _Fields(Dict[str, Any]):
    """A dict whose keys are also attributes, and whose writes all go through `__setitem__` or `update`.

    It has to be a real dict, since DistributedDataParallel moves the tensors of no other mapping.
    """

    def _admit(self, fields: dict[str, Any]) -> dict[str, Any]:
        """`fields` as they are to be stored, with nested mappings converted."""
        raise NotImplementedError

    def _like(self: F, fields: Any) -> F:
        """One of the same class and position that holds `fields`, unchecked."""
        return _assemble(type(self), fields, vars(self))

    def fields(self) -> list[str]:
        """The names of the fields, in order."""
        return list(self)

    def copy(self: F) -> F:
        """A copy with new containers, nested ones too, that shares its tensors."""
        return self._like(_map_fields(self, lambda tensor: tensor))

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
        return self._like(self).__ior__(other) if isinstance(other, Mapping) else NotImplemented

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
        return _assemble, (type(self), dict(self), vars(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({super().__repr__()})"


class Sample(_Fields):
    """One example: an ordered mapping whose keys are also attributes. A nested mapping becomes a `Sample`."""

    def __init__(self, init_dict: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None) -> None:
        if init_dict is not None:
            self.update(init_dict)

    def _admit(self, fields: dict[str, Any]) -> dict[str, Any]:
        return _nest(fields, Sample)


class SampleList(_Fields):
    """A batch: a mapping whose keys are also attributes, and whose tensors agree on their first axis.

    `samples` is a list of samples or dicts to collate, or a mapping (or its items) that is already batched.
    """

    _position: tuple[int, int] | None = None
    _origin: Origin | None = None

    def __init__(self, samples: Mapping[str, Any] | Iterable[Any] | None = None) -> None:
        if isinstance(samples, Mapping):
            self.update(samples)
        elif samples is not None:
            items = list(samples)
            # A list such as [(0, x), (1, y)] is a dataset's tuples rather than fields.
            name_types = (str,) if isinstance(samples, list) else (str, int)
            self.update(items if _are_items(items, name_types) else stack_samples(items))

    @classmethod
    def _of_step(
        cls, fields: dict[str, torch.Tensor], position: tuple[int, int], origin: Origin | None = None
    ) -> SampleList:
        """A loader's batch. Unchecked, because this runs once a step."""
        return _assemble(cls, fields, {"_position": position, "_origin": origin})

    @property
    def position(self) -> Any:
        """(epoch, step) if a loader made this list. Otherwise the field called "position", or None."""
        return self.get("position") if self._position is None else self._position

    def get_field(self, field: str) -> Any:
        """The value of one field."""
        return self[field]

    def get_fields(self, fields: Iterable[str]) -> SampleList:
        """A list of just these fields, sharing their values."""
        if isinstance(fields, str):
            raise TypeError(f"fields must be a list of names, not {fields!r}; for one field, use get_item_list")
        return self._like({name: self[name] for name in fields})

    def get_item_list(self, key: str) -> SampleList:
        """A list of just this field, sharing its value."""
        return self.get_fields([key])

    def add_field(self, field: str, data: Any) -> None:
        """Sets a field, as assignment does. A tensor's first axis must be the batch size."""
        self[field] = data

    def get_batch_size(self) -> int:
        """The length of the tensors' first axis."""
        size = _batch_size(self)
        if size is None:
            raise ValueError(f"there is no batch size: none of the fields {list(self)} is a tensor with an axis")
        return size

    def to(self, device: torch.device | str | int, non_blocking: bool = True) -> SampleList:
        """A new list with every tensor on `device`."""
        target = torch.device(device)
        return self._like(_map_fields(self, lambda tensor: tensor.to(target, non_blocking=non_blocking)))

    def pin_memory(self) -> SampleList:
        """Replaces every tensor with a pinned one, and returns this list."""
        dict.update(self, _map_fields(self, lambda tensor: tensor.pin_memory()))
        return self

    def detach(self) -> SampleList:
        """Replaces every tensor with a detached one, and returns this list."""
        dict.update(self, _map_fields(self, detach_tensor))
        return self

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain nested dicts, sharing their values."""
        return {name: value.to_dict() if isinstance(value, SampleList) else value for name, value in self.items()}

    def __setitem__(self, name: str, value: Any) -> None:
        fields = _nest({name: value}, SampleList)
        _check_sizes(fields, _batch_size(self))
        dict.update(self, fields)

    def _admit(self, fields: dict[str, Any]) -> dict[str, Any]:
        fields = _nest(fields, SampleList)
        # Replacing every field may change the size: torch's default_collate fills a copy of its first sample so.
        _check_sizes(fields, None if self.keys() <= fields.keys() else _batch_size(self))
        return fields

    def _hides(self, name: str) -> bool:
        return self._position is not None if name == "position" else super()._hides(name)


def detach_tensor(tensor: Any) -> Any:
    """`tensor.detach()` if there is such a method, else `tensor` itself."""
    detach = getattr(tensor, "detach", None)
    return detach() if callable(detach) else tensor


def _assemble(cls: type[F], fields: Any, state: dict[str, Any]) -> F:
    result = dict.__new__(cls)
    dict.update(result, fields)
    vars(result).update(state)
    return result


def _nest(fields: dict[str, Any], cls: type[Sample | SampleList]) -> dict[str, Any]:
    return {
        name: cls(value) if isinstance(value, Mapping) and not isinstance(value, cls) else value
        for name, value in fields.items()
    }


def _are_items(items: list[Any], name_types: tuple[type, ...]) -> bool:
    """Whether these are (name, value) pairs, from which DistributedDataParallel rebuilds a dict, and not samples."""
    names = {item[0] for item in items if type(item) is tuple and len(item) == 2 and isinstance(item[0], name_types)}
    return len(names) == len(items)


def _batch_size(value: Any) -> int | None:
    """The first axis of the first tensor that has one."""
    if isinstance(value, torch.Tensor):
        return value.shape[0] if value.ndim else None
    if isinstance(value, SampleList):
        for field in value.values():
            size = _batch_size(field)
            if size is not None:
                return size
    return None


def _check_sizes(fields: dict[str, Any], size: int | None) -> None:
    for name, value in fields.items():
        found = _batch_size(value)
        if size is None:
            size = found
        elif found is not None and found != size:
            raise ValueError(f"field {name!r} has a first axis of {found}, but the batch size is {size}")


def _map_fields(fields: dict[str, Any], function: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
    return {name: _map_tensors(value, function) for name, value in fields.items()}


def _map_tensors(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, _Fields):
        return value._like(_map_fields(value, function))
    if type(value) is dict:
        return _map_fields(value, function)
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(item, function) for item in value)
    return value


def _register_pytree(cls: type[_Fields]) -> None:
    # The context is the names alone: with the position in it, no two steps would have the same structure.
    def flatten(fields: _Fields) -> tuple[list[Any], list[str]]:
        return list(fields.values()), list(fields)

    def flatten_with_keys(fields: _Fields) -> tuple[list[tuple[Any, Any]], list[str]]:
        return [(_pytree.MappingKey(name), value) for name, value in fields.items()], list(fields)

    def unflatten(values: Iterable[Any], names: list[str]) -> _Fields:
        return _assemble(cls, zip(names, values), {})  # unchecked: a tree's leaves can be anything

    if hasattr(_pytree, "MappingKey"):
        name = f"raykg.{cls.__name__}"
        _pytree.register_pytree_node(
            cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
        )
    else:
        _pytree._register_pytree_node(cls, flatten, unflatten)


_register_pytree(Sample)
_register_pytree(SampleList)
