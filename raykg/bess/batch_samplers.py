"""The samplers of step batches of triples."""

from __future__ import annotations

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.batches.plan import Plan
from raykg.batches.stage import Stage, checked_rank, own_shards
from raykg.bess.candidates import FilteredNegativeSampler
from raykg.bess.layout import SIDES, BessLayout, Grid, TripleOrder
from raykg.bess.negative_samplers import LARGE_IMBALANCE, BuiltInNegativeSampler, DrawRule, ShardedNegativeSampler
from raykg.bess.negatives import CandidateOrder, Filter, GlobalNegatives, NegativeMask, Negatives
from raykg.bess.triples import ExtraColumn, Masks, ReplacedSides, TripleRows, Triples, TripleValues, TripleWeights
from raykg.bess.user_code import Epoch, StepIndices, StepRng, UserCode, checked_picks
from raykg.caching import cached_property
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.kernels.kernel import Array
from raykg.kernels.positives import place
from raykg_actors.hosts import Run

if TYPE_CHECKING:  # These bring torch, which actors can do without.
    from raykg.bess.single_steps import SingleSteps, StepOrder
    from raykg.collation.sample_list import SampleList
    from raykg.loading.loader import Loader

_SETTINGS = ("shard_bs", "batches_per_step", "seed", "hrt_freq_weighting", "weight_smoothing", "duplicate_batch")


