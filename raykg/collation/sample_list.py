"""`Sample`, `SampleList` and `Batch`: dicts of fields that torch can move, pin and flatten. The interface is MMF's."""

from __future__ import annotations

import reprlib
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Tuple, TypeVar

import numpy as np
import torch

from raykg.collation.collate import stack_samples
from raykg.collation.fields import (
    Fields,
    as_plain_dicts,
    assemble,
    map_tensors,
    notes_marked_on,
    register_pytree,
    with_fields,
    with_marked_names,
)

L = TypeVar("L", bound="SampleList")
# What the shapes of a batch in the "bess" layout do not show: its sharding's digest, its first shard, whether its
# negatives are local, the fields whose ids are not global, and a code for the order of its sampler's triples.
Origin = Tuple[str, int, bool, Tuple[str, ...], int]

# The latest fields of local ids, so that a sharded table can refuse them as global ones. It keeps no tensor alive.
_local_ids: deque[weakref.ref[torch.Tensor]] = deque(maxlen=192)


class Sample(Fields):
    """One example: an ordered mapping whose keys are also attributes. A nested mapping becomes a `Sample`."""

    def __init__(self, init_dict: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None) -> None:
        if init_dict is not None:
            self.update(init_dict)

    def _admit(self, fields: dict[str, Any]) -> dict[str, Any]:
        return _nest(fields, Sample)


class SampleList(Fields):
    """A batch: a mapping whose keys are also attributes, and whose tensors agree on their first axis.

    Args:
        samples: A list of samples or dicts to collate, or a mapping (or its items) that is already batched.

    Raises:
        ValueError: If the samples differ in keys, shape, dtype or device, or the tensors in their first axis.
    """

    _position: tuple[int, int] | None = None
    _is_repeat = False

    def __init__(self, samples: Mapping[str, Any] | Iterable[Any] | None = None) -> None:
        if isinstance(samples, Mapping):
            self.update(samples)
        elif samples is not None:
            items = list(samples)
            # A list such as [(0, x), (1, y)] is a dataset's tuples rather than fields.
            name_types = (str,) if isinstance(samples, list) else (str, int)
            self.update(items if _are_items(items, name_types) else stack_samples(items))

    @property
    def position(self) -> Any:
        """(epoch, step) if a loader made this list. Otherwise the field called "position", or None."""
        return self.get("position") if self._position is None else self._position

    @property
    def is_repeat(self) -> Any:
        """Whether a loader served these rows already in this epoch, and repeats them only to keep the ranks in step.

        On a list that no loader made, it is the field called "is_repeat", or False.
        """
        return self.get("is_repeat", False) if self._position is None else self._is_repeat

    def get_field(self, field: str) -> Any:
        """The value of one field."""
        return self[field]

    def get_fields(self: L, fields: Iterable[str]) -> L:
        """A list of just these fields, sharing their values."""
        if isinstance(fields, str):
            raise TypeError(f"fields must be a list of names, not {fields!r}; for one field, use get_item_list")
        return with_fields(self, {name: self[name] for name in fields})

    def get_item_list(self: L, key: str) -> L:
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

    def to(self: L, device: torch.device | str | int, non_blocking: bool = True) -> L:
        """A new list with every tensor on `device`. It can be used at once.

        Args:
            device: Where to put the tensors.
            non_blocking: Whether a copy to a CUDA device may be queued on the current stream, where later work waits
                for it. A copy to the CPU or any other device always blocks, as it could be read before it arrives.
        """
        target = torch.device(device)
        queued = non_blocking and target.type == "cuda"
        return with_fields(self, map_tensors(self, lambda tensor: tensor.to(target, non_blocking=queued)))

    def pin_memory(self) -> SampleList:
        """Replaces every tensor with a pinned one, and returns this list."""
        dict.update(self, map_tensors(self, lambda tensor: tensor.pin_memory()))
        return self

    def detach(self) -> SampleList:
        """Replaces every tensor with a detached one, and returns this list."""
        dict.update(self, map_tensors(self, detach_tensor))
        return self

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain nested dicts, sharing their tensors."""
        return {name: as_plain_dicts(self[name]) for name in self}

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
        return self._position is not None if name in ("position", "is_repeat") else super()._hides(name)

    def __repr__(self) -> str:
        title = "Batch" if type(self) in _QUERIES.values() else type(self).__name__
        if self._position is not None:
            title += " of epoch {}, step {}".format(*self._position)
        if isinstance(self, Batch) and self._side is not None:
            title += f" of {self._side} queries"
        if self._is_repeat:
            title += ", a repeat"
        lines = list(_describe_fields(self))
        width = max((len(name) for name, _ in lines), default=0)
        return "\n".join([title if lines else f"{title}()", *(f"  {name:{width}}  {text}" for name, text in lines)])


class Batch(SampleList):
    """A `SampleList` whose fields need not share their first axis, as shared negatives and subgraphs do not.

    Its `position`, `is_repeat` and `side` also survive DistributedDataParallel, Lightning and pytrees.

    Args:
        samples: As for `SampleList`. Given another `Batch`, or its items, it takes those three from it.
    """

    _side: str | None = None

    def __init__(self, samples: Mapping[str, Any] | Iterable[Any] | None = None) -> None:
        super().__init__(samples)
        vars(self).update(vars(samples) if isinstance(samples, Batch) else notes_marked_on(self))
        if type(self) is Batch and self._side is not None:
            with_side(self, self._side)

    @property
    def side(self) -> Any:
        """For evaluation queries, what to predict: "tail" or "head". Otherwise the field called "side", or None."""
        return self.get("side") if self._side is None else self._side

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Batch:
        """A new batch with every tensor on `device`. As in torch, the copy blocks unless you ask otherwise.

        Args:
            device: Where to put the tensors.
            non_blocking: As for `SampleList.to`.
        """
        return super().to(device, non_blocking)

    def items(self) -> Any:
        """The (name, value) pairs that the batch has now."""
        return dict.items(with_marked_names(self))

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def _admit(self, fields: dict[str, Any]) -> dict[str, Any]:
        return _nest(fields, Batch)

    def _hides(self, name: str) -> bool:
        return self._side is not None if name == "side" else super()._hides(name)


class TailQueries(Batch):
    """A batch whose `side` is "tail".

    Each side has a class, as only the class outlives compiled code that rebuilds a batch as `type(batch)(items)`.
    """

    _side = "tail"


class HeadQueries(Batch):
    """A batch whose `side` is "head"."""

    _side = "head"


_QUERIES: dict[str, type[Batch]] = {"tail": TailQueries, "head": HeadQueries}


def step_batch(
    cls: type[L],
    fields: dict[str, Any],
    position: tuple[int, int],
    origin: Origin | None = None,
    is_repeat: bool = False,
) -> L:
    """A loader's batch, as a `cls`, for the step at `position`. Nothing is checked, because this runs once a step."""
    if origin is not None:
        for name in origin[3]:
            if name in fields:
                _local_ids.append(weakref.ref(fields[name]))
    return assemble(cls, fields, {"_position": position, "_origin": origin, "_is_repeat": is_repeat})


