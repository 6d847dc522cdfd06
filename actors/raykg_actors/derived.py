"""Large values, such as indexes, that are built once and then shared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SharedValue(Generic[T]):
    """`function(*arguments)`, worked out when it is first needed. An argument that is derived is worked out first.

    When a stage that holds one goes to actors, the value is built once and put in Ray's object store, so that all the
    actors on a node map the same arrays. With `in_task` a Ray task builds it, and the sender never holds it.
    """

    def __init__(self, function: Callable[..., T], *arguments: Any, in_task: bool = False) -> None:
        self.function, self.arguments, self.in_task = function, arguments, in_task
        self.reference: Any = None
        """Where the value is in the object store, once it is there."""
        self._value: list[T] = []

    def get(self) -> T:
        """The value, in this process."""
        if not self._value:
            self._value = [
                self.function(*[each.get() if isinstance(each, SharedValue) else each for each in self.arguments])
            ]
        return self._value[0]

    def forget(self) -> None:
        """Frees this process's copy of the value."""
        self._value = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_value": [], "reference": None}
