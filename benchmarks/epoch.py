"""`python -m benchmarks.epoch`: a whole training epoch, beside PyTorch-BigGraph and PyKEEN."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import raykg
from benchmarks.harness.graphs import Size, skewed_graph
from benchmarks.harness.machine import describe_machine
from benchmarks.harness.scale import Scale
from benchmarks.harness.tables import Table, figure, speedup

SIZE = Size(300_000, 535, 2**20)
DIM, LR, STD = 128, 0.1, 0.1
N_NEGATIVE = 64  # for each triple and side; also the size of a group, since PyTorch-BigGraph ties the two
BATCH_SIZES, PYKEEN_BATCH_SIZES, THREADS = (1024, 4096), (64, 256, 1024), (1, 2)
N_AGAIN = 4096  # a random graph can only be memorised, so the loss is that of triples which come a second time
N_PYKEEN_ROWS = 8192  # its whole epoch takes minutes


class Trial(NamedTuple):
    rate: float
    """Triples a second. A triple counts once for both of its sides."""
    loss: float
    """The mean for a triple and side, when it is trained on a second time."""
    batch_size: int
    n_threads: int


def run(scale: Scale, pbg_python: Path | None = None) -> Table:
    size = SIZE.at(scale)
    graph = skewed_graph(size)
    raykg_epoch(skewed_graph(Size(1000, 5, 2048)), 1024)  # compiles the kernels
    ours = _best(lambda batch_size: raykg_epoch(graph, batch_size), BATCH_SIZES)
    trials = {"raykg": ours}
    if pbg_python:
        trials["PyTorch-BigGraph"] = _best_of_pbg(graph, pbg_python)
    n_rows = max(scale.of(N_PYKEEN_ROWS), 128)
    trials[f"PyKEEN, from {n_rows:,} rows"] = _best(lambda batch: pykeen_part(graph, batch, n_rows), PYKEEN_BATCH_SIZES)
    rows = [
        {
            "Trainer": name,
            "Batch size, threads": f"{trial.batch_size}, {trial.n_threads}",
            "Loss, second time": figure(trial.loss),
            "Seconds": figure(size.n_triple / trial.rate),
            "Triples a second": figure(trial.rate),
            **({"Ratio": "", "Target": ""} if trial is ours else speedup(ours.rate / trial.rate, 1)),
        }
        for name, trial in trials.items()
    ]
    caption = f"An epoch of {size.n_triple:,} triples, with {size.n_entity:,} rows of {DIM}"
    return Table(f"{caption}. An untrained model's loss is {figure(math.log(N_NEGATIVE + 1))}", rows)


def _best(train: Callable[[int], tuple[float, float]], batch_sizes: Sequence[int]) -> Trial:
    before, trials = torch.get_num_threads(), []
    for batch_size, n_threads in itertools.product(batch_sizes, THREADS):
        torch.set_num_threads(n_threads)
        trials.append(Trial(*train(batch_size), batch_size, n_threads))
    torch.set_num_threads(before)
    return max(trials)


def raykg_epoch(graph: raykg.KGDataset, batch_size: int) -> tuple[float, float]:
    """Returns the rate and the loss. Half of a group's negatives stand in for its heads, and half for its tails."""
    table = raykg.train.HostEmbedding(graph.n_entity, DIM, lr=LR, optimizer="row_adagrad", std=STD)
    relations = torch.ones(graph.n_relation_type, DIM, requires_grad=True)
    optimizer = torch.optim.Adagrad([relations], lr=LR)
    negatives = raykg.negatives.Uniform(2 * N_NEGATIVE, group=N_NEGATIVE)
    settings: dict[str, Any] = {"batch_size": batch_size, "corrupt": "tail", "drop_last": True, "num_actors": 0}

    def train(part: raykg.KGDataset) -> tuple[float, float]:
        total, n_triple, started = 0.0, 0, time.perf_counter()
        for batch, rows in table.feed(raykg.TripleLoader(part, negatives=negatives, **settings)):
            loss = _loss(rows["head"], relations.index_select(0, batch.relation), rows["tail"], rows["group_negative"])
            loss.backward()
            table.step()
            optimizer.step()
            optimizer.zero_grad()
            total, n_triple = total + loss.item(), n_triple + batch_size
        return n_triple / (time.perf_counter() - started), total / n_triple / 2

    again = raykg.KGDataset(graph.n_entity, graph.n_relation_type, {"train": graph.triples["train"][:N_AGAIN]})
    return train(graph)[0], train(again)[1]


