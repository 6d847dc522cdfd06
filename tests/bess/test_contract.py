"""Every sampler gives the oracle's batches, in every actor mode, layout and rank split.

To stay quick, the pairs of layout and world size are dealt among the cases, and actors serve some of the graphs.
With RAYKG_TEST_EXHAUSTIVE=1, every case runs in every way.
"""

import os
from functools import lru_cache
from itertools import product

import pytest

import raykg
from bess.cases import CASES, build, data

EXHAUSTIVE = os.environ.get("RAYKG_TEST_EXHAUSTIVE") == "1"
IN_PROCESS, SHARED_MEMORY, OBJECT_STORE = "in process", "shared memory", "object store"
ACTOR_OPTIONS = {OBJECT_STORE: {"runtime_env": {"env_vars": {"RAYKG_SHARED_MEMORY": "0"}}}}
EPOCH = 3

# In this order, any three in a row that start at a multiple of three have each layout and each world size.
WAYS = [(("bess", "global", "ipu")[i % 3], (1, 2, 4)[(i + i // 3) % 3]) for i in range(9)]
# Each transport gets blocks and a mode without them. Queries with answers are the same triples, so share the pool.
ON_ACTORS = [
    (SHARED_MEMORY, 2, ["pairs"]),
    (SHARED_MEMORY, 1, ["tails", "rt with answers"]),
    (OBJECT_STORE, 2, ["gaps"]),
    (OBJECT_STORE, 1, ["heads", "hr with answers"]),
]
if EXHAUSTIVE:
    ON_ACTORS = [(mode, 2, [name]) for name, mode in product(CASES, [SHARED_MEMORY, OBJECT_STORE])]


@lru_cache(maxsize=None)
def prepared(name, label):
    sampler, oracle = build(name, **CASES[name][label])
    return sampler, oracle, [oracle.step(EPOCH, step) for step in range(oracle.n_steps)]


def check(name, label, layout, world_size, mode=IN_PROCESS, fields=None, **where):
    sampler, oracle, steps = prepared(name, label)
    options = {"layout": layout, "shuffle": oracle.settings.shuffle, "fields": fields, "buffer_size": 2}
    with raykg.Loader(sampler, **options, **(where or {"num_actors": 0})) as loader:
        loader.set_epoch(EPOCH)
        for rank in range(world_size):
            with loader.for_rank(rank, world_size) as view:
                assert len(view) == len(steps)
                for number, batch in enumerate(view):
                    assert batch.position == (EPOCH, number)
                    oracle.assert_matches(batch, steps[number], layout, rank, world_size, fields)
                stats = view.stats()
            assert stats["steps"] == len(steps)
            assert set(stats["transports"].values()) == {mode} - {IN_PROCESS}


def runs():
    for name in CASES:
        for number, label in enumerate(CASES[name]):
            yield (IN_PROCESS, 0, None), name, label, WAYS[3 * (number % 3) :][:3]
    for mode, num_actors, names in ON_ACTORS:
        for number in range(len(CASES[names[0]])):
            name = names[number // 2 % len(names)]
            yield (mode, num_actors, names[0]), name, list(CASES[name])[number], [WAYS[4 * number % 9]]


@pytest.fixture(scope="module")
def pool_of(request):
    """Keeps one pool at a time, since the cases that share one come in a row."""
    pools = {}

    def close():
        while pools:
            pools.popitem()[1].close()

    def get(mode, num_actors, name):
        if (mode, name) not in pools:
            close()
            request.getfixturevalue("cluster")
            pools[mode, name] = raykg.PartitionPool(data(name).triples, num_actors, ACTOR_OPTIONS.get(mode))
        return pools[mode, name]

    yield get
    close()


@pytest.mark.parametrize(
    ("actors", "name", "label", "ways"),
    [
        pytest.param(*run, id=f"{run[0][0]}: {run[1]}: {run[2]}", marks=[pytest.mark.ray] * (run[0][0] != IN_PROCESS))
        for run in runs()
    ],
)
def test_batches_are_the_oracles(pool_of, actors, name, label, ways):
    mode = actors[0]
    where = {} if mode == IN_PROCESS else {"pool": pool_of(*actors)}
    for layout, world_size in WAYS if EXHAUSTIVE else ways:
        check(name, label, layout, world_size, mode, **where)


@pytest.mark.parametrize("layout", ["bess", "global"])
@pytest.mark.parametrize("name", ["pairs", "heads"])
@pytest.mark.parametrize("kind", ["typed", "candidates each"])
def test_a_field_is_the_same_when_it_is_asked_for_alone(kind, name, layout):
    label = next(label for label in CASES[name] if label.startswith(f"{kind},") and "known" in label)
    for field in prepared(name, label)[2][0][layout]:
        check(name, label, layout, 2, fields=[field])
