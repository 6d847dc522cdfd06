"""An entity table split over ranks, and the exchange that brings each triple's rows to the rank that scores it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raykg import checks
from raykg.collation.sample_list import SampleList
from raykg.ids.sharding import Sharding, check_in_id_order, remember_weight
from raykg.ranks import Ranks, before_exchange
from raykg.train import restoring
from raykg.train.exchange import Router, check_in_step, check_origin, check_same_sharding, local_ids, sharding_code


class Embeddings(NamedTuple):
    """Rows for the triples that a rank scores, in the order of the "global" layout. N is the triples on a shard.

    Attributes:
        head: [batch, shard, N, dim]
        tail: [batch, shard, N, dim]
        negative: [batch, shard, B, source shard * K, dim], or None if the batch has no negatives. B is N, or 1 or 2 if
            the negatives are flat. K is the number of negatives from each shard.
    """

    head: Tensor
    tail: Tensor
    negative: Tensor | None


class ShardedEmbedding(nn.Module):
    """An entity table of which each rank holds only its own shards.

    `lookup(ids)` gives the rows of any global ids, such as a plain batch's. Calling the module gives those of a batch
    in the "bess" layout, whose loader must serve this rank's shards.

    Its gradient is that of the *sum* of all ranks' losses. Make it after the process group has started, and keep it
    out of `DistributedDataParallel`, which is for parameters that all ranks share and refuses it.

    `state_dict()` has this rank's rows, and a mark by which `load_state_dict` refuses another rank's or sharding's.

    Args:
        sharding: Where each entity lives; for "bess" batches, the triples' sharding. The number of ranks must
            divide its shards.
        embedding_dim: The length of a row.
        std: Rows start normally distributed, with this standard deviation.
        seed: For those rows, which do not depend on the number of ranks.
        sparse: Give `weight` a sparse gradient, so that an update costs only the rows that were used.
        local_sampling: Must be the negative sampler's. Local negatives stay on their shard.
        group: The ranks that share the table. By default all, or without torch.distributed, this process alone.
        device: Where to make `weight`.
        dtype: The dtype of `weight`.

    Attributes:
        sharding, embedding_dim, sparse, local_sampling: As given.
        shards: The range of shards on this rank.
        weight: [len(shards) * sharding.max_entity_per_shard, dim]: their rows, one shard after another.
    """

    def __init__(
        self,
        sharding: Sharding,
        embedding_dim: int,
        *,
        std: float = 1.0,
        seed: int = 0,
        sparse: bool = True,
        local_sampling: bool = False,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.sharding = checks.instance("sharding", sharding, Sharding)
        self.embedding_dim = checks.integer("embedding_dim", embedding_dim, 1)
        self.sparse, self.local_sampling = checks.flag("sparse", sparse), checks.flag("local_sampling", local_sampling)
        std, seed = checks.number("std", std), checks.integer("seed", seed)
        self._ranks = Ranks(group)
        n_own, left_over = divmod(sharding.n_shard, self._ranks.size)
        if left_over:
            raise ValueError(f"the ranks must divide the {sharding.n_shard} shards, and {self._ranks.size} do not")
        self.shards = range(self._ranks.rank * n_own, (self._ranks.rank + 1) * n_own)

        tables = torch.empty(n_own, sharding.max_entity_per_shard, embedding_dim, device=device, dtype=dtype)
        for shard, table in zip(self.shards, tables):
            # Not torch's generator: ranks that seeded it alike would all start with the same rows.
            rows = np.random.default_rng([seed, shard]).standard_normal(table.shape, np.float32)
            table.copy_(torch.from_numpy(rows).mul_(std))
        self.weight = nn.Parameter(tables.flatten(0, 1))
        self._router = Router(sharding, self._ranks)
        self._remember_weight()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._remember_weight()

    def _remember_weight(self) -> None:
        entities = self.sharding.shard_and_idx_to_entity[self.shards.start : self.shards.stop]
        remember_weight(self.weight, entities.ravel(), self.shards.start * entities.shape[1], self.sharding.n_entity)

    @property
    def own_entities(self) -> Tensor:
        """int64 [own entity], on the CPU: the global ids whose rows this rank holds, as `evaluate` takes them.

        They are in the order of `weight`, which also has padding rows at the end of a shard.
        """
        entities = self.sharding.shard_and_idx_to_entity[self.shards.start : self.shards.stop]
        return torch.from_numpy(entities[entities < self.sharding.n_entity].astype(np.int64))

    def lookup(self, ids: Tensor | ArrayLike) -> Tensor:
        """The rows of any entities, with gradients. Each distinct id is sent to the rank that holds it, once.

        All ranks must call it, and `backward` through its result, together. A rank that needs no row passes no ids.

        Args:
            ids: Global ids of any shape, on any device. They may repeat, and differ from rank to rank.

        Returns:
            [*ids.shape, dim], on the device of `weight`.

        Raises:
            TypeError, ValueError: The ids are not integers, not entities, or a "bess" batch's local ones.
            RuntimeError: That happened on another rank, or the ranks' tables have different shardings.
        """
        self._begin_exchange()
        route = self._router.route(ids, self.weight.device)
        rows = self._ranks.swap_rows(self._read(route.wanted), route.n_sent, route.n_received)
        return nn.functional.embedding(route.places, rows)

    def forward(self, batch: SampleList, index: int | None = None) -> Embeddings:
        """The rows for this rank's `batch`, in the "bess" layout. All ranks must call it, and `backward`, together.

        With `index`, only that batch of the step is looked up, and the results have no batch axis.

        Raises:
            RuntimeError: On every rank, if the ranks differ in their batches' position or shape, or in `index`.
        """
        self._begin_exchange()
        head, tail, negative = local_ids(batch, index, len(self.shards), self.sharding.n_shard)
        check_origin(batch, self.sharding, self.shards, self.local_sampling)
        sent = [tail] if negative is None or self.local_sampling else [tail, negative]
        check_in_step(self._ranks, self.sharding, batch, index, sent, self.weight.device)

        heads, (tails, *received) = self._read(self._rows_of(head)), self._exchange(sent)
        steps = slice(None) if index is None else 0
        negatives = None
        if negative is not None:
            by_source = received[0] if received else self._read(self._rows_of(negative))
            negatives = by_source.transpose(2, 3).flatten(3, 4)[steps]
        return Embeddings(heads.flatten(2, 3)[steps], tails.flatten(2, 3)[steps], negatives)

    def _exchange(self, fields: list[Tensor]) -> list[Tensor]:
        """Ids [batch, own shard, receiving shard, ...] to rows [batch, own shard, sending shard, ..., dim]."""
        ids = self._rows_of(torch.cat([field.flatten(3) for field in fields], dim=3))
        # Ids are put in the order of the wire, since that is far cheaper than moving the rows afterwards.
        by_receiver = torch.unflatten(ids, 2, (self._ranks.size, -1)).permute(2, 0, 3, 1, 4)
        received = self._ranks.all_to_all(self._read(by_receiver))  # [rank, batch, own shard, its shard, id, dim]
        parts = torch.split(received.movedim(0, 2), [field.shape[3:].numel() for field in fields], dim=4)
        return [part.reshape(*field.shape, self.embedding_dim) for part, field in zip(parts, fields)]

    def _rows_of(self, ids: Tensor) -> Tensor:
        """Local ids [batch, own shard, ...] as rows of `weight`."""
        firsts = torch.arange(0, len(self.weight), self.sharding.max_entity_per_shard, device=self.weight.device)
        return ids.to(self.weight.device) + firsts.view(-1, *[1] * (ids.ndim - 2))

    def _read(self, rows: Tensor) -> Tensor:
        return nn.functional.embedding(rows, self.weight, sparse=self.sparse)

    def _begin_exchange(self) -> None:
        self._ranks.check_unchanged()
        if self._ranks.size > 1:
            before_exchange()

    def check_replicable(self, group: dist.ProcessGroup) -> None:
        """Raises a RuntimeError unless it would be right for all the ranks of `group` to have the same `weight`."""
        self._ranks.check_unchanged()
        if self._ranks.n_shared_with(group) > 1:
            raise RuntimeError(
                "DistributedDataParallel would give every rank the same shards of this ShardedEmbedding; "
                "wrap only the rest of the model"
            )

    def get_extra_state(self) -> Tensor:
        """The mark in `state_dict()` that says whose rows `weight` holds."""
        return restoring.mark(self.sharding, self.shards)

    def set_extra_state(self, state: Any) -> None:
        """Does nothing: the mark is checked before any row is copied."""

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *arguments: Any, grow: bool = False, **options: Any
    ) -> Any:
        """As torch's. With `grow`, the state may be of a sharding that this table's extends.

        New entities then keep their rows, and no rank sends another any. A state from release 0.2 does not say how many
        entities it has, so its padding rows are copied too.
        """
        if not checks.flag("grow", grow):
            return super().load_state_dict(state_dict, *arguments, **options)
        rows = checks.instance("the state's weight", state_dict.get("weight"), Tensor)
        n_entity, n_own = self._check_state(rows, state_dict.get("_extra_state"), grow), len(self.shards)
        if rows.shape[1:] != self.weight.shape[1:] or len(rows) % n_own or len(rows) > len(self.weight):
            raise ValueError(
                f"the state's weight has shape {list(rows.shape)}, which cannot grow to the {n_own} shards of this "
                f"table's {list(self.weight.shape)}"
            )
        for shard, old, new in zip(self.shards, rows.detach().chunk(n_own), self.weight.detach().chunk(n_own)):
            n_old = int((self.sharding.shard_and_idx_to_entity[shard, : len(old)] < n_entity).sum())
            new[:n_old] = old[:n_old]
        loaded = {**state_dict, **self.state_dict()}  # torch still has to report any other keys, and run its hooks
        return super().load_state_dict(loaded, *arguments, **options)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        rows, key = state_dict.get(f"{prefix}weight"), f"{prefix}_extra_state"
        if isinstance(rows, Tensor):
            self._check_state(rows, state_dict.get(key), grow=False)
        super()._load_from_state_dict({key: None, **state_dict}, prefix, *arguments, **options)
        self._remember_weight()  # `assign=True` makes a new one

    def _check_state(self, rows: Tensor, mark: Tensor | None, grow: bool) -> int:
        """Raises a ValueError for another rank's or sharding's rows. Returns the most entities that they can be for."""
        if mark is not None:
            return restoring.check_mark(mark, self.sharding, self.shards, grow)
        if self._ranks.size > 1:
            self._begin_exchange()
            restoring.check_rows_differ(rows, self._ranks, self.weight.device)
        return self.sharding.n_entity

    def gather_table(self, rows: Tensor | None = None) -> Tensor:
        """A copy of the whole table, [entity, dim], on every rank. All ranks must call it together.

        `rows` is another tensor with a row for each of `weight`'s, such as an optimizer's state, to gather instead.
        """
        own = torch.unflatten(self._checked_rows(rows), 0, (len(self.shards), -1))
        if self._ranks.size > 1:
            self._begin_exchange()
            codes = self._ranks.gather_integers([sharding_code(self.sharding)], own.device)
            check_same_sharding(code for (code,) in codes)
        return self.sharding.unshard_table(self._ranks.all_gather(own).flatten(0, 1))

    def load_table(self, table: Tensor | NDArray[Any], rows: Tensor | None = None, *, grow: bool = False) -> None:
        """Copies this rank's share of a whole table, [entity, dim], into `weight`, or into `rows` if given.

        Only that share is read, so `table` may be a memory map that is larger than memory. With `grow` it may be
        shorter, and the further entities keep their rows.
        """
        target = self._checked_rows(rows)
        expected = [self.sharding.n_entity, *target.shape[1:]]
        is_shorter = table.ndim == target.ndim and list(table.shape[1:]) == expected[1:] and len(table) < expected[0]
        if list(table.shape) != expected and not (checks.flag("grow", grow) and is_shorter):
            remedy = "; if the graph has grown since, pass grow=True" * is_shorter
            raise ValueError(
                f"table must have shape {expected}, a row for each entity, not {list(table.shape)}{remedy}"
            )
        check_in_id_order("table", table)
        for shard, own in zip(self.shards, target.chunk(len(self.shards))):
            entities = self.sharding.shard_and_idx_to_entity[shard].astype(np.int64)
            places = np.flatnonzero(entities < len(table))
            own[places, ...] = torch.as_tensor(table[entities[places], ...]).detach().to(own)

    def _checked_rows(self, rows: Tensor | None) -> Tensor:
        rows = self.weight if rows is None else checks.instance("rows", rows, Tensor)
        if rows.shape[:1] != self.weight.shape[:1]:
            raise ValueError(f"rows must have shape [{len(self.weight)}, ...], as weight has, not {list(rows.shape)}")
        if rows.is_sparse:
            raise ValueError("rows must be dense; call to_dense() on a sparse gradient")
        return rows.detach()

    def extra_repr(self) -> str:
        return f"{self.sharding}, embedding_dim={self.embedding_dim}, shards={self.shards}"


def _refuse_replication(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DistributedDataParallel registers its module just before it copies rank 0's parameters over the others'."""
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    tables = {id(each.weight): each for each in child.modules() if isinstance(each, ShardedEmbedding)}
    for title, parameter in child.named_parameters():
        if id(parameter) in tables and title not in parent.parameters_to_ignore:
            tables[id(parameter)].check_replicable(parent.process_group)


nn.modules.module.register_module_module_registration_hook(_refuse_replication)
