"""What a user's own samplers may return, and how they are told when it is wrong."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ray import cloudpickle

import raykg
from helpers import (
    assert_same_steps,
    in_process,
    one_epoch,
    partitioned,
    random_triples,
    rank_slices,
    rigid_sampler,
    uniform_negatives,
)

TRIPLES = partitioned(random_triples(300, 198), n_entity=198)
PICKS, NEGATIVES, MASK = (2, 4, 4, 4), (2, 4, 4, 16, 3), (2, 4, 16, 4, 3)
FIRST_ROWS = np.broadcast_to(TRIPLES.triple_offsets[..., None], PICKS)
SMALLEST = TRIPLES.sharding.shard_counts.min()


class Picks(raykg.ShardedBatchSampler):
    def __init__(self, code):
        super().__init__(TRIPLES, raykg.PlaceholderNegativeSampler("t"), 16, 2, 0, return_triple_idx=True)
        self.code = code

    def sample_triples(self, idx):
        return self.code(self, idx)


class Negatives(raykg.ShardedNegativeSampler):
    corruption_scheme = "t"

    def __init__(self, code):
        self.code = code

    def __call__(self, sample_idx):
        return self.code(self)


def picks_of(result):
    return Picks(lambda *_: result)


def negatives_of(ids=0, **others):
    result = {"negative_entities": np.full(NEGATIVES, ids) if np.isscalar(ids) else ids, **others}
    return rigid_sampler(TRIPLES, Negatives(lambda _: result))


@pytest.mark.parametrize("source", ["a counter", "a generator"])
def test_impure_code_is_refused_when_the_loader_is_made(source):
    counter, rng = itertools.count(), np.random.default_rng(0)
    noise = {"a counter": lambda shape: np.full(shape, next(counter)), "a generator": lambda s: rng.integers(3, size=s)}
    with pytest.raises(ValueError, match=r"sample_triples gave two different results.*self\.rng"):
        in_process(Picks(lambda *_: {"sample_idx": FIRST_ROWS + noise[source](PICKS)}))
    with pytest.raises(ValueError, match=r"Negatives\.__call__ gave two different results"):
        in_process(rigid_sampler(TRIPLES, Negatives(lambda _: {"negative_entities": noise[source](NEGATIVES)})))


REFUSED = {
    "must return a dict with sample_idx": lambda: picks_of(FIRST_ROWS),
    r"shape \[2, 4, 4, 4\], not int64 \[4, 4, 4\]": lambda: picks_of({"sample_idx": FIRST_ROWS[0]}),
    "not float64": lambda: picks_of({"sample_idx": FIRST_ROWS * 1.0}),
    r"sample_idx\[0, 0, 1, 0\] is 0, outside.*add triple_offsets": lambda: picks_of({"sample_idx": FIRST_ROWS * 0}),
    r"sample_idx\[0, 0, 0, 0\] is -1": lambda: picks_of({"sample_idx": FIRST_ROWS - 1}),
    "easy must be bool": lambda: picks_of({"sample_idx": FIRST_ROWS, "easy": np.ones(PICKS)}),
    "cannot name a mask 'head'": lambda: picks_of({"sample_idx": FIRST_ROWS, "head": np.ones(PICKS, bool)}),
    r"optionally negative_mask, not \['negative_entities', 'scores'\]": lambda: negatives_of(scores=1),
    r"must have shape \[2, 4, 4, 16, negative\], not \[2, 4, 16, 4, 3\]": lambda: negatives_of(np.zeros(MASK, int)),
    "last axis .* must be at least 1": lambda: negatives_of(np.zeros((2, 4, 4, 16, 0), int)),
    "holds -1": lambda: negatives_of(-1),
    f"gave id {SMALLEST} for shard .* local to the source shard": lambda: negatives_of(SMALLEST),
    "gave id 50": lambda: negatives_of(50, negative_mask=np.zeros(MASK, bool)),
    r"negative_mask must be bool of shape \[2, 4, 16, 4, 3\]": lambda: negatives_of(negative_mask=np.ones(NEGATIVES)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_result_is_refused_when_the_loader_is_made(message):
    with pytest.raises(ValueError, match=message):
        in_process(REFUSED[message]())


def test_a_result_that_changes_its_fields_later_is_an_error_at_that_step():
    def code(sampler, idx):
        return {"sample_idx": FIRST_ROWS, **({"late": np.ones(PICKS, bool)} if idx.step == 1 else {})}

    with in_process(Picks(code)) as loader:
        steps = iter(loader)
        assert next(steps).position == (0, 0)
        with pytest.raises(ValueError, match="every step needs the same fields and shapes, but step 1"):
            next(steps)


def test_a_masked_row_may_be_anything():
    with in_process(picks_of({"sample_idx": np.full(PICKS, -5), "triple_mask": np.zeros(PICKS, bool)})) as loader:
        batch = next(iter(loader))
    assert not batch.triple_mask.any()
    np.testing.assert_array_equal(batch.triple_idx, FIRST_ROWS)


def test_code_may_reuse_its_output_arrays():
    def fresh(sampler):
        return {"negative_entities": sampler.rng.integers(9, size=NEGATIVES, dtype=np.int32)}

    def reusing(sampler):
        buffer[...] = fresh(sampler)["negative_entities"]
        return {"negative_entities": buffer}

    buffer = np.empty(NEGATIVES, np.int32)
    assert_same_steps(*(one_epoch(in_process(rigid_sampler(TRIPLES, Negatives(code)))) for code in (reusing, fresh)))


@pytest.mark.filterwarnings("ignore:shards differ")
@pytest.mark.parametrize("kind", ["typed", "typed local", "candidates"])
def test_calling_a_built_in_sampler_from_a_subclass_keeps_its_rules(kind):
    types = {"a": 0, "rare": 100, "c": 102}
    triples, lists = partitioned(random_triples(300), type_offsets=types), random_triples(300, seed=1)
    base, arguments = raykg.TypeBasedShardedNegativeSampler, (triples.types, 3, triples.sharding, "ht", "local" in kind)
    if kind == "candidates":
        base, arguments = raykg.TripleBasedShardedNegativeSampler, (lists, lists[::-1], triples.sharding, "ht")

    class Wrapped(base):
        def __call__(self, sample_idx):
            return super().__call__(sample_idx)

    plain, wrapped = (
        one_epoch(in_process(rigid_sampler(triples, sampler(*arguments, 0)), layout="global"))
        for sampler in (base, Wrapped)
    )
    for step in plain + wrapped:
        kinds = step["negative"] if kind == "candidates" else np.searchsorted([100, 102], step["negative"], "right")
        step["negative"] = np.where(step["negative_mask"], kinds, -1)
    assert_same_steps(wrapped, plain)


def from_own_generator(sampler, idx):
    return {"sample_idx": FIRST_ROWS + sampler.rng.integers(sampler.triple_counts[..., None], size=PICKS)}


def test_a_pickled_loader_still_runs_the_users_code():
    with in_process(Picks(from_own_generator)) as loader:
        assert_same_steps(one_epoch(cloudpickle.loads(cloudpickle.dumps(loader))), one_epoch(loader))


@pytest.mark.parametrize("option", ["mask_on_gather", "return_sort_idx"])
def test_options_that_an_override_cannot_honour_are_refused(option):
    class Adjusted(raykg.TripleBasedShardedNegativeSampler):
        def __call__(self, sample_idx):
            return super().__call__(sample_idx)

    with pytest.raises(ValueError, match=f"Adjusted overrides __call__, so it cannot have {option}"):
        in_process(rigid_sampler(TRIPLES, Adjusted(None, [[1, 2]], TRIPLES.sharding, "t", 0, **{option: True})))


def test_an_override_of_the_filter_is_refused_rather_than_ignored():
    class Adjusted(raykg.FilteredNegativeSampler):
        def __call__(self, sample_idx):
            return super().__call__(sample_idx)

    with pytest.raises(TypeError, match=r"without Adjusted\.__call__; override the wrapped sampler's"):
        Adjusted(uniform_negatives(TRIPLES))


def test_views_in_threads_do_not_share_a_generator():
    def slowly(sampler, idx):
        time.sleep(0.002)  # lets the other thread in between the keying and the draw
        return {"sample_idx": FIRST_ROWS + sampler.rng.integers(5, size=PICKS)}

    loader = in_process(Picks(slowly))
    with ThreadPoolExecutor(2) as threads:
        halves = list(threads.map(one_epoch, [loader.for_rank(rank, 2) for rank in range(2)]))
    whole = one_epoch(loader)
    for rank, steps in enumerate(halves):
        assert_same_steps(steps, rank_slices(whole, rank, 2))


def test_a_handle_keeps_the_settings_that_user_code_may_read():
    class Reading(raykg.RigidShardedBatchSampler):
        def sample_triples(self, idx):
            return {"sample_idx": FIRST_ROWS + self.negative_sampler.n_negative}

    loader = in_process(Reading(TRIPLES, uniform_negatives(TRIPLES), 16, 2, 0))
    assert_same_steps(one_epoch(cloudpickle.loads(cloudpickle.dumps(loader))), one_epoch(loader))
