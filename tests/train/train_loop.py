"""A small sharded trainer for Ray Train's workers, which leaves a record of all that it consumes and learns."""

import os
import signal
import tempfile
from pathlib import Path

import ray.train
import torch

from raykg.train import ShardedEmbedding, prepare_loader, restore_position, save_position

N_EPOCHS = 2
CHECKPOINT_AFTER, KILL_AFTER = (0, 2), (0, 4)


def train_undisturbed_and_then_killed(config):
    """Two runs from the start, on the same workers, since starting workers takes most of the time."""
    if checkpoint := ray.train.get_checkpoint():
        _train(config, "restarted", checkpoint)
    else:
        torch.save([batch.to_dict() for batch in prepare_loader(config["padded"])], _record(config, "padded") / "all")
        _train(config, "undisturbed")
        _train(config, "killed")


def train_from_checkpoint(config):
    _train(config, "resized", config["checkpoint"])


def _record(config, name):
    folder = config["records"] / f"{name}-{ray.train.get_context().get_world_rank()}"
    folder.mkdir()
    return folder


def _train(config, name, checkpoint=None):
    record, loader = _record(config, name), prepare_loader(config["loader"])
    entities = ShardedEmbedding(config["sharding"], 4, std=0.1)
    optimizer = torch.optim.Adagrad(entities.parameters(), lr=0.1)
    tables = {"weight": entities.weight, "sum": optimizer.state[entities.weight]["sum"]}
    restore_position(loader, checkpoint)
    if checkpoint:
        for key, table in torch.load(Path(checkpoint.path, "tables")).items():
            entities.load_table(table, tables[key])

    for epoch in range(loader.epoch, N_EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            torch.save(batch.to_dict(), record / "step-{:03}-{:03}".format(*batch.position))
            for index in range(batch.get_batch_size()):
                optimizer.zero_grad()
                _loss(*entities(batch, index)).backward()
                optimizer.step()
            if name == "killed" and batch.position == CHECKPOINT_AFTER:
                _report(loader, {key: entities.gather_table(rows) for key, rows in tables.items()})
            if record.name == "killed-1" and batch.position == KILL_AFTER:
                os.kill(os.getpid(), signal.SIGKILL)
    torch.save(entities.gather_table(), record / "weights")


def _loss(head, tail, negative):
    true, false = (head * tail).sum(-1, keepdim=True), (head.unsqueeze(-2) * negative).sum(-1)
    return torch.nn.functional.softplus(false - true).sum()


def _report(loader, tables):
    with tempfile.TemporaryDirectory() as folder:
        save_position(loader, folder)
        torch.save(tables, Path(folder, "tables"))
        is_first = ray.train.get_context().get_world_rank() == 0
        ray.train.report({}, ray.train.Checkpoint.from_directory(folder) if is_first else None)
    ray.train.get_all_reported_checkpoints()  # waits until a restart would get this checkpoint
