"""The arguments that the trainers take, and the graph and batches that they describe."""

from __future__ import annotations

import argparse

import raykg

N_NEGATIVE = 512  # for each shard's triples, from all shards together


def argument_parser(description: str | None, epochs: int, sharded: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", nargs="?", help="a file or folder of triples; without one, a generated graph")
    parser.add_argument("--split", choices=["valid", "test"], default="valid", help="the split to evaluate on")
    parser.add_argument("--epochs", type=int, default=epochs, help="passes over the training triples")
    parser.add_argument("--dim", type=int, default=256, help="real numbers in an embedding")
    parser.add_argument("--seed", type=int, default=0, help="for the batches, the first weights and any sharding")
    if sharded:
        parser.add_argument("--shards", type=int, default=4, help="parts that the entities are split into")
        parser.add_argument("--shard-bs", type=int, default=256, help="triples that a shard scores in one batch")
    else:
        parser.add_argument("--batch-size", type=int, default=512, help="triples that a process scores in one batch")
    return parser


def read_graph(args: argparse.Namespace) -> raykg.KGDataset:
    """A graph that comes in one piece is split 90:5:5."""
    graph = raykg.generated_graph() if args.data is None else raykg.KGDataset.read(args.data)
    if list(graph.triples) == ["train"]:
        graph = raykg.KGDataset.read(args.data, split=(0.9, 0.05, 0.05), seed=args.seed)
    if not graph.splits.get(args.split):
        raise SystemExit(f"{args.data} has no {args.split} triples to evaluate on; choose another --split")
    return graph


def read_and_shard(args: argparse.Namespace) -> tuple[raykg.KGDataset, raykg.Sharding]:
    graph = read_graph(args)
    return graph, raykg.Sharding.create(graph.n_entity, args.shards, args.seed)


def tail_prediction_sampler(
    graph: raykg.KGDataset, sharding: raykg.Sharding, args: argparse.Namespace, batches_per_step: int = 1
) -> raykg.RigidShardedBatchSampler:
    """Every training triple and its inverse, once an epoch. A shard's triples share their negative tails."""
    triples = raykg.PartitionedTripleSet.create_from_dataset(graph, "train", sharding, add_inverse_triples=True)
    negatives = raykg.RandomShardedNegativeSampler(
        max(N_NEGATIVE // sharding.n_shard, 1),
        sharding,
        args.seed,
        corruption_scheme="t",
        local_sampling=False,
        flat_negative_format=True,
    )
    return raykg.RigidShardedBatchSampler(triples, negatives, args.shard_bs, batches_per_step, args.seed)
