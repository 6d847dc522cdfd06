"""From a file of labels to arrays of ids, beside PyKEEN."""

from __future__ import annotations

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import raykg
from benchmarks.harness.graphs import Size, skewed_graph, write_labelled
from benchmarks.harness.machine import peak_bytes
from benchmarks.harness.scale import Scale
from benchmarks.harness.tables import Table, figure, millions, speedup

SIZE = Size(n_entity=1_000_000, n_relation=535, n_triple=5_000_000)
TARGET = 10


class Reading(NamedTuple):
    n_entity: int
    seconds: float
    import_bytes: int
    peak_bytes: int

    def cells(self) -> dict[str, str]:
        return {
            "Entities found": f"{self.n_entity:,}",
            "After imports, MB": millions(self.import_bytes),
            "Peak, MB": millions(self.peak_bytes),
            "Seconds": figure(self.seconds),
        }


def run(scale: Scale) -> list[Table]:
    size = SIZE.at(scale)
    with tempfile.TemporaryDirectory() as folder:
        path = write_labelled(skewed_graph(size), folder)
        caption = f"Reading {size.n_triple:,} labelled triples from {millions(path.stat().st_size)} MB of TSV"
        ours, theirs = _in_new_process(_read_with_raykg, path), _in_new_process(_read_with_pykeen, path)
    rows = [
        {"Reader": "`KGDataset.read`", **ours.cells(), **speedup(theirs.seconds / ours.seconds, TARGET)},
        {"Reader": "PyKEEN's `TriplesFactory.from_path`", **theirs.cells()},
    ]
    return [Table(caption, rows)]


def _in_new_process(read: Callable[[Path], Reading], path: Path) -> Reading:
    """A process has only one peak of memory, so each reader needs its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(read, path).result()


def _read_with_raykg(path: Path) -> Reading:
    return _measure(raykg.KGDataset.read, path, "n_entity")


def _read_with_pykeen(path: Path) -> Reading:
    from benchmarks.peers.pykeen import TriplesFactory

    return _measure(TriplesFactory.from_path, path, "num_entities")


def _measure(read: Callable[[Path], Any], path: Path, entity_count: str) -> Reading:
    import_bytes, started = peak_bytes(), time.perf_counter()
    graph = read(path)
    return Reading(getattr(graph, entity_count), time.perf_counter() - started, import_bytes, peak_bytes())
