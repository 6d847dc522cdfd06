"""Trains ComplEx on IPUs, with one shard of the entity table on each.

It needs the Poplar SDK, and poptorch-experimental-addons for the all-to-all. It has never been run with either: only
`Replica` is tested, on the CPU. See docs/platforms.md.
"""

from __future__ import annotations

import poptorch  # type: ignore[import-not-found]
import torch
from kge.inputs import argument_parser, read_and_shard, tail_prediction_sampler
from kge.models import STD, Model, new_model
from poptorch_experimental_addons import collectives  # type: ignore[import-not-found]
from torch import Tensor, nn

import raykg


class Replica(nn.Module):
    """What one IPU computes."""

    def __init__(self, shards: Tensor, model: Model) -> None:
        super().__init__()
        self.entities = nn.Parameter(shards)  # [shard, row, dim] on the host; `forward` sees one shard's [row, dim]
        self.model = model

    def forward(self, head: Tensor, relation: Tensor, tail: Tensor, triple_mask: Tensor, negative: Tensor) -> Tensor:
        """The loss of one batch. PopTorch deals out the first axis, so each field is [1, other shard, ...]."""
        sent = torch.cat([tail[0], negative[0, :, 0]], dim=1)
        received = collectives.all_to_all_single_cross_replica(nn.functional.embedding(sent, self.entities), len(sent))
        tails, negatives = (rows.flatten(0, 1) for rows in received.split([tail.shape[-1], negative.shape[-1]], dim=1))
        heads = nn.functional.embedding(head.flatten(), self.entities)
        # The mask multiplies, since a compiled graph's shapes cannot depend on the data.
        losses = self.model(heads, relation.flatten(), tails, negatives) * triple_mask.flatten().float()
        loss: Tensor = poptorch.identity_loss(losses, reduction="mean")
        return loss


def main() -> None:
    args = argument_parser(__doc__, epochs=40).parse_args()
    graph, sharding = read_and_shard(args)
    sampler = tail_prediction_sampler(graph, sharding, args, batches_per_step=8)
    model = new_model("complex", graph.n_relation_type, args.dim, args.seed)
    replica = Replica(sharding.shard_table(STD * torch.randn(graph.n_entity, args.dim)), model)

    options = poptorch.Options()
    options.replicationFactor(sharding.n_shard)
    options.deviceIterations(sampler.batches_per_step)
    options.outputMode(poptorch.OutputMode.All)
    on_ipus = poptorch.trainingModel(replica, options, poptorch.optim.Adam(replica.parameters(), lr=0.01))
    # Each IPU keeps its own shard. Without this, PopTorch would replicate the parameter and average its gradients.
    on_ipus.entities.replicaGrouping(poptorch.CommGroupType.NoGrouping, 0, poptorch.VariableRetrievalMode.OnePerGroup)

    with raykg.joined_or_local_ray(), raykg.Loader(sampler, layout="ipu") as loader:
        for epoch in range(args.epochs):
            losses = [on_ipus(**batch).mean() for batch in loader]
            print(f"epoch {epoch + 1}  loss {torch.stack(losses).mean():.3f}", flush=True)
    on_ipus.copyWeightsToHost()
    on_ipus.detachFromDevice()
    print(model.evaluate(sharding.unshard_table(replica.entities.detach()), graph, args.split))


if __name__ == "__main__":
    main()
