"""From a file of labels to arrays of ids, beside pandas and PyKEEN."""

from __future__ import annotations

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

import raykg
from benchmarks.harness.graphs import Size, skewed_graph, write_labelled
from benchmarks.harness.machine import peak_bytes
from benchmarks.harness.scale import Scale
from benchmarks.harness.tables import Table, at_most, figure, millions, speedup

SIZE = Size(n_entity=1_000_000, n_relation=535, n_triple=5_000_000)
OTHER_SIZE = Size(n_entity=100_000, n_relation=535, n_triple=1_000_000)
ROWS_IN_A_FILE = 1000


class Times(NamedTuple):
    seconds: float
    cpu_seconds: float


class Reading(NamedTuple):
    n_entity: int
    import_bytes: int
    peak_bytes: int
    first: Times
    later: Times

    def cells(self) -> dict[str, str]:
        return {
            "Entities found": f"{self.n_entity:,}",
            "After imports, MB": millions(self.import_bytes),
            "Peak, MB": millions(self.peak_bytes),
            "First call, s": figure(self.first.seconds),
            "Later call, s": figure(self.later.seconds),
            "Its CPU, s": figure(self.later.cpu_seconds),
        }


def run(scale: Scale) -> list[Table]:
    with tempfile.TemporaryDirectory() as folder:
        return [_plain_file(SIZE.at(scale), folder), _other_inputs(OTHER_SIZE.at(scale), Path(folder))]


def _plain_file(size: Size, folder: str) -> Table:
    path = write_labelled(skewed_graph(size), folder)
    ours = _in_new_process(_read_with_raykg, path)
    rows = [{"Reader": "`KGDataset.read`", **ours.cells(), "Ratio": "", "Target": ""}]
    for name, read, target in (
        ("pandas, with pyarrow's parser and strings", _read_with_pandas, 2),
        ("PyKEEN's `TriplesFactory.from_path`", _read_with_pykeen, 10),
    ):
        theirs = _in_new_process(read, path)
        rows.append(
            {"Reader": name, **theirs.cells(), **speedup(theirs.later.cpu_seconds / ours.later.cpu_seconds, target)}
        )
    return Table(f"Reading {size.n_triple:,} labelled triples from {millions(path.stat().st_size)} MB of TSV", rows)


def _other_inputs(size: Size, folder: Path) -> Table:
    rows = []
    for name, path, options, peer, target in _written_inputs(size, folder):
        read = partial(raykg.KGDataset.read, **options)
        if not np.array_equal(read(path).triples["train"], peer(path).triples):
            raise RuntimeError(f"raykg and pandas disagree about {name}")
        ours, theirs = (min(_timed(each, path)[1].cpu_seconds for _ in range(3)) for each in (read, peer))
        cells = {"raykg": figure(ours), "pandas": figure(theirs), "raykg over pandas": figure(ours / theirs)}
        rows.append({"Input": name, **cells, "Target": at_most(target, ours / theirs)})
    return Table(f"CPU seconds to read {size.n_triple:,} triples from other inputs", rows)


def _written_inputs(
    size: Size, folder: Path
) -> Iterator[tuple[str, Path, dict[str, Any], Callable[[Path], Any], float]]:
    """Writes each input. Yields its name, its path, raykg's options, the peer, and the most that raykg should take."""
    from benchmarks.peers import pandas_reading as peer

    head, relation, tail = skewed_graph(size).triples["train"].T

    def spelled(before: str, ids: Any, after: str = "") -> pa.Array:
        return pc.binary_join_element_wise(before, pa.array(ids).cast(pa.string()), after, "")

    def write(name: str, table: pa.Table, delimiter: str, top: str = "", quoting: str = "none") -> Path:
        with (folder / name).open("wb") as file:
            file.write(top.encode())
            csv.write_csv(
                table, file, csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style=quoting)
            )
        return folder / name

    labels = pa.table([spelled("Q", head), spelled("P", relation), spelled("Q", tail)], peer.ROLES)
    for start in range(0, len(labels), ROWS_IN_A_FILE):
        write(f"part-{start:09}.tsv", labels[start : start + ROWS_IN_A_FILE], "\t")
    yield f"TSV files of {ROWS_IN_A_FILE:,} rows", folder / "part-*.tsv", {}, peer.read_files, 2

    # The slash before each ">" keeps the order of the labels the same with it and without it.
    iris = [spelled("<http://example.org/resource/", ids, "/>") for ids in (head, relation, tail)]
    statements = pa.table([*iris, pa.repeat(".", len(head))], [*peer.ROLES, "dot"])
    yield "N-Triples", write("graph.nt", statements, " "), {}, peer.read_ntriples, 2

    names = pa.table([spelled('Smith, "J" ', head), labels["relation"], spelled('Smith, "J" ', tail)], peer.ROLES)
    yield (
        "CSV with quotes",
        write("quoted.csv", names, ",", "head,relation,tail\n", "all_valid"),
        {},
        peer.read_csv,
        1.25,
    )

    typed = labels.append_column("x", spelled("type ", head % 10)).append_column("y", spelled("type ", tail % 10))
    path = write("typed.csv", typed, ",", "head,relation,tail,x,y\n")
    yield "CSV with `type_columns`", path, {"type_columns": ("x", "y")}, peer.read_typed, 1.25

    (folder / "openke").mkdir()
    write("openke/train2id.txt", pa.table([head, tail, relation], peer.ROLES), " ", f"{len(head)}\n")
    for kind, count in (("entity", size.n_entity), ("relation", size.n_relation)):
        ids = np.arange(count)
        write(f"openke/{kind}2id.txt", pa.table([spelled(kind, ids), ids], ["label", "id"]), "\t", f"{count}\n")
    yield "OpenKE", folder / "openke", {}, peer.read_openke, 1.25


def _in_new_process(read: Callable[[Path], Reading], path: Path) -> Reading:
    """A process has only one peak of memory, so each reader needs its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(read, path).result()


def _read_with_raykg(path: Path) -> Reading:
    return _measure(raykg.KGDataset.read, path, "n_entity")


def _read_with_pandas(path: Path) -> Reading:
    from benchmarks.peers.pandas_reading import read_tsv

    return _measure(read_tsv, path, "n_entity")


def _read_with_pykeen(path: Path) -> Reading:
    from benchmarks.peers.pykeen import TriplesFactory

    return _measure(TriplesFactory.from_path, path, "num_entities", is_slow=True)


def _measure(read: Callable[[Path], Any], path: Path, entity_count: str, is_slow: bool = False) -> Reading:
    """A first call also loads what its library puts off, such as Numba. For a slow reader, that does not matter."""
    import_bytes = peak_bytes()
    n_entity, first = _timed(lambda path: getattr(read(path), entity_count), path)
    return Reading(n_entity, import_bytes, peak_bytes(), first, first if is_slow else _timed(read, path)[1])


def _timed(read: Callable[[Path], Any], path: Path) -> tuple[Any, Times]:
    started, cpu_started = time.perf_counter(), time.process_time()
    result = read(path)
    return result, Times(time.perf_counter() - started, time.process_time() - cpu_started)
