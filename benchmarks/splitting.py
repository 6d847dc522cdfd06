"""`python -m benchmarks.splitting`: a split by pair, beside one by triple, and beside the obvious NumPy. Linux only."""

from __future__ import annotations

import argparse
import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import raykg
from benchmarks.harness.graphs import WIKIKG2, Size, skewed_graph
from benchmarks.harness.machine import describe_machine, peak_bytes
from benchmarks.harness.scale import Scale
from benchmarks.harness.tables import Table, at_most, figure, millions

SHARES = (0.8, 0.1, 0.1)
TARGET = 1.5  # by pair, in times the cost of by triple
WAYS = {"triple": '`split_by="triple"`', "pair": '`split_by="pair"`', "numpy": "NumPy, by pair"}


def run(scale: Scale) -> list[Table]:
    sizes = [WIKIKG2.at(Scale(scale.factor / 10)), WIKIKG2.at(scale)]
    rows, by_pair = [], []
    for size in sizes:
        costs = {way: _in_new_process(way, size, scale.repeats) for way in WAYS}
        by_pair.append(costs["pair"][0])
        for way, (seconds, n_bytes) in costs.items():
            ratios = seconds / costs["triple"][0], n_bytes / max(costs["triple"][1], 1)
            rows.append(
                {
                    "Triples to split": f"{size.n_triple:,}",
                    "Split": WAYS[way],
                    "Seconds": figure(seconds),
                    "Added peak, MB": millions(n_bytes),
                    "Time and memory, by triple = 1": ", ".join(map(figure, ratios)),
                    "Target": at_most(TARGET, max(ratios)) if way == "pair" else "",
                }
            )
    small, large = (size.n_triple * math.log(size.n_triple) for size in sizes)
    growth = by_pair[1] / by_pair[0]
    caption = f"Splitting in memory. By pair, ten times the triples take {figure(growth)} times as long"
    return [Table(f"{caption} (n log n: {at_most(large / small, growth)})", rows)]


def _in_new_process(way: str, size: Size, repeats: int) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, way, size, repeats).result()


def _measure(way: str, size: Size, repeats: int) -> tuple[float, int]:
    """Returns the median seconds, and what the first split adds to the memory that the graph takes."""
    graph, seconds, peaks = skewed_graph(size), [], []
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak, which generating the graph has raised
    before = peak_bytes()
    for _ in range(repeats):
        started = time.perf_counter()
        if way == "numpy":
            _split_with_numpy(graph.triples["train"], graph.n_entity)
        else:
            raykg.KGDataset.read(graph, split=SHARES, split_by=way)
        seconds.append(time.perf_counter() - started)
        peaks.append(peak_bytes())
    return float(np.median(seconds)), peaks[0] - before


def _split_with_numpy(triples: NDArray[np.int32], n_entity: int) -> list[NDArray[np.int32]]:
    """Numbers the pairs and draws a split for each. It does less, since train may then lack an entity."""
    ends = np.sort(triples[:, ::2], axis=1).astype(np.int64)
    pairs, pair_of = np.unique(ends[:, 0] * n_entity + ends[:, 1], return_inverse=True)
    parts = np.random.default_rng(0).choice(3, len(pairs), p=SHARES)[pair_of]
    return [triples[parts == part] for part in range(3)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="1 splits 1.6M and 16M triples")
    print(f"{describe_machine()}.", *run(Scale(parser.parse_args().scale)), sep="\n\n")
