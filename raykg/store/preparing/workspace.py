"""What every phase needs: somewhere to write, and a way to run tasks."""

from __future__ import annotations

import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tqdm import tqdm

from raykg.folders import Folder
from raykg.store import tasks
from raykg_actors import forks

T = TypeVar("T")
R = TypeVar("R")

_SLICES_PER_TASK = 8  # so that a slice's hash table stays in the cache
_MAX_SLICES = 1024
_QUIET_SECONDS = 30


@dataclass(frozen=True)
class Workspace:
    """The folder and the task size of one preparation."""

    data: Folder
    """Where the store's files go."""
    task_bytes: int
    """The data that one task takes on."""

    def scratch(self) -> Folder:
        """A new, empty folder. Whoever asks for it removes it."""
        folder = self.data / f"scratch-{secrets.token_hex(4)}"
        folder.create()
        return folder

    def n_slices(self, n_bytes: int) -> int:
        """Into how many slices to hash this much data."""
        return min(n_bytes * _SLICES_PER_TASK // self.task_bytes + 1, _MAX_SLICES)

    def groups(self, sizes: Iterable[int]) -> list[range]:
        """Consecutive items, of these sizes in bytes, dealt to tasks."""
        groups: list[range] = []
        load = 0
        for place, size in enumerate(sizes):
            if groups and load + size <= self.task_bytes:
                groups[-1], load = range(groups[-1].start, place + 1), load + size
            else:
                groups.append(range(place, place + 1))
                load = size
        return groups

    def grouped(self, items: Sequence[T], size_of: Callable[[T], int]) -> list[Sequence[T]]:
        """The items themselves, in such `groups`."""
        return [items[group.start : group.stop] for group in self.groups(map(size_of, items))]

    def run(self, title: str, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Runs a task for each item, and gives the results in order."""
        results = dict(self.as_completed(title, function, items))
        return [results[place] for place in range(len(items))]

    def run_one(self, title: str, function: Callable[[T], R], item: T) -> R:
        """Runs one task, so that its memory is a worker's and not the driver's."""
        return self.run(title, function, [item])[0]

    def as_completed(self, title: str, function: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[int, R]]:
        """Each item's place and result, as they finish, with a progress bar called `title`."""
        if forks.ray_was_inherited():  # No bar, since a forked child shares tqdm's lock with its parent.
            yield from tasks.as_completed(function, items)
            return
        # A terminal gets a live bar. A job's log gets a line now and then, and nothing for short phases.
        pause = 0.1 if sys.stderr and sys.stderr.isatty() else _QUIET_SECONDS
        with tqdm(desc=title, total=len(items), unit="task", leave=False, delay=pause, mininterval=pause) as bar:
            for result in tasks.as_completed(function, items):
                bar.update()
                yield result
