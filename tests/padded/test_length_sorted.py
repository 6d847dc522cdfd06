import collections
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raykg
from raykg_actors.hosts import Rank

LENGTHS = np.clip(np.random.default_rng(0).lognormal(3.5, 0.7, 50_000).astype(int), 1, 512)


def padding_share(batches):
    return 1 - sum(map(sum, batches)) / sum(max(batch) * len(batch) for batch in batches)


@given(st.lists(st.integers(0, 300), max_size=70), st.integers(1, 9), st.integers(1, 5), st.booleans(), st.booleans())
def test_batches_are_full_and_disjoint_and_len_counts_them(lengths, size, read_ahead, shuffle, drop_last):
    sampler = raykg.LengthSortedBatchSampler(lengths, size, read_ahead, 0, shuffle, drop_last)
    batches, left_over = list(sampler), len(lengths) % size
    assert list(map(len, batches)) == [size] * (len(lengths) // size) + [left_over] * bool(left_over and not drop_last)
    assert len(sampler) == len(batches)
    served = [i for batch in batches for i in batch]
    assert len(set(served) & set(range(len(lengths)))) == len(served)


def test_unshuffled_windows_are_sorted_stably_in_place():
    sampler = raykg.LengthSortedBatchSampler([5, 1, 5, 2, 9, 0, 3], 2, 2, seed=0, shuffle=False)
    assert list(sampler) == list(sampler) == [[1, 3], [0, 2], [5, 6], [4]]


def test_read_ahead_cuts_padding_without_climbing_lengths():
    few, many = ([LENGTHS[b] for b in raykg.LengthSortedBatchSampler(LENGTHS, 256, k, seed=0)] for k in (1, 32))
    assert padding_share(few) > 0.8
    assert padding_share(many) < 0.23
    widths = np.array([batch.max() for batch in many[:192]])
    assert abs(np.corrcoef(np.arange(192) % 32, widths)[0, 1]) < 0.25


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_dataloader_runs_one_epoch_an_iteration(num_workers):
    sampler, twin = (raykg.LengthSortedBatchSampler(LENGTHS[:50], 4, 3, seed=0) for _ in range(2))
    loader = torch.utils.data.DataLoader(range(50), batch_sampler=sampler, collate_fn=list, num_workers=num_workers)
    first, second = list(loader), list(loader)
    twin.set_epoch(1)
    assert first != second == list(twin)


def test_drop_last_does_not_pick_on_the_longest():
    sampler = raykg.LengthSortedBatchSampler(range(10), 4, 3, seed=0, drop_last=True)
    dropped = [i for _ in range(100) for i in set(range(10)) - set(itertools.chain(*sampler))]
    assert np.bincount(dropped, minlength=10).min() > 5


@given(st.lists(st.text("ab", max_size=9), max_size=60), st.integers(1, 7), st.integers(1, 4), st.integers(0, 80))
def test_a_stream_loses_and_repeats_nothing(texts, size, read_ahead, shuffle_buffer):
    batches = list(raykg.sorted_batches(iter(texts), size, read_ahead, shuffle_buffer=shuffle_buffer))
    assert sorted(text for batch in batches for text in batch) == sorted(texts)
    assert all(len(batch) == size for batch in batches[:-1])


def test_a_stream_is_sorted_by_key_and_read_lazily():
    assert padding_share(list(raykg.sorted_batches(LENGTHS.tolist(), 256, 32, key=int))) < 0.23
    endless = itertools.count()
    next(raykg.sorted_batches(endless, 4, 3, key=float, shuffle_buffer=10))
    assert next(endless) == 22


def test_the_shuffle_buffer_mixes_across_windows_by_seed():
    def order(**options):
        return [i for batch in raykg.sorted_batches(range(500), 5, 2, key=lambda _: 0, **options) for i in batch]

    assert sorted(order()[:10]) == list(range(10))
    assert max(order(shuffle_buffer=200)[:10]) > 100
    assert order(shuffle_buffer=200) == order(shuffle_buffer=200) != order(shuffle_buffer=200, seed=1)


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="batch_size"):
        raykg.sorted_batches([], 0, 1)
    with pytest.raises(TypeError, match="key"):
        raykg.sorted_batches([], 1, 1, key="length")
    with pytest.raises(ValueError, match=r"lengths must be at least 0, but sample 1 has -1; pass \[len"):
        raykg.LengthSortedBatchSampler([3, -1], 1, 1, seed=0)
    with pytest.raises(TypeError, match=r"one integer for each sample, not float64 \[2\]"):
        raykg.LengthSortedBatchSampler([3, 1.5], 1, 1, seed=0)


