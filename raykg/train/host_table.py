"""An entity table in host memory or on disk, of which only the rows in use reach the device."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from raykg import checks
from raykg.collation.fields import assemble
from raykg.collation.sample_list import Batch, SampleList, origin_of
from raykg.kernels.kernel import Array
from raykg.kernels.table_rows import ADAGRAD, ONE_THREAD, ROW_ADAGRAD, SGD
from raykg.loading.devices import checked_device
from raykg.loading.loader import Loader
from raykg.ranks import distributed_rank
from raykg.train import host_saves
from raykg.train.host_rows import HostRows
from raykg.train.host_transfers import CudaTransfers, Started, Transfers

_OPTIMIZERS = {"row_adagrad": ROW_ADAGRAD, "adagrad": ADAGRAD, "sgd": SGD}
_ID_FIELDS = ("head", "tail", "negative", "shared_negative", "group_negative", "entity", "n_id")
_NEIGHBORHOOD_FIELDS = ("edge_index", "edge_type", "e_id", "num_sampled_nodes")
_MOST_STAMPS = 1 << 20


class HostEmbedding(checks.FixedSettings):
    """An entity table with its own optimizer, in host memory or in a file. Only the rows in use reach the device.

    It is no `torch.nn.Module`, and torch's optimizers never see it: call `step` after `backward`.

    Args:
        n_entity: The number of rows.
        dim: The float32 values in a row.
        lr: The learning rate.
        optimizer: "adagrad" and "sgd" are torch's. "row_adagrad" keeps one sum for each row, of the mean of its
            squared gradient, and so takes half of Adagrad's memory.
        std: Rows start normally distributed, with this standard deviation.
        seed: For those rows.
        device: Where the rows in use go. By default they stay on the CPU.
        path: A new file to map the table to, which may then be larger than memory. It is only working space, and is
            removed when the program ends; `save` is what lasts.

    Attributes:
        n_entity, dim, optimizer, device: As given.
        weight: [entity, dim]: the table itself, as a CPU tensor. It collects no gradients.

    Raises:
        FileExistsError: `path` exists.
        RuntimeError: torch.distributed has several ranks. `ShardedEmbedding` is the table for those.
    """

    _fixed = ("n_entity", "dim", "optimizer", "device", "weight")

    def __init__(
        self,
        n_entity: int,
        dim: int,
        *,
        lr: float,
        optimizer: str = "row_adagrad",
        std: float = 1e-3,
        seed: int = 0,
        device: torch.device | str | int | None = None,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        self.n_entity, self.dim = checks.integer("n_entity", n_entity, 1), checks.integer("dim", dim, 1)
        self.optimizer, self.lr = checks.choice("optimizer", optimizer, _OPTIMIZERS), lr
        self.device = checked_device(device) or torch.device("cpu")
        std, seed = checks.number("std", std), checks.integer("seed", seed)
        _check_one_rank()

        self._rows = HostRows(self.n_entity, self.dim, {"sgd": 0, "adagrad": self.dim}.get(optimizer, 1), path)
        self._rows.draw_normal(std, seed)
        self.weight = torch.from_numpy(self._rows.whole)
        self._transfers = (CudaTransfers if self.device.type == "cuda" else Transfers)(self._rows, self.device)
        # From memory to the CPU, a gather takes less time than handing it to a thread and mending its result.
        self._changes = _Changes(self.n_entity) if path is not None or self.device.type != "cpu" else None
        self._reached: dict[Tensor, Array] = {}  # each leaf that holds a gradient, and the ids that it is for

    @property
    def lr(self) -> float:
        """The learning rate, which may be set at any time."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = checks.number("lr", value)

    def lookup(self, ids: Tensor | ArrayLike) -> Tensor:
        """A copy of the rows of `ids`, as [*ids.shape, dim] on the device. It collects gradients for `step`.

        Raises:
            TypeError, ValueError: The ids are not integers, or one is outside the table.
        """
        rows: Tensor = self._finish(self._transfers.start({"ids": _as_ids("ids", ids)}))["ids"]
        return rows

    def feed(self, loader: Iterable[Any]) -> Iterator[tuple[Any, Batch]]:
        """Runs one epoch of `loader`, and gives each batch with the rows of its entities.

        With a device or a path, the next batch's rows are fetched while the caller works on this one, and those that
        `step` changes meanwhile are fetched again. So the rows are always what `lookup` would give, unless `weight` is
        written to. The loader's saved position is that of the last batch given.

        Args:
            loader: A loader of global ids. Any other iterable of batches works too, without looking ahead.

        Yields:
            The batch, and a `Batch` with the rows of each of its fields of entity ids, under that field's name. For a
            batch with a neighbourhood, that is only `n_id`.
        """
        if self._changes is not None and isinstance(loader, Loader):
            yield from self._feed_ahead(loader, self._changes)
        else:
            for batch in loader:
                yield batch, self._finish(self._transfers.start(_entity_ids(batch)))

    def _feed_ahead(self, loader: Loader, changes: _Changes) -> Iterator[tuple[Any, Batch]]:
        """The thread may read a row while a step writes it. That row is then stale, and is read again."""
        ahead: Future[Started] | None = None
        moment = changes.now
        with ThreadPoolExecutor(1, "raykg-rows") as thread:
            for batch, following in loader.with_next():
                started = self._transfers.start(_entity_ids(batch)) if ahead is None else ahead.result()
                rows, moment = self._finish(started, changes.since(moment, started.ids)), changes.now
                if following is not None:
                    ahead = thread.submit(self._transfers.start, _entity_ids(following), ONE_THREAD)
                yield batch, rows

    def _finish(self, started: Started, stale: Array | None = None) -> Batch:
        rows = self._transfers.finish(started, stale)
        if torch.is_grad_enabled():
            leaves = dict(zip(map(_leaf_like, rows), started.fields.values()))
            rows = _NoteGradients.apply((rows, leaves, self._reached, self._transfers), *leaves)  # type: ignore[no-untyped-call]
        return assemble(Batch, zip(started.fields, rows), {})

    def step(self) -> None:
        """Sums each entity's gradients since the last step, updates its row once, and forgets them."""
        _check_one_rank()
        reached = self._take_gradients()
        if reached:
            ids = np.concatenate([ids for ids, _ in reached], axis=None)
            gradients = self._transfers.to_host([gradient for _, gradient in reached])
            if self._changes is not None:
                self._changes.note(ids)
            self._rows.update(ids, gradients, _OPTIMIZERS[self.optimizer], self._lr)

    def _take_gradients(self) -> list[tuple[Array, Tensor]]:
        taken = []
        for leaf, ids in self._reached.items():
            gradient, leaf.grad = leaf.grad, None
            if gradient is not None:
                taken.append((ids, gradient.to_dense() if gradient.is_sparse else gradient))
        self._reached.clear()
        return taken

    def save(self, folder: str | os.PathLike[str], state: Any = None) -> None:
        """Writes the rows, their optimizer's state and the caller's, whole or not at all, in place of an earlier save.

        Args:
            folder: A local path, or a URI that pyarrow knows. It is made if it is missing.
            state: Whatever else the run needs to resume, such as the `state_dict()` of its loader, model and optimizer.
                It may hold tensors, numbers, strings and None, in dicts, lists and tuples.

        Raises:
            TypeError: `state` holds something else.
            FileExistsError: Another process is saving to `folder`.
        """
        host_saves.save(folder, self._rows, self.optimizer, state)

    def load(self, folder: str | os.PathLike[str], *, grow: bool = False) -> Any:
        """Reads what `save` wrote, and returns its `state`, with tensors on the CPU. `lr` stays as it is.

        Args:
            folder: As for `save`.
            grow: Take a shorter table too, and leave the further rows as they are.

        Raises:
            FileNotFoundError: Nothing has been saved there.
            ValueError: The save is damaged, or has another shape or optimizer. The table is then unchanged.
        """
        if self._changes is not None:
            self._changes.note(slice(None))
        state = host_saves.load(folder, self._rows, self.optimizer, checks.flag("grow", grow))
        self._take_gradients()  # They were for the old rows.
        return state

    def __reduce__(self) -> NoReturn:
        raise TypeError("a HostEmbedding cannot be pickled or copied; call save, and load on a new table")

    def __repr__(self) -> str:
        settings = f"lr={self._lr}, optimizer={self.optimizer!r}, device='{self.device}'"
        return f"HostEmbedding({self.n_entity}, {self.dim}, {settings})"


