"""An epoch of PyTorch-BigGraph, as a script for its own environment. It takes a folder and JSON, and prints JSON."""

from __future__ import annotations

import json
import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from torchbiggraph.config import parse_config
from torchbiggraph.train import train_and_report_stats

PARTS = ("warm", "epoch", "again")


class Stopwatch(logging.Handler):
    """Times the workers' training by the log, which leaves out reading the edges, shuffling and checkpoints."""

    def __init__(self) -> None:
        super().__init__()
        self.started = 0.0
        self.seconds: list[float] = []

    def emit(self, record: logging.LogRecord) -> None:
        if "Waiting for workers to perform training" in record.getMessage():
            self.started = record.created
        elif " edges in " in record.getMessage():
            self.seconds.append(record.created - self.started)


def write_graph(folder: Path, n_entity: int, n_relation: int, n_again: int) -> None:
    """A few triples come first, on their own, so that the workers have started when the epoch does."""
    triples = np.load(folder / "triples.npy").astype(np.int64)
    (folder / "entity_count_all_0.txt").write_text(f"{n_entity}\n")
    (folder / "dynamic_rel_count.txt").write_text(f"{n_relation}\n")
    for name, part in zip(PARTS, (triples[-n_again:], triples, triples[:n_again])):
        (folder / name).mkdir()
        with h5py.File(folder / name / "edges_0_0.h5", "w") as file:
            file.attrs["format_version"] = 1
            file["lhs"], file["rel"], file["rhs"] = part.T


def train(folder: Path, settings: dict[str, Any]) -> tuple[float, float]:
    """Returns the triples a second, and the mean loss for a triple and side when it comes again."""
    config = {
        "entity_path": str(folder),
        "edge_paths": [str(folder / name) for name in PARTS],
        "entities": {"all": {"num_partitions": 1}},
        "relations": [{"name": "all", "lhs": "all", "rhs": "all", "operator": "diagonal"}],
        "dynamic_relations": True,
        "global_emb": False,
        "comparator": "dot",
        "loss_fn": "softmax",
        "num_batch_negs": 0,
        "eval_fraction": 0.0,
        "hogwild_delay": 0.0,
    }
    log, stopwatch = logging.getLogger("torchbiggraph"), Stopwatch()
    log.setLevel(logging.DEBUG)
    log.addHandler(stopwatch)
    with tempfile.TemporaryDirectory(dir=folder) as checkpoints:
        reports = train_and_report_stats(parse_config({**config, **settings, "checkpoint_path": checkpoints}))
        _, epoch, again = (stats for _, _, stats, _ in reports)
    log.removeHandler(stopwatch)
    return epoch.count / stopwatch.seconds[1], again.metrics["loss"] / 2


if __name__ == "__main__":
    *sizes, trials = json.loads(sys.argv[2])
    write_graph(Path(sys.argv[1]), *sizes)
    print(json.dumps([train(Path(sys.argv[1]), settings) for settings in trials]))
