"""How trainers set epochs, stop early and spread over ranks."""

import contextlib
import itertools
import pickle

import pytest
import torch

import raykg
from helpers import assert_same_steps, in_process, one_epoch, partitioned, rank_slices, rigid_sampler
from whole_graphs import skewed_graph

SAMPLER = rigid_sampler(partitioned(), shard_bs=128)


def torch_loader(num_workers=0, **ranks):
    order = SAMPLER.get_dataloader_sampler(True, **ranks)
    return torch.utils.data.DataLoader(SAMPLER, batch_size=None, sampler=order, num_workers=num_workers)


def positions(loader, n_steps=None):
    return [batch.position for batch in itertools.islice(loader, n_steps)]


def resumed(state):
    loader = in_process(SAMPLER)
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize(
    "made",
    [
        lambda: in_process(SAMPLER),
        lambda: in_process(SAMPLER).for_rank(1, 2),
        lambda: pickle.loads(pickle.dumps(in_process(SAMPLER))),
        SAMPLER.get_dataloader,
    ],
    ids=["loader", "view", "copy", "get_dataloader"],
)
def test_the_epoch_can_be_set_through_the_sampler_even_after_iter(made):
    loader = made()
    batches = iter(loader)
    loader.sampler.set_epoch(7)
    assert next(batches).position == (7, 0)
    assert in_process(SAMPLER).epoch == 0


def test_setting_the_restored_epoch_through_the_sampler_keeps_its_step():
    loader = in_process(SAMPLER)
    positions(loader, 2)
    again = resumed(loader.state_dict())
    again.sampler.set_epoch(0)
    assert positions(again, 1) == [(0, 2)]


def test_after_a_break_a_checkpoint_can_follow_either_the_epoch_or_the_live_loader():
    loader = in_process(SAMPLER)
    positions(loader, 2)
    middle = loader.state_dict()
    loader.set_epoch(loader.epoch)
    start = loader.state_dict()
    assert positions(resumed(middle), 1) == [(0, 2)]
    assert positions(resumed(start), 1) == positions(loader, 1) == [(1, 0)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reload_every", [0, 1])
def test_lightning_replays_no_epoch_after_a_resume(tmp_path, reload_every):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(200, 2)

        def train_dataloader(self):
            return in_process(SAMPLER, layout="global")

        def training_step(self, batch, number):
            seen.append(batch.position)
            return self.table(batch.head).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    seen, checkpoint = [], None
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    for n_epochs in (2, 4):
        trainer = lightning.Trainer(
            max_epochs=n_epochs, default_root_dir=tmp_path, reload_dataloaders_every_n_epochs=reload_every, **options
        )
        trainer.fit(Model(), ckpt_path=checkpoint)
        checkpoint = trainer.checkpoint_callback.best_model_path
    assert seen == list(itertools.product(range(4), range(len(in_process(SAMPLER)))))


@contextlib.contextmanager
def process_group(world_size, rank=0):
    """torch's own stand-in for a group, which needs no other process."""
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    torch.distributed.init_process_group("fake", rank=rank, world_size=world_size, store=fake.FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    "made",
    [
        pytest.param(lambda: in_process(SAMPLER), id="no rank"),
        pytest.param(lambda: in_process(SAMPLER, world_size=2), id="only a world size"),
        pytest.param(lambda: in_process(SAMPLER, rank=0), id="only a rank"),
        pytest.param(lambda: pickle.loads(pickle.dumps(in_process(SAMPLER))), id="a copy"),
        pytest.param(SAMPLER.get_dataloader, id="get_dataloader"),
        pytest.param(torch_loader, id="a torch DataLoader"),
        pytest.param(
            lambda: in_process(raykg.PaddedBatchSampler(raykg.AnswerLists(partitioned()), 4, 1, 0)), id="padded"
        ),
    ],
)
def test_a_samplers_loader_without_a_rank_is_refused_in_a_group(made):
    loader = made()
    running = iter(loader)
    next(running)
    with process_group(2):
        for batches in running, iter(loader), iter(loader):
            with pytest.raises(ValueError, match=r"2 ranks.*same batches.*rank and world_size"):
                next(batches)


@pytest.mark.parametrize(
    ("made", "world_size", "n_shard"),
    [
        pytest.param(lambda: in_process(SAMPLER), 1, 4, id="a group of one"),
        pytest.param(lambda: in_process(SAMPLER, rank=0, world_size=2), 2, 2, id="a rank"),
        pytest.param(lambda: in_process(SAMPLER, world_size=1), 2, 4, id="whole"),
        pytest.param(lambda: in_process(SAMPLER).for_rank(0, 1), 2, 4, id="a whole view"),
        pytest.param(lambda: in_process(SAMPLER).for_rank(0, 2), 2, 2, id="a view"),
        pytest.param(lambda: torch_loader(rank=0, world_size=2), 2, 2, id="a torch DataLoader"),
        pytest.param(lambda: torch_loader(world_size=1), 2, 4, id="a whole torch DataLoader"),
    ],
)
def test_a_samplers_loader_that_knows_its_rank_serves_in_a_group(made, world_size, n_shard):
    loader = made()
    with process_group(world_size):
        assert {batch.head.shape[1] for batch in loader} == {n_shard}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_torch_dataloader_gives_each_rank_its_own_shards():
    for rank in range(2):
        own = one_epoch(torch_loader(num_workers=rank, rank=rank, world_size=2))
        assert_same_steps(own, rank_slices(one_epoch(in_process(SAMPLER)), rank, 2))
    for ranks, message in [
        ({"rank": 1}, "both"),
        ({"world_size": 2}, "both"),
        ({"rank": 0, "world_size": 3}, "divide"),
    ]:
        with pytest.raises(ValueError, match=message):
            torch_loader(**ranks)


@pytest.mark.parametrize("kind", [raykg.TripleLoader, raykg.QueryLoader])
@pytest.mark.parametrize("given", [{}, {"rank": 0}])
def test_a_plain_loader_follows_the_group_whenever_it_was_made_measured_or_started(kind, given):
    loader, whole = (kind(skewed_graph(), batch_size=16, num_actors=0, **each) for each in (given, {"world_size": 1}))
    n_batches, running = len(loader), iter(loader)
    assert next(running).position == (0, 0)
    with process_group(3, rank=1):
        assert len(loader) == -(-n_batches // 3)
        assert positions(running, 2) == [(0, 2), (0, 5)]
        assert positions(loader, 2) == [(1, 1), (1, 4)]
        assert len(positions(whole)) == n_batches
    with process_group(2, rank=1):
        assert positions(loader, 2) == [(2, 1), (2, 3)]
    assert len(positions(loader)) == len(loader) == n_batches
