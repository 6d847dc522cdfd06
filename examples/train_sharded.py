"""Trains ComplEx or TransE on Ray Train, with the entity table sharded over the workers."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from kge.inputs import argument_parser, read_and_shard, tail_prediction_sampler
from kge.launch import fit, parse_with_worker_arguments
from kge.models import STD, Model, new_model

import raykg
from raykg.train import ShardedEmbedding, prepare_loader, restore_position, save_position

EPOCHS_PER_CHECKPOINT = 5


def train(
    args: argparse.Namespace, log: Callable[[str], None], loader: raykg.Loader, sharding: raykg.Sharding, model: Model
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
        log(f"epoch {epoch + 1}  loss {torch.stack(means).nanmean():.3f}")
        if (epoch + 1) % EPOCHS_PER_CHECKPOINT == 0:
            checkpoint(loader, parts)
    return entities.gather_table(), model.relations.weight


def checkpoint(loader: raykg.Loader, parts: dict[str, Any]) -> None:
    """Each worker saves its own shards, and Ray Train merges the folders."""
    import ray.train

    with tempfile.TemporaryDirectory() as folder:
        torch.save({name: part.state_dict() for name, part in parts.items()}, f"{folder}/rank{dist.get_rank()}.pt")
        save_position(loader, folder)
        ray.train.report({}, ray.train.Checkpoint.from_directory(folder))


def resume(loader: raykg.Loader, parts: dict[str, Any]) -> None:
    import ray.train

    if latest := ray.train.get_checkpoint():
        with latest.as_directory() as folder:
            restore_position(loader, folder)
            for name, state in torch.load(f"{folder}/rank{dist.get_rank()}.pt", "cpu").items():
                parts[name].load_state_dict(state)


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
