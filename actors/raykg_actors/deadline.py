"""Waiting that ends when time is up, or as soon as there is nothing left to wait for."""

from __future__ import annotations

import concurrent.futures
import time
from collections.abc import Callable
from typing import Any

_CHECK_SECONDS = 0.1


class Deadline:
    """A time limit of `seconds` from now. `check_open` raises an error once the one who waits has been closed."""

    def __init__(self, seconds: float, check_open: Callable[[], None]) -> None:
        self._end, self.check_open = time.monotonic() + seconds, check_open

    @property
    def seconds_left(self) -> float:
        """It is negative once the time is up."""
        return self._end - time.monotonic()

    def wait_for(self, future: concurrent.futures.Future[Any], check: Callable[[], None]) -> bool:
        """Whether `future` was done in time. `check` is called now and then meanwhile, and may raise an error."""
        while not future.done():
            self.check_open()
            check()
            if self.seconds_left <= 0:
                return False
            concurrent.futures.wait([future], min(self.seconds_left, _CHECK_SECONDS))
        return True
