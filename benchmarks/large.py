"""Prepares a very large generated graph, serves an epoch in each layout, and reports time, disk and memory.

    python -m benchmarks.large [--millions 1000] [--entities 90] [--folder DIR]

It exits non-zero if a target is missed. Linux only. docs/performance.md has the method and the figures.
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.store import MAX_DRIVER_BYTES, RING_BYTES, TRIPLES_PER_FILE, gigabytes, watch
from raykg.graph.shards import TRIPLE_BYTES

N_SHARD, N_ACTORS, N_RELATION = 16, 4, 1387
PROCESSES_BYTES = 2e9  # for Ray, the driver, its ring and the actors
RAYS_SHARE_OF_MEMORY = 0.8  # about as much as it can give to actors on an idle machine


def generate(folder: Path, n_triple: int, n_entity: int) -> None:
    """Files of uniformly drawn ids."""
    folder.mkdir(parents=True)
    for first in range(0, n_triple, TRIPLES_PER_FILE):
        rng, size = np.random.default_rng(first), min(TRIPLES_PER_FILE, n_triple - first)
        columns = [rng.integers(n_id, size=size, dtype=np.int32) for n_id in (n_entity, N_RELATION, n_entity)]
        np.save(folder / f"{first:012}.npy", np.column_stack(columns))


def make_loader(stage: str, store: Any) -> Any:
    import raykg

    options = {"num_actors": N_ACTORS, "buffer_bytes": RING_BYTES, "timeout": 1800}
    if stage == "plain":
        negatives = raykg.negatives.Uniform(512, shared=True)
        return raykg.TripleLoader(store, batch_size=65536, negatives=negatives, return_triple_idx=True, **options)
    shared = raykg.RandomShardedNegativeSampler(32, store.sharding, 0, "t", False, flat_negative_format=True)
    sizes = {"shard_bs": 4096, "batches_per_step": 8}
    sampler = raykg.RigidShardedBatchSampler(store.triples("train"), shared, seed=0, return_triple_idx=True, **sizes)
    return raykg.Loader(sampler, **options)


def count_epoch(loader: Any, n_triple: int) -> dict[str, int]:
    """How many triples an epoch has, and how many distinct ones, which takes a bit for each."""
    import numba

    @numba.njit(boundscheck=True)
    def mark(seen: Any, rows: Any) -> int:
        n_new = 0
        for row in rows:
            n_new += 1 - (seen[row >> 3] >> (row & 7) & 1)
            seen[row >> 3] |= 1 << (row & 7)
        return n_new

    seen, counts = np.zeros(n_triple // 8 + 1, np.uint8), {"served": 0, "distinct": 0}
    for batch in loader:
        rows = batch.triple_idx.numpy()
        rows = rows[batch.triple_mask.numpy()] if "triple_mask" in batch else rows
        counts["served"] += len(rows)
        counts["distinct"] += int(mark(seen, rows))
        for tensor in batch.values():
            tensor.numpy().max()  # as for a trainer, all of the ring then counts as this process's memory
    return counts


def drive(stage: str, source: Path, out: Path, n_triple: int) -> None:
    """What a user's script does. It prints its results, then waits while its processes are measured a last time."""
    import raykg
    from raykg.local_ray import local_ray

    def report(**results: int) -> None:
        print(json.dumps({"seconds": time.perf_counter() - started, **results}), flush=True)
        sys.stdin.read()

    with local_ray(object_store_memory=1 << 29):
        started = time.perf_counter()
        if stage == "prepare":
            report(entities=raykg.prepare(source, out, N_SHARD).n_entity)
            return
        with make_loader(stage, raykg.open_store(out)) as loader:
            report(**count_epoch(loader, n_triple), ring=loader.stats()["ring_bytes"])


def measure(stage: str, source: Path, out: Path, n_triple: int) -> list[str]:
    """Runs a fresh driver and prints its figures. Gives the targets that it missed."""
    result, peaks = watch("benchmarks.large", f"--millions={n_triple / 1e6}", "--drive", stage, str(source), str(out))
    seconds, ring, memory = result.pop("seconds"), result.pop("ring", 0), peaks.by_kind()
    print(f"{stage}: {', '.join(f'{count:,} {name}' for name, count in result.items())}")
    print(f"  {'time':14}{seconds:.0f} s, and {peaks.cpu_seconds():.0f} s of CPU in all processes")
    print(f"  {'ring':14}{ring / 1e9:.2f} GB")
    for kind, sizes in memory.items():
        print(f"  {kind:14}{max(sizes, default=0) / 1e9:.2f} GB at most", flush=True)
    print(f"  {'machine':14}{peaks.machine_bytes / 1e9:.2f} GB more in use at most", flush=True)
    targets = {"every triple served once": stage == "prepare" or result["served"] == result["distinct"] == n_triple}
    if stage == "plain":  # This driver builds the node's one copy, which counts in every process that maps it.
        targets["no triple held twice"] = peaks.machine_bytes < 1.1 * TRIPLE_BYTES * n_triple + PROCESSES_BYTES
    else:
        targets["driver under 1 GB besides its ring"] = max(memory["driver"]) - ring < MAX_DRIVER_BYTES
    return [f"{stage}: {target}" for target, is_met in targets.items() if not is_met]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--millions", type=float, default=1000, help="the number of triples")
    parser.add_argument("--entities", type=float, default=90, help="in millions too")
    parser.add_argument("--folder", type=Path, help="keeps the store for another run; by default a temporary one")
    parser.add_argument("--drive", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    n_triple, missed = round(given.millions * 1e6), []
    if given.drive:
        stage, source, out = given.drive
        drive(stage, Path(source), Path(out), n_triple)
        return
    with tempfile.TemporaryDirectory() as temporary:
        source, out = Path(temporary, "graph"), Path(given.folder or temporary, f"store-{n_triple}")
        if not (out / "manifest.json").exists():
            generate(source / "train", n_triple, round(given.entities * 1e6))
            missed += measure("prepare", source, out, n_triple)
            print(f"  {'on disk':14}input {gigabytes(source)}, store {gigabytes(out)}", flush=True)
            shutil.rmtree(source)
        missed += measure("plain", source, out, n_triple)
        if (needed := 2 * TRIPLE_BYTES * n_triple) < RAYS_SHARE_OF_MEMORY * psutil.virtual_memory().total:
            missed += measure("sharded", source, out, n_triple)
        else:
            print(f"sharded: left out, since Ray could not reserve the partitions' {needed / 1e9:.1f} GB")
    if missed:
        sys.exit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
