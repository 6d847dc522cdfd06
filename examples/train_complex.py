"""Takes a folder of triples to a trained ComplEx, its metrics, its saved embeddings and ten predicted facts."""

from __future__ import annotations

import argparse

import torch
from kge.models import STD, cubes, multiply
from torch import Tensor, nn

import raykg


class ComplEx(nn.Module):
    """Predicts tails. Relation r + n_relation_type is the inverse of r, so its tails are r's heads."""

    def __init__(self, graph: raykg.KGDataset, dim: int, dropout: float) -> None:
        super().__init__()
        self.entities = nn.Parameter(STD * torch.randn(graph.n_entity, 2 * dim))
        self.relations = nn.Parameter(STD * torch.randn(2 * graph.n_relation_type, 2 * dim))
        self.dropout = nn.Dropout(dropout)

    def relation(self, queries: raykg.SampleList) -> Tensor:
        return self.relations.index_select(0, queries.relation)

    def score(self, queries: raykg.SampleList, candidates: Tensor) -> Tensor:
        expected = multiply(self.entities[queries.entity], self.relation(queries))
        return expected @ self.entities[candidates].T

    def score_triples(self, triples: raykg.SampleList) -> Tensor:
        """The sum of a triple's score and its inverse's."""
        head, tail = self.entities[triples.head], self.entities[triples.tail]
        relation, inverse = (half[triples.relation] for half in self.relations.chunk(2))
        return (multiply(head, relation) * tail + multiply(tail, inverse) * head).sum(1)

    def loss(self, batch: raykg.SampleList, penalty: float) -> Tensor:
        """For each triple in the batch, the cross-entropy of its tail among all entities, and the N3 penalty."""
        row, answer = batch.answer_index
        head, tail = self.entities.index_select(0, torch.cat([batch.entity, answer])).tensor_split([len(batch.entity)])
        relation = self.relation(batch)
        scores: Tensor = self.dropout(multiply(head, relation)) @ self.entities.T
        return penalty * ((cubes(head) + cubes(relation))[row] + cubes(tail)) - scores.log_softmax(1)[row, answer]


def train(model: ComplEx, loader: raykg.QueryLoader, args: argparse.Namespace) -> None:
    optimizer = torch.optim.Adagrad(model.parameters(), fused=True)
    for epoch in range(args.epochs):
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - epoch / args.epochs)
        losses = []
        for batch in loader:
            loss = model.loss(batch, args.penalty)
            optimizer.zero_grad()
            loss.sum().backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            losses.append(loss.detach())
        print(f"epoch {epoch + 1}  loss {torch.cat(losses).mean():.3f}", flush=True)


def training_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--epochs", type=int, default=20, help="passes over the training queries")
    parser.add_argument("--dim", type=int, default=512, help="complex numbers in an embedding")
    parser.add_argument("--batch-size", type=int, default=512, help="queries in a batch")
    parser.add_argument("--learning-rate", type=float, default=0.1, help="Adagrad's, which falls linearly to 0")
    parser.add_argument("--penalty", type=float, default=0.01, help="the weight of the N3 penalty")
    parser.add_argument("--dropout", type=float, default=0.2, help="on the product of the head and the relation")
    parser.add_argument("--seed", type=int, default=0, help="for the batches, the first weights and dropout")
    return parser


def main() -> None:
    parser = training_arguments(__doc__)
    parser.add_argument("data", nargs="?", help="a folder with train, valid and test; without one, a generated graph")
    parser.add_argument("--split", default="test", help="the split to evaluate on; choose settings on valid")
    parser.add_argument("--out", default="embeddings", help="the folder to save the embeddings in")
    args = parser.parse_args()
    torch.manual_seed(args.seed)

    graph = raykg.KGDataset.read(args.data) if args.data else raykg.generated_graph()
    evaluator = raykg.Evaluator(graph, args.split, inverse=True)
    model = ComplEx(graph, args.dim, args.dropout)
    train(model, raykg.QueryLoader(graph, batch_size=args.batch_size, inverse=True, seed=args.seed, num_actors=0), args)

    print(evaluator(model.score))
    if all(len(graph.false_triples.get(split, ())) for split in ("valid", args.split)):
        print(raykg.classify(model.score_triples, graph, args.split, thresholds="valid"))
    raykg.save_embeddings(args.out, graph, model.entities, model.relations)
    print(f"The embeddings are in {args.out}. The likeliest new tails for the first training triple are:")
    head, relation, _ = graph.triples["train"][0]
    if graph.entity_dict and graph.relation_dict:
        head, relation = graph.entity_dict[head], graph.relation_dict[relation]
    for fact in raykg.predict(model.score, graph, head=head, relation=relation, inverse=True).to_pylist():
        print("{rank:2}  {score:6.2f}  {head} | {relation} | {tail}".format(**fact))


if __name__ == "__main__":
    main()
