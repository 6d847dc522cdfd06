"""Trains an R-GCN encoder and a ComplEx decoder on sampled neighbourhoods. Needs `pip install torch-geometric`."""

from __future__ import annotations

import argparse

import torch
from kge.models import STD, Model, new_model
from torch import Tensor, nn
from torch_geometric.nn import FastRGCNConv

import raykg
from raykg.negatives import Uniform

N_NEGATIVE = 512  # shared by a batch, since each negative brings a neighbourhood of its own


class Encoder(nn.Module):
    """An entity's embedding is its row in a table, plus what each layer gathers from its neighbours."""

    def __init__(self, n_entity: int, n_relation: int, dim: int, n_layer: int) -> None:
        super().__init__()
        self.entities = nn.Embedding(n_entity, dim)
        nn.init.normal_(self.entities.weight, std=STD)
        self.layers = nn.ModuleList(
            FastRGCNConv(dim, dim, 2 * n_relation, num_blocks=dim, root_weight=False, bias=False)
            for _ in range(n_layer)
        )

    def forward(self, n_id: Tensor, edge_index: Tensor | None, edge_type: Tensor | None) -> Tensor:
        """[node, dim], in the order of `n_id`. With no layers, no edges are needed."""
        rows: Tensor = self.entities(n_id)
        for layer in self.layers:
            rows = rows + nn.functional.dropout(layer(rows, edge_index, edge_type).tanh(), 0.2, self.training)
        return rows


def losses_of(batch: raykg.SampleList, encoder: Encoder, decoder: Model) -> Tensor:
    if encoder.layers:
        rows = encoder(batch.n_id, batch.edge_index, batch.edge_type)
        places = batch.head_index, batch.tail_index, batch.shared_negative_index
    else:
        rows, places = encoder.entities.weight, (batch.head, batch.tail, batch.shared_negative)
    head, tail, negatives = (nn.functional.embedding(each, rows) for each in places)
    losses: Tensor = decoder(head, batch.relation, tail, negatives)
    return losses


@torch.no_grad()
def encode_all(encoder: Encoder, graph: raykg.KGDataset) -> Tensor:
    """[entity, dim], from all the training triples' edges, with the directions and types that the batches have."""
    head, relation, tail = torch.tensor(graph.triples["train"], dtype=torch.int64).T
    edge_index = torch.stack([torch.cat([head, tail]), torch.cat([tail, head])])
    edge_type = torch.cat([relation, relation + graph.n_relation_type])
    table: Tensor = encoder(torch.arange(graph.n_entity), edge_index, edge_type)
    return table


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", nargs="?", help="a folder of splits; without one, a generated graph")
    parser.add_argument("--split", choices=["valid", "test"], default="valid", help="the split to evaluate on")
    parser.add_argument("--neighbors", type=int, nargs="+", default=[15, 10], help="a node's edges, for each layer")
    parser.add_argument("--no-encoder", action="store_true", help="train the decoder on the table alone, to compare")
    parser.add_argument("--epochs", type=int, default=10, help="passes over the training triples and their inverses")
    parser.add_argument("--dim", type=int, default=128, help="real numbers in an embedding")
    parser.add_argument("--batch-size", type=int, default=2048, help="triples in a batch")
    parser.add_argument("--learning-rate", type=float, default=0.2, help="Adagrad's, which falls linearly to 0")
    parser.add_argument("--seed", type=int, default=0, help="for the batches, the first weights and dropout")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    graph = raykg.generated_graph() if args.data is None else raykg.KGDataset.read(args.data)
    evaluator = raykg.Evaluator(graph, args.split, inverse=True)
    neighbors = None if args.no_encoder else args.neighbors
    decoder = new_model("complex", graph.n_relation_type, args.dim, args.seed)
    encoder = Encoder(graph.n_entity, graph.n_relation_type, args.dim, len(neighbors or ()))
    model = nn.ModuleList([encoder, decoder])
    optimizer = torch.optim.Adagrad(model.parameters())

    with raykg.TripleLoader(
        graph,
        batch_size=args.batch_size,
        negatives=Uniform(N_NEGATIVE, shared=True),
        corrupt="tail",
        inverse=True,
        neighbors=neighbors,
        seed=args.seed,
        num_actors=0,  # on a CPU, the layers take far longer than the sampling; leave this out to sample on Ray
    ) as loader:
        for epoch in range(args.epochs):
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - epoch / args.epochs)
            means = []
            for batch in loader:
                losses = losses_of(batch, encoder, decoder)
                optimizer.zero_grad()
                torch.autograd.backward(losses.sum())
                optimizer.step()
                means.append(losses.detach().mean())
            print(f"epoch {epoch + 1}  loss {torch.stack(means).mean():.3f}", flush=True)

    model.eval()
    table = encode_all(encoder, graph)

    def score(queries: raykg.SampleList, candidates: Tensor) -> Tensor:
        query = decoder.query(table[queries.entity], decoder.relations(queries.relation))
        return decoder.score(query, table[candidates])

    print(evaluator(score))


if __name__ == "__main__":
    main()
