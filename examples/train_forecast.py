"""Forecasts events from each entity's latest ones, with a neighbourhood encoder that sees only the past."""

from __future__ import annotations

import argparse
from typing import Any

import torch
from kge.generated import events
from torch import Tensor, nn

import raykg

N_AGES = 128  # an age has two classes for each doubling, so any unit of time will do


class Forecaster(nn.Module):
    """Weighs an entity's latest events by type and age. They give its state, and their partners are likely again."""

    def __init__(self, n_entity: int, n_type: int, dim: int, n_neighbor: int, dropout: float) -> None:
        super().__init__()
        self.n_neighbor = n_neighbor
        self.entities, self.answers = (nn.Parameter(0.1 * torch.randn(n_entity, dim)) for _ in range(2))
        self.relations, self.asking, self.types = (nn.Parameter(0.1 * torch.randn(n_type, dim)) for _ in range(3))
        self.by_age, self.by_type = nn.Parameter(torch.linspace(4, -28, N_AGES)), nn.Parameter(torch.zeros(n_type))
        self.repeats = nn.Parameter(torch.tensor(2.0))
        self.encoder = nn.Sequential(
            nn.Dropout(dropout), nn.Linear(4 * dim, 2 * dim), nn.ReLU(), nn.Dropout(dropout), nn.Linear(2 * dim, dim)
        )

    def forward(self, subgraph: raykg.SampleList, node: Tensor, relation: Tensor) -> Tensor:
        """Returns scores [query, entity]. `node` has each query's place in the subgraph."""
        source, destination = subgraph.edge_index
        first, end = (torch.searchsorted(destination, node + step) for step in (0, 1))  # edges come node by node
        edge = first[:, None] + torch.arange(self.n_neighbor)  # [query, neighbour]
        exists, edge = edge < end[:, None], edge.clamp(max=len(source))
        # One more edge pads the rows, and is there even if nothing has happened yet.
        fields = subgraph.n_id[source], subgraph.edge_type, subgraph.n_time[destination] - subgraph.edge_time
        partner, kind, age = (nn.functional.pad(values, (0, 1))[edge] for values in fields)

        # An edge comes in from its partner, so an earlier copy of the query has the inverse relation.
        is_same = kind == (relation[:, None] + len(self.types) // 2) % len(self.types)
        fit = (self.asking[relation] @ self.types.T + self.by_type).gather(1, kind) + self.repeats * is_same
        weights = (fit + self.by_age.expand(len(node), -1).gather(1, (2 * (1 + age).log2()).long())).exp() * exists
        shares = weights / (1 + weights.sum(1, keepdim=True))
        bags = [
            nn.functional.embedding_bag(ids, table, mode="sum", per_sample_weights=shares)
            for ids, table in ((partner, self.entities), (kind, self.types))
        ]
        state = self.encoder(torch.cat([self.entities[subgraph.n_id[node]], self.relations[relation], *bags], 1))
        scores: Tensor = state @ self.answers.T
        return scores + torch.zeros_like(scores).scatter_add_(1, partner, weights).log1p()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", nargs="?", help="a folder of splits with a time in column 3; or generated events")
    parser.add_argument("--split", default="test", help="the split to evaluate on; choose settings on valid")
    parser.add_argument("--neighbors", type=int, default=200, help="how many of an entity's latest events to look at")
    parser.add_argument("--epochs", type=int, default=2, help="passes over the training events and their inverses")
    parser.add_argument("--dim", type=int, default=64, help="numbers in an embedding")
    parser.add_argument("--batch-size", type=int, default=256, help="events in a batch")
    parser.add_argument("--learning-rate", type=float, default=0.005, help="Adam's, which falls linearly to 0")
    parser.add_argument("--dropout", type=float, default=0.3, help="in the encoder")
    parser.add_argument("--seed", type=int, default=0, help="for the batches, the first weights and dropout")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(args.seed)

    graph = (
        raykg.KGDataset.read(args.data, time=3) if args.data else raykg.KGDataset.read(events(), split=(0.8, 0.1, 0.1))
    )
    latest: dict[str, Any] = {"neighbors": [args.neighbors], "neighbor_order": "latest"}
    loader = raykg.TripleLoader(graph, batch_size=args.batch_size, inverse=True, seed=args.seed, num_actors=0, **latest)
    sampler = raykg.NeighborSampler(graph, args.split, **latest)

    model = Forecaster(graph.n_entity, 2 * graph.n_relation_type, args.dim, args.neighbors, args.dropout)
    optimizer = torch.optim.Adam(model.parameters(), args.learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.epochs * len(loader))
    for epoch in range(args.epochs):
        losses = []
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch, batch.head_index, batch.relation), batch.tail)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            schedule.step()
            losses.append(loss.detach())
        print(f"epoch {epoch + 1}  loss {torch.stack(losses).mean():.3f}", flush=True)

    def score(queries: raykg.SampleList, candidates: Tensor) -> Tensor:
        subgraph = sampler(queries.entity, queries.time)
        scores: Tensor = model(subgraph, subgraph.seed_index, queries.relation)
        return scores[:, candidates]

    print(raykg.evaluate(score, graph, args.split, inverse=True, chunk_size=graph.n_entity))


if __name__ == "__main__":
    main()
