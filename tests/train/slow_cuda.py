"""A stand-in for CUDA, on the CPU, whose asynchronous copies happen as late as CUDA's rules allow.

A copy's target holds NaN until something waits for it, and only then is its source read.
"""

import contextlib
import threading

import torch


class Stream:
    device = torch.device("cuda", 0)

    def __init__(self, device=None):
        self.copies, self.n_done = [], 0

    def run_until(self, n_copies):
        while self.n_done < n_copies:
            target, source = self.copies[self.n_done]
            target.numpy()[...] = source.numpy()
            self.copies[self.n_done] = None
            self.n_done += 1

    def synchronize(self):
        self.run_until(len(self.copies))

    def record_event(self):
        return self, len(self.copies)

    def wait_event(self, event):
        event[0].run_until(event[1])


class SlowCuda:
    def __init__(self, monkeypatch):
        self.trainer, self._local = Stream(), threading.local()
        self.uploads = []  # for each, its thread, and whether it was on a side stream and from pinned memory
        self._pinned, self._unrecorded = set(), set()
        empty, to, index_copy = torch.empty, torch.Tensor.to, torch.Tensor.index_copy_

        def empty_maybe_pinned(*shape, pin_memory=False, **options):
            tensor = empty(*shape, **options)
            if pin_memory:
                self._pinned.add(tensor.data_ptr())
            return tensor

        def late_to(tensor, *arguments, non_blocking=False, **options):
            is_upload = bool(arguments) and str(arguments[0]).startswith("cuda")
            if not non_blocking:
                return tensor.clone() if is_upload else to(tensor, *arguments, **options)
            target, stream = torch.full_like(tensor, torch.nan), self.current()
            stream.copies.append((target, tensor))
            if is_upload:
                is_aside = stream is not self.trainer
                self.uploads.append((threading.current_thread(), is_aside, tensor.data_ptr() in self._pinned))
                self._unrecorded |= {target.data_ptr()} if is_aside else set()
            return target

        def index_copy_in_order(tensor, *arguments):
            assert tensor.data_ptr() not in self._unrecorded, "its memory belongs to the side stream"
            self.current().synchronize()
            return index_copy(tensor, *arguments)

        monkeypatch.setattr(torch, "empty", empty_maybe_pinned)
        monkeypatch.setattr(torch.Tensor, "to", late_to)
        monkeypatch.setattr(torch.Tensor, "index_copy_", index_copy_in_order)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda own, _: self._unrecorded.discard(own.data_ptr()))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "Stream", Stream)
        monkeypatch.setattr(torch.cuda, "stream", self._using)
        monkeypatch.setattr(torch.cuda, "current_stream", self.current)

    def current(self, device=None):
        return getattr(self._local, "stream", self.trainer)

    @contextlib.contextmanager
    def _using(self, stream):
        self._local.stream = stream
        try:
            yield
        finally:
            del self._local.stream
