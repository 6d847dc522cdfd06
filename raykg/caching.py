"""A cached property that takes no lock."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Before Python 3.12, the standard one has a single lock for all instances.

        A slow property would then hold up other loaders' threads, and a child forked meanwhile would wait for ever.
        """

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


__all__ = ["cached_property"]
