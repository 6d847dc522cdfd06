"""The guide's example of a stage adds its field in both layouts, wherever it runs."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import raykg
from helpers import (
    assert_same_steps,
    in_process,
    one_epoch,
    partitioned,
    random_triples,
    rank_slices,
    uniform_negatives,
)

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "custom_stage.py"
SamplerWithDegrees = runpy.run_path(str(EXAMPLE))["SamplerWithDegrees"]
DEGREES = np.bincount(random_triples()[:, ::2].ravel()).astype(np.int32)


def check(triples, layout, options):
    settings = triples, uniform_negatives(triples), 32, 2, 0
    expected = one_epoch(in_process(raykg.RigidShardedBatchSampler(*settings), layout=layout))
    in_global_ids = one_epoch(in_process(raykg.RigidShardedBatchSampler(*settings), layout="global"))
    for step, same_step in zip(expected, in_global_ids):
        step["head_degree"] = DEGREES[same_step["head"]].reshape(step["relation"].shape)
    with raykg.Loader(SamplerWithDegrees(*settings), layout=layout, **options) as loader:
        with loader.for_rank(1, 2) as view:
            assert_same_steps(one_epoch(view), rank_slices(expected, 1, 2))
        assert_same_steps(one_epoch(loader), expected)
    with raykg.Loader(SamplerWithDegrees(*settings), layout=layout, fields=["head_degree"], **options) as loader:
        assert_same_steps(one_epoch(loader), [{"head_degree": step["head_degree"]} for step in expected])


@pytest.mark.parametrize("layout", ["bess", "global"])
def test_the_field_is_added_and_the_others_stay_as_they_were(either_way, layout):
    check(partitioned(), layout, either_way)


@pytest.mark.parametrize("mode", ["h_shard", "t_shard"])
def test_it_works_in_every_partition_mode(mode):
    check(partitioned(mode=mode), "bess", {"num_actors": 0})


def test_the_script_prints_true_degrees(cluster, capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    found = np.array(re.findall(r"entity (\d+) has degree (\d+)", capsys.readouterr().out), int)
    degrees = np.bincount(raykg.generated_graph().triples["train"][:, ::2].ravel())
    assert len(found) == 5
    assert found[:, 1].tolist() == degrees[found[:, 0]].tolist()


def test_it_is_short_and_the_guide_quotes_it():
    (quoted,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / "stages.md").read_text(), re.M | re.S)
    assert quoted in EXAMPLE.read_text()
    assert len(EXAMPLE.read_text().splitlines()) < 60


def test_the_guides_random_stage_is_the_same_in_runs_of_any_length(either_way):
    *_, block = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / "stages.md").read_text(), re.M | re.S)
    names = {"__name__": "__main__"}
    exec(block, names)

    def sampler(rate):
        class WithDropout(raykg.RigidShardedBatchSampler):
            def batch_stages(self, layout):
                return [*super().batch_stages(layout), names["Dropout"](rate, seed=0)]

        triples = partitioned()
        return WithDropout(triples, uniform_negatives(triples), 32, 2, 0)

    expected = []
    for step in range(len(in_process(sampler(0.25)))):  # A run that starts after a seek has one step.
        loader = in_process(sampler(0.25))
        loader.load_state_dict({**loader.state_dict(), "step": step})
        expected.append(next(iter(loader)).keep.numpy())
    with raykg.Loader(sampler(0.25), **either_way) as loader:
        assert np.array_equal([batch.keep.numpy() for batch in loader], expected)
        with pytest.raises(ValueError, match=r"keep rate was 0\.25 and is 0\.5"):
            in_process(sampler(0.5)).load_state_dict(loader.state_dict())
    assert len(expected) > 3
    assert np.mean(expected) == pytest.approx(0.75, abs=0.05)


def test_a_stage_cannot_replace_a_key_of_the_samplers_fingerprint():
    class Reseeded(raykg.Stage):
        def fields(self, layout):
            return {}

        def fill(self, work):
            pass

        def fingerprint(self, source):
            return {"seed": "another"}

    class WithReseeded(raykg.RigidShardedBatchSampler):
        def batch_stages(self, layout):
            return [*super().batch_stages(layout), Reseeded()]

    triples = partitioned()
    with pytest.raises(ValueError, match="already has the key 'seed'"):
        in_process(WithReseeded(triples, uniform_negatives(triples), 32, 2, 0)).state_dict()


def test_a_saved_position_knows_a_stage_by_its_arrays():
    class Doubled(SamplerWithDegrees):
        def batch_stages(self, layout):
            *others, last = super().batch_stages(layout)
            return [*others, type(last)(2 * last.degrees, last.entities)]

    triples = partitioned()
    settings = triples, uniform_negatives(triples), 32, 2, 0
    state = in_process(SamplerWithDegrees(*settings)).state_dict()
    with pytest.raises(ValueError, match="your stages' attributes was"):
        in_process(Doubled(*settings)).load_state_dict(state)
    del state["fingerprint"]["your stages' attributes"]  # as release 0.2 saved it
    in_process(SamplerWithDegrees(*settings)).load_state_dict(state)


def test_what_a_stage_caches_does_not_stop_a_run_from_resuming():
    class Caching(raykg.Stage):
        def fields(self, layout):
            return {"zero": layout.per_triple("int32")}

        def fill(self, work):
            self.zeros = np.zeros_like(work.rows)
            work.put("zero", self.zeros)

    class WithCaching(raykg.RigidShardedBatchSampler):
        def batch_stages(self, layout):
            return [*super().batch_stages(layout), Caching()]

    triples = partitioned()
    first, second = (in_process(WithCaching(triples, uniform_negatives(triples), 32, 2, 0)) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert next(iter(second)).position == (0, 1)
