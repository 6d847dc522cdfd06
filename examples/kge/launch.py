"""Running a training function on Ray Train's workers.

Ray is imported inside functions, here and in the trainers, since `joined_or_local_ray` must come first.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import raykg
from kge.models import MODELS
from raykg.train import restore_position, save_position

EPOCHS_PER_CHECKPOINT = 5


def parse_with_worker_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--model", choices=MODELS, default="complex", help="the scoring function")
    parser.add_argument("--learning-rate", type=float, default=0.2, help="Adagrad's")
    parser.add_argument("--workers", type=int, default=2, help="Ray Train workers; must divide any shards")
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    parser.add_argument("--out", type=Path, help="a folder that all nodes share; without one, a new temporary folder")
    args = parser.parse_args()
    if args.workers < 1:
        parser.error("--workers must be at least 1")
    if "shards" in args and args.shards % args.workers:
        parser.error(f"--workers must divide the {args.shards} shards")
    args.out = (args.out or Path(tempfile.mkdtemp(prefix="raykg-run-"))).resolve()
    return args


def fit(train: Callable[..., Any], args: argparse.Namespace, **inputs: Any) -> Any:
    """Runs `train(args, **inputs)` on every worker, and gives what it returns on rank 0, by way of a last checkpoint.

    A failed worker restarts them all.
    """
    import ray.train.torch

    def work(config: dict[str, Any]) -> None:
        outcome = train(args, **config)
        with tempfile.TemporaryDirectory() as folder:
            if dist.get_rank() == 0:
                torch.save(outcome, f"{folder}/outcome.pt")
            ray.train.report({}, ray.train.Checkpoint.from_directory(folder))

    class Log(ray.train.UserCallback):  # It runs in Ray Train's controller, which may be on another node.
        def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any) -> None:
            if metrics[0]:
                with log.open("a") as file:
                    print("epoch {epoch}  loss {loss:.3f}".format(**metrics[0]), file=file)

    args.out.mkdir(parents=True, exist_ok=True)
    (log := args.out / "log.txt").write_text("")
    print(f"Training; {log} gets a line after each epoch", flush=True)
    result = ray.train.torch.TorchTrainer(
        work,
        train_loop_config=inputs,
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
        run_config=ray.train.RunConfig(
            storage_path=str(args.out),
            failure_config=ray.train.FailureConfig(max_failures=2),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
            callbacks=[Log()],  # type: ignore[list-item]  # The stubs are those of Ray Train V1.
        ),
    ).fit()
    print(log.read_text(), end="")
    assert result.checkpoint is not None
    with result.checkpoint.as_directory() as folder:
        return torch.load(f"{folder}/outcome.pt", "cpu")


def end_epoch(epoch: int, losses: Sequence[torch.Tensor], loader: raykg.Loader, parts: Mapping[str, Any]) -> None:
    """Reports the mean loss, and now and then a checkpoint of the `parts`. Ray Train merges the workers' folders."""
    import ray.train

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if (epoch + 1) % EPOCHS_PER_CHECKPOINT == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, f"{folder}/rank{dist.get_rank()}.pt")
            save_position(loader, folder)
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report({"epoch": epoch + 1, "loss": torch.stack(list(losses)).nanmean().item()}, checkpoint)


def resume(loader: raykg.Loader, parts: Mapping[str, Any]) -> None:
    """After a restart, takes the loader and the `parts` back to the last checkpoint."""
    import ray.train

    if latest := ray.train.get_checkpoint():
        with latest.as_directory() as folder:
            restore_position(loader, folder)
            for name, state in torch.load(f"{folder}/rank{dist.get_rank()}.pt", "cpu").items():
                parts[name].load_state_dict(state)
