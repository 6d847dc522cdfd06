"""Prepares generated graphs of two sizes, serves an epoch of each, and reports time and peak memory.

    python -m benchmarks.store [--millions 20 200] [--columns] [--folder DIR]

It exits non-zero if a target is missed. Linux only. docs/performance.md has the method and the figures.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import select
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

N_SHARD, N_RELATION, TRIPLES_PER_LABEL, TRIPLES_PER_FILE = 4, 1000, 10, 5_000_000
MAX_DRIVER_BYTES, MAX_WORKER_BYTES, MAX_GROWTH_OVER_LINEAR = 1e9, 3e9, 1.3
EXTRA = {"time": 3, "weight": 4}
RING_BYTES, SAMPLE_SECONDS = 256 << 20, 0.5


def generate(folder: Path, n_triple: int, has_columns: bool) -> None:
    """TSV files of uniform draws, so that a chunk repeats few labels. Files that are there already are kept."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv

    folder.mkdir(parents=True, exist_ok=True)
    entities = "entity/Q", n_triple // TRIPLES_PER_LABEL
    for first in range(0, n_triple, TRIPLES_PER_FILE):
        file, rng = folder / f"{first:012}.tsv", np.random.default_rng(first)
        if file.exists():
            continue
        size = min(TRIPLES_PER_FILE, n_triple - first)
        columns = [
            pc.binary_join_element_wise(prefix, pa.array(rng.integers(n_label, size=size)).cast(pa.string()), "")
            for prefix, n_label in (entities, ("P", N_RELATION), entities)
        ]
        if has_columns:  # The times are text, with as many values as there are entities.
            columns += [pa.array(rng.integers(entities[1], size=size), pa.timestamp("s")).cast(pa.string())]
            columns += [pa.array(rng.random(size).round(3))]
        options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
        csv.write_csv(pa.table(columns, names=list("hrtxy")[: len(columns)]), folder / ".partial", options)
        (folder / ".partial").rename(file)


def drive(source: Path, out: Path, has_columns: bool) -> None:
    """What a user's script does. It prints its results, then waits while its processes are measured a last time."""
    import raykg
    from raykg.local_ray import local_ray

    with local_ray():
        started = time.perf_counter()
        store = raykg.prepare(source, out, N_SHARD, extra=EXTRA if has_columns else None)
        prepared = time.perf_counter()
        triples = store.triples("train")
        negatives = raykg.RandomShardedNegativeSampler(32, store.sharding, 0, "t", False, flat_negative_format=True)
        sampler = raykg.RigidShardedBatchSampler(triples, negatives, shard_bs=4096, batches_per_step=8, seed=0)
        with raykg.Loader(sampler, num_actors=N_SHARD, buffer_bytes=RING_BYTES) as loader:
            n_served = 0
            for batch in loader:
                n_served += int(batch.triple_mask.numpy().sum())
                for tensor in batch.values():
                    tensor.numpy().max()  # as for a trainer, all of the ring then counts as this process's memory
            seconds = {"prepare": prepared - started, "epoch": time.perf_counter() - prepared}
            print(json.dumps({"labels": store.n_entity, "served": n_served, "seconds": seconds}), flush=True)
            sys.stdin.read()


