"""The interface between a consumer and whatever runs its plan, and the form of it that needs no Ray."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from numpy.typing import NDArray

from raykg_actors.plans import Plan, Run, Worker, loaded
from raykg_actors.ring import Ring
from raykg_actors.slots import Output, SlotLayout

SHARED_MEMORY, OBJECT_STORE = "shared memory", "object store"


class ChannelLostError(Exception):
    """A call did not succeed. It may yet write, so the slots that were in flight must never be used again."""


class Channel(Protocol):
    """One consumer's connection to the workers, for the life of one ring. Deadlines are by `time.monotonic`."""

    transports: dict[int, str]
    """By actor, once connected."""

    def connect(self, deadline: float) -> None: ...

    def submit(self, runs: Mapping[int, Run]) -> Any:
        """Orders a run for each of some slots, and returns one ticket for them all."""

    def collect(self, ticket: Any, slot: int, arrays: dict[str, NDArray[Any]], deadline: float) -> None:
        """Returns once `arrays`, the slot's, hold its run."""

    def abandon(self, ticket: Any, deadline: float) -> None:
        """Returns once nothing will write to the ticket's slots."""

    def count_ready(self, tickets: Iterable[Any]) -> int: ...

    def close(self) -> None: ...


class Deployment(Protocol):
    """A plan together with its data, wherever that is. It pickles."""

    def count_actors(self, writers: Iterable[int]) -> int:
        """How many actors share the work on one run."""

    def channel(self, writers: Iterable[int], shards: range, layout: SlotLayout, ring: Ring) -> Channel:
        """A channel to the workers of `writers`, for a consumer of `shards`."""


class InlineDeployment:
    """Runs a plan in the consumer's own process."""

    def __init__(
        self, plan: Plan, partitions: Mapping[int, Any], tables: Mapping[str, NDArray[Any]], extra: Callable[[int], Any]
    ) -> None:
        self._plan, self._partitions, self._tables = plan, partitions, tables
        self._extras = {shard: extra(shard) for shard in partitions}
        self._workers: dict[int, Worker] = {}

    def fill(self, arrays: dict[str, NDArray[Any]], run: Run, writers: Iterable[int], shards: range) -> None:
        out = Output(arrays)
        for shard in writers:
            if shard not in self._workers:
                tables = {name: loaded(table) for name, table in self._tables.items()}
                partition, extra = loaded(self._partitions[shard]), loaded(self._extras[shard])
                self._workers[shard] = self._plan.worker(shard, partition, tables, extra)
            self._workers[shard].fill(out, run, shards)

    def count_actors(self, writers: Iterable[int]) -> int:
        return 0

    def channel(self, writers: Iterable[int], shards: range, layout: SlotLayout, ring: Ring) -> Channel:
        return _InlineChannel(self, list(writers), shards)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": {}}


class _InlineChannel:
    """Does the work when it is collected."""

    def __init__(self, deployment: InlineDeployment, writers: list[int], shards: range) -> None:
        self._deployment, self._writers, self._shards = deployment, writers, shards
        self.transports: dict[int, str] = {}

    def connect(self, deadline: float) -> None:
        pass

    def submit(self, runs: Mapping[int, Run]) -> Any:
        return runs

    def collect(self, ticket: Any, slot: int, arrays: dict[str, NDArray[Any]], deadline: float) -> None:
        self._deployment.fill(arrays, ticket[slot], self._writers, self._shards)

    def abandon(self, ticket: Any, deadline: float) -> None:
        pass

    def count_ready(self, tickets: Iterable[Any]) -> int:
        return 0

    def close(self) -> None:
        pass
