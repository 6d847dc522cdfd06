"""History, entity features, `extend` and single predictions, each beside the same work in pandas, NumPy or torch."""

from __future__ import annotations

import copy
import itertools
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Tuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from pyarrow import csv

import raykg
from benchmarks.harness.graphs import Size, skewed_graph
from benchmarks.harness.scale import Scale
from benchmarks.harness.tables import Table, at_most, figure

SIZE = Size(n_entity=250_000, n_relation=120, n_triple=2_000_000)
N_DAYS, WINDOW, DIM, BATCH_SIZE, N_BATCHES, N_CALLS = 365, 3, 48, 2048, 90, 20
TARGET = 1.25

# A title, raykg's way and the way by hand. Both return the same arrays.
Work = Tuple[str, Callable[[], Any], Callable[[], Any]]


def run(scale: Scale) -> Iterator[Table]:
    """It is a generator, since `prepare` needs Ray."""
    sizes, n_threads = [SIZE.at(Scale(scale.factor / 10)), SIZE.at(scale)], torch.get_num_threads()
    torch.set_num_threads(1)  # Its idle threads spin, which would count as work.
    small, large = (_measure(size, scale) for size in sizes)
    torch.set_num_threads(n_threads)
    rows = [
        {
            "Work": title,
            "raykg, CPU ms": figure(1000 * ours),
            "By hand, CPU ms": figure(1000 * theirs),
            "Ratio": figure(ours / theirs),
            "Ratio at a tenth": figure(small[title][0] / small[title][1]),
            "Target": at_most(TARGET, ours / theirs),
        }
        for title, (ours, theirs) in large.items()
    ]
    yield Table(f"{sizes[1].n_triple:,} triples among {sizes[1].n_entity:,} entities, with raykg and by hand", rows)


def _measure(size: Size, scale: Scale) -> dict[str, tuple[float, float]]:
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for title, ours, theirs in works(size, Path(folder)):
            for own, other in zip(ours(), theirs()):  # which also warms both up
                np.testing.assert_allclose(
                    np.asarray(own), np.asarray(other), rtol=1e-5 * ("predict" in title), err_msg=title
                )
            readings = [(_cpu_seconds(ours), _cpu_seconds(theirs)) for _ in range(scale.repeats)]
            seconds[title] = tuple(np.median(readings, axis=0))
    return seconds


def _cpu_seconds(way: Callable[[], object]) -> float:
    started = time.process_time()
    way()
    return time.process_time() - started


def works(size: Size, folder: Path) -> Iterator[Work]:
    rng, triples = np.random.default_rng(0), skewed_graph(size).triples["train"]
    labels = {
        "entity_dict": pa.array(f"Q{number}" for number in rng.permutation(size.n_entity)),
        "relation_dict": pa.array(f"P{number}" for number in range(size.n_relation)),
    }
    make = partial(raykg.KGDataset, size.n_entity, size.n_relation, {"train": triples}, **labels)
    days, vectors = rng.integers(N_DAYS, size=size.n_triple), rng.standard_normal((size.n_entity, DIM), np.float32)
    graph, timed, described = make(), make(time={"train": np.sort(days)}), make(features={"x": vectors})
    store = raykg.prepare(make(time={"train": np.sort(days)}, features={"x": vectors}), folder / "store", 1)

    yield _history("`history` of each day, from rows in order", timed)
    yield _history("`history` of each day, from rows in no order", make(time={"train": days}))
    yield _history("`history` of each day, from a store", store)
    yield _by_time(timed)
    yield from _reading_features(graph, vectors, folder)
    yield _serving_features(f"{N_BATCHES} batches with features", described)
    yield _serving_features(f"{N_BATCHES} batches with features, from a store", store)
    yield from _extending(graph, described, folder)
    yield _predicting(graph, torch.from_numpy(vectors))


def _last(results: Iterable[Any]) -> Any:
    return deque(results, maxlen=1)[0]


