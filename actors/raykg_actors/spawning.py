"""Passing a value that refers to actors and to stored objects to a process that multiprocessing spawns."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen, set_spawning_popen
from typing import Any

import ray

from raykg_actors.member import Member

_PATIENCE_SECONDS = 300.0


class ForSpawnedProcess:
    """Unpickles as the result of `make()`, in a process that joins this one's Ray to get it.

    The value waits at an actor. Ray would keep whatever a plain pickle refers to until this process ends.
    """

    def __init__(self, member: Member, make: Callable[[], Any]) -> None:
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


def _answer(member: Member, call: Any) -> Any:
    try:
        return ray.get(call, timeout=_PATIENCE_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise TimeoutError(f"an actor of the loader has not started. {member.placement_report()}") from None