class _NoteGradients(torch.autograd.Function):
    """Passes the gradients of gathered rows on to leaves that take no memory, and tells the table which have one.

    Autograd hands a gradient to a leaf without a copy. The table holds nothing of rows that `backward` never reaches.
    """

    @staticmethod
    def forward(context: Any, given: tuple[list[Tensor], Any, Any, Transfers], *_: Tensor) -> tuple[Tensor, ...]:
        rows, context.leaves, context.reached, context.transfers = given
        context.set_materialize_grads(False)
        return tuple(rows)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        context.reached.update(context.leaves)
        return None, *(None if each is None else context.transfers.by_rows(each) for each in gradients)


def _leaf_like(rows: Tensor) -> Tensor:
    return rows.new_empty_strided(rows.shape, (0,) * rows.ndim, requires_grad=True)


class _Changes:
    """When each row was last written. Rows of a large table share stamps, so a few are needlessly taken for changed."""

    def __init__(self, n_entity: int) -> None:
        self.now, self._stamps = 0, np.zeros(min(1 << n_entity.bit_length(), _MOST_STAMPS), np.int64)

    def note(self, ids: Array | slice) -> None:
        self.now += 1
        self._stamps[ids if isinstance(ids, slice) else ids & (len(self._stamps) - 1)] = self.now

    def since(self, moment: int, ids: Array) -> Array:
        """The flat places of those `ids` whose rows were written after `now` was `moment`."""
        return np.flatnonzero(self._stamps[ids & (len(self._stamps) - 1)] > moment)


def _entity_ids(batch: Any) -> dict[str, Array]:
    """The fields whose rows `feed` gives."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"feed takes a loader, whose batches are mappings, but got a {type(batch).__name__} as a batch")
    origin = origin_of(batch) if isinstance(batch, SampleList) else None
    if origin and origin[3]:
        raise ValueError("a batch in the 'bess' layout has local ids; make the loader with layout='global'")
    is_subgraph = "n_id" in batch and any(name in batch for name in _NEIGHBORHOOD_FIELDS)
    names = ["n_id"] if is_subgraph else [name for name in _ID_FIELDS if name in batch]
    if "group_negative" in names and batch["group_negative"].ndim < 2:
        names.remove("group_negative")  # an extra column of that name
    if not names:
        raise ValueError(f"feed needs one of the fields {', '.join(_ID_FIELDS)}, but the batch has {', '.join(batch)}")
    return {name: _as_ids(name, batch[name]) for name in names}


def _as_ids(name: str, ids: Tensor | ArrayLike) -> Array:
    array = ids.numpy(force=True) if isinstance(ids, Tensor) else checks.rectangular(name, ids)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must hold integer ids, not {array.dtype}")
    return array


def _check_one_rank() -> None:
    if (n_ranks := distributed_rank().world_size) > 1:
        raise RuntimeError(
            f"torch.distributed has {n_ranks} ranks, whose copies of a HostEmbedding would drift apart; use "
            "ShardedEmbedding, which the ranks share"
        )
