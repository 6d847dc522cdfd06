"""Plain loaders work as they are under Lightning and Ray Train."""

import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import raykg
from helpers import assert_same_steps, one_epoch
from raykg.train import prepare_loader, restore_position, save_position
from train.quick import quick_ray_train

GRAPH = raykg.KGDataset(50, 2, {"train": torch.cartesian_prod(*map(torch.arange, (10, 2, 3)))})
N_BATCHES = 6


def loader_of(**options):
    return raykg.TripleLoader(GRAPH, batch_size=10, negatives=3, filter="train", **options)


def fit_with_lightning(folder, loader, checkpoint=None, **options):
    """Gives the batches that were trained on."""
    lightning, seen = pytest.importorskip("lightning"), []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(GRAPH.n_entity, 2)

        def training_step(self, batch, number):
            seen.append(batch.copy())
            loss = self.table(batch.negative)[batch.negative_mask].sum()
            self.log("loss", loss, on_epoch=True)  # for which Lightning works out the batch's size
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[saver], **quiet, **options)
    trainer.fit(Model(), loader, ckpt_path=checkpoint)
    return seen


def two_epochs():
    loader = loader_of(num_actors=0)
    return one_epoch(loader) + one_epoch(loader)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("n_done", [0, 2, N_BATCHES, N_BATCHES + 1])
def test_lightning_resumes_from_any_step(tmp_path, n_done):
    seen = fit_with_lightning(tmp_path, loader_of(num_actors=0))
    if n_done:
        seen = fit_with_lightning(tmp_path / "again", loader_of(num_actors=0), tmp_path / f"step={n_done}.ckpt")
    assert [batch.position for batch in seen] == list(itertools.product(range(2), range(N_BATCHES)))[n_done:]
    assert_same_steps(seen, two_epochs()[n_done:])


@pytest.mark.slow
def test_lightnings_ranks_take_turns_with_a_loader_made_before_their_group(tmp_path):
    pytest.importorskip("lightning")
    subprocess.run([sys.executable, __file__, tmp_path], check=True, timeout=240)
    for rank in range(2):
        expected = [[epoch, number] for epoch in range(2) for number in range(rank, N_BATCHES, 2)]
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == expected


@pytest.mark.slow
def test_ray_train_resumes_after_a_worker_is_killed(cluster, tmp_path):
    pytest.importorskip("ray.train.v2", reason="needs the train extra, on a Ray with Train V2", exc_type=ImportError)
    import ray.train.torch

    def train(config):
        loader, checkpoint = prepare_loader(config["loader"]), ray.train.get_checkpoint()
        rank = ray.train.get_context().get_world_rank()
        restore_position(loader, checkpoint)
        for _ in range(loader.epoch, 2):
            for batch in loader:
                with tempfile.NamedTemporaryFile(
                    dir=tmp_path, prefix="{}-{}-{}-".format(rank, *batch.position), delete=False
                ) as file:
                    torch.save(batch.to_dict(), file)
                if batch.position == (0, 2 + rank):
                    with tempfile.TemporaryDirectory() as folder:
                        save_position(loader, folder)
                        ray.train.report({}, ray.train.Checkpoint.from_directory(folder))
                    ray.train.get_all_reported_checkpoints()  # waits until a restart would get this checkpoint
                    if rank == 1:
                        os.kill(os.getpid(), signal.SIGKILL)
                    torch.distributed.barrier()  # fails, since the other rank is gone

    with loader_of(num_actors=1) as loader, quick_ray_train():
        ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"loader": loader},
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(
                storage_path=str(tmp_path / "storage"), failure_config=ray.train.FailureConfig(max_failures=1)
            ),
        ).fit()
    for rank in range(2):
        assert_same_steps([torch.load(file) for file in sorted(tmp_path.glob(f"{rank}-*"))], two_epochs()[rank::2])


if __name__ == "__main__":  # Lightning starts the second rank by running this file again.
    batches = fit_with_lightning(sys.argv[1], loader_of(num_actors=0), devices=2, strategy="ddp")
    Path(sys.argv[1], f"{torch.distributed.get_rank()}.json").write_text(json.dumps([b.position for b in batches]))
