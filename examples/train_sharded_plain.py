"""Trains ComplEx or TransE on Ray Train, with plain batches and an entity table that is sharded over the workers."""

from __future__ import annotations

import argparse

import torch
import torch.distributed as dist
from kge.inputs import N_NEGATIVE, argument_parser, read_and_shard
from kge.launch import end_epoch, fit, parse_with_worker_arguments, resume
from kge.models import STD, Model, new_model
from torch import Tensor

import raykg
from raykg.negatives import Uniform
from raykg.train import ShardedEmbedding, prepare_loader


def train(
    args: argparse.Namespace, loader: raykg.Loader, graph: raykg.KGDataset, sharding: raykg.Sharding, model: Model
) -> tuple[Tensor, Tensor, str]:
    """Runs on every worker. Each holds its own shards of the entities, and a copy of the relations."""
    import ray.train.torch

    loader = prepare_loader(loader)
    device = ray.train.torch.get_device()
    entities = ShardedEmbedding(sharding, args.dim, std=STD, seed=args.seed, device=device)
    optimizer = torch.optim.Adagrad([*entities.parameters(), *model.to(device).parameters()])
    torch.manual_seed(hash((args.seed, dist.get_rank())))  # for dropout
    parts = {"entities": entities, "model": model, "optimizer": optimizer}
    resume(loader, parts)

    for epoch in range(loader.epoch, args.epochs):
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - epoch / args.epochs)
        means = []
        for batch in loader:
            head, tail, negatives = rows_of(entities, batch.head, batch.tail, batch.shared_negative)
            losses = model(head, batch.relation, tail, negatives)
            optimizer.zero_grad()
            losses.sum().backward()
            dist.all_reduce(model.relations.weight.grad)  # a sum over the workers, as the entities' gradient is
            optimizer.step()
            means.append(losses.detach().mean())
        end_epoch(epoch, means, loader, parts)

    def score(queries: raykg.SampleList, candidates: Tensor) -> Tensor:
        head, tails = rows_of(entities, queries.entity, candidates)
        return model.score(model.query(head, model.relations(queries.relation)), tails)

    model.eval()
    result = raykg.evaluate(score, graph, args.split, inverse=True, own_entities=entities.own_entities, device=device)
    # Only saving needs the whole table in one place. For a larger one, have each worker save `entities.state_dict()`.
    return entities.gather_table(), model.relations.weight, str(result)


def rows_of(entities: ShardedEmbedding, *ids: Tensor) -> tuple[Tensor, ...]:
    """The rows for several lists of ids, from one exchange between the workers."""
    return torch.split(entities.lookup(torch.cat(ids)), [len(each) for each in ids])


def main() -> None:
    args = parse_with_worker_arguments(argument_parser(__doc__, epochs=30))
    graph, sharding = read_and_shard(args)
    model = new_model(args.model, graph.n_relation_type, args.dim, args.seed)
    batch_size, negatives = args.shard_bs * args.shards // args.workers, Uniform(N_NEGATIVE, shared=True)
    with raykg.joined_or_local_ray(), raykg.TripleLoader(
        graph, batch_size=batch_size, negatives=negatives, corrupt="tail", inverse=True, seed=args.seed
    ) as loader:
        table, relations, result = fit(train, args, loader=loader, graph=graph, sharding=sharding, model=model)
    raykg.save_embeddings(args.out, graph, table, relations)
    print(f"The embeddings are in {args.out}")
    print(result)


if __name__ == "__main__":
    main()
