"""The graphs and samplers of the contract test. Each is described once, and built both for raykg and for the oracle."""

import warnings
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

import raykg
from oracle import HEAD, TAIL, Graph, Oracle, Settings

N_ENTITY, N_RELATION, N_SHARD = 58, 3, 4
HUB = 7
EVEN_TYPES = {"a": 0, "b": 25}
UNEVEN_TYPES = {"a": 0, "rare": 6, "c": 8, "d": 30}  # two entities cannot reach four shards


class Shape(NamedTuple):
    mode: str
    seed: int
    n_triple: int = 90
    types: Any = UNEVEN_TYPES
    ends: Any = None
    """Of a range book to shard by."""
    interleaved: bool = False
    """Whether to shard by a tensor of owners."""
    idle: int = -1
    """A shard that has no triples to score."""
    inverse: bool = False
    queries: str = ""
    dummy: str = "none"


_HEADS = Shape("h_shard", 4, 50, EVEN_TYPES, inverse=True)
_TAILS = Shape("t_shard", 5, interleaved=True, idle=1)
SHAPES = {
    "pairs": Shape("ht_shardpair", 1, 200),
    "gaps": Shape("ht_shardpair", 2, ends=[22, 33, 57, 58], idle=1),
    "vacant shard": Shape("ht_shardpair", 3, 70, ends=[20, 20, 40, 58]),
    "heads": _HEADS,
    "tails": _TAILS,
    "hr with answers": _HEADS._replace(queries="hr"),
    "rt with answers": _TAILS._replace(queries="rt"),
    "hr": Shape("h_shard", 6, 60, queries="hr", dummy="tail"),
    "rt": Shape("t_shard", 7, 60, queries="rt", dummy="head"),
}


class Data(NamedTuple):
    graph: Graph
    triples: Any
    """The partitioned set."""


def _random_triples(n_triple, seed):
    """With a hub at each end, whose queries have more answers than are compared one by one."""
    rng = np.random.default_rng(seed)
    triples = rng.integers([N_ENTITY, N_RELATION, N_ENTITY], size=(n_triple, 3))
    for kept, spokes in zip((HEAD, TAIL), np.split(rng.permutation(n_triple)[:40], 2)):
        triples[spokes, kept], triples[spokes, 1], triples[spokes, TAIL - kept] = HUB, 0, rng.permutation(N_ENTITY)[:20]
    return triples


def _partitioned(triples, sharding, mode, types=None, inverse=False, n_relation=2 * N_RELATION):
    dataset = raykg.KGDataset(N_ENTITY, n_relation, {"train": triples}, type_offsets=types)
    return raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding, mode, inverse)


def _sharding(shape, firsts):
    if shape.ends:
        return raykg.Sharding.from_partition_book(raykg.RangePartitionBook(shape.ends, 0), firsts)
    if shape.interleaved:
        return raykg.Sharding.from_partition_book(torch.arange(N_ENTITY) % N_SHARD, firsts)
    return raykg.Sharding.create(N_ENTITY, N_SHARD, 3, firsts)


@lru_cache(maxsize=None)
def data(name):
    shape = SHAPES[name]
    firsts = list(shape.types.values())
    sharding, triples = _sharding(shape, firsts), _random_triples(shape.n_triple, shape.seed)
    triples = triples[sharding.entity_to_shard[triples[:, TAIL if shape.mode == "t_shard" else HEAD]] != shape.idle]
    whole = np.concatenate([triples, triples[:, ::-1] + [0, N_RELATION, 0]]) if shape.inverse else triples
    if shape.queries:
        dataset = raykg.KGDataset(N_ENTITY, N_RELATION, {"train": triples}, type_offsets=shape.types)
        queries, truth = (whole[:, :2], whole[:, 2]) if shape.queries == "hr" else (whole[:, 1:], whole[:, 0])
        made = raykg.PartitionedTripleSet.create_from_queries(
            dataset, sharding, queries, shape.queries, truth if shape.dummy == "none" else None
        )
    else:
        made = _partitioned(triples, sharding, shape.mode, shape.types, shape.inverse, N_RELATION)
    return Data(Graph(whole, N_RELATION * (1 + shape.inverse), sharding, firsts, shape.mode, shape.dummy), made)


def users_picks(idx, rng, counts, offsets, shape):
    positions = np.reshape(idx, (shape[0], *[1] * counts.ndim, -1)) + rng.integers(5, size=shape)
    return {
        "sample_idx": offsets[..., None] + positions % np.maximum(counts, 1)[..., None],
        "triple_mask": positions < counts[..., None],
        "lucky": rng.random(shape) < 0.5,
    }


def users_picks_without_masks(*arguments):
    return {"sample_idx": users_picks(*arguments)["sample_idx"]}