def with_side(batch: SampleList, side: str) -> SampleList:
    """Notes on a loader's batch of queries that they ask for `side`, and returns it."""
    vars(batch)["_side"] = side
    object.__setattr__(batch, "__class__", _QUERIES[side])
    return batch


def origin_of(batch: SampleList) -> Origin | None:
    """The origin that `step_batch` gave this batch, or None."""
    return vars(batch).get("_origin")


def recent_local_ids() -> list[torch.Tensor]:
    """The fields of local ids in the latest batches, as far as they are still in use."""
    return [ids for ids in (reference() for reference in list(_local_ids)) if ids is not None]


def detach_tensor(tensor: Any) -> Any:
    """`tensor.detach()` if there is such a method, else `tensor` itself."""
    detach = getattr(tensor, "detach", None)
    return detach() if callable(detach) else tensor


def _nest(fields: dict[str, Any], cls: type[Sample | SampleList]) -> dict[str, Any]:
    return {
        name: cls(value) if isinstance(value, Mapping) and not isinstance(value, cls) else value
        for name, value in fields.items()
    }


def _are_items(items: list[Any], name_types: tuple[type, ...]) -> bool:
    """Whether these are (name, value) pairs, from which DistributedDataParallel rebuilds a dict, and not samples."""
    if items and type(items[0]) is not tuple:
        return False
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


def _describe_fields(batch: SampleList, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each field's dotted name, and one line about its value."""
    for name, value in dict.items(batch):
        if isinstance(value, SampleList) and value:
            yield from _describe_fields(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", _describe(value)


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        place = "" if value.device.type == "cpu" else f" on {value.device}"
        return f"{str(value.dtype).rpartition('.')[2]} {list(value.shape)}{place}"
    if isinstance(value, np.ndarray):
        return f"NumPy {value.dtype} {list(value.shape)}"
    if isinstance(value, (list, tuple)):
        return f"{type(value).__name__} [{len(value)}]"
    return " ".join(reprlib.repr(value).split())


register_pytree(Sample)
register_pytree(SampleList)
register_pytree(Batch, keep_notes=True)
register_pytree(TailQueries, keep_notes=True)
register_pytree(HeadQueries, keep_notes=True)
