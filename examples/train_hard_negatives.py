"""Trains RotatE with hard negatives: after each epoch, half are drawn from the replaced entity's nearest neighbours."""

from __future__ import annotations

import torch
from torch import Tensor
from train_rotate import RotatE, parse_arguments, train_epoch

import raykg
from raykg.negatives import FromTable, Uniform

N_NEIGHBOR = 200


def nearest(rows: Tensor, k: int) -> Tensor:
    """The ids [entity, k] of each row's nearest others. For millions of entities, use an approximate index."""
    k = min(k + 1, len(rows))
    found = [torch.cdist(block, rows).topk(k, largest=False).indices for block in torch.split(rows, 1024)]
    return torch.cat(found)[:, 1:]  # the nearest of all is the row itself


def main() -> None:
    args = parse_arguments(__doc__)
    graph = raykg.KGDataset.read(args.data) if args.data else raykg.generated_graph()
    # Near neighbours are often true answers too, so the filter matters more than it does for uniform negatives.
    loader = raykg.TripleLoader(
        graph, batch_size=256, negatives=args.negatives, corrupt="bernoulli", filter="train", num_actors=0
    )

    torch.manual_seed(0)
    model = RotatE(graph, args.dim)
    optimizer = torch.optim.Adam(model.parameters(), args.learning_rate)
    for epoch in range(args.epochs):
        print(f"epoch {epoch + 1}  loss {train_epoch(model, optimizer, loader):.3f}", flush=True)
        half = max(args.negatives // 2, 1)
        loader.set_negatives([Uniform(half), FromTable(half, nearest(model.entities.detach(), N_NEIGHBOR))])
    print(raykg.evaluate(model.score, graph, args.split, batch_size=32, chunk_size=512))


if __name__ == "__main__":
    main()