def _loss(head: Tensor, relation: Tensor, tail: Tensor, negative: Tensor) -> Tensor:
    """DistMult, with the cross-entropy of each tail and of each head among its negatives, summed."""
    for_tail, for_head = head * relation, tail * relation
    true = (for_tail * tail).sum(1)
    queries = torch.stack([side.view(-1, N_NEGATIVE, DIM) for side in (for_tail, for_head)], 1)
    false = queries @ negative.view(-1, 2, N_NEGATIVE, DIM).mT
    scores = torch.cat([true.view(-1, 1, N_NEGATIVE, 1).expand(-1, 2, -1, -1), false], -1)
    return -scores.log_softmax(-1)[..., 0].sum()


def _best_of_pbg(graph: raykg.KGDataset, python: Path) -> Trial:
    same = {"dimension": DIM, "lr": LR, "init_scale": STD, "num_uniform_negs": N_NEGATIVE}
    choices = list(itertools.product(BATCH_SIZES, THREADS))
    trials = [{**same, "batch_size": batch_size, "workers": workers} for batch_size, workers in choices]
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "triples.npy"), graph.triples["train"])
        settings = json.dumps([graph.n_entity, graph.n_relation_type, N_AGAIN, trials])
        command = [str(python), "-I", str(Path(__file__).parent / "peers" / "pbg.py"), folder, settings]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"PyTorch-BigGraph failed:\n{done.stderr}")
    results = json.loads(done.stdout.splitlines()[-1])
    return max(Trial(rate, loss, *choice) for (rate, loss), choice in zip(results, choices))


def pykeen_part(graph: raykg.KGDataset, batch_size: int, n_rows: int) -> tuple[float, float]:
    """Returns the rate and the loss of a second pass over the first rows. A row has one side, so is half a triple."""
    from pykeen.models import DistMult
    from pykeen.training import SLCWATrainingLoop, TrainingCallback
    from pykeen.triples import CoreTriplesFactory

    batch_size = min(batch_size, n_rows // 2)
    ends: list[float] = []

    class Stopwatch(TrainingCallback):
        def post_batch(self, epoch: int, batch: Any, **kwargs: Any) -> None:
            if epoch == 2 and len(batch["positives"]) == batch_size:
                ends.append(time.perf_counter())

    triples = torch.tensor(graph.triples["train"][:n_rows], dtype=torch.int64)
    factory = CoreTriplesFactory(triples, graph.n_entity, graph.n_relation_type)
    model = DistMult(
        triples_factory=factory,
        embedding_dim=DIM,
        loss="crossentropy",
        entity_initializer=lambda rows: torch.nn.init.normal_(rows, std=STD),
        relation_initializer=torch.nn.init.ones_,
        entity_constrainer=None,  # the default normalises the whole table after each step
        regularizer=None,
        random_seed=0,
    )
    # PyKEEN has no option for sparse gradients, without which each step updates the whole table.
    model.entity_representations[0]._embeddings.sparse = True  # noqa: SLF001
    loop = SLCWATrainingLoop(
        model=model,
        triples_factory=factory,
        optimizer=torch.optim.Adagrad(model.parameters(), lr=LR),
        negative_sampler_kwargs={"num_negs_per_pos": N_NEGATIVE},
        automatic_memory_optimization=False,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse invariant")
        losses = loop.train(factory, 2, batch_size, use_tqdm=False, pin_memory=False, callbacks=Stopwatch())
    assert losses
    return (len(ends) - 1) * batch_size / 2 / (ends[-1] - ends[0]), losses[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pbg", type=Path, metavar="PYTHON", help="a Python that has torchbiggraph")
    parser.add_argument("--scale", type=float, default=1.0, help="1 trains on 1,048,576 triples")
    arguments = parser.parse_args()
    print(f"{describe_machine()}.", run(Scale(arguments.scale), arguments.pbg), sep="\n\n")
