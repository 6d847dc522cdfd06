"""Options for each actor. on_separate_nodes.py checks where they put the actors."""

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import raykg
from cluster.streams import SAMPLER, TRIPLES, assert_undisturbed, take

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


@pytest.fixture
def group():
    """An ordinary group, which has every CPU and reserves no memory."""
    group = ray.util.placement_group([{"CPU": 1}, {"CPU": 1}])
    ray.get(group.ready())
    yield group
    ray.util.remove_placement_group(group)


def group_of(actor):
    return ray.get(actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_placement_group_id()))


@pytest.mark.filterwarnings("ignore:.*placement_group")
def test_actors_go_into_an_ordinary_placement_group_by_either_option(group):
    def options(shards):
        strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=1)
        return {"scheduling_strategy": strategy, "num_cpus": 1} if 0 in shards else {"placement_group": group}

    with raykg.Loader(SAMPLER, num_actors=2, actor_options=options, timeout=100) as loader:
        assert_undisturbed(take(loader, 3))
        assert list(map(group_of, loader.pool.actors)) == [group.id.hex()] * 2


@pytest.mark.slow
def test_a_trial_whose_group_captures_its_actors_can_make_loaders(group):
    @ray.remote(scheduling_strategy=PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=True))
    def trial():
        for options in ({}, {"scheduling_strategy": "DEFAULT"}):
            with raykg.Loader(SAMPLER, num_actors=1, actor_options=options, timeout=100) as loader:
                assert_undisturbed(take(loader, 3))
        with raykg.PartitionPool(raykg.KGDataset(2, 1, {"train": [[0, 0, 1]]}), 1) as pool:
            return group_of(pool.actors[0])

    assert ray.get(trial.remote(), timeout=250) is None
