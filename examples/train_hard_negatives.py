"""Trains ComplEx on filtered negatives: uniform ones for groups of rows, and for each row, entities near its tail."""

from __future__ import annotations

import torch
from kge.inputs import argument_parser, read_graph
from kge.models import STD, Model, new_model
from torch import Tensor, nn

import raykg
from raykg.negatives import FromTable, Uniform

GROUP = 32  # rows that share their uniform negatives
N_NEIGHBOR = 200  # of each entity, from which its hard negatives are drawn


def nearest(rows: Tensor, k: int) -> Tensor:
    """The ids [entity, k] of each row's nearest others. For millions of entities, use an approximate index."""
    k = min(k + 1, len(rows))
    found = [torch.cdist(block, rows).topk(k, largest=False).indices for block in torch.split(rows, 1024)]
    return torch.cat(found)[:, 1:]  # the nearest of all is the row itself


def losses_of(batch: raykg.SampleList, entities: nn.Embedding, model: Model) -> Tensor:
    """The cross-entropy of each tail among its row's negatives, without those that make a known triple."""
    head, relation, tail = entities(batch.head), model.relations(batch.relation), entities(batch.tail)
    query = model.query(head, relation)

    def scores_of(ids: Tensor) -> Tensor:
        """`ids` has a row for each triple, or for each group of them."""
        return model.score(query.view(len(ids), -1, query.shape[1]), entities(ids)).flatten(0, 1)

    scores = [scores_of(batch.tail[:, None])]
    for name in ("group_negative", "negative"):
        if name in batch:
            scores.append(scores_of(batch[name]).masked_fill(~batch[f"{name}_mask"], -torch.inf))
    penalty = model.penalty(head) + model.penalty(relation) + model.penalty(tail)
    return penalty - torch.cat(scores, 1).log_softmax(1)[:, 0]


def main() -> None:
    parser = argument_parser(__doc__, epochs=10, sharded=False)
    parser.add_argument("--negatives", type=int, default=64, help=f"uniform ones, for each {GROUP} triples")
    parser.add_argument("--hard", type=int, default=8, help="for each triple, from the second epoch on; 0 to compare")
    parser.add_argument("--learning-rate", type=float, default=0.2, help="Adagrad's, which falls linearly to 0")
    args = parser.parse_args()
    graph = read_graph(args)
    model = new_model("complex", graph.n_relation_type, args.dim, args.seed)
    entities = nn.Embedding(graph.n_entity, args.dim)
    nn.init.normal_(entities.weight, std=STD)
    optimizer = torch.optim.Adagrad([entities.weight, model.relations.weight])

    uniform = Uniform(args.negatives, group=GROUP)
    loader = raykg.TripleLoader(
        graph,
        batch_size=args.batch_size,
        negatives=uniform,
        corrupt="tail",
        inverse=True,
        filter="train",  # near neighbours are often true answers too
        drop_last=True,  # so that every group is whole
        seed=args.seed,
        num_actors=0,
    )
    for epoch in range(args.epochs):
        if epoch and args.hard:
            loader.set_negatives([uniform, FromTable(args.hard, nearest(entities.weight.detach(), N_NEIGHBOR))])
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - epoch / args.epochs)
        means = []
        for batch in loader:
            losses = losses_of(batch, entities, model)
            optimizer.zero_grad()
            torch.autograd.backward(losses.sum())
            optimizer.step()
            means.append(losses.detach().mean())
        print(f"epoch {epoch + 1}  loss {torch.stack(means).mean():.3f}", flush=True)
    print(model.evaluate(entities.weight, graph, args.split))


if __name__ == "__main__":
    main()
