"""Measures the memory that a store's triples and a filter's index take on a node, under one rank and under several.

    python -m benchmarks.ranks [--millions 16] [--ranks 4] [--actors 1]

Under torchrun, each rank first serves a tiny graph, and then the store. The graph and index bytes are the growth of all
their processes in between. Then rank 0 is killed, and no process may be left. It exits non-zero if a target is missed.
Linux only.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import raykg
from raykg.local_ray import local_ray

MOST_GROWTH, N_RELATION, TRIPLES_PER_ENTITY = 1.3, 100, 16
SHARED_FILE = "/memfd:raykg.shared"


def held_bytes(processes: list[psutil.Process]) -> int:
    """Their memory, with each page counted once. A shared file counts whole, since not all of it need be mapped."""
    mapped, files = 0, {}
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            mapped += sum(each.pss for each in process.memory_maps() if not each.path.startswith(SHARED_FILE))
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(link).startswith(SHARED_FILE):
                        files[link.stat().st_ino] = link.stat().st_size
    return mapped + sum(files.values())


def serve(path: Path, num_actors: int) -> None:
    """One rank's script."""
    import torch.distributed as dist

    dist.init_process_group("gloo")
    store, launcher, held = raykg.open_store(path), psutil.Process(os.getppid()), []
    tiny = raykg.KGDataset(store.n_entity, N_RELATION, {"train": draw(1 << 16, store.n_entity)})
    options: dict[str, Any] = {"batch_size": 1024, "negatives": 8, "filter": "all", "buffer_bytes": 2 << 20}
    with raykg.PartitionPool(store, num_actors) as pool:
        for graph in (tiny, store):
            with raykg.TripleLoader(graph, pool=pool, timeout=1800, **options) as loader:
                list(itertools.islice(loader, 200))
                dist.barrier()
                processes = launcher.children(recursive=True)
                held.append(held_bytes(processes) if dist.get_rank() == 0 else 0)
                if graph is store and dist.get_rank() == 0:
                    started = [(each.pid, each.create_time()) for each in processes]
                    path.with_name("result").write_text(json.dumps({"bytes": held[1] - held[0], "started": started}))
                    os.kill(os.getpid(), signal.SIGKILL)
                dist.barrier()


def draw(n_triple: int, n_entity: int) -> Any:
    return np.random.default_rng(0).integers([n_entity, N_RELATION, n_entity], size=(n_triple, 3), dtype=np.int32)


def measure(store: Path, n_ranks: int, num_actors: int) -> tuple[int, list[str]]:
    """The graph and index bytes, and the processes that outlived their ranks."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        place = ["--master_addr", "127.0.0.1", "--master_port", str(free.getsockname()[1])]
    script = ["-m", "benchmarks.ranks", "--serve", str(store), "--actors", str(num_actors)]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", str(n_ranks), *place, *script]
    ended = subprocess.run(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, check=False)
    report = store.with_name("result")
    if not report.exists():
        sys.exit(ended.stderr.decode())
    result = json.loads(report.read_text())
    report.unlink()
    running = psutil.process_iter(["create_time"])
    left = [each for each in running if [each.pid, each.info["create_time"]] in result["started"]]
    left = psutil.wait_procs(left, timeout=20)[1]
    return result["bytes"], [each.name() for each in left if each.status() != psutil.STATUS_ZOMBIE]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--millions", type=float, default=16, help="of triples")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--actors", type=int, default=1, help="for each rank")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        serve(given.serve, given.actors)
        return
    n_triple = int(given.millions * 1e6)
    n_entity = n_triple // TRIPLES_PER_ENTITY
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        with local_ray():
            raykg.prepare(raykg.KGDataset(n_entity, N_RELATION, {"train": draw(n_triple, n_entity)}), store, 4)
        (one, left_by_one), (all_, left) = (measure(store, n_ranks, given.actors) for n_ranks in (1, given.ranks))
    print(f"1 rank: {one / 1e6:,.0f} MB. {given.ranks} ranks: {all_ / 1e6:,.0f} MB, or {all_ / one:.2f} times as much.")
    print(f"Processes left after a kill: {', '.join(left_by_one + left) or 'none'}.")
    sys.exit(all_ > MOST_GROWTH * one or bool(left_by_one + left))


if __name__ == "__main__":
    main()
