"""Delivering steps on a device. To CUDA they go one step ahead, so that the copy overlaps the training."""

from __future__ import annotations

import contextlib
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Dict, NamedTuple

import torch

from raykg.caching import cached_property
from raykg.kernels.kernel import Array
from raykg.loading.handle import Handle
from raykg.loading.state import Position
from raykg.loading.stream import StepStream
from raykg_actors.hosts import Hosts

Tensors = Dict[str, torch.Tensor]

_COPIES_IN_FLIGHT = 2
_PORTABLE = 1  # cudaHostRegisterPortable: page-locked for every device


def checked_device(device: torch.device | str | int | None) -> torch.device | None:
    """None for the CPU, where batches are already."""
    try:
        found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cpu")
        if found.type != "cuda":
            torch.empty(0, device=found)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device must be an available torch device, such as 'cuda:0', not {device!r}") from error
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device is {device!r}, but this process sees {torch.cuda.device_count()} CUDA devices. "
            "Leave device out, or give it to for_rank in the process that has the GPU"
        )
    return None if found.type == "cpu" else found


class _Ahead(NamedTuple):
    position: Position
    finish: Callable[[], Tensors] | Exception


class DeviceStream(StepStream):
    """A stream whose tensors are on `device`."""

    def __init__(self, handle: Handle, hosts: Hosts, device: torch.device) -> None:
        self._copier = _CudaCopier(device) if device.type == "cuda" else _Copier(device)
        super().__init__(handle, hosts, self._copier.locked)
        self._ahead: _Ahead | None = None

    def take(self, epoch: int, step: int) -> Tensors:
        position, ahead, self._ahead = Position(epoch, step), self._ahead, None
        if ahead is None or ahead.position != position:
            finish = self._copier.start(super().take(epoch, step))
        elif isinstance(ahead.finish, Exception):
            raise ahead.finish
        else:
            finish = ahead.finish
            self._count_last_step(+1)
        following = self.handle.after(position, 1)
        if self.handle.may_prefetch(following, epoch):
            try:
                self._ahead = _Ahead(following, self._copier.start(super().take(*following)))
                self._count_last_step(-1)
            except Exception as error:  # this step is good; the error is the next one's
                self._ahead = _Ahead(following, error)
        return finish()

    def drop_prefetched(self) -> None:
        self._ahead = None
        super().drop_prefetched()

    def disconnect(self, wait: bool = True) -> None:
        self._ahead = None
        super().disconnect(wait)


class _Copier:
    """For any device: the copy is over when `start` returns."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def start(self, tensors: Tensors) -> Callable[[], Tensors]:
        """Begins a copy, and returns what makes its result ready for the trainer."""
        with torch.inference_mode(False):  # the step ahead may be for training
            moved = {name: tensor.to(self._device) for name, tensor in tensors.items()}
        return lambda: moved

    @contextlib.contextmanager
    def locked(self, ring: Array) -> Iterator[None]:
        yield


class _CudaCopier(_Copier):
    """Copies straight from the page-locked ring, on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # Holding the source tensors keeps their slot from being refilled.
        self._in_flight: deque[tuple[Any, Tensors]] = deque()

    @cached_property
    def _stream(self) -> Any:
        # Not at construction: a plain "cuda" means the current device of the thread that iterates.
        return torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]

    def start(self, tensors: Tensors) -> Callable[[], Tensors]:
        while len(self._in_flight) >= _COPIES_IN_FLIGHT:
            self._in_flight[0][0].synchronize()
            self._in_flight.popleft()
        device = self._stream.device
        with torch.inference_mode(False), torch.cuda.device(device), torch.cuda.stream(self._stream):
            moved = {name: tensor.to(device, non_blocking=True) for name, tensor in tensors.items()}
        copied = self._stream.record_event()
        self._in_flight.append((copied, tensors))

        def finish() -> Tensors:
            trainer = torch.cuda.current_stream(device)
            trainer.wait_event(copied)
            for tensor in moved.values():
                tensor.record_stream(trainer)  # or its memory could be reused while the trainer still reads it
            return moved

        return finish

    @contextlib.contextmanager
    def locked(self, ring: Array) -> Iterator[None]:
        runtime, device = torch.cuda.cudart(), self._stream.device  # type: ignore[no-untyped-call]
        with torch.cuda.device(device):
            failure = int(runtime.cudaHostRegister(ring.ctypes.data, ring.nbytes, _PORTABLE))
        if failure:
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)  # the next kernel reports the error again, so let it be this one
            warnings.warn(
                f"CUDA could not page-lock the ring's {ring.nbytes:,} bytes (error {failure}), so copies will not "
                "overlap the trainer's work; lower buffer_bytes",
                stacklevel=1,
            )
        try:
            yield
        finally:
            self._stream.synchronize()
            self._in_flight.clear()
            if not failure:
                with torch.cuda.device(device):
                    runtime.cudaHostUnregister(ring.ctypes.data)
