"""A job to start from: loader actors feed a few trainers, which only count what they get. Put your model in `train`."""

from __future__ import annotations

import argparse
from pathlib import Path

import ray

import raykg


@ray.remote(max_retries=0)  # a trainer that was run again would start from its first batch
def train(loader: raykg.Loader, rank: int, args: argparse.Namespace) -> list[int]:
    """The number of triples in each epoch."""
    with loader.for_rank(rank, args.trainers, "cuda" if args.gpu else None) as batches:
        return [sum(int(batch.triple_mask.sum()) for batch in batches) for _ in range(args.epochs)]


def training_triples(store: str | None) -> raykg.PartitionedTripleSet:
    if store:
        return raykg.open_store(store).triples("train")
    graph = raykg.generated_graph()
    sharding = raykg.Sharding.create(graph.n_entity, n_shard=4, seed=0)
    return raykg.PartitionedTripleSet.create_from_dataset(graph, "train", sharding)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", help="a store that every node can read; by default, a small generated graph")
    parser.add_argument("--trainers", type=int, default=2, help="must divide the number of shards")
    parser.add_argument("--gpu", action="store_true", help="give each trainer a GPU")
    parser.add_argument("--loader-role", help="keep the loader's actors on the nodes that have this `role` label")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    ray.init()  # joins the cluster that runs the job
    triples = training_triples(args.store)
    print(f"raykg {raykg.__version__} in {Path(raykg.__file__).parent}: {len(triples):,} triples")
    negatives = raykg.RandomShardedNegativeSampler(32, triples.sharding, 0, "t", local_sampling=False)
    sampler = raykg.RigidShardedBatchSampler(triples, negatives, shard_bs=512, batches_per_step=2, seed=0)
    options = {"label_selector": {"role": args.loader_role}} if args.loader_role else None
    # The driver owns the actors, so that they outlive any trainer.
    with raykg.Loader(sampler, actor_options=options) as loader:
        trainer = train.options(num_gpus=int(args.gpu))
        counts = ray.get([trainer.remote(loader, rank, args) for rank in range(args.trainers)])
    for epoch, by_rank in enumerate(zip(*counts)):
        print(f"epoch {epoch}: {sum(by_rank):,} triples, by trainer {list(by_rank)}")


if __name__ == "__main__":
    main()
