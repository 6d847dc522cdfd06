"""The order and the widths of padded batches."""

import numpy as np
import pyarrow as pa
import pytest

import raykg
from helpers import assert_same_steps, in_process, one_epoch
from samples import random_table

TABLE = random_table().select(["id", "tokens"])
LENGTHS = np.array([len(tokens) for tokens in TABLE["tokens"].to_pylist()])


def loader_of(table=TABLE, shuffle=True, layout="bess", shard_bs=5, batches_per_step=2, seed=0, **options):
    sampler = raykg.PaddedBatchSampler(raykg.TableSamples(table, 4), shard_bs, batches_per_step, seed, **options)
    return in_process(sampler, shuffle=shuffle, layout=layout)


def ids_of(step):
    return step["id"][step["sample_mask"]].tolist()


@pytest.mark.parametrize("read_ahead", [1, 2, 5, 1000])
def test_every_epoch_has_each_sample_once_in_a_new_order(read_ahead):
    loader = loader_of(read_ahead=read_ahead)
    orders = [[i for step in one_epoch(source) for i in ids_of(step)] for source in (loader, loader, loader_of(seed=1))]
    assert all(sorted(order) == list(range(900)) for order in orders)
    assert len(set(map(tuple, orders))) == 3


def test_unshuffled_shards_keep_their_order_and_end_with_filler():
    steps = one_epoch(loader_of(shuffle=False))
    ids, real = (
        np.concatenate([s[name] for s in steps]).swapaxes(0, 1).reshape(4, -1) for name in ("id", "sample_mask")
    )
    assert (real == (np.arange(230) < 225)).all()
    assert ids[real].tolist() == list(range(900))


@pytest.mark.parametrize("read_ahead", [2, 8, 1000])
def test_unshuffled_filler_comes_last_in_a_sorted_window_too(read_ahead):
    steps = one_epoch(loader_of(shuffle=False, read_ahead=read_ahead))
    real = np.concatenate([step["sample_mask"] for step in steps]).swapaxes(0, 1).reshape(4, -1)
    assert (real == (np.arange(230) < 225)).all()


@pytest.mark.parametrize("is_from_release_0_2", [False, True])
def test_a_position_inside_the_last_unshuffled_window_goes_on_in_its_own_order(is_from_release_0_2):
    def make():
        return loader_of(pa.table({"x": [[1] * n for n in (3, 1, 2)] * 4}), False, "bess", 2, 1, read_ahead=2)

    state, resumed, again = {**make().state_dict(), "step": 1}, make(), make()
    if is_from_release_0_2:  # whose first step was filler and the shortest sample
        del state["filler_first"]
    resumed.load_state_dict(state)
    again.load_state_dict(resumed.state_dict())
    for loader in (resumed, again):
        (step,) = one_epoch(loader)
        assert step["x_mask"].sum(-1).tolist() == [[[2, 3] if is_from_release_0_2 else [3, 0]] * 4]


def test_read_ahead_sorts_inside_its_window_and_shuffles_whole_steps():
    plain, sorted_ = one_epoch(loader_of()), one_epoch(loader_of(read_ahead=8))
    for first in range(0, len(plain), 8):
        window = sorted_[first : first + 8]
        assert {i for s in window for i in ids_of(s)} == {i for s in plain[first : first + 8] for i in ids_of(s)}
        lengths = np.array([s["tokens_mask"].sum(-1).swapaxes(0, 1).reshape(4, -1) for s in window])
        rising = np.argsort(lengths.sum(axis=(1, 2)))
        assert (np.diff(lengths[rising].swapaxes(0, 1).reshape(4, -1)) >= 0).all()
        assert rising.tolist() != list(range(len(window)))


@pytest.mark.parametrize("n_sample", [67_000, 300_000])  # the first has two windows and two steps
def test_read_ahead_of_32_leaves_under_27_percent_padding(n_sample):
    lengths = np.clip(np.random.default_rng(0).lognormal(3.5, 0.7, n_sample).astype(np.int32), 1, 512)
    lists = pa.ListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), np.ones(lengths.sum(), np.int8))
    shares = []
    for read_ahead in (1, 32):
        loader = loader_of(pa.table({"x": lists}), shard_bs=64, batches_per_step=4, read_ahead=read_ahead)
        cells = sum(batch.x.numel() for batch in loader)
        shares.append(1 - lengths.sum() / cells)
        assert loader.stats()["padding_share"] == pytest.approx(shares[-1])
    assert shares[0] > 0.8
    assert shares[1] < 0.27


def test_buckets_round_the_width_up():
    steps = one_epoch(loader_of(read_ahead=8, buckets=[64, 4, 16], min_length=3))
    longest = [LENGTHS[ids_of(step)].max() for step in steps]
    widths = [step["tokens"].shape[-1] for step in steps]
    assert widths == [min(b for b in (4, 16, 64) if b >= n) for n in longest]
    assert set(widths) == {4, 16, 64}


@pytest.mark.parametrize("read_ahead", [1, 4])
def test_equal_limits_fix_every_shape_and_dtype(read_ahead):
    settings = {"min_length": 12, "max_length": 12, "read_ahead": read_ahead}
    steps = one_epoch(loader_of(**settings))
    assert not all(step["sample_mask"].all() for step in steps)
    assert len({str([(name, a.shape, a.dtype) for name, a in step.items()]) for step in steps}) == 1
    assert steps[0]["tokens"].shape == (2, 4, 5, 12)
    merged = [{name: array.reshape(8, *array.shape[2:]) for name, array in step.items()} for step in steps]
    assert_same_steps(one_epoch(loader_of(layout="ipu", **settings)), merged)


def test_stats_count_what_was_handed_out():
    loader = loader_of(max_length=10)
    steps = one_epoch(loader)
    stats = loader.stats()
    assert (stats["steps"], stats["samples"], stats["truncated_samples"]) == (23, 900, (LENGTHS > 10).sum())
    assert stats["bytes"] == sum(array.nbytes for step in steps for array in step.values())
    assert stats["padding_cells"] == sum((~step["tokens_mask"]).sum() for step in steps)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"min_length": 9, "max_length": 8}, ValueError, "min_length must be at most max_length"),
        ({"read_ahead": 0}, ValueError, "read_ahead"),
        ({"buckets": [8]}, ValueError, f"too small for row {LENGTHS.argmax()}, whose 'tokens' has length"),
        ({"buckets": [8], "min_length": 9}, ValueError, "largest of buckets"),
        ({"buckets": []}, ValueError, "at least one width"),
        ({"buckets": 3}, TypeError, "list of widths"),
        ({"layout": "ipu"}, ValueError, "equal min_length and max_length"),
    ],
)
def test_bad_settings_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        loader_of(**options)


def test_no_bucket_takes_the_width_past_max_length():
    assert {
        step["tokens"].shape[-1] for step in one_epoch(loader_of(read_ahead=8, buckets=[4, 16], max_length=10))
    } == {4, 10}
