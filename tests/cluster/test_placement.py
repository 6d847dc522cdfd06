"""Options for each actor. on_separate_nodes.py checks where they put the actors."""

import pytest

import raykg
from cluster.streams import SAMPLER, TRIPLES

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_function_gives_each_actor_its_own_options():
    def options(shards):
        return {"resources": {f"home of {shards}": 1}}

    with raykg.Loader(SAMPLER, num_actors=2, actor_options=options, timeout=0.1) as loader:
        for rank, missing in enumerate([r"shards 0, 1.*home of \(0, 1\)", r"shards 2, 3.*home of \(2, 3\)"]):
            with pytest.raises(TimeoutError, match=missing):
                next(iter(loader.for_rank(rank, 2)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ("loader", TypeError, "must be a dict .* or a function"),
        (lambda shards: None, TypeError, r"for shards \(0, 1\) it returned None"),
        (lambda shards: {"name": "last"} if 3 in shards else {}, ValueError, "cannot set 'name'"),
        (lambda shards: {"num_cpu": 1}, ValueError, "num_cpu"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        raykg.PartitionPool(TRIPLES, 2, options)
