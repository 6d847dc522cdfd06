"""Trains ComplEx with its entities in host memory or on disk, resumes after a crash, and goes on as the graph grows."""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path
from typing import Any

import torch
from kge.models import multiply
from torch import Tensor, nn

import raykg
from raykg.train import HostEmbedding, grow_rows

GROUP, STD = 32, 0.1  # rows that share their negatives; of the first weights


class Day:
    """The model for one day's graph, and its training."""

    def __init__(self, number: int, graph: raykg.KGDataset, args: argparse.Namespace) -> None:
        self.number, self.args, dim = number, args, 2 * args.dim
        path = args.scratch and args.scratch / "raykg-working-rows"
        if path:
            path.unlink(missing_ok=True)  # yesterday's, or a killed run's
        self.entities = HostEmbedding(
            graph.n_entity, dim, lr=args.learning_rate, std=STD, device=args.device, path=path
        )
        first = torch.randn(2 * graph.n_relation_type, dim, generator=torch.Generator().manual_seed(number))
        self.relations = nn.Parameter(STD * first.to(args.device))
        self.optimizer = torch.optim.Adagrad([self.relations], lr=args.learning_rate)
        self.loader = raykg.TripleLoader(
            graph,
            batch_size=args.batch_size,
            negatives=raykg.negatives.Uniform(args.negatives, group=GROUP),
            corrupt="tail",
            inverse=True,
            drop_last=True,
            seed=number,
            num_actors=0,
            device=args.device,
        )

    def save(self) -> None:
        sums = self.optimizer.state[self.relations]["sum"]
        state = {"loader": self.loader.state_dict(), "relations": self.relations.data, "sums": sums}
        self.entities.save(self.args.out / f"day-{self.number}", state)

    def load(self, day: int) -> None:
        """Takes today's save with its position, or an earlier day's shorter tables."""
        state = self.entities.load(self.args.out / f"day-{day}", grow=day < self.number)
        grow_rows(state["relations"], self.relations, inverse=True)
        grow_rows(state["sums"], self.optimizer.state[self.relations]["sum"], inverse=True)
        if day == self.number:
            self.loader.load_state_dict(state["loader"])

    def train(self) -> None:
        for epoch in range(self.loader.epoch, self.args.epochs):
            for batch, rows in self.entities.feed(self.loader):
                query = self.query(rows.head, batch.relation)
                wrong = query.view(-1, GROUP, query.shape[1]) @ rows.group_negative.mT
                scores = torch.column_stack([(query * rows.tail).sum(1), wrong.flatten(0, 1)])
                loss = -scores.log_softmax(1)[:, 0].mean()
                self.optimizer.zero_grad()
                loss.backward()  # type: ignore[no-untyped-call]
                self.optimizer.step()
                self.entities.step()
                if (epoch * len(self.loader) + batch.position[1] + 1) % self.args.save_every == 0:
                    self.save()
            print(f"day {self.number}  epoch {epoch + 1}  last loss {loss.item():.3f}", flush=True)
        self.save()

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        return multiply(head, self.relations.index_select(0, relation.to(head.device)))

    def score(self, queries: raykg.SampleList, candidates: Tensor) -> Tensor:
        return self.query(self.entities.lookup(queries.entity), queries.relation) @ self.entities.lookup(candidates).T


def generated_days() -> list[dict[str, Any]]:
    """Two days' splits of labelled triples. The second brings the products, and the relations that lead to them."""
    atlas = raykg.generated_graph()
    entities, relations = list(atlas.entity_dict or ()), list(atlas.relation_dict or ())
    days: list[dict[str, Any]] = [{}, {}]
    for split, triples in atlas.triples.items():
        for head, relation, tail in triples:
            day = days[relations[relation] in ("sells", "is known for")]
            day.setdefault(split, []).append((entities[head], relations[relation], entities[tail]))
    return days


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("days", nargs="*", help="a folder with train and test, then each day's new triples")
    parser.add_argument("--out", type=Path, default="checkpoints", help="where to save each day, and to resume from")
    parser.add_argument("--save-every", type=int, default=10_000, help="steps between saves")
    parser.add_argument("--scratch", type=Path, help="a folder on a fast disk, for entities that do not fit in memory")
    parser.add_argument("--device", default="cpu", help="where the model runs")
    parser.add_argument("--epochs", type=int, default=5, help="passes over the training triples, each day")
    parser.add_argument("--dim", type=int, default=64, help="complex numbers in an embedding")
    parser.add_argument("--batch-size", type=int, default=1024, help=f"triples in a batch, a multiple of {GROUP}")
    parser.add_argument("--negatives", type=int, default=64, help=f"for each {GROUP} triples")
    parser.add_argument("--learning-rate", type=float, default=0.1, help="Adagrad's")
    args = parser.parse_args()

    sources = args.days or generated_days()
    graphs = itertools.accumulate(sources[1:], raykg.KGDataset.extend, initial=raykg.KGDataset.read(sources[0]))
    saved = max((n for n in range(1, len(sources) + 1) if any(args.out.glob(f"day-{n}/*.npz"))), default=0)
    for number, graph in enumerate(graphs, 1):
        if number < saved:
            continue
        print(f"day {number}  {graph.n_entity:,} entities  {graph.n_relation_type:,} relations")
        day = Day(number, graph, args)
        if saved:
            day.load(saved)
        day.train()
        print(raykg.evaluate(day.score, graph, inverse=True))
        saved = number
        del day  # or two tables would be in memory at once


if __name__ == "__main__":
    main()
