"""How trainers set epochs, stop early and spread over ranks."""

import contextlib
import itertools
import pickle
import warnings

import pytest
import torch

from helpers import in_process, partitioned, rigid_sampler

SAMPLER = rigid_sampler(partitioned(), shard_bs=128)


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
def process_group(world_size):
    """torch's own stand-in for a group, which needs no other process."""
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    torch.distributed.init_process_group("fake", rank=0, world_size=world_size, store=fake.FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("made", "world_size", "n_warnings"),
    [
        pytest.param(lambda: in_process(SAMPLER), 2, 1, id="no rank"),
        pytest.param(lambda: pickle.loads(pickle.dumps(in_process(SAMPLER))), 2, 1, id="a copy"),
        pytest.param(SAMPLER.get_dataloader, 2, 1, id="get_dataloader"),
        pytest.param(lambda: in_process(SAMPLER), 1, 0, id="a group of one"),
        pytest.param(lambda: in_process(SAMPLER, rank=0, world_size=2), 2, 0, id="a rank"),
        pytest.param(lambda: in_process(SAMPLER, world_size=1), 2, 0, id="on purpose"),
        pytest.param(lambda: in_process(SAMPLER).for_rank(0, 2), 2, 0, id="a view"),
    ],
)
def test_a_loader_without_a_rank_warns_once_in_a_group_that_started_after_it(made, world_size, n_warnings):
    loader = made()
    with process_group(world_size), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            for _batch in loader:
                pass
    places = [each.filename for each in caught if "all ranks get the same batches" in str(each.message)]
    assert places == [__file__] * n_warnings
