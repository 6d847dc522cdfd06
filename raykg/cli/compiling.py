"""Saying that kernels are being compiled, which is why a first run takes longer to start."""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from numba.core import event

from raykg.cli.terminal import report

# Numba sends this event only when its cache lacks a kernel.
_COMPILE = "numba:compile"
_POLL_SECONDS = 0.1


class CompilingNotice:
    """Within its `with`, reports once if this process, or a watched actor on this machine, starts to compile."""

    def __enter__(self) -> CompilingNotice:
        self._folder = tempfile.TemporaryDirectory(prefix="raykg-")
        self._signal, self._ended = _Signal(Path(self._folder.name, "compiling")), threading.Event()
        self._thread = threading.Thread(target=self._await_signal, name="raykg-compiling", daemon=True)
        event.register(_COMPILE, self._signal)
        self._thread.start()
        return self

    def watch(self, actors: Iterable[Any]) -> None:
        """Listens in these Ray actors too. They take calls in order, so call it before they are asked for a batch."""
        for actor in actors:
            actor.__ray_call__.remote(_listen, self._signal)

    def __exit__(self, *exception: object) -> None:
        event.unregister(_COMPILE, self._signal)
        self._ended.set()
        self._thread.join()
        self._folder.cleanup()

    def _await_signal(self) -> None:
        while not self._signal.path.exists() and not self._ended.wait(_POLL_SECONDS):
            pass
        if self._signal.path.exists():
            report("Kernels", "compiling; later runs load them from a cache")


class _Signal(event.Listener):  # type: ignore[misc]
    """Creates a file, since an actor that is compiling can answer no call."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_start(self, _: object) -> None:
        with contextlib.suppress(OSError):  # the folder is on another machine, or nobody is watching any more
            self.path.touch()

    def on_end(self, _: object) -> None:
        pass


def _listen(actor: object, signal: _Signal) -> None:
    event.register(_COMPILE, signal)
