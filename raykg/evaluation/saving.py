"""Embeddings by label. Parquet keeps a label such as 00260881 as text, which a CSV reader would make a number."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Mapping
from typing import Any, Union

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from raykg.folders import Folder, sole_writer
from raykg.ids.labels import Labels
from raykg.ids.sharding import check_in_id_order
from raykg.store.store import open_graph

Table = Union[torch.Tensor, NDArray[Any]]

_ENTITIES, _RELATIONS = "entities.parquet", "relations.parquet"
_STAMP = b"raykg.save_id"
_COLUMNS = {"label", "embedding", "inverse_embedding"}
_VALUES_AT_A_TIME = 1 << 24
_PATIENCE_SECONDS = 20  # every rank of a job may save the same tables at once


def save_embeddings(
    folder: str | os.PathLike[str],
    graph: Any,
    entities: Table | torch.nn.Embedding,
    relations: Table | torch.nn.Embedding,
) -> None:
    """Writes `entities.parquet` and `relations.parquet`, with a row for each id, in order of id.

    Each has the columns `label`, as text, if the graph has labels, and `embedding`, a list of floats. Float64 stays
    so, and narrower floats become float32. Both files are complete before either appears, and have the same
    `raykg.save_id` in their metadata. They replace those of an earlier call, and no others.

    Args:
        folder: A local path, or a URI that pyarrow knows. It is made if it is missing.
        graph: A `KGDataset`, a `Store`, or the path of either.
        entities: [entity, dim], as a tensor on any device, a NumPy array or a `torch.nn.Embedding`. For a
            `ShardedEmbedding`, give its `gather_table()`.
        relations: [relation, dim]. With twice the rows, the second half becomes the column `inverse_embedding`.

    Raises:
        TypeError: A table does not hold real floats.
        ValueError: A table's rows do not match the graph, or are a `ShardedEmbedding`'s, in the order of its shards.
        FileExistsError: The folder has another file of one of these names, or another writer stays at work in it.
    """
    whole = open_graph(graph)
    n_relation = whole.n_relation_type
    entities = _checked_table("entities", entities, [whole.n_entity])
    relations = _checked_table("relations", relations, [n_relation, 2 * n_relation])
    relation_columns = {"embedding": relations[:n_relation]}
    if len(relations) > n_relation:
        relation_columns["inverse_embedding"] = relations[n_relation:]

    out, stamp = Folder.at(folder), uuid.uuid4().hex
    with sole_writer(out, lambda: _check_destination(out), patience=_PATIENCE_SECONDS) as draft:
        _write(draft.files, _ENTITIES, stamp, whole.entity_dict, {"embedding": entities})
        _write(draft.files, _RELATIONS, stamp, whole.relation_dict, relation_columns)
        _check_destination(out)
        try:
            draft.publish(_ENTITIES, _RELATIONS)
        except BaseException:
            with contextlib.suppress(OSError):  # New entities must not stay beside old relations.
                if _stamp_of(out, _ENTITIES) == stamp != _stamp_of(out, _RELATIONS):
                    out.remove_file(_RELATIONS)
            raise


def _check_destination(folder: Folder) -> None:
    for name in sorted(folder.sizes().keys() & {_ENTITIES, _RELATIONS}):
        if _stamp_of(folder, name) is None:
            raise FileExistsError(
                f"{folder.describe(name)} exists, and lacks the stamp of save_embeddings, which replaces only its own "
                "files; choose another folder, or remove the file"
            )


def _stamp_of(folder: Folder, name: str) -> str | None:
    """The id of the call that wrote a file, or None if there is no such file or something else wrote it."""
    if folder.modified(name) is None:
        return None
    try:
        with folder.reading(name) as file:
            schema = pq.read_schema(file)
    except pa.ArrowInvalid:
        return None
    # A user who adds a column and writes the table back keeps the metadata, but the file is then theirs.
    stamp: bytes | None = (schema.metadata or {}).get(_STAMP)
    return stamp.decode() if stamp and set(schema.names) <= _COLUMNS else None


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
    check_in_id_order(name, rows)
    if rows.ndim != 2 or len(rows) not in row_counts or not rows.shape[1]:
        shapes = " or ".join(f"[{count}, dim]" for count in row_counts)
        raise ValueError(f"{name} must have shape {shapes}, with a row for each id, not {list(rows.shape)}")
    return rows


def _write(folder: Folder, name: str, stamp: str, labels: Labels | None, columns: Mapping[str, Table]) -> None:
    """A few rows at a time, so that a table on a GPU or in a memory map is never copied whole."""

    def part(rows: slice) -> pa.Table:
        named = {} if labels is None else {"label": labels.to_arrow()[rows].cast(pa.string())}
        return pa.table({**named, **{title: _as_lists(table[rows]) for title, table in columns.items()}})

    n_rows, dim = columns["embedding"].shape
    step, schema = max(_VALUES_AT_A_TIME // dim, 1), part(slice(0, 1)).schema.with_metadata({_STAMP: stamp})
    # Floats neither repeat nor compress, so a dictionary, compression and statistics would only take time.
    options = {"use_dictionary": False, "write_statistics": ["label"], "compression": {"label": "snappy"}}
    with folder.writing(name) as file, pq.ParquetWriter(file, schema, **options) as writer:
        for start in range(0, n_rows, step):
            writer.write_table(part(slice(start, start + step)))


def _as_lists(rows: Table) -> pa.FixedSizeListArray:
    if isinstance(rows, torch.Tensor):
        rows = (rows if rows.dtype == torch.float64 else rows.float()).numpy(force=True)
    values = np.ascontiguousarray(rows, np.float64 if rows.itemsize > 4 else np.float32)
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
