"""Moving a host table's rows to the device, and their gradients back.

Rows travel in two stages. `start` may run on any thread, and a step ahead. `finish` runs on the trainer's thread, reads
again the rows that have changed since, and gives tensors that the trainer can use at once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raykg.kernels.kernel import Array
from raykg.kernels.table_rows import transpose
from raykg.train.host_rows import TORCH_THREADS, Buffers, HostRows


class Started(NamedTuple):
    """The rows of some fields, on their way."""

    fields: dict[str, Array]
    """Each field's ids, as a view of `ids`."""
    ids: Array
    """int64 [id]: all fields' ids in turn."""
    rows: Any
    """[id, dim]: an array, or on CUDA a tensor."""
    arrival: Any = None
    """On CUDA, the event after which `rows` hold their values."""


class Transfers:
    """For the CPU, and for devices whose copies block. The rows stay on the host until they are finished."""

    def __init__(self, table: HostRows, device: torch.device) -> None:
        self._table, self._dim, self._device, self._buffers = table, table.weight.shape[1], device, Buffers()

    def start(self, fields: dict[str, Array], threads: int = TORCH_THREADS) -> Started:
        """Begins to fetch the rows of some fields of integer ids. It copies the ids, which the caller may change."""
        ids = np.concatenate(list(fields.values()), axis=None, dtype=np.int64, casting="unsafe")
        self._table.request(ids)
        return Started(dict(zip(fields, _cut(ids, fields))), ids, *self._fetch(ids, threads))

    def _fetch(self, ids: Array, threads: int) -> tuple[Any, ...]:
        rows = self._buffers.lend(len(ids), self._dim)
        self._table.gather(ids, rows, threads)
        return (rows,)

    def finish(self, started: Started, stale: Array | None = None) -> list[Tensor]:
        """Each field's rows, on the device. Those at the places `stale` of `started.ids` are read again."""
        fields, ids, rows, _ = started
        if stale is not None:
            rows[stale] = self._table.weight[ids[stale]]
        tensors = list(map(torch.from_numpy, _cut(rows, fields)))
        return tensors if self._device.type == "cpu" else [each.to(self._device) for each in tensors]

    def by_rows(self, gradient: Tensor) -> Tensor:
        """The gradient of `query @ rows.mT` comes transposed, and torch's copy of it would outlast the update."""
        if gradient.layout != torch.strided or gradient.is_contiguous() or gradient.ndim < 2:
            return gradient
        if not gradient.is_cpu or gradient.requires_grad or not gradient.mT.is_contiguous():
            return gradient
        rows, (n_rows, dim) = self._buffers.lend(*gradient.shape), gradient.shape[-2:]
        columns = gradient.numpy(force=True).swapaxes(-1, -2).reshape(-1, dim, n_rows)
        transpose(TORCH_THREADS, columns, rows.reshape(-1, n_rows, dim))
        return torch.from_numpy(rows)

    def to_host(self, gradients: list[Tensor]) -> list[Tensor]:
        """The gradients in host memory, contiguous and complete."""
        return [gradient.cpu().contiguous() for gradient in gradients]


class CudaTransfers(Transfers):
    """Copies from pinned memory on a stream of its own, so that the copy overlaps the trainer's work."""

    def __init__(self, table: HostRows, device: torch.device) -> None:
        self._stream: Any = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        super().__init__(table, self._stream.device)  # A plain "cuda" could be another device on another thread.

    def _fetch(self, ids: Array, threads: int) -> tuple[Any, ...]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            return self._upload(ids, threads), self._stream.record_event()

    def _upload(self, ids: Array, threads: int) -> Tensor:
        """torch keeps freed pinned memory, and reuses it once the copies from it are over."""
        pinned = torch.empty((len(ids), self._dim), dtype=torch.float32, device="cpu", pin_memory=True)
        self._table.gather(ids, pinned.numpy(), threads)
        return pinned.to(self._device, non_blocking=True)

    def finish(self, started: Started, stale: Array | None = None) -> list[Tensor]:
        fields, ids, rows, arrival = started
        trainer = torch.cuda.current_stream(self._device)
        trainer.wait_event(arrival)
        rows.record_stream(trainer)  # or their memory could be reused while the trainer still reads it
        if stale is not None and len(stale):
            rows.index_copy_(0, torch.from_numpy(stale).to(self._device), self._upload(ids[stale], TORCH_THREADS))
        return [view.data for view in _cut(rows, fields)]  # Autograd forbids changing one of several views in place.

    def to_host(self, gradients: list[Tensor]) -> list[Tensor]:
        copies = [gradient.contiguous().to("cpu", non_blocking=True) for gradient in gradients]  # into pinned memory
        torch.cuda.current_stream(self._device).synchronize()
        return copies


def _cut(joined: Any, fields: dict[str, Array]) -> list[Any]:
    """An array or tensor [id, ...] as a view [*ids.shape, ...] for each field."""
    views, first = [], 0
    for ids in fields.values():
        views.append(joined[first : first + ids.size].reshape((*ids.shape, *joined.shape[1:])))
        first += ids.size
    return views
