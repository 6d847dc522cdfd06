"""Trains DistMult on a typed graph, measures it on held-out treatments, and proposes ten new ones."""

from __future__ import annotations

import argparse

import torch
from kge.generated import invented_medicine
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

import raykg


class DistMult(nn.Module):
    def __init__(self, graph: raykg.KGDataset, dim: int) -> None:
        super().__init__()
        self.entities = nn.Parameter(0.1 * torch.randn(graph.n_entity, dim))
        self.relations = nn.Parameter(torch.ones(graph.n_relation_type, dim))
        self.biases = nn.Parameter(torch.full((graph.n_relation_type, 1), -3.0))

    def forward(self, given: Tensor, relation: Tensor, candidates: Tensor) -> Tensor:
        """The scores [B, C] of `candidates`, [C] or [B, C], as the other end of each `given` entity [B]."""
        query = self.entities[given] * self.relations[relation]
        return (query[:, None] @ self.entities[candidates].mT)[:, 0] + self.biases[relation]

    def score(self, queries: raykg.SampleList, candidates: Tensor) -> Tensor:
        return self.forward(queries.entity, queries.relation, candidates)

    def loss(self, batch: raykg.SampleList) -> Tensor:
        """Each score is judged on its own, and not within its query, so those of different drugs can be compared."""
        given = torch.where(batch.corrupt_head, batch.tail, batch.head)
        answer = torch.where(batch.corrupt_head, batch.head, batch.tail)
        scores = self.forward(given, batch.relation, torch.column_stack([answer, batch.negative]))
        mask: Tensor = batch.negative_mask
        return -(logsigmoid(scores[:, 0]) + (mask * logsigmoid(-scores[:, 1:])).mean(1)).mean()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", nargs="?", help="a table of triples with types; without one, an invented graph")
    parser.add_argument(
        "--columns",
        nargs=5,
        metavar="NAME",
        help="head, relation, tail, and the two ends' types; by default the first five",
    )
    parser.add_argument("--relation", default="treats", help="the relation from a drug to a disease")
    parser.add_argument("--drug-type", default="drug", help="the type of the drugs")
    parser.add_argument("--disease-type", default="disease", help="the type of the diseases")
    parser.add_argument("--split-by", choices=["pair", "head", "tail"], default="pair", help="tail holds out diseases")
    parser.add_argument("--split", default="test", help="the split to evaluate on; choose settings on valid")
    parser.add_argument("--epochs", type=int, default=20, help="passes over the training triples")
    parser.add_argument("--dim", type=int, default=32, help="numbers in an embedding")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    columns = args.columns or [0, 1, 2, 3, 4]
    held_out = {"split": (0.8, 0.1, 0.1), "split_relations": [args.relation], "split_by": args.split_by}
    source = args.data or invented_medicine()
    graph = raykg.KGDataset.read(source, columns=columns[:3], type_columns=columns[3:], **held_out)
    negatives = raykg.negatives.SameType(32)
    loader = raykg.TripleLoader(graph, batch_size=256, negatives=negatives, filter="train", num_actors=0)

    torch.manual_seed(0)
    model = DistMult(graph, args.dim)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1)
    for _ in range(args.epochs):
        for batch in loader:
            optimizer.zero_grad()
            model.loss(batch).backward()  # type: ignore[no-untyped-call]
            optimizer.step()

    print(graph)
    print(raykg.evaluate(model.score, graph, args.split, relations=[args.relation], candidates="type", inverse=False))
    assert graph.entity_dict is not None
    drugs = graph.entity_dict[graph.entities_of(args.drug_type)]
    print("The likeliest treatments that the graph lacks are:")
    best = raykg.predict(
        model.score, graph, head=drugs, relation=args.relation, candidates=args.disease_type, overall=True
    )
    for fact in best.to_pylist():
        print("{rank:2}  {score:6.2f}  {head} | {relation} | {tail}".format(**fact))


if __name__ == "__main__":
    main()