def _history(title: str, graph: Any) -> Work:
    """Both ways sort first. By hand, each day's rows are then views, where raykg gives copies that may be changed."""

    def ours() -> Any:
        unsorted = copy.copy(graph)
        return _last(unsorted.history("train", day, WINDOW) for day in range(N_DAYS)).values()

    def by_hand() -> Any:
        times = graph.read_column("train", "time")
        order = np.argsort(times, kind="stable")
        ids, times = torch.from_numpy(graph.read_triples("train").take(order, axis=0)).long(), times[order]
        columns = *ids.T, torch.from_numpy(times)
        windows = (slice(*times.searchsorted([day - WINDOW, day])) for day in range(N_DAYS))
        return _last([column[rows] for column in columns] for rows in windows)

    return title, ours, by_hand


def _by_time(graph: raykg.KGDataset) -> Work:
    """The two shuffle differently, so the sizes of their batches are compared."""

    def ours() -> Any:
        loader = raykg.TripleLoader(graph, batch_size=BATCH_SIZE, by_time=True, num_actors=0)
        return [sorted(batch.time.shape[0] for batch in loader)]

    def by_hand() -> Any:
        rng, times = np.random.default_rng(0), graph.extra["train"]["time"]
        days = map(rng.permutation, np.split(np.argsort(times, kind="stable"), np.bincount(times).cumsum()))
        batches = [rows[start : start + BATCH_SIZE] for rows in days for start in range(0, len(rows), BATCH_SIZE)]
        rng.shuffle(batches)
        made = (
            (torch.from_numpy(graph.triples["train"].take(rows, axis=0)).long(), torch.from_numpy(times[rows]))
            for rows in batches
        )
        return [sorted(batch[1].shape[0] for batch in made)]

    return "An epoch with `by_time=True`", ours, by_hand


def _as_table(labels: pa.Array, vectors: NDArray[Any]) -> pa.Table:
    return pa.table({"label": labels, "x": pa.FixedSizeListArray.from_arrays(vectors.ravel(), DIM)})


def _read_vectors(path: Path) -> tuple[Any, NDArray[Any]]:
    table = pq.read_table(path)
    return table["label"], pc.list_flatten(table["x"]).to_numpy().reshape(-1, DIM)


def _reading_features(graph: raykg.KGDataset, vectors: NDArray[Any], folder: Path) -> Iterator[Work]:
    """Each source but the array has its rows in another order than the graph's."""
    entities, order = graph.entity_dict.to_arrow(), np.random.default_rng(1).permutation(len(vectors))
    labels, rows = entities.take(order), vectors[order]
    columns = pa.table({"label": labels, **{f"x{i}": column for i, column in enumerate(rows.T)}})
    frame, by_label = columns.to_pandas(), dict(zip(labels.to_pylist(), rows))
    pq.write_table(_as_table(labels, rows), folder / "x.parquet")
    csv.write_csv(columns, folder / "x.csv")
    np.save(folder / "x.npy", vectors)

    def ours(source: Any) -> Callable[[], Any]:
        return lambda: [raykg.KGDataset.read(graph, features={"x": source}).features["x"]]

    def joined(its_labels: Any, values: NDArray[Any]) -> Any:
        return [values.take(pc.index_in(entities, its_labels).to_numpy(), axis=0)]

    def of_frame(table: pd.DataFrame) -> Any:
        return joined(pa.array(table["label"]), table.iloc[:, 1:].to_numpy(np.float32))

    path = folder / "x"
    for title, source, by_hand in [
        ("Parquet", path.with_suffix(".parquet"), lambda file: joined(*_read_vectors(file))),
        ("CSV", path.with_suffix(".csv"), lambda file: of_frame(pd.read_csv(file, engine="pyarrow"))),
        ("a `.npy` file", path.with_suffix(".npy"), lambda file: [np.load(file)]),
        ("a DataFrame", frame, of_frame),
        ("a dict", by_label, lambda given: [np.array([given[label] for label in entities.to_pylist()])]),
    ]:
        yield f"Features from {title}", ours(source), partial(by_hand, source)


