"""Embeddings by label. Parquet keeps a label such as 00260881 as text, which a CSV reader would make a number."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

import raykg
from kge.models import Model


def save_embeddings(model: Model, table: Tensor, graph: raykg.KGDataset, folder: Path) -> None:
    forward, inverse = model.relations.weight.detach().chunk(2)
    _write(folder / "entities.parquet", graph.entity_dict, embedding=table)
    _write(folder / "relations.parquet", graph.relation_dict, embedding=forward, inverse_embedding=inverse)
    print(f"The embeddings are in {folder}")


def _write(path: Path, labels: Iterable[str] | None, **tables: Tensor) -> None:
    """Rows are in the order of their ids. A graph of plain ids has no labels to write."""
    columns = {} if labels is None else {"label": pa.array(labels, pa.string())}
    for name, rows in tables.items():
        columns[name] = pa.FixedSizeListArray.from_arrays(rows.numpy().ravel(), rows.shape[1])
    pq.write_table(pa.table(columns), path)
