"""An alias table gives each entity its share of the weight, which is worked out here without drawing."""

import numpy as np
import pytest

import raykg
from plain_streams import COIN_SIDES

N_ENTITY = 1001
rng = np.random.default_rng(0)
WEIGHTS = {
    "equal": np.ones(N_ENTITY),
    "equal but inexact": np.full(N_ENTITY, 0.1),
    "random": rng.random(N_ENTITY),
    "small integers": rng.integers(4, size=N_ENTITY).astype(float),
    "mostly zero": rng.random(N_ENTITY) * (rng.random(N_ENTITY) < 0.02),
    "zero or a third": (rng.random(N_ENTITY) < 0.5) / 3,
    "power law": rng.permutation(1 / np.arange(1, N_ENTITY + 1) ** 2),
    "overflowing sum": rng.random(N_ENTITY) * 1e308,
    "subnormal": rng.integers(3, size=N_ENTITY) * 5e-324,
    "six hundred decades": 10 ** rng.uniform(-300, 300, N_ENTITY),
}


@pytest.mark.filterwarnings("ignore:.*total weight")
@pytest.mark.parametrize("n_shard", [1, 3])
@pytest.mark.parametrize("name", WEIGHTS)
def test_chances_are_in_proportion_to_the_weights_within_a_shard(name, n_shard):
    sharding = raykg.Sharding.create(N_ENTITY, n_shard, seed=0)
    tables = raykg.WeightedShardedNegativeSampler(WEIGHTS[name], 1, sharding, 0, "t", False).draw_rule.draws.aliases
    for table, entities, count in zip(tables, sharding.shard_and_idx_to_entity, sharding.shard_counts):
        weights = WEIGHTS[name][entities[:count]]
        weights = weights / weights.max()
        kept, aliases = table[:count, 0] / COIN_SIDES, table[:count, 1]
        chances = (kept + np.bincount(aliases, 1 - kept, count)) / count
        np.testing.assert_allclose(chances, weights / weights.sum(), rtol=0, atol=1 / COIN_SIDES)
        assert not chances[weights == 0].any()
