"""Trains a PyKEEN model on raykg's batches, and scores it with PyKEEN's evaluator."""

from __future__ import annotations

from typing import Any

import torch
from kge.inputs import argument_parser, read_graph
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import Model, model_resolver
from pykeen.triples import KGInfo

import raykg


def loss_of(model: Model, batch: raykg.SampleList) -> Any:
    """PyKEEN wants whole triples: positives [triple, 3], and negatives [triple, negative, 3]."""
    positives = torch.stack([batch.head, batch.relation, batch.tail], dim=-1)
    column = torch.where(batch.corrupt_head, 0, 2)
    is_replaced = torch.arange(3, device=column.device) == column[:, None, None]
    negatives = torch.where(is_replaced, batch.negative[..., None], positives[:, None])
    usable = batch.negative_mask
    loss = model.loss.process_slcwa_scores(
        positive_scores=model.score_hrt(positives),
        negative_scores=model.score_hrt(negatives[usable]).squeeze(1),
        batch_filter=usable,
        num_entities=model.num_entities,
    )
    return loss + model.collect_regularization_term()


def main() -> None:
    parser = argument_parser(__doc__, epochs=20, sharded=False)
    parser.add_argument("--model", default="RotatE", help="a PyKEEN model that takes embedding_dim")
    parser.add_argument("--learning-rate", type=float, default=0.02, help="Adam's")
    parser.set_defaults(dim=64)
    args = parser.parse_args()
    graph = read_graph(args)
    sizes = KGInfo(graph.n_entity, graph.n_relation_type, create_inverse_triples=False)
    model = model_resolver.make(args.model, triples_factory=sizes, embedding_dim=args.dim, random_seed=args.seed)
    optimizer = torch.optim.Adam(model.get_grad_params(), args.learning_rate)

    with raykg.joined_or_local_ray(), raykg.TripleLoader(
        graph, batch_size=args.batch_size, negatives=8, filter="train", seed=args.seed
    ) as loader:
        for epoch in range(args.epochs):
            losses = []
            for batch in loader:
                loss = loss_of(model, batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                model.post_parameter_update()
                losses.append(loss.detach())
            print(f"epoch {epoch + 1}  loss {torch.stack(losses).mean():.3f}", flush=True)

    splits = {name: torch.tensor(triples).long() for name, triples in graph.triples.items()}
    results = RankBasedEvaluator().evaluate(
        model, splits[args.split], batch_size=64, use_tqdm=False, additional_filter_triples=list(splits.values())
    )
    print(f"{args.split} both  MRR {results.get_metric('mrr'):.3f}  Hits@10 {results.get_metric('hits@10'):.3f}")


if __name__ == "__main__":
    main()