class ShardedBatchSampler(checks.FixedSettings, ABC):
    """Makes step batches with equally many triples from every partition. It is also a map-style torch dataset.

    Args:
        partitioned_triple_set: The triples.
        negative_sampler: What to corrupt them with.
        shard_bs: Triples that each device scores in one batch.
        batches_per_step: Batches in one step, along the first axis of every field.
        seed: For the positives. The negative sampler has its own.
        hrt_freq_weighting: Add `triple_weight`, in proportion to `1 / sqrt(count(h, r) + count(r, t) + smoothing)`.
        weight_smoothing: That smoothing.
        duplicate_batch: Take half as many triples, each twice, so that "ht" corrupts both ends of each.
        return_triple_idx: Add `triple_idx`, each triple's row in `partitioned_triple_set.triples`.

    Attributes:
        n_shard: The sharding's.
        triple_partition_mode: The set's `partition_mode`.
        triple_counts: The set's, int64 [shard, (shard)]: each partition's size.
        triple_offsets: The set's, with the same axes: each partition's first row.
        positive_per_partition: Triples that each partition gives to one batch, before any duplication.
        partition_sample_size: The same for a step.
        rng: For `sample_triples`. It is keyed anew from (seed, epoch, step) before each call.

    Raises:
        ValueError: If there are no triples, `shard_bs` leaves none for each partition, or the negative sampler was
            made for another sharding or another set.
    """

    _fixed = (
        *_SETTINGS,
        *("partitioned_triple_set", "negative_sampler", "return_triple_idx", "n_shard", "triple_partition_mode"),
        *("triple_counts", "triple_offsets", "positive_per_partition", "partition_sample_size"),
    )
    _with_replacement = False
    rng = StepRng()

    def __init__(
        self,
        partitioned_triple_set: PartitionedTripleSet,
        negative_sampler: ShardedNegativeSampler,
        shard_bs: int,
        batches_per_step: int,
        seed: int,
        hrt_freq_weighting: bool = False,
        weight_smoothing: float = 0.0,
        duplicate_batch: bool = False,
        return_triple_idx: bool = False,
    ) -> None:
        triples = checks.instance("partitioned_triple_set", partitioned_triple_set, PartitionedTripleSet)
        self.partitioned_triple_set = triples
        self.negative_sampler = checks.instance("negative_sampler", negative_sampler, ShardedNegativeSampler)
        self.shard_bs = checks.integer("shard_bs", shard_bs, 1)
        self.batches_per_step = checks.integer("batches_per_step", batches_per_step, 1)
        self.seed = checks.integer("seed", seed)
        self.hrt_freq_weighting = checks.flag("hrt_freq_weighting", hrt_freq_weighting)
        self.weight_smoothing = checks.number("weight_smoothing", weight_smoothing)
        self.duplicate_batch = checks.flag("duplicate_batch", duplicate_batch)
        self.return_triple_idx = checks.flag("return_triple_idx", return_triple_idx)
        self.n_shard, self.triple_partition_mode = triples.sharding.n_shard, triples.partition_mode
        self.triple_counts, self.triple_offsets = triples.triple_counts, triples.triple_offsets

        self._grid = self._lay_out()
        self.positive_per_partition = self._grid.block_size // (2 if self.duplicate_batch else 1)
        self.partition_sample_size = self.positive_per_partition * self.batches_per_step
        self._steps_to_cover = -(-int(self.triple_counts.max()) // self.partition_sample_size)
        self._check_data()

        self._known, self._drawing_sampler = None, negative_sampler
        if isinstance(negative_sampler, FilteredNegativeSampler):
            self._known, self._drawing_sampler = negative_sampler.known_for(triples), negative_sampler.sampler
        if isinstance(self._drawing_sampler, BuiltInNegativeSampler):
            self._drawing_sampler.draw_rule.check_fits(len(triples), self._grid)
            sharding = self._drawing_sampler.sharding
            if sharding is not None and sharding.fingerprint != triples.sharding.fingerprint:
                raise ValueError(
                    f"the negative sampler's {sharding} is not the triples' {triples.sharding}, or has another seed; "
                    "pass triples.sharding to it"
                )

    def _lay_out(self) -> Grid:
        scheme = checks.choice("corruption_scheme", getattr(self.negative_sampler, "corruption_scheme", None), SIDES)
        n_blocks, copies = self.triple_counts.size // self.n_shard, 2 if self.duplicate_batch else 1
        multiple = copies * len(SIDES[scheme])
        grid = Grid(self.n_shard, n_blocks, -(-self.shard_bs // n_blocks) // multiple * multiple, scheme)
        if grid.n_rows != self.shard_bs:
            remedy = f"with these settings, shard_bs should be a multiple of {n_blocks * multiple}"
            if grid.n_rows == 0:
                raise ValueError(f"shard_bs={self.shard_bs} leaves no triple for each partition; {remedy}")
            warnings.warn(
                f"each device gets {grid.n_rows} triples, not shard_bs={self.shard_bs}; {remedy}", stacklevel=3
            )
        return grid

    def _check_data(self) -> None:
        counts, dummy = self.triple_counts, self.partitioned_triple_set.dummy
        if not counts.any():
            raise ValueError("partitioned_triple_set has no triples")
        if self.hrt_freq_weighting and dummy != "none":
            raise ValueError(f"hrt_freq_weighting needs whole triples, and these queries have no {dummy}")
        rows = counts.reshape(self.n_shard, -1)
        largest = int(max(rows.sum(1).max(), counts.sum(0).max() if counts.ndim > 1 else 0))
        checks.integer("a shard's triples plus one step's", largest + self.partition_sample_size, 1, checks.MAX_ID)
        if self._with_replacement and not counts.all():
            raise ValueError(
                f"{np.sum(counts == 0)} of {counts.size} partitions are empty, so there is nothing to draw from them; "
                "use fewer shards, or RigidShardedBatchSampler, which masks them"
            )
        if self._with_replacement and counts.max() > LARGE_IMBALANCE * counts.min():
            warnings.warn(
                f"partitions differ {counts.max() / counts.min():.1f}-fold in size, yet each gives equally many "
                "triples, so those of small partitions are drawn too often; use fewer shards, or the rigid sampler",
                stacklevel=3,
            )

    @abstractmethod
    def sample_triples(self, idx: Sequence[int]) -> dict[str, NDArray[Any]]:
        """Chooses one step's triples, given `partition_sample_size` positions below `len(self)`.

        An override runs in the consumer, on every rank, so it must be pure. It may read the settings,
        `triple_counts`, `triple_offsets` and `self.rng`, which is keyed anew from (seed, epoch, step) for each call.

        Returns:
            `sample_idx`: [batches_per_step, shard, (shard,) positive_per_partition], rows of the set's `triples`,
            each inside its partition. Any other entry is a bool mask of that shape, and becomes a field.
        """

    def __len__(self) -> int:
        """The positions in an epoch: the largest partition, padded to whole steps. An override changes that."""
        return self._steps_to_cover * self.partition_sample_size

    def __getitem__(self, idx: Sequence[int]) -> SampleList:
        """The batch for one list from `get_dataloader_sampler`, or for a plain list, whose contents key the draws."""
        if isinstance(idx, (int, np.integer)):  # as from `for batch in sampler`, or a bare `DataLoader(sampler)`
            raise TypeError(
                f"a {type(self).__name__} cannot be iterated, or indexed by a number, as it would not know the epoch; "
                "write `for batch in raykg.Loader(sampler)`, with num_actors=0 to do without Ray"
            )
        self._check_length()
        idx, n_steps = StepIndices.of(idx), self._epoch.n_steps
        if idx.step >= n_steps:
            raise IndexError(f"idx is step {idx.step}, but an epoch has {n_steps}; is it another sampler's?")
        user_results = self._user_code.step(idx) if self._user_code else {}
        if idx.plain and not self._overrides_picks:
            user_results.update(checked_picks(self, self.sample_triples(idx))[1])
        return self._single_steps.batch(idx, user_results)

    def __repr__(self) -> str:
        settings = [f"{name}={getattr(self, name)}" for name in ("shard_bs", "batches_per_step", "seed")]
        data = f"{int(self.triple_counts.sum()):,} triples on {self.n_shard} shards"
        return f"<{type(self).__name__} of {data}: {', '.join(settings)}, {self.negative_sampler!r}>"

    def get_dataloader_sampler(
        self, shuffle: bool, *, rank: int | None = None, world_size: int | None = None
    ) -> StepOrder:
        """Returns a torch Sampler of one index list a step, for `DataLoader(self, batch_size=None, sampler=...)`.

        Each iteration runs the next epoch, unless `set_epoch` names one.

        Args:
            shuffle: Whether each epoch has a new order.
            rank: With `world_size`, the batches have only this rank's shards, as a `Loader`'s have.
            world_size: The number of trainers, which must divide the number of shards. Under torch.distributed, give
                it and `rank`; or give 1, for whole steps.
        """
        from raykg.bess.single_steps import StepOrder

        if rank is None and world_size is None:
            return StepOrder(self._epoch, shuffle, None)
        if world_size is None or (rank is None and world_size != 1):
            raise ValueError("give both rank and world_size, or world_size=1 alone for whole steps")
        own = checked_rank(rank or 0, world_size)
        own_shards(self.n_shard, own)
        return StepOrder(self._epoch, shuffle, own)

    def get_dataloader(
        self,
        options: Any = None,
        shuffle: bool = True,
        num_workers: int = 0,
        persistent_workers: bool = False,
        buffer_size: int = 16,
    ) -> Loader:
        """Returns a `Loader` of this sampler's steps.

        Args:
            options: PopTorch's. They are checked against this sampler, and choose a distributed process's shards.
            shuffle: Whether each epoch takes the triples in a new order.
            num_workers: The number of actors. With 0, the work is done in this process.
            persistent_workers: besskge's argument. It changes nothing: the actors live until the loader is closed.
            buffer_size: Slots in the loader's ring.

        Raises:
            TypeError: If a subclass overrides `__getitem__` or `get_dataloader_sampler`, which actors do not call.
        """
        from raykg.loading.loader import Loader

        num_workers = checks.integer("num_workers", num_workers)
        checks.flag("persistent_workers", persistent_workers)
        return Loader(self, shuffle=shuffle, num_actors=num_workers, buffer_size=buffer_size, options=options)

    @staticmethod
    def worker_init_fn(worker_id: int) -> None:
        """For a torch DataLoader. There is nothing to seed: a batch does not depend on the worker that makes it."""

    def batch_plan(self, layout: str, fields: tuple[str, ...] | None) -> Plan:
        """Returns what a loader needs to make these `fields`, or all of them, in a `layout`.

        Raises:
            TypeError: If a subclass overrides a method that a loader's actors would not call.
        """
        for name in ("__getitem__", "get_dataloader_sampler"):
            if getattr(type(self), name) is not getattr(ShardedBatchSampler, name) or name in vars(self):
                raise TypeError(
                    f"a Loader's actors make batches without calling {type(self).__name__}.{name}. Override "
                    "sample_triples or batch_stages instead, change the batches as they arrive, or use a torch "
                    "DataLoader(sampler, batch_size=None, sampler=sampler.get_dataloader_sampler(shuffle))"
                )
        self._check_length()
        return self._plan(layout == "global", fields)

    def batch_stages(self, layout: BessLayout) -> list[Stage]:
        """Returns the stages that fill a batch, in the order of their fields.

        To add a field, override this and append a `Stage`. It is called once for each loader, and
        `layout.is_global` says which of the two layouts that loader serves.
        """
        triples, user_code = self.partitioned_triple_set, self._user_code
        masks = [] if self._with_replacement else ["triple_mask"]
        stages: list[Stage] = [
            Triples(triples.dummy, self._entities if layout.is_global else None),
            *(ExtraColumn(name, TripleValues([column])) for name, column in triples.extra.items()),
            Masks(tuple(user_code.masks if user_code and self._overrides_picks else masks)),
        ]
        if self.return_triple_idx:
            stages.append(TripleRows())
        if self.hrt_freq_weighting:
            stages.append(TripleWeights(triples.by_shard, self.weight_smoothing, self.shard_bs))
        if layout.is_global:
            stages.append(ReplacedSides())
        return [*stages, *self._negative_stages(layout)]

    def _negative_stages(self, layout: BessLayout) -> list[Stage]:
        rule, negatives = self._draw_rule, self._drawing_sampler
        draws: Any = rule.draws if rule else self._user_code and self._user_code.draws
        if draws is None:
            return []
        details, on_gather = rule and rule.values(self._grid), getattr(negatives, "mask_on_gather", False)
        stages: list[Stage] = [
            GlobalNegatives(draws, details, self._entities) if layout.is_global else Negatives(draws, details)
        ]
        if self._known:
            stages.append(Filter(draws, details, on_gather and not layout.is_global, self._known))
        elif draws.masked:
            stages.append(NegativeMask(draws, details, on_gather and not layout.is_global))
        if getattr(negatives, "return_sort_idx", False):
            stages.append(CandidateOrder(draws, details))
        return stages

    def _plan(self, is_global: bool, fields: tuple[str, ...] | None) -> Plan:
        triples = self.partitioned_triple_set.by_shard
        layout = BessLayout(
            is_global=is_global,
            mode=triples.mode,
            grid=self._grid,
            triple_order=self._triple_order,
            copies=2 if self.duplicate_batch else 1,
            n_shard=self.n_shard,
            n_steps=self._epoch.n_steps,
            batches_per_step=self.batches_per_step,
            sharding_digest=triples.sharding.fingerprint,
            local_sampling=bool(self.negative_sampler.local_sampling),
        )
        stages, code = self.batch_stages(layout), self._user_code
        return Plan(
            layout, stages, triples, triples.n_entity, self._settings, _advice, fields, code, self._check_length
        )

    def _check_length(self) -> None:
        fixed = self._epoch.n_steps * (self._epoch.step_size or 1)
        if len(self) != fixed:
            raise ValueError(
                f"len({type(self).__name__}) was {fixed} and is now {len(self)}, but an epoch's length is fixed at "
                "first use. Make a new sampler and a new loader, and go on with set_epoch"
            )

    def _settings(self) -> dict[str, Any]:
        negatives, n_steps = self._drawing_sampler, self._epoch.n_steps
        return {
            "sampler": "random" if self._with_replacement else "rigid",
            **{name: getattr(self, name) for name in _SETTINGS},
            "corruption_scheme": negatives.corruption_scheme,
            "local_sampling": bool(negatives.local_sampling),
            "flat_negative_format": bool(negatives.flat_negative_format),
            "negative sampler's seed": int(negatives.seed),
            **(self._draw_rule.fingerprint(self.partitioned_triple_set.by_shard) if self._draw_rule else {}),
            "known triples": None,  # unless a filter says otherwise
            "your sampling code": self._user_code and self._user_code.fingerprint,
            **({} if n_steps == self._steps_to_cover else {"steps in an epoch": n_steps}),
        }

    @cached_property
    def _entities(self) -> Array:
        sharding = self.partitioned_triple_set.sharding
        if sharding.shard_counts.all():
            return sharding.shard_and_idx_to_entity
        # A shard without entities has only padding ids, but even a masked id must be safe to look up.
        return checks.frozen(np.minimum(sharding.shard_and_idx_to_entity, sharding.n_entity - 1))

    # What follows is worked out on first use, since a subclass may set its own attributes after super().__init__.

    @cached_property
    def _epoch(self) -> Epoch:
        size = None if self._with_replacement else self.partition_sample_size
        length = checks.integer(f"len({type(self).__name__})", len(self), 1, checks.MAX_ID)
        if length % (size or 1):
            raise ValueError(
                f"{type(self).__name__}.__len__ gives the positions in an epoch, so it must be a multiple of "
                f"partition_sample_size, {size}, and {length} is not"
            )
        return Epoch(length // (size or 1), size, self.seed)

    @cached_property
    def _triple_order(self) -> TripleOrder:
        length = self._epoch.step_size and self._epoch.n_steps * self._epoch.step_size
        return TripleOrder(
            self.triple_counts.ravel(), self.positive_per_partition, self.batches_per_step, self.seed, length
        )

    def _pick(self, idx: StepIndices) -> dict[str, Array]:
        """The built-in choice of triples, as `sample_triples` returns it."""
        counts, shape = self._triple_order.counts, (self.batches_per_step, *self.triple_counts.shape, -1)
        if idx.plain and not self._with_replacement:
            positions = checks.ids("idx", idx, (self.partition_sample_size,), len(self))
            picks = place(np.tile(positions, len(counts)), counts, self.positive_per_partition)
        else:
            picks = self._triple_order.pick(Run(idx.epoch, idx.step, 1, idx.shuffle), np.arange(len(counts)))
        # Rows are int32, and wrap past 2^31 triples; their places within a partition do not.
        offsets = self.triple_offsets.reshape(-1, 1)
        rows = np.where(counts[:, None] > 0, offsets + (picks.rows - offsets.astype(np.int32)), 0)
        masks = {} if self._with_replacement else {"triple_mask": picks.real.reshape(shape)}
        return {"sample_idx": rows.reshape(shape), **masks}

    @property
    def _overrides_picks(self) -> bool:
        built_in = RigidShardedBatchSampler.sample_triples, RandomShardedBatchSampler.sample_triples
        return getattr(self.sample_triples, "__func__", None) not in built_in

    @property
    def _draw_rule(self) -> DrawRule | None:
        """None if the negatives come from a user's `__call__`."""
        negatives = self._drawing_sampler
        is_unchanged = type(negatives).__call__ is BuiltInNegativeSampler.__call__
        return negatives.draw_rule if isinstance(negatives, BuiltInNegativeSampler) and is_unchanged else None

    @cached_property
    def _user_code(self) -> UserCode | None:
        negatives = None if self._draw_rule else self._drawing_sampler
        if not self._overrides_picks and negatives is None:
            return None
        return UserCode(self, self._without_data, self._epoch, self._grid, self._overrides_picks, negatives)

    @cached_property
    def _single_steps(self) -> SingleSteps:
        from raykg.bess.single_steps import SingleSteps

        return SingleSteps(self._plan(False, None))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_single_steps", "_user_code")}

    def _without_data(self) -> ShardedBatchSampler:
        """A copy that can still run `sample_triples`, for a loader's handle."""
        light = copy.copy(self)
        for name in ("partitioned_triple_set", "negative_sampler", "_drawing_sampler", "_known", "_entities"):
            vars(light).pop(name, None)
        light.negative_sampler = ShardedNegativeSampler()
        for negatives in (self._drawing_sampler, self.negative_sampler):
            found = {name: getattr(negatives, name, None) for name in dir(negatives) if not name.startswith("_")}
            vars(light.negative_sampler).update({name: value for name, value in found.items() if np.isscalar(value)})
        return light


def _advice() -> str:
    return "Lower batches_per_step, shard_bs or the number of negatives"


class RigidShardedBatchSampler(ShardedBatchSampler):
    """Visits every triple once an epoch. Short partitions are padded with repeats, for which `triple_mask` is false.

    Give it to a `Loader`. Position p of a partition holds its triple `p % count`, and shuffling permutes each
    partition's positions on its own. Its attributes and errors are those of `ShardedBatchSampler`.

    Args:
        partitioned_triple_set: The triples.
        negative_sampler: What to corrupt them with.
        shard_bs: Triples that each device scores in one batch.
        batches_per_step: Batches in one step, along the first axis of every field.
        seed: For the order. The negative sampler has its own.
        hrt_freq_weighting: Add `triple_weight`, in proportion to `1 / sqrt(count(h, r) + count(r, t) + smoothing)`.
        weight_smoothing: That smoothing.
        duplicate_batch: Take half as many triples, each twice, so that "ht" corrupts both ends of each.
        return_triple_idx: Add `triple_idx`, each triple's row in `partitioned_triple_set.triples`.
    """

    def sample_triples(self, idx: Sequence[int]) -> dict[str, NDArray[Any]]:
        """Returns the triples at the positions `idx` of every partition.

        `sample_idx` has their rows and `triple_mask` is false for the repeats. Both are
        [batches_per_step, shard, (shard,) positive_per_partition].
        """
        return self._pick(StepIndices.of(idx))


class RandomShardedBatchSampler(ShardedBatchSampler):
    """Draws uniformly, with replacement, inside each partition. An epoch is as many steps as the rigid sampler's.

    Give it to a `Loader`. An empty partition is a ValueError. Its attributes and other errors are those of
    `ShardedBatchSampler`.

    Args:
        partitioned_triple_set: The triples.
        negative_sampler: What to corrupt them with.
        shard_bs: Triples that each device scores in one batch.
        batches_per_step: Batches in one step, along the first axis of every field.
        seed: For the draws of triples. The negative sampler has its own.
        hrt_freq_weighting: Add `triple_weight`, in proportion to `1 / sqrt(count(h, r) + count(r, t) + smoothing)`.
        weight_smoothing: That smoothing.
        duplicate_batch: Take half as many triples, each twice, so that "ht" corrupts both ends of each.
        return_triple_idx: Add `triple_idx`, each triple's row in `partitioned_triple_set.triples`.
    """

    _with_replacement = True

    def __len__(self) -> int:
        """The number of steps in an epoch. An override sets it."""
        return self._steps_to_cover

    def sample_triples(self, idx: Sequence[int]) -> dict[str, NDArray[Any]]:
        """Returns the step's draws as `sample_idx`, [batches_per_step, shard, (shard,) positive_per_partition]."""
        return self._pick(StepIndices.of(idx))