class Peaks:
    """The kernel's high-water marks of resident memory, which count mapped files and shared memory too."""

    def __init__(self, driver: int) -> None:
        self._driver = psutil.Process(driver)
        self._kinds: dict[int, str] = {}
        self._bytes: dict[int, int] = {}
        self._cpu_seconds: dict[int, float] = {}
        self._in_use_before = _bytes_in_use()
        self.machine_bytes = 0
        """The most by which the whole machine's memory in use has grown. It counts shared memory once."""

    def sample(self) -> None:
        self.machine_bytes = max(self.machine_bytes, _bytes_in_use() - self._in_use_before)
        for process in [self._driver, *self._driver.children(recursive=True)]:
            with contextlib.suppress(psutil.Error, OSError, IndexError):  # it has just ended
                status = Path(f"/proc/{process.pid}/status").read_text()
                self._bytes[process.pid] = int(status.split("VmHWM:")[1].split()[0]) << 10
                self._cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
                title = process.cmdline()[0]
                if process == self._driver:
                    self._kinds[process.pid] = "driver"
                elif title.startswith("ray::"):
                    self._kinds[process.pid] = "actors" if "Actor" in title else "task workers"

    def cpu_seconds(self) -> float:
        return sum(self._cpu_seconds.values())

    def by_kind(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {"driver": [], "task workers": [], "actors": []}
        for pid, kind in self._kinds.items():
            found[kind].append(self._bytes[pid])
        return found


def _bytes_in_use() -> int:
    memory = psutil.virtual_memory()
    return int(memory.total - memory.available)


def watch(module: str, *arguments: str) -> tuple[dict[str, Any], Peaks]:
    """Runs a fresh driver until it prints its results, and gives them with what its processes used."""
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        assert driver.stdout is not None
        peaks, is_done = Peaks(driver.pid), False
        while not is_done:
            is_done = bool(select.select([driver.stdout], [], [], SAMPLE_SECONDS)[0])
            peaks.sample()
        line, _ = driver.communicate()
    if driver.returncode:
        sys.exit(f"the driver failed with status {driver.returncode}")
    return json.loads(line), peaks


def measure(source: Path, out: Path, n_triple: int, has_columns: bool) -> tuple[float, list[str]]:
    """Runs a fresh driver and prints its figures. Gives its seconds, and the targets that it missed."""
    result, peaks = watch("benchmarks.store", "--drive", str(source), str(out), *["--columns"] * has_columns)
    memory = peaks.by_kind()
    print(f"{n_triple:,} triples, {result['labels']:,} entity labels")
    print(f"  {'on disk':14}input {gigabytes(source)}, store {gigabytes(out)}")
    for stage, seconds in result["seconds"].items():
        print(f"  {stage:14}{seconds:.1f} s")
    for kind, sizes in memory.items():
        print(f"  {kind:14}{', '.join(f'{size / 1e9:.2f}' for size in sorted(sizes, reverse=True))} GB", flush=True)
    targets = {
        "every triple served": result["served"] == n_triple,
        "driver under 1 GB": max(memory["driver"]) < MAX_DRIVER_BYTES,
        "every worker under 3 GB": max(memory["task workers"] + memory["actors"]) < MAX_WORKER_BYTES,
    }
    return sum(result["seconds"].values()), [target for target, is_met in targets.items() if not is_met]


def gigabytes(folder: Path) -> str:
    return f"{sum(file.stat().st_size for file in folder.rglob('*')) / 1e9:.2f} GB"


def compare(folder: Path, sizes: list[int], has_columns: bool, generate_only: bool) -> list[str]:
    """Gives the targets that were missed."""
    inputs = {n_triple: folder / f"input-{n_triple}{'-with-columns' * has_columns}" for n_triple in sizes}
    for n_triple in sizes:
        generate(inputs[n_triple] / "train", n_triple, has_columns)
    if generate_only:
        return []
    times, missed = [], []
    for n_triple in sizes:
        out = Path(tempfile.mkdtemp(prefix="store-", dir=folder))
        try:
            seconds, its_misses = measure(inputs[n_triple], out, n_triple, has_columns)
        finally:
            shutil.rmtree(out)
        times.append(seconds)
        missed += its_misses
    growth, limit = times[1] / times[0], MAX_GROWTH_OVER_LINEAR * sizes[1] / sizes[0]
    print(f"time grew {growth:.1f} times, for {sizes[1] / sizes[0]:g} times the triples")
    return missed + [f"growth of at most {limit:g} times"] * (growth > limit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--millions", nargs=2, type=float, default=[20, 200], help="the two numbers of triples")
    parser.add_argument("--columns", action="store_true", help="give each triple a time and a weight")
    parser.add_argument("--folder", type=Path, help="keeps the inputs for another run; by default a temporary one")
    parser.add_argument("--generate-only", action="store_true", help="only write the inputs")
    parser.add_argument("--drive", nargs=2, type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.drive:
        drive(*given.drive, given.columns)
        return
    with tempfile.TemporaryDirectory() as temporary:
        sizes = [round(millions * 1e6) for millions in given.millions]
        missed = compare(given.folder or Path(temporary), sizes, given.columns, given.generate_only)
    if missed:
        sys.exit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
