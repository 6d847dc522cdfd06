"""Moving a host table's rows to the device, and their gradients back.

Rows travel in two stages. `start` may run on any thread, and a step ahead. `finish` runs on the trainer's thread, reads
again the rows that have changed since, and gives tensors that the trainer can use at once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from raykg.kernels.kernel import Array
from raykg.train.host_rows import Buffers, HostRows


class Started(NamedTuple):
    """One field's rows, on their way."""

    ids: Array
    rows: Tensor
    arrival: Any = None
    """On CUDA, the event after which `rows` hold their values."""


class Transfers:
    """For the CPU, and for devices whose copies block. The rows stay on the host until they are finished."""

    def __init__(self, table: HostRows, device: torch.device) -> None:
        self._table, self._device, self._buffers = table, device, Buffers()

    def start(self, ids: Array) -> Started:
        """Begins to fetch the rows of checked int64 `ids`."""
        return Started(ids, self._gather(ids))

    def finish(self, started: Started, stale: Array | None = None) -> Tensor:
        """The rows on the device. Those at the flat places `stale` are read again."""
        ids, rows, _ = started
        if stale is not None and len(stale):
            rows.numpy().reshape(ids.size, -1)[stale] = self._gather(ids.ravel()[stale]).numpy()
        return rows.to(self._device)

    def to_host(self, gradients: list[Tensor]) -> list[Tensor]:
        """The gradients in host memory, contiguous and complete."""
        return [gradient.cpu().contiguous() for gradient in gradients]

    def _gather(self, ids: Array) -> Tensor:
        rows = self._empty((*ids.shape, self._table.weight.shape[1]))
        self._table.gather(ids, rows.numpy())
        return rows

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        return self._buffers.lend(shape)


class CudaTransfers(Transfers):
    """Copies from pinned memory on a stream of its own, so that the copy overlaps the trainer's work."""

    def __init__(self, table: HostRows, device: torch.device) -> None:
        self._stream: Any = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        super().__init__(table, self._stream.device)  # A plain "cuda" could be another device on another thread.

    def start(self, ids: Array) -> Started:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            rows = self._gather(ids).to(self._device, non_blocking=True)
        return Started(ids, rows, self._stream.record_event())

    def finish(self, started: Started, stale: Array | None = None) -> Tensor:
        ids, rows, arrival = started
        trainer = torch.cuda.current_stream(self._device)
        trainer.wait_event(arrival)
        rows.record_stream(trainer)  # or their memory could be reused while the trainer still reads it
        if stale is not None and len(stale):
            places = torch.from_numpy(stale).to(self._device)
            fresh = self._gather(ids.ravel()[stale]).to(self._device, non_blocking=True)
            rows.view(ids.size, -1).index_copy_(0, places, fresh)
        return rows

    def to_host(self, gradients: list[Tensor]) -> list[Tensor]:
        copies = [gradient.contiguous().to("cpu", non_blocking=True) for gradient in gradients]  # into pinned memory
        torch.cuda.current_stream(self._device).synchronize()
        return copies

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        """torch keeps freed pinned memory, and reuses it once the copies from it are over."""
        return torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=True)
