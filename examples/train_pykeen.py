"""Trains a PyKEEN model on raykg's batches, and scores it with PyKEEN's evaluator."""

from __future__ import annotations

import argparse
from typing import Any

import torch
from kge.inputs import argument_parser, read_and_shard
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import Model, model_resolver
from pykeen.triples import KGInfo

import raykg


def filtered_sampler(
    graph: raykg.KGDataset, sharding: raykg.Sharding, args: argparse.Namespace
) -> raykg.RigidShardedBatchSampler:
    """Half of the triples get other heads and half other tails. Negatives that are training triples are masked."""
    triples = raykg.PartitionedTripleSet.create_from_dataset(graph, "train", sharding)
    negatives = raykg.RandomShardedNegativeSampler(2, sharding, args.seed, corruption_scheme="ht", local_sampling=False)
    filtered = raykg.FilteredNegativeSampler(negatives)
    return raykg.RigidShardedBatchSampler(triples, filtered, args.shard_bs, batches_per_step=1, seed=args.seed)


def loss_of(model: Model, batch: raykg.SampleList) -> Any:
    """PyKEEN wants whole triples: positives [triple, 3], and negatives [triple, negative, 3]."""
    real = batch.triple_mask
    positives = torch.stack([batch.head, batch.relation, batch.tail], dim=-1)[real].long()
    column = torch.where(batch.corrupt_head[real], 0, 2)
    is_replaced = torch.arange(3, device=column.device) == column[:, None, None]
    negatives = torch.where(is_replaced, batch.negative[real][..., None], positives[:, None])
    usable = batch.negative_mask[real]
    loss = model.loss.process_slcwa_scores(
        positive_scores=model.score_hrt(positives),
        negative_scores=model.score_hrt(negatives[usable]).squeeze(1),
        batch_filter=usable,
        num_entities=model.num_entities,
    )
    return loss + model.collect_regularization_term()


def main() -> None:
    parser = argument_parser(__doc__, epochs=20)
    parser.add_argument("--model", default="RotatE", help="a PyKEEN model that takes embedding_dim")
    parser.add_argument("--learning-rate", type=float, default=0.02, help="Adam's")
    parser.set_defaults(dim=64)
    args = parser.parse_args()
    graph, sharding = read_and_shard(args)
    sizes = KGInfo(graph.n_entity, graph.n_relation_type, create_inverse_triples=False)
    model = model_resolver.make(args.model, triples_factory=sizes, embedding_dim=args.dim, random_seed=args.seed)
    optimizer = torch.optim.Adam(model.get_grad_params(), args.learning_rate)

    with raykg.joined_or_local_ray(), raykg.Loader(filtered_sampler(graph, sharding, args), layout="global") as loader:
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
