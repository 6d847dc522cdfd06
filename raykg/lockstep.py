"""Keeps a sharded table's exchanges from waiting for ever inside an evaluation, which decides how often ranks call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

_EXCHANGING = ""  # what a rank answers in a roll call, unless it has stopped and says why

_before_exchange: ContextVar[Callable[[], None]] = ContextVar("before_exchange", default=lambda: None)


def before_exchange() -> None:
    """Raises if the other ranks might not join the exchange that a table on several ranks is about to start."""
    _before_exchange.get()()


def ranks_apart() -> contextlib.AbstractContextManager[None]:
    """Refuses exchanges in the block, where each rank calls `score` as often as its own work needs."""

    def refuse() -> None:
        raise ValueError(
            "score uses a ShardedEmbedding, which needs all its ranks in every call, but here each rank works on its "
            "own. Call evaluate or predict on all of them, with own_entities=table.own_entities"
        )

    return _calling(refuse)


@contextlib.contextmanager
def ranks_together(gather: Callable[[Any], list[Any]]) -> Iterator[None]:
    """Holds a roll call before each exchange in the block, and at its end.

    A rank whose `score` failed before its look-up reaches the end early. Its last roll call then meets the one before
    another rank's exchange, which raises instead of waiting.

    Args:
        gather: Takes a value on every rank, and returns them all in order of rank.
    """
    absence = ""

    def roll_call() -> None:
        nonlocal absence
        if not absence:
            answers = enumerate(gather(_EXCHANGING))
            absence = next((f"rank {rank} {answer}" for rank, answer in answers if answer != _EXCHANGING), "")
        if absence:
            raise RuntimeError(f"this rank's score is looking up rows, but {absence}")

    farewell = "has finished; score must make the same look-ups on every rank"
    try:
        with _calling(roll_call):
            yield
    except Exception as error:
        if not absence:
            gather(f"failed with {type(error).__name__}: {error}")
        raise
    if not absence:
        gather(farewell)


@contextlib.contextmanager
def _calling(check: Callable[[], None]) -> Iterator[None]:
    token = _before_exchange.set(check)
    try:
        yield
    finally:
        _before_exchange.reset(token)
