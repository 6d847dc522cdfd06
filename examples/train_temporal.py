"""Trains TNTComplEx (Lacroix et al., 2020) on dated triples, and ranks with a filter that knows the dates."""

from __future__ import annotations

import torch
from kge.models import STD, multiply
from torch import Tensor, nn
from train_complex import ComplEx, train, training_arguments

import raykg


class TNTComplEx(ComplEx):
    """A relation is the sum of a lasting part and a part that the date multiplies."""

    def __init__(self, graph: raykg.KGDataset, dim: int, dropout: float) -> None:
        super().__init__(graph, dim, dropout)
        self.changes = nn.Parameter(STD * torch.randn_like(self.relations))
        self.dates = nn.Parameter(STD * torch.randn(len(graph.extra_dict["time"]), 2 * dim))

    def relation(self, queries: raykg.SampleList) -> Tensor:
        return super().relation(queries) + multiply(self.changes[queries.relation], self.dates[queries.time])


def main() -> None:
    parser = training_arguments(__doc__)
    parser.add_argument("train", help="a file of head, relation, tail and date, such as 2014-03-06")
    parser.add_argument("test", help="another, to evaluate on")
    parser.set_defaults(epochs=5, dim=64, batch_size=256)
    args = parser.parse_args()
    torch.manual_seed(args.seed)

    graph = raykg.KGDataset.read({"train": args.train, "test": args.test}, extra={"time": 3})
    if "time" not in graph.extra_dict:
        parser.error("the fourth column holds numbers; write it as dates, such as 2014-03-06")
    loader = raykg.QueryLoader(
        graph, batch_size=args.batch_size, match=["time"], inverse=True, seed=args.seed, num_actors=0
    )
    model = TNTComplEx(graph, args.dim, args.dropout)
    train(model, loader, args)
    # Without match, an answer that was true on any other day would be no rival, which flatters the model.
    print(raykg.evaluate(model.score, graph, match=["time"], inverse=True))


if __name__ == "__main__":
    main()
