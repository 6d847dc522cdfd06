"""Trains ComplEx or TransE on Ray Train, with the entity table sharded over the workers."""

from __future__ import annotations

import argparse

import torch
import torch.distributed as dist
from kge.inputs import argument_parser, read_and_shard, tail_prediction_sampler
from kge.launch import end_epoch, fit, parse_with_worker_arguments, resume
from kge.models import STD, Model, new_model

import raykg
from raykg.train import ShardedEmbedding, prepare_loader


def train(
    args: argparse.Namespace, loader: raykg.Loader, sharding: raykg.Sharding, model: Model
) -> tuple[torch.Tensor, torch.Tensor]:
    """Runs on every worker. Each holds its own shards of the entities, and a copy of the relations."""
    import ray.train.torch

    device = ray.train.torch.get_device()
    loader = prepare_loader(loader)
    entities = ShardedEmbedding(sharding, args.dim, std=STD, seed=args.seed, device=device)
    optimizer = torch.optim.Adagrad([*entities.parameters(), *model.to(device).parameters()])
    parts = {"entities": entities, "model": model, "optimizer": optimizer}
    resume(loader, parts)

    for epoch in range(loader.epoch, args.epochs):
        # Dropout and the learning rate follow from the epoch, so a restarted run repeats them.
        torch.manual_seed(hash((args.seed, epoch, dist.get_rank())))
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - epoch / args.epochs)
        means = []
        for batch in loader:
            head, tail, negative = entities(batch)
            losses = model(head, batch.relation.flatten(2), tail, negative[:, :, 0])[batch.triple_mask.flatten(2)]
            optimizer.zero_grad()
            losses.sum().backward()
            dist.all_reduce(model.relations.weight.grad)  # a sum over the workers, as the entities' gradient is
            optimizer.step()
            means.append(losses.detach().mean())
        end_epoch(epoch, means, loader, parts)
    return entities.gather_table(), model.relations.weight


def main() -> None:
    args = parse_with_worker_arguments(argument_parser(__doc__, epochs=30))
    graph, sharding = read_and_shard(args)
    model = new_model(args.model, graph.n_relation_type, args.dim, args.seed)
    with raykg.joined_or_local_ray(), raykg.Loader(tail_prediction_sampler(graph, sharding, args)) as loader:
        table, relations = fit(train, args, loader=loader, sharding=sharding, model=model)
    model.relations.load_state_dict({"weight": relations})
    raykg.save_embeddings(args.out, graph, table, relations)
    print(f"The embeddings are in {args.out}")
    print(model.evaluate(table, graph, args.split))


if __name__ == "__main__":
    main()
