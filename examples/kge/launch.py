"""Running a training function on Ray Train's workers.

Ray is imported inside functions, here and in the trainers, since `joined_or_local_ray` must come first.
"""

from __future__ import annotations

import argparse
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kge.models import MODELS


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


def fit(train: Callable[..., tuple[Tensor, ...]], args: argparse.Namespace, **inputs: Any) -> list[Tensor]:
    """Runs `train(args, log, **inputs)` on every worker, and gives the tensors that it returns on rank 0.

    A failed worker restarts them all. What rank 0 passes to `log` is printed here.
    """
    import ray.train.torch
    from ray.util.queue import Queue

    lines, results = (Queue(actor_options={"num_cpus": 0}) for _ in range(2))

    def work(config: dict[str, Any]) -> None:
        is_first = ray.train.get_context().get_world_rank() == 0
        tensors = train(args, lines.put if is_first else lambda line: None, **config)
        if is_first:
            results.put([tensor.numpy(force=True) for tensor in tensors])

    def print_lines() -> None:
        for line in iter(lines.get, None):
            print(line, flush=True)

    trainer = ray.train.torch.TorchTrainer(
        work,
        train_loop_config=inputs,
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
        run_config=ray.train.RunConfig(
            storage_path=str(args.out),
            failure_config=ray.train.FailureConfig(max_failures=2),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
        ),
    )
    printer = threading.Thread(target=print_lines, daemon=True)
    printer.start()
    try:
        trainer.fit()
        return [torch.tensor(array) for array in results.get()]
    finally:
        lines.put(None)
        printer.join()
