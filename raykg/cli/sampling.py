"""From a graph and the samplers' flags to a batch sampler."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING

import click

import raykg
from raykg.cli import flags
from raykg.cli.graphs import SHARDS, Graph, whole

if TYPE_CHECKING:
    from raykg import KGDataset, PartitionedTripleSet, ShardedBatchSampler, ShardedNegativeSampler, Store

_FLAT = flags.switch("--flat-negative-format", help="A device's triples share their negatives.")
_DRAWING_FLAGS = [
    flags.number("--negatives", "n_negative", default=32, help="Negatives for each triple, from each shard if any."),
    _FLAT,
    flags.switch("--local-sampling", help="Use each negative on the shard that it comes from."),
    flags.switch("--filter", help="Mask the negatives that make a triple of the split."),
]

SAMPLER_FLAGS = [
    flags.flag("--split", metavar="NAME", default="train", help="The split to serve."),
    SHARDS,
    flags.choice("--partition-mode", of=["ht_shardpair", "h_shard", "t_shard"], help="Whose shards group the triples."),
    flags.switch("--add-inverse-triples", help="Serve each triple's inverse too."),
    flags.choice("--sampler", of=["rigid", "random"], help="Every triple once an epoch, or draws with replacement."),
    flags.number("--shard-bs", default=512, help="Triples for each device in a batch."),
    flags.number("--batches-per-step", default=8, help="Batches in one step."),
    flags.switch("--hrt-freq-weighting", help="Add triple_weight, which is higher for rarer triples."),
    flags.choice(
        "--negative-sampler",
        of=["random", "degree", "typed", "none"],
        help="Draw entities uniformly, by degree, from the replaced entity's type, or not at all.",
    ),
    flags.choice("--corruption-scheme", of=["t", "h", "ht"], help="Replace tails, heads, or half of each."),
    *_DRAWING_FLAGS,
    flags.number("--seed", minimum=0, default=0, help="For the order, the negatives, and the sharding of raw files."),
]


def check_sampler_flags(graph: KGDataset | Store) -> None:
    """Fails if the running command's flags contradict each other or the graph, for sharded or plain batches alike."""
    given = SimpleNamespace(**flags.values_of(SAMPLER_FLAGS))
    if not graph.splits.get(given.split):
        splits = ", ".join(repr(name) for name, n_triple in graph.splits.items() if n_triple)
        raise click.UsageError(f"--split must name a split with triples ({splits}), not {given.split!r}")
    if given.negative_sampler == "none":
        flags.refuse(_DRAWING_FLAGS, "to --negative-sampler none")
    if given.negative_sampler == "typed":
        flags.refuse([_FLAT], "to --negative-sampler typed, whose draws depend on each triple")
        if graph.type_dict is None:
            raise click.UsageError("--negative-sampler typed needs entity types, and this graph has none")


def build_sampler(graph: Graph) -> ShardedBatchSampler:
    """The sampler that the running command's flags describe."""
    check_sampler_flags(whole(graph))
    given = SimpleNamespace(**flags.values_of(SAMPLER_FLAGS))
    triples = graph.triples(given.split, given.partition_mode, given.add_inverse_triples)
    negatives = _negative_sampler(triples, given)
    if given.filter:
        negatives = raykg.FilteredNegativeSampler(negatives)
    kind = raykg.RigidShardedBatchSampler if given.sampler == "rigid" else raykg.RandomShardedBatchSampler
    return kind(triples, negatives, given.shard_bs, given.batches_per_step, given.seed, given.hrt_freq_weighting)


def _negative_sampler(triples: PartitionedTripleSet, given: SimpleNamespace) -> ShardedNegativeSampler:
    if given.negative_sampler == "none":
        return raykg.PlaceholderNegativeSampler(given.corruption_scheme, given.seed)
    settings = {name: getattr(given, name) for name in ("n_negative", "corruption_scheme", "local_sampling", "seed")}
    settings["sharding"] = triples.sharding
    if given.negative_sampler == "typed":
        if triples.types is None:
            raise click.UsageError(
                "--negative-sampler typed needs each entity type to be one range of ids, and this graph's are not, as "
                "happens when a graph grows; `raykg run --plain` draws with SameType, which takes any types"
            )
        return raykg.TypeBasedShardedNegativeSampler(triples.types, **settings)
    settings["flat_negative_format"] = given.flat_negative_format
    if given.negative_sampler == "degree":
        return raykg.WeightedShardedNegativeSampler(raykg.degree_weights(triples), **settings)
    return raykg.RandomShardedNegativeSampler(**settings)
