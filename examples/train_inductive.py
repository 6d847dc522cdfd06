"""Trains a small NBFNet (Zhu et al., 2021) on one graph, and tests it on another that has none of its entities."""

from __future__ import annotations

import argparse
from typing import Any

import torch
from kge.generated import families
from torch import Tensor, nn

import raykg


class PathModel(nn.Module):
    """Scores an answer by the paths that lead to it from the query's entity. It has no weights for any entity."""

    def __init__(self, n_type: int, dim: int, n_layer: int, dropout: float) -> None:
        super().__init__()
        self.start = nn.Embedding(n_type, dim)
        self.steps = nn.ModuleList(nn.Embedding(n_type, dim) for _ in range(n_layer))
        self.updates = nn.ModuleList(
            nn.Sequential(nn.Linear(dim, dim), nn.LayerNorm(dim), nn.ReLU()) for _ in range(n_layer)
        )
        self.readout = nn.Sequential(nn.Dropout(dropout), nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, 1))
        # How well an entity suits a relation, by the types of its own edges. It also ranks those that no path reaches.
        self.suits = nn.Parameter(torch.eye(n_type))

    def forward(self, entity: Tensor, relation: Tensor, edge_index: Tensor, edge_type: Tensor, n_entity: int) -> Tensor:
        """Returns scores [query, entity]. Only the pairs of a query and an entity that it has reached have a state."""
        source, destination = edge_index
        reached, state = nn.functional.one_hot(entity, n_entity).bool(), self.start(relation)
        for step, update in zip(self.steps, self.updates):
            query, edge = reached[:, source].nonzero().T
            messages = state.index_select(0, places(reached)[query, source[edge]]) * step(edge_type[edge])
            before, reached = reached, reached.index_put((query, destination[edge]), torch.tensor(True))
            place = places(reached)
            state = state.new_zeros(int(reached.sum()), state.shape[1]).index_add_(0, place[before], state)
            state = state + update(state.index_add(0, place[query, destination[edge]], messages))
        has_type = torch.zeros(len(self.suits), n_entity).index_put_((edge_type, destination), torch.tensor(1.0))
        scores = self.suits[relation] @ has_type
        return scores.index_put((reached,), self.readout(state)[:, 0], accumulate=True)


def places(reached: Tensor) -> Tensor:
    """Numbers the true cells in order, which gives each its row of the state."""
    return reached.flatten().cumsum(0).view_as(reached) - 1


def ranks(model: PathModel, graph: raykg.KGDataset, split: str) -> raykg.EvaluationResult:
    """Ranks a split's answers by the paths in that graph's own train split."""
    edges = graph.edges("train")

    def score(queries: raykg.SampleList, candidates: Tensor) -> Tensor:
        scores: Tensor = model(queries.entity, queries.relation, *edges, graph.n_entity)
        return scores[:, candidates]

    return raykg.evaluate(score, graph, split, inverse=True, batch_size=64, chunk_size=graph.n_entity)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("folders", nargs="*", help="the training graph and the inference graph; or two generated ones")
    parser.add_argument("--epochs", type=int, default=3, help="passes over the training triples and their inverses")
    parser.add_argument("--dim", type=int, default=32, help="numbers in an entity's state")
    parser.add_argument("--layers", type=int, default=4, help="edges in the longest path")
    parser.add_argument("--batch-size", type=int, default=32, help="queries in a batch")
    parser.add_argument("--learning-rate", type=float, default=0.01, help="Adam's, which falls linearly to 0")
    parser.add_argument("--dropout", type=float, default=0.1, help="on the last state")
    parser.add_argument("--seed", type=int, default=0, help="for the batches, the first weights and dropout")
    args = parser.parse_args()
    if len(args.folders) not in (0, 2):
        parser.error("give two folders, or none")
    return args


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(args.seed)

    sources, shares = (args.folders, None) if args.folders else ([families(0), families(1)], (0.8, 0.1, 0.1))
    training = raykg.KGDataset.read(sources[0], split=shares)
    inference = raykg.KGDataset.read(sources[1], split=shares, relation_vocabulary=training, unknown="error")
    edge_index, edge_type = training.edges("train")
    # Training should hide what the held-out triples lack: every edge between their entities, or only their own.
    rule = "triple" if training.audit()["valid"]["linked_in_train"] else "pair"
    hiding: dict[str, Any] = {"return_hidden_edges": True, "neighbor_exclude": rule, "num_actors": 0}
    loader = raykg.TripleLoader(training, batch_size=args.batch_size, inverse=True, seed=args.seed, **hiding)

    model = PathModel(2 * training.n_relation_type, args.dim, args.layers, args.dropout)
    optimizer = torch.optim.Adam(model.parameters(), args.learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.epochs * len(loader))
    for epoch in range(args.epochs):
        for batch in loader:
            seen = torch.ones_like(edge_type, dtype=torch.bool).index_fill_(0, batch.hidden_edges, False)
            scores = model(batch.head, batch.relation, edge_index[:, seen], edge_type[seen], training.n_entity)
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(scores, batch.tail))
            optimizer.step()
            schedule.step()
        mrr = ranks(model, training, "valid").mrr
        print(f"epoch {epoch + 1}  MRR on the training graph's valid {mrr:.3f}", flush=True)

    results = {split: ranks(model, inference, split) for split in ("valid", "test")}
    for split, result in results.items():
        print(f"The inference graph's {split}:\n{result}")
    sizes = [inference.splits[split] for split in results]
    print(f"MRR on both together {sum(n * each.mrr for n, each in zip(sizes, results.values())) / sum(sizes):.3f}")


if __name__ == "__main__":
    main()