def _serving_features(title: str, graph: Any) -> Work:
    """Unshuffled, so that both ways make the same batches."""

    def ours() -> Any:
        loader = raykg.TripleLoader(graph, batch_size=BATCH_SIZE, features=["x"], shuffle=False, num_actors=0)
        batch = _last(itertools.islice(loader, N_BATCHES))
        return batch.n_id, batch.head_index, batch.x

    def batch_of(rows: NDArray[Any]) -> Any:
        n_id, index = np.unique(rows[:, ::2].astype(np.int64).ravel(), return_inverse=True)
        return [torch.from_numpy(each) for each in (n_id, index[::2], graph.features["x"].take(n_id, axis=0))]

    def by_hand() -> Any:
        triples = graph.read_triples("train")[: N_BATCHES * BATCH_SIZE]
        return _last(batch_of(triples[start : start + BATCH_SIZE]) for start in range(0, len(triples), BATCH_SIZE))

    return title, ours, by_hand


def _extending(graph: raykg.KGDataset, described: raykg.KGDataset, folder: Path) -> Iterator[Work]:
    """The file has a tenth as many triples as the graph, and a tenth of its tails are new entities."""
    old = graph.triples["train"]
    entities, relations = (pd.Series(each.to_arrow().to_pandas()) for each in (graph.entity_dict, graph.relation_dict))
    ids = np.random.default_rng(2).permuted(old[: len(old) // 10], axis=0)
    table = pd.DataFrame({i: each.to_numpy()[ids[:, i]] for i, each in enumerate((entities, relations, entities))})
    added = [f"N{number}" for number in range(len(table[::10]))]
    table.loc[::10, 2] = added
    table.to_csv(path := folder / "new.tsv", sep="\t", header=False, index=False)
    vectors = np.random.default_rng(3).standard_normal((len(added), DIM), np.float32)
    pq.write_table(_as_table(pa.array(added), vectors), features := folder / "new.parquet")

    def numbered(known: pd.Series, labels: pd.Series) -> tuple[NDArray[Any], pd.Index]:
        places, distinct = pd.factorize(labels, sort=True)
        lasting, every = pd.factorize(pd.concat([known, distinct.to_series()]))
        return lasting[len(known) :].astype(np.int32)[places], every

    def by_hand(with_features: bool) -> Any:
        new = pd.read_csv(path, sep="\t", header=None, engine="pyarrow")
        ends, every = numbered(entities, pd.concat([new[0], new[2]]))
        rows = np.column_stack([ends[: len(new)], numbered(relations, new[1])[0], ends[len(new) :]])
        if not with_features:
            return [np.concatenate([old, rows])]
        labels, values = _read_vectors(features)
        values = values[pc.index_in(pa.array(every[len(entities) :]), labels).to_numpy()]
        return np.concatenate([old, rows]), np.concatenate([described.features["x"], values])

    def ours(base: raykg.KGDataset, **options: Any) -> Any:
        grown = base.extend(path, **options)
        return grown.triples["train"], *grown.features.values()

    yield "`extend` by a tenth, from TSV", partial(ours, graph), partial(by_hand, False)
    yield "The same, with features", partial(ours, described, features={"x": features}), partial(by_hand, True)


def _predicting(graph: raykg.KGDataset, entities: torch.Tensor) -> Work:
    """Neither way's index of the known triples is timed. By hand, one product reads the table in place."""
    triples = graph.triples["train"].astype(np.int64)
    relations = torch.randn(graph.n_relation_type, DIM, generator=torch.Generator().manual_seed(0))
    known = np.sort((triples[:, 0] * len(relations) + triples[:, 1]) * len(entities) + triples[:, 2])
    asked = triples[:N_CALLS, :2].tolist()
    named = [{"head": graph.entity_dict[head], "relation": graph.relation_dict[relation]} for head, relation in asked]

    def score(queries: raykg.SampleList, candidates: torch.Tensor) -> torch.Tensor:
        return (entities[queries.entity] * relations[queries.relation]) @ entities.index_select(0, candidates).T

    def ours() -> Any:
        return [raykg.predict(score, graph, **query, progress=False)["score"] for query in named]

    def best(head: int, relation: int) -> torch.Tensor:
        scores, lowest = (
            entities @ (entities[head] * relations[relation]),
            (head * len(relations) + relation) * len(entities),
        )
        scores[known[slice(*known.searchsorted([lowest, lowest + len(entities)]))] - lowest] = -torch.inf
        return scores.topk(10).values

    return f"{N_CALLS} calls of `predict`, one query each", ours, lambda: list(itertools.starmap(best, asked))