@pytest.mark.parametrize("make", [list, np.array, torch.tensor, lambda values: {"ids": values}])
def test_uneven_samples_in_place_of_lengths_are_explained(make):
    samples = [make([1, 2, 3]), make([4, 5])]
    with pytest.raises(TypeError, match=r"one integer for each sample.*pass \[len"):
        raykg.LengthSortedBatchSampler(samples, 1, 1, seed=0)
    with pytest.raises(TypeError, match="key must give one number"):
        list(raykg.sorted_batches(samples, 2, 1, key=lambda sample: sample))


def order_of(n=50, seed=0, **options):
    return raykg.LengthSortedBatchSampler(LENGTHS[:n], 4, 3, seed, **options)


@given(st.integers(5, 90), st.integers(2, 6), st.integers(1, 4), st.integers(1, 5), st.booleans(), st.booleans())
def test_ranks_share_the_samples_in_equally_many_batches(n, size, read_ahead, world_size, shuffle, drop_last):
    def make(rank):
        settings = size, read_ahead, 0, shuffle, drop_last
        return raykg.LengthSortedBatchSampler(LENGTHS[:n], *settings, rank=rank, world_size=world_size)

    if not drop_last and n < -(-n // (size * world_size)) * world_size:
        return  # refused, as the next test shows
    shares = [list(make(rank)) for rank in range(world_size)]
    assert {len(share) for share in shares} == {len(make(0))}
    batches = [batch for share in shares for batch in share]
    assert all((size if drop_last else 1) <= len(batch) <= size for batch in batches)
    served = [i for batch in batches for i in batch]
    assert len(set(served)) == len(served) == n - drop_last * (n % (size * world_size))


def test_ranks_that_cannot_be_served_are_refused():
    with pytest.raises(ValueError, match="equally many batches"):
        order_of(2, rank=0, world_size=3)
    with pytest.raises(ValueError, match="rank needs world_size"):
        order_of(rank=1)
    with pytest.raises(ValueError, match="rank must be at most 1"):
        order_of(rank=2, world_size=2)
    with pytest.raises(ValueError, match="needs rank"):
        iter(order_of(world_size=2))


def test_several_ranks_need_world_size_whenever_the_sampler_was_made(monkeypatch):
    early, sharing, whole = order_of(), order_of(world_size=2), list(order_of())
    monkeypatch.setattr(f"{type(early).__module__}.distributed_rank", lambda: Rank(1, 2))
    for use in (order_of, early.__len__, early.__iter__):
        with pytest.raises(ValueError, match=r"world_size=2 .* world_size=1 under Accelerate"):
            use()
    assert list(sharing) == list(order_of(rank=1, world_size=2))
    assert list(order_of(world_size=1)) == whole


@pytest.mark.parametrize("n_taken", range(8))
def test_a_state_resumes_at_every_step_and_on_every_rank(n_taken):
    saver, undisturbed, resumed = (order_of(rank=rank, world_size=2) for rank in (0, 1, 1))
    list(saver), list(undisturbed), list(itertools.islice(saver, n_taken))
    resumed.load_state_dict(json.loads(json.dumps(saver.state_dict())))
    resumed.set_epoch(1)
    assert [*resumed, *resumed] == [*undisturbed, *undisturbed][n_taken:]


@pytest.mark.parametrize("other", [{"seed": 1}, {"n": 51}, {"drop_last": True}, {"rank": 0, "world_size": 2}])
def test_a_state_of_other_settings_is_refused(other):
    with pytest.raises(ValueError, match="other data or settings"):
        order_of(**other).load_state_dict(order_of().state_dict())


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("n_taken", [5, 13, 14])  # An epoch has 13 batches, and asking for one more ends it.
def test_torchdata_resumes_exactly(num_workers, n_taken):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    loader, resumed = (
        stateful(range(50), batch_sampler=order_of(), collate_fn=list, num_workers=num_workers) for _ in range(2)
    )
    seen, undisturbed = [*loader, *itertools.islice(loader, n_taken)], order_of()
    resumed.load_state_dict(loader.state_dict())
    for _ in range(1 if n_taken == 14 else 2):
        seen += resumed
    assert seen == [*undisturbed, *undisturbed, *undisturbed]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_and_predicts(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch, _):
            self.seen.append(batch.tolist())
            return self.weight * 2

        def predict_step(self, batch, _):
            return batch.tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(epochs, checkpoint=None, num_workers=0, first_epoch=0):
        model, order = Model(), order_of()
        order.set_epoch(first_epoch)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, default_root_dir=tmp_path, **quiet)
        loader = torch.utils.data.DataLoader(range(50), batch_sampler=order, num_workers=num_workers)
        trainer.fit(model, loader, ckpt_path=checkpoint)
        return model.seen, trainer

    undisturbed = order_of()
    first, later = list(undisturbed), [*undisturbed, *undisturbed]
    seen, trainer = fit(1, num_workers=1)
    checkpoint = trainer.checkpoint_callback.best_model_path
    assert seen == first
    assert trainer.predict(Model(), torch.utils.data.DataLoader(range(50), batch_sampler=order_of())) == first
    with pytest.raises(RuntimeError, match=r"set_epoch\(1\) before fit"):
        fit(3, checkpoint, num_workers=1)
    (kept := tmp_path / "kept.ckpt").write_bytes(Path(checkpoint).read_bytes())
    assert fit(3, kept)[0] == fit(3, kept, num_workers=1, first_epoch=1)[0] == later


