"""Trains ComplEx or TransE on Ray Train, with a copy of the whole entity table on every worker."""

from __future__ import annotations

import argparse

import torch
from kge.inputs import N_NEGATIVE, argument_parser, read_graph
from kge.launch import end_epoch, fit, parse_with_worker_arguments, resume
from kge.models import STD, Model, new_model
from torch import Tensor, nn

import raykg
from raykg.negatives import Uniform
from raykg.train import prepare_loader


class WholeTable(nn.Module):
    """The entities and the model as one module, whose gradients DistributedDataParallel averages."""

    def __init__(self, n_entity: int, dim: int, model: Model) -> None:
        super().__init__()
        self.entities, self.model = nn.Embedding(n_entity, dim), model
        nn.init.normal_(self.entities.weight, std=STD)

    def forward(self, batch: raykg.SampleList) -> Tensor:
        head, tail, negative = map(self.entities, (batch.head, batch.tail, batch.shared_negative))
        losses: Tensor = self.model(head, batch.relation, tail, negative)
        return losses


def train(args: argparse.Namespace, loader: raykg.Loader, whole: WholeTable) -> tuple[Tensor, Tensor]:
    import ray.train.torch

    loader, replica = prepare_loader(loader), ray.train.torch.prepare_model(whole)
    optimizer = torch.optim.Adagrad(replica.parameters(), args.learning_rate)
    parts = {"whole": whole, "optimizer": optimizer}
    resume(loader, parts)
    for epoch in range(loader.epoch, args.epochs):
        means = []
        for batch in loader:
            losses = replica(batch)
            optimizer.zero_grad()
            losses.sum().backward()
            optimizer.step()
            means.append(losses.detach().mean())
        end_epoch(epoch, means, loader, parts)
    return whole.entities.weight, whole.model.relations.weight


def main() -> None:
    args = parse_with_worker_arguments(argument_parser(__doc__, epochs=10, sharded=False))
    graph = read_graph(args)
    model = new_model(args.model, graph.n_relation_type, args.dim, args.seed)
    negatives = Uniform(N_NEGATIVE, shared=True)
    with raykg.joined_or_local_ray(), raykg.TripleLoader(
        graph, batch_size=args.batch_size, negatives=negatives, corrupt="tail", inverse=True, seed=args.seed
    ) as loader:
        table, relations = fit(train, args, loader=loader, whole=WholeTable(graph.n_entity, args.dim, model))
    model.relations.load_state_dict({"weight": relations})
    raykg.save_embeddings(args.out, graph, table, relations)
    print(f"The embeddings are in {args.out}")
    print(model.evaluate(table, graph, args.split))


if __name__ == "__main__":
    main()
