"""Turns a `graph` argument, which may be a dataset, a store or the path of either, into a graph."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from raykg.graph.dataset import KGDataset
from raykg.readers.files import is_path
from raykg.store.store import Store, looks_like_store, open_store


def open_graph(graph: Any, name: str = "graph") -> KGDataset | Store:
    """Returns the dataset or the store that `graph` is or names. Either is a `WholeGraph`.

    Args:
        graph: A `KGDataset` or a `Store`, which is returned as it is; a store's path; or what `KGDataset.read` takes
            as a path: a saved dataset, a file, a folder, a glob, or a dict with one for each split.
        name: What to call the argument in an error.

    Raises:
        TypeError: `graph` is none of these.
        FileNotFoundError: Nothing is at the path.
        ValueError: The files are bad.
    """
    if isinstance(graph, (KGDataset, Store)):
        return graph
    if is_path(graph):
        return open_store(graph) if looks_like_store(os.fsdecode(graph)) else KGDataset.read(graph)
    if isinstance(graph, Mapping) and graph and all(map(is_path, graph.values())):
        return KGDataset.read(graph)
    raise TypeError(
        f"{name} must be a KGDataset, a Store, or the path of a store or of files of triples, not "
        f"{type(graph).__name__}. KGDataset.read makes a dataset of an array or a table"
    )