def _users_negatives(sharding, local, masked):
    counts = sharding.shard_counts[:, None, None, None]

    def negatives(sample_idx, rng, shape):
        if not masked:
            shift = sample_idx.reshape(shape[0], -1).sum(1).reshape(-1, 1, 1, 1, 1)
            return {"negative_entities": (rng.integers(99, size=shape) + shift) % counts}
        ids = rng.integers(sharding.max_entity_per_shard, size=shape)
        usable = (rng.random(shape) < 0.8) & (ids < counts)
        mask = usable.transpose((0, 1, 3, 2, 4) if local else (0, 2, 3, 1, 4))
        return {"negative_entities": ids, "negative_mask": mask}

    return negatives


class UsersBatchSampler(raykg.ShardedBatchSampler):
    def sample_triples(self, idx):
        shape = self.batches_per_step, *self.triple_counts.shape, self.positive_per_partition
        return self.code(idx, self.rng, self.triple_counts, self.triple_offsets, shape)


class UsersNegativeSampler(raykg.ShardedNegativeSampler):
    def __init__(self, settings):
        self.corruption_scheme, self.seed = settings.scheme, settings.negative_seed
        self.local_sampling, self.flat_negative_format = settings.local, settings.flat
        self.code, self.n_negative = settings.negatives, settings.n_negative

    def __call__(self, sample_idx):
        rows = len(self.corruption_scheme) if self.flat_negative_format else sample_idx[0, 0].size
        return self.code(sample_idx, self.rng, (len(sample_idx), N_SHARD, N_SHARD, rows, self.n_negative))


def _entity_weights(sharding, barren_shard):
    weights = np.random.default_rng(4).random(N_ENTITY)
    weights[::5] = 0
    return np.where(sharding.entity_to_shard == barren_shard, 0, weights)


def _candidates(graph, form):
    rng, n = np.random.default_rng(5), len(graph.triples)
    if form == "all true":  # of the hub's two queries
        spokes = {s: graph.triples[(graph.triples[:, TAIL - s] == HUB) & (graph.triples[:, 1] == 0)] for s in (0, 2)}
        return {side: triples[None, :15, side] for side, triples in spokes.items()}
    shapes = {
        "shared": [(1, 9), (1, 9)],
        "each": [(n, 6), (n, 6)],
        "mixed": [(1, 7), (n, 7)],
        "ragged": [(n, 3), (1, 11)],
        "shared and ragged": [(1, 12), (1, 2)],
    }
    return {side: rng.integers(N_ENTITY, size=shape) for side, shape in zip((HEAD, TAIL), shapes[form])}


def _known(graph, triples, form):
    """The filter's argument, and the triples that it stands for."""
    if form == "default":
        return None, graph.triples
    other = np.random.default_rng(6).integers([N_ENTITY, graph.n_relation, N_ENTITY], size=(1500, 3))
    if form == "array":  # it leaves out some of the sampled triples, which then are usable negatives
        known = np.concatenate([other, graph.triples[::2], other[:99]])
        return known, known
    modes = {"sets": [graph.mode] * 3, "other modes": ["t_shard", "ht_shardpair", "h_shard"]}[form]
    sets = [_partitioned(part, graph.sharding, mode) for part, mode in zip(np.split(other, 3), modes)]
    if form == "sets":
        return [triples, *sets], np.concatenate([graph.triples, other])
    return sets, other


def _negative_sampler(triples, s):
    sharding, seed = triples.sharding, s.negative_seed
    if callable(s.negatives):
        return UsersNegativeSampler(s)
    if s.negatives == "uniform":
        return raykg.RandomShardedNegativeSampler(s.n_negative, sharding, seed, s.scheme, s.local, s.flat)
    if s.negatives == "typed":
        return raykg.TypeBasedShardedNegativeSampler(triples.types, s.n_negative, sharding, s.scheme, s.local, seed)
    if s.negatives == "weighted":
        return raykg.WeightedShardedNegativeSampler(
            s.entity_weights, s.n_negative, sharding, seed, s.scheme, s.local, s.flat
        )
    if s.negatives == "candidates":
        heads, tails = (rows if len(rows) == 1 else rows[triples.triple_sort_idx] for rows in s.candidates.values())
        return raykg.TripleBasedShardedNegativeSampler(
            heads, tails, sharding, s.scheme, seed, s.mask_on_gather, s.sort_idx
        )
    return raykg.PlaceholderNegativeSampler(s.scheme)


