"""A batch sampler of your own: within each block, every relation is drawn equally often, however rare it is.

Run it with `python examples/custom_batch_sampler.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import raykg


class RelationBalancedSampler(raykg.ShardedBatchSampler):
    def __init__(
        self,
        triples: raykg.PartitionedTripleSet,
        negatives: raykg.ShardedNegativeSampler,
        shard_bs: int,
        batches_per_step: int,
        seed: int,
    ) -> None:
        super().__init__(triples, negatives, shard_bs, batches_per_step, seed)
        # sample_triples may run where the triples are not, so work out here all that it needs from them.
        self.chances = []
        for relations in np.split(triples.triples[:, 1], self.triple_offsets.ravel()[1:]):
            weights = 1 / np.bincount(relations)[relations]
            self.chances.append(weights / weights.sum())

    def sample_triples(self, idx: Sequence[int]) -> dict[str, NDArray[Any]]:
        size = self.batches_per_step, self.positive_per_partition
        places = np.stack([self.rng.choice(len(chances), size, p=chances) for chances in self.chances], axis=1)
        places = places.reshape(self.batches_per_step, *self.triple_counts.shape, -1)
        return {"sample_idx": self.triple_offsets[..., None] + places}


def make_sampler(dataset: raykg.KGDataset) -> raykg.ShardedBatchSampler:
    sharding = raykg.Sharding.create(dataset.n_entity, n_shard=2, seed=0)
    triples = raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding)
    negatives = raykg.RandomShardedNegativeSampler(8, sharding, seed=0, corruption_scheme="t", local_sampling=False)
    return RelationBalancedSampler(triples, negatives, shard_bs=256, batches_per_step=4, seed=0)


def main() -> None:
    dataset = raykg.generated_graph()
    with raykg.Loader(make_sampler(dataset)) as loader:
        drawn = np.concatenate([batch.relation.numpy().ravel() for batch in loader])

    print(f"{'relation':24}{'in the graph':>14}{'in an epoch':>14}")
    for relation, label in enumerate(dataset.relation_dict or ()):
        in_graph = np.mean(dataset.triples["train"][:, 1] == relation)
        print(f"{label:24}{in_graph:14.1%}{np.mean(drawn == relation):14.1%}")


if __name__ == "__main__":
    main()
