"""The streams that the fault tests disturb."""

import itertools

import raykg
from helpers import assert_same_steps, copied, in_process, partitioned, rigid_sampler, uniform_negatives

TRIPLES = partitioned()
SAMPLERS = {
    "triples": rigid_sampler(TRIPLES, uniform_negatives(TRIPLES, n_negative=256, scheme="ht")),
    "padded": raykg.PaddedBatchSampler(raykg.AnswerLists(TRIPLES, "head"), 5, 2, seed=0),
}
SAMPLER = SAMPLERS["triples"]
# A slot holds one step, so little is made ahead of a fault. An actor's share of it is too large for Ray to send inline.
SMALL_RING = {"buffer_size": 3, "buffer_bytes": 2 << 20}


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def take(batches, n_steps):
    return [copied(batch) for batch in itertools.islice(batches, n_steps)]


def take_patiently(loader, n_steps):
    """Carries on after each timeout, so that a loader with a short one can get going on a slow machine."""
    seen = []
    while len(seen) < n_steps:
        loader.load_state_dict(loader.state_dict())
        try:
            seen += take(loader, 1)
        except TimeoutError:
            continue
    return seen


def take_until_error(loader, seen):
    """Adds to `seen` the steps that were made before a fault, and lets its error through."""
    loader.load_state_dict(loader.state_dict())
    seen.extend(map(copied, itertools.islice(endless(loader), 10 * SMALL_RING["buffer_size"])))


def assert_undisturbed(steps, sampler=SAMPLER):
    assert_same_steps(steps, take(endless(in_process(sampler)), len(steps)))