def build(data_name, candidates=None, known=None, barren_shard=None, **options):
    """A sampler and its oracle. Other options are those of `Settings`."""
    graph, triples = data(data_name)
    if candidates:
        options.update(negatives="candidates", candidates=_candidates(graph, candidates))
    if options.get("negatives") == "weighted":
        options["entity_weights"] = _entity_weights(graph.sharding, barren_shard)
    if options.get("negatives") in ("user", "masking user"):
        masked = options["negatives"] != "user"
        options["negatives"] = _users_negatives(graph.sharding, options.get("local"), masked)
    argument, known_triples = _known(graph, triples, known) if known else (None, None)
    if known and graph.n_relation > N_RELATION:  # where inverses are sampled, every known triple's inverse is known
        inverses = known_triples[:, ::-1].copy()
        inverses[:, 1] = (inverses[:, 1] + N_RELATION) % graph.n_relation
        known_triples = np.concatenate([known_triples, inverses])
    s = Settings(**{"shard_bs": 16 if graph.mode == "ht_shardpair" else 8, "known": known_triples, **options})

    kinds = {"rigid": raykg.RigidShardedBatchSampler, "random": raykg.RandomShardedBatchSampler}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # tiny graphs are unbalanced, and some sizes round on purpose
        negatives = _negative_sampler(triples, s)
        sampler = kinds.get(s.positives, UsersBatchSampler)(
            triples,
            raykg.FilteredNegativeSampler(negatives, argument) if known else negatives,
            s.shard_bs,
            s.batches_per_step,
            s.seed,
            hrt_freq_weighting=s.smoothing is not None,
            weight_smoothing=s.smoothing or 0.0,
            duplicate_batch=s.duplicate,
            return_triple_idx=s.triple_idx,
        )
    sampler.code = s.positives
    return sampler, Oracle(graph, s)


POSITIVES = {
    "rigid": {},
    "unshuffled": {"shuffle": False, "triple_idx": False},
    "random": {"positives": "random"},
    "user": {"positives": users_picks},
    "unshuffled user": {"positives": users_picks, "shuffle": False},
    "maskless user": {"positives": users_picks_without_masks},
}
EXTRAS = {
    "plain": {},
    "weights": {"smoothing": 0.0},
    "duplicated": {"duplicate": True, "smoothing": 1.5},
    "rounded": {"shard_bs": 11, "batches_per_step": 3, "smoothing": 0.0},
    "one batch": {"batches_per_step": 1, "shard_bs": 24},
}
NEGATIVES = {
    "uniform": {},
    "uniform flat": {"flat": True, "n_negative": 5},
    "uniform local": {"local": True},
    "uniform flat local": {"flat": True, "local": True},
    "typed": {"negatives": "typed"},
    "typed local": {"negatives": "typed", "local": True},
    "weighted": {"negatives": "weighted"},
    "weighted flat barren": {"negatives": "weighted", "flat": True, "barren_shard": 2},
    "weighted local barren": {"negatives": "weighted", "local": True, "barren_shard": 0},
    "candidates shared": {"candidates": "shared", "sort_idx": True},
    "candidates shared on gather": {"candidates": "shared and ragged", "mask_on_gather": True},
    "candidates each": {"candidates": "each", "sort_idx": True},
    "candidates each on gather": {"candidates": "each", "mask_on_gather": True},
    "candidates mixed": {"candidates": "mixed", "sort_idx": True},
    "candidates ragged": {"candidates": "ragged"},
    "user": {"negatives": "user"},
    "user flat masking": {"negatives": "masking user", "flat": True},
    "user local masking": {"negatives": "masking user", "local": True},
    "placeholder": {"negatives": "none"},
}
KNOWN = ["default", "array", "sets", "other modes"]


def _cases_of(name, seed):
    """Every negative sampler, with and without the filter. The other choices are dealt evenly, in a seeded order."""
    rng = np.random.default_rng(seed)

    def dealt(choices):
        choices = list(choices)
        while True:
            yield from rng.permutation(choices).tolist()

    shape = SHAPES[name]
    has_gaps, lacks = shape.idle >= 0 or shape.ends, {"tail": "t", "head": "h"}.get(shape.dummy)
    positives = dealt(p for p in POSITIVES if not (has_gaps and p in ("random", "maskless user")))
    extras, schemes = dealt(EXTRAS), dealt(lacks or ["h", "t", "ht", "ht"])
    knowns = dealt(["array", "other modes"] if lacks else KNOWN)
    for kind, options in NEGATIVES.items():
        if (lacks and kind.startswith("typed")) or (name == "vacant shard" and kind == "user"):
            continue
        for known in [None] if kind == "placeholder" else [None, next(knowns)]:
            positive, extra, scheme = next(positives), next(extras), next(schemes)
            case = {**options, **POSITIVES[positive], **EXTRAS[extra], "scheme": scheme, "known": known}
            label = ", ".join([kind, scheme, positive, extra, *([f"known {known}"] if known else [])])
            yield label, {**case, "smoothing": None} if lacks else case


CASES = {name: dict(_cases_of(name, seed)) for seed, name in enumerate(SHAPES)}
