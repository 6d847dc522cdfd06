"""Trains RotatE (Sun et al., 2019) with self-adversarial weights and Bernoulli corruption."""

from __future__ import annotations

import argparse

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, logsigmoid

import raykg

MARGIN = 9.0


class RotatE(nn.Module):
    """A relation turns each of the head's complex numbers by an angle, to near the tail's."""

    def __init__(self, graph: raykg.KGDataset, dim: int) -> None:
        super().__init__()
        self.entities = nn.Parameter(torch.empty(graph.n_entity, 2 * dim).uniform_(-MARGIN / dim, MARGIN / dim))
        self.angles = nn.Parameter(torch.empty(graph.n_relation_type, dim).uniform_(-torch.pi, torch.pi))

    def forward(self, given: Tensor, relation: Tensor, wants_head: Tensor, candidates: Tensor) -> Tensor:
        """The scores [B, C] of `candidates`, [C] or [B, C], as the other end of each `given` entity [B]."""
        angle = torch.where(wants_head[..., None], -self.angles[relation], self.angles[relation])
        expected = self.points(given) * torch.polar(torch.ones_like(angle), angle)
        return MARGIN - (expected[:, None] - self.points(candidates)).abs().sum(-1)

    def points(self, ids: Tensor) -> Tensor:
        return torch.view_as_complex(embedding(ids, self.entities).view(*ids.shape, -1, 2))

    def score(self, queries: raykg.SampleList, candidates: Tensor) -> Tensor:
        return self.forward(queries.entity, queries.relation, torch.tensor(queries.side == "head"), candidates)

    def loss(self, batch: raykg.SampleList) -> Tensor:
        """A negative counts for more, the more the model believes it. One that is a known triple does not count."""
        given = torch.where(batch.corrupt_head, batch.tail, batch.head)
        answer = torch.where(batch.corrupt_head, batch.head, batch.tail)
        scores = self.forward(given, batch.relation, batch.corrupt_head, torch.column_stack([answer, batch.negative]))
        true, false = scores[:, 0], scores[:, 1:]
        belief = false.detach().masked_fill(~batch.negative_mask, -torch.inf).softmax(1).nan_to_num()
        return -(logsigmoid(true) + (belief * logsigmoid(-false)).sum(1)).mean()


def train_epoch(model: RotatE, optimizer: torch.optim.Optimizer, loader: raykg.TripleLoader) -> float:
    """Returns the mean loss."""
    total = 0.0
    for batch in loader:
        loss = model.loss(batch)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        total += loss.item()
    return total / len(loader)


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", nargs="?", help="a folder with train, valid and test; without one, a generated graph")
    parser.add_argument("--split", default="valid", help="the split to evaluate on")
    parser.add_argument("--epochs", type=int, default=10, help="passes over the training triples")
    parser.add_argument("--dim", type=int, default=32, help="complex numbers in an embedding")
    parser.add_argument("--negatives", type=int, default=32, help="for each triple")
    parser.add_argument("--learning-rate", type=float, default=0.05, help="Adam's")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments(__doc__)
    graph = raykg.KGDataset.read(args.data) if args.data else raykg.generated_graph()
    loader = raykg.TripleLoader(
        graph, batch_size=256, negatives=args.negatives, corrupt="bernoulli", filter="train", num_actors=0
    )

    torch.manual_seed(0)
    model = RotatE(graph, args.dim)
    optimizer = torch.optim.Adam(model.parameters(), args.learning_rate)
    for epoch in range(args.epochs):
        print(f"epoch {epoch + 1}  loss {train_epoch(model, optimizer, loader):.3f}", flush=True)
    print(raykg.evaluate(model.score, graph, args.split, batch_size=32, chunk_size=512))


if __name__ == "__main__":
    main()
