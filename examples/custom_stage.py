"""A field of your own: each triple's `head_degree`, which the actors add to every batch.

This is for sharded batches. For plain ones, `raykg.Lookup("head_degree", degrees, by="head")` is enough.

Run it with `python examples/custom_stage.py`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

import raykg


@dataclass(frozen=True, eq=False)
class HeadDegree(raykg.Stage):
    degrees: NDArray[Any]  # [entity], by global id
    entities: NDArray[Any]  # the sharding's table from (shard, local id) to global id

    def fields(self, layout: Any) -> dict[str, raykg.Field]:
        return {"head_degree": layout.per_triple("int32")}  # shaped like `relation`, in either layout

    def fill(self, work: Any) -> None:
        heads = work.global_triples(self.entities)[..., 0]  # [batch, triple], for one shard and a run of steps
        work.put("head_degree", self.degrees[heads])


class SamplerWithDegrees(raykg.RigidShardedBatchSampler):
    def batch_stages(self, layout: Any) -> list[raykg.Stage]:
        triples = self.partitioned_triple_set
        degrees = raykg.degree_weights(triples, power=1).astype("int32")
        return [*super().batch_stages(layout), HeadDegree(degrees, triples.sharding.shard_and_idx_to_entity)]


def main() -> None:
    dataset = raykg.generated_graph()
    sharding = raykg.Sharding.create(dataset.n_entity, n_shard=2, seed=0)
    triples = raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding)
    sampler = SamplerWithDegrees(triples, raykg.PlaceholderNegativeSampler("t"), 256, 4, seed=0)
    with raykg.Loader(sampler, layout="global") as loader:
        batch = next(iter(loader))
    for head, degree in zip(batch.head[0, 0, :5].tolist(), batch.head_degree[0, 0, :5].tolist()):
        print(f"entity {head} has degree {degree}")


if __name__ == "__main__":
    main()