def test_a_trainer_that_sets_the_epoch_late_resumes_after_an_epochs_last_batch():
    """These are the calls that Lightning makes when a StatefulDataLoader has workers."""
    order, resumed, undisturbed = order_of(), order_of(), order_of()
    batches = iter(order)
    next(batches)
    order.sampler.set_epoch(0)
    list(itertools.islice(batches, len(order) - 1))
    resumed.load_state_dict(order.state_dict())
    undisturbed.set_epoch(1)
    assert list(resumed) == list(undisturbed)


Pair = collections.namedtuple("Pair", "label tokens")
RECORDS = {
    "dict": lambda n: {"tokens": torch.ones(n), "label": torch.tensor(1), "name": "x" * (40 - n)},
    "nested sample": lambda n: raykg.Sample({"text": {"tokens": np.ones(n)}}),
    "lists": lambda n: {"tokens": [1] * n},
    "words": lambda n: {"words": ["a"] * n},
    "text": lambda n: {"text": "x" * n, "label": 0},
    "pair": lambda n: (torch.ones(n), 0),
    "list pair": lambda n: [0, [1] * n],
    "named tuple": lambda n: Pair(0, "x" * n),
    "one row": lambda n: torch.ones(1, n),
}


@pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)
def test_records_are_sorted_by_their_sequences_and_not_their_number_of_fields(record):
    lengths = np.random.default_rng(0).permutation(np.arange(1, 25)).tolist()
    samples = [record(n) for n in lengths]
    length_of = dict(zip(map(id, samples), lengths))
    batches = [[length_of[id(sample)] for sample in batch] for batch in raykg.sorted_batches(samples, 4, 6)]
    assert sorted(batches) == np.arange(1, 25).reshape(6, 4).tolist()


def test_samples_without_a_length_need_a_key():
    with pytest.raises(TypeError, match="needs key"):
        list(raykg.sorted_batches([object()], 2, 1))
