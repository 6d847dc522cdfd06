"""A negative sampler of your own: a tail is replaced by another entity that has been a tail of the same relation.

Such negatives are hard to tell from true tails, and some are true, so the exact filter masks those.
Run it with `python examples/custom_negative_sampler.py`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

import raykg


class SameRelationNegativeSampler(raykg.ShardedNegativeSampler):
    corruption_scheme = "t"

    def __init__(
        self, dataset: raykg.KGDataset, triples: raykg.PartitionedTripleSet, n_negative: int, seed: int
    ) -> None:
        self.n_negative, self.seed = n_negative, seed
        self.relations = triples.triples[:, 1]
        sharding = triples.sharding
        _, relation, tail = dataset.triples["train"].T
        is_tail = np.zeros((sharding.n_shard, dataset.n_relation_type, sharding.max_entity_per_shard), bool)
        is_tail[sharding.entity_to_shard[tail], relation, sharding.entity_to_idx[tail]] = True
        self.counts = is_tail.sum(axis=-1)  # [shard, relation]
        self.choices = np.argsort(~is_tail, kind="stable")  # local ids, with the relation's tails first

    def __call__(self, sample_idx: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
        n_batch, n_shard = sample_idx.shape[:2]
        # These broadcast to [batch, source shard, scoring shard, triple, negative].
        source = np.arange(n_shard).reshape(n_shard, 1, 1, 1)
        relation = self.relations[sample_idx].reshape(n_batch, 1, n_shard, -1, 1)
        counts = self.counts[source, relation].repeat(self.n_negative, axis=-1)
        return {
            "negative_entities": self.choices[source, relation, self.rng.integers(counts.clip(min=1))],
            # A shard may have no tail of a relation. The mask has the source shard next to last.
            "negative_mask": np.moveaxis(counts > 0, 1, 3),
        }


def make_sampler(dataset: raykg.KGDataset) -> raykg.ShardedBatchSampler:
    sharding = raykg.Sharding.create(dataset.n_entity, n_shard=2, seed=0)
    triples = raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding)
    negatives = raykg.FilteredNegativeSampler(SameRelationNegativeSampler(dataset, triples, n_negative=2, seed=0))
    return raykg.RigidShardedBatchSampler(triples, negatives, shard_bs=256, batches_per_step=4, seed=0)


def main() -> None:
    dataset = raykg.generated_graph()
    with raykg.Loader(make_sampler(dataset), layout="global") as loader:
        batch = next(iter(loader))

    entities, relations = dataset.entity_dict, dataset.relation_dict
    assert entities is not None
    assert relations is not None
    fields = batch.head, batch.relation, batch.tail, batch.negative, batch.negative_mask
    for head, relation, tail, negatives, usable in zip(*(field[0, 0, :5].tolist() for field in fields)):
        print(f"{entities[head]} {relations[relation]} {entities[tail]}")
        for negative, is_usable in zip(negatives, usable):
            print(f"    {'not' if is_usable else 'masked:'} {entities[negative]}")


if __name__ == "__main__":
    main()
