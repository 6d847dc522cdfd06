"""Sending objects to actors so that each large array inside them is stored once, and mapped once on each node."""

from __future__ import annotations

import io
import logging
import secrets
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.context import get_spawning_popen, set_spawning_popen
from typing import Any, NamedTuple

import numpy as np
import ray
import ray.cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raykg_actors import by_value
from raykg_actors.calls import PoolActor
from raykg_actors.huge_pages import in_huge_pages
from raykg_actors.shared_values import SharedValue, called

_LARGE_BYTES = 4096


class _Parcel(NamedTuple):
    """A pickle, and the objects that were left out of it."""

    content: bytes
    references: list[Any]


class Packer:
    """Puts objects in the object store. It remembers each large array, so that it need not store it again."""

    def __init__(self) -> None:
        self._stored: dict[int, tuple[weakref.ref[Any], Any]] = {}
        self.has_remote_values = False
        """Whether any shared value that it has put is one that this process must not build."""

    def put(self, value: Any) -> Any:
        """A reference to give to `fetch`."""
        content, references = io.BytesIO(), []

        def leave_out(part: Any) -> tuple[Any, ...] | None:
            if isinstance(part, SharedValue):
                self.has_remote_values |= part.is_remote
                references.append(self._recipe(part) if part.key else _stored(part))
                return len(references) - 1, part.key, part.is_remote
            if type(part) is np.ndarray and part.nbytes >= _LARGE_BYTES:
                references.append(self._reference(part))
                return (len(references) - 1,)
            return None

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

    def _recipe(self, shared: SharedValue[Any]) -> Any:
        """How an actor builds its machine's copy. Unless it is remote, this process holds one that outlasts them."""
        if not shared.is_remote:
            shared.get()
        shared.reference = shared.reference or self.put((shared.function, shared.arguments))
        return shared.reference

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
    return _Unpickler(parcel, on_array).load_all() if isinstance(parcel, _Parcel) else in_huge_pages(parcel)


def _stored(shared: SharedValue[Any]) -> Any:
    if shared.reference is None:
        shared.reference = ray.put(shared.get())
        shared.forget()
    return shared.reference


def called_in_task(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """As `called`, but on the node with the most memory, which holds the shared values meanwhile."""
    nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    largest = max(nodes, key=lambda node: node["Resources"].get("memory", 0))
    # Trainers may have reserved every CPU, and a placement group's bundles need not have room for anything else.
    place = NodeAffinitySchedulingStrategy(largest["NodeID"], soft=True)
    return ray.get(ray.remote(called).options(num_cpus=0, scheduling_strategy=place).remote(function, arguments))


def _from_recipe(reference: Any) -> Any:
    return called(*fetch(reference))


class _Unpickler(by_value.Unpickler):
    def __init__(self, parcel: _Parcel, on_array: Callable[[Any, Any], None]) -> None:
        super().__init__(io.BytesIO(parcel.content))
        self._references, self._on_array = parcel.references, on_array

    def persistent_load(self, place: tuple[Any, ...]) -> Any:
        number, *sharing = place
        reference = self._references[number]
        if sharing:
            key, is_remote = sharing
            shared = SharedValue(partial(_from_recipe if key else fetch, reference), is_remote=is_remote)
            shared.reference, shared.key = reference, key
            shared.keep_if_built()  # the workers of a loader's previous plan may be about to let go of it
            return shared
        array = in_huge_pages(ray.get(reference))
        self._on_array(array, reference)
        return array


_PATIENCE_SECONDS = 300.0


class ForSpawnedProcess:
    """Unpickles as the result of `make()`, in a process that joins this one's Ray to get it.

    The value waits at an actor. Ray would keep whatever a plain pickle refers to until this process ends.
    """

    def __init__(self, member: PoolActor, make: Callable[[], Any]) -> None:
        member.check_callable()
        popen, self._key = get_spawning_popen(), secrets.token_hex(8)
        set_spawning_popen(None)  # so that the value's parts are pickled for Ray
        try:
            reference = ray.put(make())
        finally:
            set_spawning_popen(popen)
        _answer(member, member.handle.deposit.remote(self._key, [reference]))
        self._member = ray.cloudpickle.dumps(member)  # type: ignore[no-untyped-call]

    def __reduce__(self) -> tuple[Any, ...]:
        return _collected, (ray.get_runtime_context().gcs_address, self._member, self._key)


def _collected(address: str, pickled_member: bytes, key: str) -> Any:
    if not ray.is_initialized():
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    member = ray.cloudpickle.loads(pickled_member)
    (reference,) = _answer(member, member.handle.withdraw.remote(key))
    return ray.get(reference)


def _answer(member: PoolActor, call: Any) -> Any:
    try:
        return ray.get(call, timeout=_PATIENCE_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise TimeoutError(f"an actor of the loader has not started. {member.placement_report()}") from None
