"""Embeddings by label. Parquet keeps a label such as 00260881 as text, which a CSV reader would make a number."""

from __future__ import annotations

import contextlib
import os
import posixpath
import uuid
from collections.abc import Mapping
from typing import Any, Union

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from pyarrow import fs

from raykg.graph.labels import Labels
from raykg.readers.locations import resolve
from raykg.store.opening import open_graph

Table = Union[torch.Tensor, NDArray[Any]]

_VALUES_AT_A_TIME = 1 << 24


def save_embeddings(
    folder: str | os.PathLike[str],
    graph: Any,
    entities: Table | torch.nn.Embedding,
    relations: Table | torch.nn.Embedding,
) -> None:
    """Writes `entities.parquet` and `relations.parquet`, with a row for each id, in order of id.

    Each has the columns `label`, as text, if the graph has labels, and `embedding`, a list of floats. Float64 stays
    so, and narrower floats become float32. A file appears whole or not at all, and replaces one of the same name.

    Args:
        folder: A local path, or a URI that pyarrow knows. It is made if it is missing.
        graph: A `KGDataset`, a `Store`, or the path of either.
        entities: [entity, dim], as a tensor on any device, a NumPy array or a `torch.nn.Embedding`. For a
            `ShardedEmbedding`, give its `gather_table()`.
        relations: [relation, dim]. With twice the rows, the second half becomes the column `inverse_embedding`.

    Raises:
        TypeError: A table does not hold real floats.
        ValueError: A table's rows do not match the graph.
    """
    whole = open_graph(graph)
    n_relation = whole.n_relation_type
    entities = _checked_table("entities", entities, [whole.n_entity])
    relations = _checked_table("relations", relations, [n_relation, 2 * n_relation])
    relation_columns = {"embedding": relations[:n_relation]}
    if len(relations) > n_relation:
        relation_columns["inverse_embedding"] = relations[n_relation:]

    filesystem, path = resolve(os.fspath(folder))
    filesystem.create_dir(path)
    _write(filesystem, posixpath.join(path, "entities.parquet"), whole.entity_dict, {"embedding": entities})
    _write(filesystem, posixpath.join(path, "relations.parquet"), whole.relation_dict, relation_columns)


def _checked_table(name: str, table: Any, row_counts: list[int]) -> Table:
    rows = table.weight if isinstance(table, torch.nn.Embedding) else table
    if not isinstance(rows, (torch.Tensor, np.ndarray)):
        raise TypeError(
            f"{name} must be a tensor, a NumPy array or a torch.nn.Embedding, not {type(table).__name__}; "
            "for a ShardedEmbedding, give its gather_table()"
        )
    if not (rows.is_floating_point() if isinstance(rows, torch.Tensor) else rows.dtype.kind == "f"):
        raise TypeError(
            f"{name} must hold real floats, not {rows.dtype}; for complex ones, give torch.view_as_real(x).flatten(1)"
        )
    if rows.ndim != 2 or len(rows) not in row_counts or not rows.shape[1]:
        shapes = " or ".join(f"[{count}, dim]" for count in row_counts)
        raise ValueError(f"{name} must have shape {shapes}, with a row for each id, not {list(rows.shape)}")
    return rows


def _write(filesystem: fs.FileSystem, path: str, labels: Labels | None, columns: Mapping[str, Table]) -> None:
    """A few rows at a time, so that a table on a GPU or in a memory map is never copied whole."""

    def part(rows: slice) -> pa.Table:
        named = {} if labels is None else {"label": labels.to_arrow()[rows].cast(pa.string())}
        return pa.table({**named, **{name: _as_lists(table[rows]) for name, table in columns.items()}})

    n_rows, dim = columns["embedding"].shape
    step, unfinished = max(_VALUES_AT_A_TIME // dim, 1), f"{path}.{uuid.uuid4().hex}.unfinished"
    try:
        with pq.ParquetWriter(unfinished, part(slice(0, 1)).schema, filesystem) as writer:
            for start in range(0, n_rows, step):
                writer.write_table(part(slice(start, start + step)))
        filesystem.move(unfinished, path)
    except BaseException:
        with contextlib.suppress(OSError):
            filesystem.delete_file(unfinished)
        raise


def _as_lists(rows: Table) -> pa.FixedSizeListArray:
    if isinstance(rows, torch.Tensor):
        rows = (rows if rows.dtype == torch.float64 else rows.float()).numpy(force=True)
    values = np.ascontiguousarray(rows, np.float64 if rows.itemsize > 4 else np.float32)
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
