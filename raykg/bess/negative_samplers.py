"""The base of all negative samplers, and those that draw at random."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.bess.draws import Draws, Region, UniformDraws, WeightedDraws
from raykg.bess.layout import SIDES, Grid, as_slice
from raykg.bess.triples import TripleValues
from raykg.bess.user_code import StepRng
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.graph.shards import HEAD, TAIL, PerTriple, Shards, map_rows
from raykg.ids.hashing import digest
from raykg.ids.sharding import Sharding
from raykg.kernels.kernel import Array
from raykg.kernels.negatives import alias_table, checked_weights
from raykg_actors.hosts import Run

# Each shard, or partition, gets an equal share of the draws. Beyond this ratio of sizes, that is worth a warning.
LARGE_IMBALANCE = 2.0


class ShardedNegativeSampler:
    """Chooses the entities that replace a triple's head or tail in BESS batches.

    To write your own, set `corruption_scheme` and any other setting below, and define `__call__`.

    Attributes:
        corruption_scheme: "h" replaces heads and "t" tails. "ht" replaces heads in the first half of each block, and
            tails in the second.
        local_sampling: Whether a shard's negatives are for its own triples, and are not sent to other devices.
        flat_negative_format: Whether a device's triples share their negatives.
        seed: For the negatives. The batch sampler has its own.
        rng: A NumPy generator, keyed anew from (seed, epoch, step) for each step. Any sampler that this one calls has
            its own, keyed likewise.
    """

    corruption_scheme: str
    local_sampling: bool = False
    flat_negative_format: bool = False
    seed: int = 0
    rng = StepRng()

    def __call__(self, sample_idx: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
        """Returns one step's negatives. Every rank repeats it, so its only randomness must be `self.rng`.

        Args:
            sample_idx: int64 [batch, shard, (shard,) triple]: the step's triples, as rows of the partitioned set.

        Returns:
            `negative_entities`: [batch, source shard, scoring shard, B, K], ids local to the source shard. B is the
            number of triples on a device; or if flat, 1, or 2 with "ht". K is the number of negatives from each shard.
            Optionally `negative_mask`: bool [batch, scoring shard, B, source shard, K], true for a usable negative.
        """
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, sample_idx)")

    def __repr__(self) -> str:
        shown = [name for name in ("n_negative", "corruption_scheme", "seed") if hasattr(self, name)]
        shown += [name for name in ("local_sampling", "flat_negative_format") if vars(self).get(name)]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


class DrawRule(NamedTuple):
    """What a built-in sampler draws, in the form that actors run."""

    draws: Draws | None = None
    details: Mapping[int, PerTriple] = {}
    """[triple, ...] for each of HEAD and TAIL, if the draws depend on the triple."""
    filler: int = 0
    """The details of a row that has no triple."""
    data_digest: str = digest()
    """Of the arrays that the user gave, but for those in `details`."""

    def values(self, grid: Grid) -> TripleValues | None:
        """The details of the sides that `grid` replaces, or None if the draws need none."""
        return TripleValues([self.details[side] for side in grid.sides], self.filler) if self.details else None

    def check_fits(self, n_triple: int, grid: Grid) -> None:
        """Raises a ValueError if the details are for another set, or a batch would have too many negatives."""
        if self.draws is not None:
            per_shard = grid.n_shard * grid.negative_rows(self.draws.flat) * self.draws.n_negative
            checks.integer("the number of negatives that a shard supplies for one batch", per_shard, 1, 2**32)
        for rows in self.details.values():
            if len(rows) != n_triple:
                raise ValueError(
                    f"the negative sampler has rows for {len(rows)} triples, but the set has {n_triple}; "
                    "give it the types or candidates of the partitioned set that is being sampled"
                )

    def fingerprint(self, triples: Shards) -> dict[str, Any]:
        """The rule's share of a saved position's fingerprint."""
        # Shard by shard, so that rows in a store need not come together in one process.
        rows = [triples.summarise(digest, values) for values in self.details.values()]
        data = digest(np.array(self.data_digest, "S"), np.array(rows, "S")) if rows else self.data_digest
        return {"n_negative": self.draws and self.draws.n_negative, "negative sampler's data": data}


class BuiltInNegativeSampler(checks.FixedSettings, ShardedNegativeSampler):
    """A sampler that actors run in kernels. Calling it, as a subclass may, draws the same way from `self.rng`."""

    _fixed = (
        *("n_negative", "sharding", "seed", "corruption_scheme"),
        *("local_sampling", "flat_negative_format", "mask_on_gather", "return_sort_idx"),
    )
    sharding: Sharding | None = None
    """The sharding that it draws from. None if it draws nothing."""
    draw_rule = DrawRule()

    def __init__(self, corruption_scheme: str, seed: int) -> None:
        self.corruption_scheme = checks.choice("corruption_scheme", corruption_scheme, SIDES)
        self.seed = checks.integer("seed", seed)

    def __call__(self, sample_idx: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
        draws, details = self.draw_rule.draws, self.draw_rule.details
        if draws is None:
            return {}
        n_batches, n_shard, block_size = *sample_idx.shape[:2], sample_idx.shape[-1]
        grid = Grid(n_shard, sample_idx[0, 0].size // block_size, block_size, self.corruption_scheme)
        run, everyone = Run(int(self.rng.integers(2**63)), 0, 1, False), range(n_shard)
        whole = Region(run, n_batches, grid, everyone, everyone, range(grid.negative_rows(draws.flat)))
        ids = whole.empty(draws.n_negative)
        usable = np.ones(ids.shape, bool)
        for shard in everyone:
            alone = range(shard, shard + 1)
            region = whole._replace(sources=alone) if self.local_sampling else whole._replace(targets=alone)
            if details:
                rows = sample_idx[:, shard].reshape(n_batches, -1)
                by_side = np.stack([details[side][rows] for side in grid.sides], axis=2)
                region = region._replace(details=by_side[:, np.arange(grid.n_rows), grid.side_of_row])
            part = slice(None), as_slice(region.sources), as_slice(region.targets)
            found = draws.fill(ids[part], region)
            usable[part] = True if found is None else found
        mask = usable.transpose((0, 1, 3, 2, 4) if self.local_sampling else (0, 2, 3, 1, 4))
        return {"negative_entities": ids, **({"negative_mask": mask} if draws.masked else {})}


class PlaceholderNegativeSampler(BuiltInNegativeSampler):
    """Draws nothing, for scoring against all entities. Batches then have no `negative`.

    Args:
        corruption_scheme: "h" replaces heads, "t" tails, and "ht" each in half of the triples.
        seed: It changes no batch.
    """

    flat_negative_format = True

    def __init__(self, corruption_scheme: str, seed: int = 0) -> None:
        super().__init__(corruption_scheme, seed)


class _DrawingSampler(BuiltInNegativeSampler):
    sharding: Sharding
    n_negative: int
    """Draws from each shard, for each row of negatives."""

    def __init__(
        self, n_negative: int, sharding: Sharding, seed: int, scheme: str, local_sampling: bool, flat: bool
    ) -> None:
        super().__init__(scheme, seed)
        self.n_negative = checks.integer("n_negative", n_negative, 1, checks.MAX_ID)
        self.sharding = checks.instance("sharding", sharding, Sharding)
        self.local_sampling = checks.flag("local_sampling", local_sampling)
        self.flat_negative_format = checks.flag("flat_negative_format", flat)

    def _uniform(self, counts: Array, lows: Array | int = 0) -> UniformDraws:
        """`counts` and `lows` are [shard, range]."""
        lows, counts = np.where(counts > 0, lows, 0).astype(np.int32), counts.astype(np.int32)
        return UniformDraws(self.n_negative, self.flat_negative_format, not counts.all(), self.seed, lows, counts)


class RandomShardedNegativeSampler(_DrawingSampler):
    """Draws entities uniformly from each shard, with replacement.

    Args:
        n_negative: Draws from each shard for each row of negatives, so a triple gets `n_shard * n_negative`.
        sharding: That of the triples.
        seed: For the negatives. The batch sampler has its own.
        corruption_scheme: "h" replaces heads, "t" tails, and "ht" each in half of the triples.
        local_sampling: Draw all of a device's negatives from its own shard, so that none is exchanged.
        flat_negative_format: Share one row of negatives, or one for each side, among a device's triples.
    """

    def __init__(
        self,
        n_negative: int,
        sharding: Sharding,
        seed: int,
        corruption_scheme: str,
        local_sampling: bool,
        flat_negative_format: bool = False,
    ) -> None:
        super().__init__(n_negative, sharding, seed, corruption_scheme, local_sampling, flat_negative_format)
        self.draw_rule = DrawRule(self._uniform(sharding.shard_counts[:, None]))
        _warn_of_imbalance(sharding.shard_counts, "number of entities")


class TypeBasedShardedNegativeSampler(_DrawingSampler):
    """Draws uniformly from each shard's entities of the replaced entity's type. A shard without that type is masked.

    Args:
        triple_types: Integers [triple, 2], the types of head and tail: the partitioned set's `types`.
        n_negative: Draws from each shard for each row of negatives, so a triple gets `n_shard * n_negative`.
        sharding: That of the triples.
        corruption_scheme: "h" replaces heads, "t" tails, and "ht" each in half of the triples.
        local_sampling: Draw all of a device's negatives from its own shard, so that none is exchanged.
        seed: For the negatives. The batch sampler has its own.

    Raises:
        ValueError: If the sharding or the set has no entity types.
    """

    def __init__(
        self,
        triple_types: Any,
        n_negative: int,
        sharding: Sharding,
        corruption_scheme: str,
        local_sampling: bool,
        seed: int,
    ) -> None:
        super().__init__(n_negative, sharding, seed, corruption_scheme, local_sampling, False)
        counts, offsets = sharding.entity_type_counts, sharding.entity_type_offsets
        if triple_types is None:
            raise ValueError(
                "triple_types is None. A partitioned set has types only if it has whole triples, and each of its "
                "graph's entity types is one range of ids. Those of a graph that has grown are not; for it, use "
                "TripleLoader with raykg.negatives.SameType, which takes any types"
            )
        if counts is None or offsets is None:
            raise ValueError("the sharding has no entity types; pass type_offsets to Sharding.create")
        types = map_rows(partial(checks.ids, "triple_types", shape=("triple", 2), limit=counts.shape[1]), triple_types)
        narrow = np.min_scalar_type(counts.shape[1])
        details = {side: map_rows(partial(_column, at, narrow), types) for at, side in enumerate((HEAD, TAIL))}
        self.draw_rule = DrawRule(self._uniform(counts, offsets), details, data_digest=digest(counts))


class WeightedShardedNegativeSampler(_DrawingSampler):
    """Draws from each shard in proportion to weights. A shard without any weight is masked.

    Args:
        entity_weights: Numbers [entity], by global id, such as `degree_weights` gives. They are copied.
        n_negative: Draws from each shard for each row of negatives, so a triple gets `n_shard * n_negative`.
        sharding: That of the triples.
        seed: For the negatives. The batch sampler has its own.
        corruption_scheme: "h" replaces heads, "t" tails, and "ht" each in half of the triples.
        local_sampling: Draw all of a device's negatives from its own shard, so that none is exchanged.
        flat_negative_format: Share one row of negatives, or one for each side, among a device's triples.

    Raises:
        ValueError: If a weight is negative or not finite, or all are zero.
    """

    def __init__(
        self,
        entity_weights: Any,
        n_negative: int,
        sharding: Sharding,
        seed: int,
        corruption_scheme: str,
        local_sampling: bool,
        flat_negative_format: bool = False,
    ) -> None:
        super().__init__(n_negative, sharding, seed, corruption_scheme, local_sampling, flat_negative_format)
        weights = checked_weights("entity_weights", entity_weights, sharding.n_entity)
        relative = weights / weights.max()
        totals = np.bincount(sharding.entity_to_shard, relative, sharding.n_shard)
        aliases = np.zeros((*sharding.shard_and_idx_to_entity.shape, 2), np.int32)
        for table, entities, count in zip(aliases, sharding.shard_and_idx_to_entity, sharding.shard_counts):
            table[:count] = alias_table(weights[entities[:count]])
        uniform = self._uniform(np.where(totals > 0, sharding.shard_counts, 0)[:, None])
        draws = WeightedDraws(**vars(uniform), aliases=checks.frozen(aliases))
        # As float32, since the last bits of a power differ between builds of NumPy.
        self.draw_rule = DrawRule(draws, data_digest=digest(relative.astype(np.float32)))
        _warn_of_imbalance(totals, "total weight")


def degree_weights(triples: PartitionedTripleSet, power: float = 0.75) -> NDArray[np.float64]:
    """Returns float64 [entity], by global id: how often each is a head or a tail in `triples`, to the `power`.

    An entity that is in no triple weighs 0.
    """
    checks.instance("triples", triples, PartitionedTripleSet)
    power = checks.number("power", power, -np.inf)
    columns = [column for column, name in ((HEAD, "head"), (TAIL, "tail")) if name != triples.dummy]
    degree = sum(map(triples.by_shard.degrees, columns), np.zeros(1, np.int64))
    return np.where(degree > 0, np.maximum(degree, 1) ** power, 0.0)


def _column(at: int, dtype: np.dtype[Any], rows: Array) -> Array:
    return rows[:, at].astype(dtype)


def _warn_of_imbalance(sizes: Array, what: str) -> None:
    ratio = sizes.max() / sizes[sizes > 0].min()
    if ratio > LARGE_IMBALANCE:
        warnings.warn(
            f"shards differ {ratio:.1f}-fold in their {what}, yet each supplies equally many negatives, so the "
            "entities of small shards are drawn too often; use fewer shards, or a more even sharding",
            stacklevel=3,
        )
