"""Sending objects to actors so that each large array inside them is stored once, and mapped once on each node."""

from __future__ import annotations

import io
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import ray
import ray.cloudpickle

from raykg_actors import by_value
from raykg_actors.derived import Derived

_LARGE_BYTES = 4096


class _Parcel(NamedTuple):
    """A pickle, and the objects that were left out of it."""

    content: bytes
    references: list[Any]


class Packer:
    """Puts objects in the object store. It remembers each large array, so that it need not store it again."""

    def __init__(self) -> None:
        self._stored: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def put(self, value: Any) -> Any:
        """A reference to give to `fetch`."""
        content, references = io.BytesIO(), []

        def leave_out(part: Any) -> tuple[bool, int] | None:
            if isinstance(part, Derived):
                references.append(build(part))
            elif type(part) is np.ndarray and part.nbytes >= _LARGE_BYTES:
                references.append(self._reference(part))
            else:
                return None
            return isinstance(part, Derived), len(references) - 1

        by_value.dump(value, content, ray.cloudpickle, leave_out)
        return ray.put(_Parcel(content.getvalue(), references))

    def fetch(self, reference: Any) -> Any:
        """As `fetch`. The result's arrays can be sent on without being stored a second time."""
        return fetch(reference, self._remember)

    def forget_writable(self) -> None:
        """Has each array that its owner may have changed stored anew, the next time that it is put."""
        for key, (array, _) in self._stored.copy().items():
            if (alive := array()) is not None and alive.flags.writeable:
                del self._stored[key]

    def _reference(self, array: Any) -> Any:
        if id(array) not in self._stored:
            self._remember(array, ray.put(array))
        return self._stored[id(array)][1]

    def _remember(self, array: Any, reference: Any) -> None:
        stored, key = self._stored, id(array)
        stored[key] = weakref.ref(array, lambda _: stored.pop(key, None)), reference

    def __reduce__(self) -> tuple[Any, ...]:
        return Packer, ()


def fetch(reference: Any, on_array: Callable[[Any, Any], None] = lambda array, reference: None) -> Any:
    """The object at `reference`. Its large arrays are read-only, and mapped from this node's object store."""
    parcel = ray.get(reference)
    return _Unpickler(parcel, on_array).load_all() if isinstance(parcel, _Parcel) else parcel


def build(derived: Derived[Any]) -> Any:
    """A reference to the value. Ray runs a task again if the node that had its result is lost."""
    if derived.reference is None and derived.in_task:
        inputs = [build(each) if isinstance(each, Derived) else each for each in derived.arguments]
        # Trainers may have reserved every CPU, and a placement group's bundles need not have room for anything else.
        task = ray.remote(_call).options(num_cpus=0, scheduling_strategy="SPREAD")
        derived.reference = task.remote(derived.function, *inputs)
    elif derived.reference is None:
        derived.reference = ray.put(derived.get())
        derived.forget()
    return derived.reference


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class _Unpickler(by_value.Unpickler):
    def __init__(self, parcel: _Parcel, on_array: Callable[[Any, Any], None]) -> None:
        super().__init__(io.BytesIO(parcel.content))
        self._references, self._on_array = parcel.references, on_array

    def persistent_load(self, place: tuple[bool, int]) -> Any:
        is_derived, reference = place[0], self._references[place[1]]
        if is_derived:
            derived = Derived(partial(ray.get, reference))
            derived.reference = reference
            return derived
        array = ray.get(reference)
        self._on_array(array, reference)
        return array
