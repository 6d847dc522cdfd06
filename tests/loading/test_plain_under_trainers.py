"""Plain loaders work as they are under Lightning, Hugging Face's Trainer and Ray Train."""

import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import raykg
from helpers import assert_same_steps, in_process, one_epoch, partitioned, rigid_sampler
from raykg.train import prepare_loader, restore_position, save_position
from train.quick import quick_ray_train

GRAPH = raykg.KGDataset(50, 2, {"train": torch.cartesian_prod(*map(torch.arange, (10, 2, 3)))})
N_BATCHES = 6


def loader_of(**options):
    return raykg.TripleLoader(GRAPH, batch_size=10, negatives=3, filter="train", **options)


def lightning_model(seen, estimates_steps=False):
    """It adds each batch that it is given to `seen`, by stage."""
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(GRAPH.n_entity, 2)

        def training_step(self, batch, number):
            seen.setdefault("train", []).append(batch.copy())
            loss = self.table(batch.negative)[batch.negative_mask].sum()
            self.log("loss", loss, on_epoch=True)  # for which Lightning works out the batch's size
            return loss

        def validation_step(self, batch, number):
            seen.setdefault(self.trainer.state.stage.value, []).append(batch.copy())

        test_step = predict_step = validation_step

        def configure_optimizers(self):
            assert not estimates_steps or self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), 0.1)

    return Model()


def lightning_trainer(**options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    return pytest.importorskip("lightning").Trainer(accelerator="cpu", num_sanity_val_steps=0, **quiet, **options)


def fit_with_lightning(folder, loader, checkpoint=None, estimates_steps=False, **options):
    """Gives the batches that were trained on."""
    callbacks, seen = pytest.importorskip("lightning").pytorch.callbacks, {}
    saver = callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = lightning_trainer(max_epochs=2, callbacks=[saver], **options)
    trainer.fit(lightning_model(seen, estimates_steps), loader, ckpt_path=checkpoint)
    return seen["train"]


def two_epochs():
    loader = loader_of(num_actors=0)
    return one_epoch(loader) + one_epoch(loader)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimates_steps", [False, True])
def test_lightning_resumes_from_any_step(tmp_path, estimates_steps):
    seen = fit_with_lightning(tmp_path, loader_of(num_actors=0), None, estimates_steps)
    for n_done in 0, 2, N_BATCHES, N_BATCHES + 1:
        if n_done:
            checkpoint = tmp_path / f"step={n_done}.ckpt"
            seen = fit_with_lightning(tmp_path / str(n_done), loader_of(num_actors=0), checkpoint, estimates_steps)
        assert [batch.position for batch in seen] == list(itertools.product(range(2), range(N_BATCHES)))[n_done:]
        assert_same_steps(seen, two_epochs()[n_done:])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize(
    ("stops", "limit", "estimates_steps"),
    [([4, 8, 9], 6, False), ([6, 12], 6, False), ([6, 9], 6, True), ([2, 4, 8], 4, False)],
)
def test_lightning_resumes_after_max_steps_again_and_again(tmp_path, stops, limit, estimates_steps, validates):
    seen, checkpoint = {}, None
    for stop in [*stops, 20]:
        trainer = lightning_trainer(max_steps=stop, limit_train_batches=limit, default_root_dir=tmp_path / str(stop))
        loaders = [loader_of(num_actors=0) for _ in range(1 + validates)]
        trainer.fit(lightning_model(seen, estimates_steps), *loaders, ckpt_path=checkpoint)
        checkpoint = trainer.checkpoint_callback.best_model_path
    assert [batch.position for batch in seen["train"]] == [divmod(step, limit) for step in range(20)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "made",
    [
        lambda: loader_of(num_actors=0),
        lambda: raykg.QueryLoader(GRAPH, batch_size=8, num_actors=0),
        lambda: in_process(rigid_sampler(partitioned(), shard_bs=128)),
        lambda: in_process(raykg.PaddedBatchSampler(raykg.AnswerLists(partitioned()), 64, 1, 0)),
    ],
    ids=["triples", "queries", "bess", "padded"],
)
def test_lightning_validates_tests_and_predicts(made):
    seen = {}
    for stage in "validate", "test", "predict":
        getattr(lightning_trainer(enable_checkpointing=False), stage)(lightning_model(seen), made())
        assert_same_steps(seen[stage], one_epoch(made()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("accumulation", [1, 2])
def test_hugging_faces_trainer_resumes_in_any_epoch(tmp_path, accumulation):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")

    class Model(torch.nn.Embedding):
        def forward(self, **batch):
            seen.append(batch)
            return {"loss": self.weight[batch["head"]].sum()}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return served

    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
    settings = transformers.TrainingArguments(
        str(tmp_path), num_train_epochs=2, save_steps=1, gradient_accumulation_steps=accumulation, **quiet
    )
    for n_done in 0, 2, N_BATCHES, N_BATCHES + 2:
        seen, served = [], loader_of(num_actors=0)
        Trainer(Model(50, 2), settings).train(f"{tmp_path}/checkpoint-{n_done // accumulation}" if n_done else None)
        assert_same_steps(seen, two_epochs()[n_done:])
        assert served.stats()["steps"] == len(seen)


def in_a_spawned_rank(loader, pool, results):
    view = loader.for_rank(1, 2)
    view.set_negatives(3)
    results.put((one_epoch(view), view.stats()["transports"], one_epoch(loader_of(pool=pool))))


@pytest.mark.slow
def test_a_spawned_process_joins_its_parents_ray_and_uses_the_actors(cluster):
    context = multiprocessing.get_context("spawn")
    with loader_of(num_actors=1) as loader:
        results = context.Queue()
        child = context.Process(target=in_a_spawned_rank, args=(loader, loader.pool, results), daemon=True)
        child.start()
        share, transports, whole = results.get(timeout=120)
        child.join()
        assert transports == {0: "shared memory"}
        assert_same_steps(share, two_epochs()[1:N_BATCHES:2])
        assert_same_steps(whole + one_epoch(loader), two_epochs()[:N_BATCHES] * 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightnings_forked_ranks_make_their_own_batches(cluster, tmp_path):
    class Report(pytest.importorskip("lightning").Callback):
        def on_fit_end(self, trainer, model):
            found = {
                stage: [(*batch.position, len(batch.head), batch.is_repeat) for batch in seen[stage]] for stage in seen
            }
            (tmp_path / f"{trainer.global_rank}.json").write_text(json.dumps(found))

    seen, graph = (
        {},
        raykg.KGDataset(50, 2, {"train": GRAPH.triples["train"][:25], "valid": GRAPH.triples["train"][:7]}),
    )
    options = {"batch_size": 10, "negatives": 3, "filter": "train"}
    with raykg.TripleLoader(graph, num_actors=1, **options) as train:
        trainer = lightning_trainer(
            devices=2, strategy="ddp_fork", max_epochs=1, enable_checkpointing=False, callbacks=[Report()]
        )
        trainer.fit(lightning_model(seen), train, raykg.TripleLoader(graph, "valid", pool=train.pool, **options))
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)] == [
        {"train": [[0, 0, 10, False], [0, 2, 5, False]], "validate": [[0, 0, 4, False]]},
        {"train": [[0, 1, 10, False], [0, 0, 10, True]], "validate": [[0, 1, 3, False]]},
    ]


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
