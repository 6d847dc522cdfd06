import numpy as np
import pytest

import raykg
from helpers import in_process, random_triples, rigid_sampler


def loader_with(times):
    dataset = raykg.KGDataset(200, 5, {"train": random_triples()}, extra={"train": {"time": times}})
    triples = raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", raykg.Sharding.create(200, 4, seed=5))
    return in_process(rigid_sampler(triples))


def test_a_state_knows_the_values_of_extra_columns():
    state = loader_with(np.arange(3000)).state_dict()
    loader_with(np.arange(3000)).load_state_dict(state)
    with pytest.raises(ValueError, match="column time was"):
        loader_with(np.arange(3000) + 1).load_state_dict(state)
