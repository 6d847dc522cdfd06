"""The graphs of PyKEEN and PyTorch Geometric as arrays of ids. Both are optional, so neither is imported."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.readers.interface import Ids
from raykg.readers.splits import SPLITS


def is_a(data: Any, module: str, kind: str) -> bool:
    """`isinstance`, for a class of a library that may not be there."""
    return module in sys.modules and isinstance(data, getattr(sys.modules[module], kind))


def own_splits(data: Any) -> Mapping[str, Any]:
    """A dict's or a PyKEEN Dataset's splits, by name. Anything else is one graph, which may yet have splits inside."""
    if is_a(data, "pykeen.datasets", "Dataset"):
        splits = {"train": data.training, "valid": data.validation, "test": data.testing}
        return {part: factory for part, factory in splits.items() if factory is not None}
    return data if isinstance(data, Mapping) else {"train": data}


def as_id_arrays(splits: Mapping[str, Any]) -> tuple[Mapping[str, Any], Ids | None]:
    """Replaces the libraries' graphs by arrays, and gives what they know of the ids. Other splits stay as they are."""
    graphs = list(splits.values())
    if any(is_a(graph, "torch_geometric.data", "HeteroData") for graph in graphs):
        raise TypeError("a HeteroData numbers each type's nodes by themselves. Pass data.to_homogeneous()")
    factories = [graph for graph in graphs if is_a(graph, "pykeen.triples", "CoreTriplesFactory")]
    if factories:
        if len(factories) < len(graphs) or any(_vocabulary(each) != _vocabulary(factories[0]) for each in factories):
            raise ValueError(
                "if one split is a TriplesFactory, all must be, with the same entity_to_id and relation_to_id"
            )
        return {part: each.mapped_triples.cpu().numpy() for part, each in splits.items()}, _ids_of_factory(factories[0])
    if not all(is_a(graph, "torch_geometric.data", "Data") for graph in graphs):
        return splits, None
    inner = {part: _splits_of_data(graph) for part, graph in splits.items()}
    if len(inner) > 1 and any(len(its_splits) > 1 for its_splits in inner.values()):
        raise ValueError("a PyG Data that has splits of its own cannot be one split. Pass it by itself")
    arrays = inner["train"] if len(inner) == 1 else {part: its_splits["train"] for part, its_splits in inner.items()}
    # Without features or a stated count, PyG would guess the number of nodes from `edge_index` alone.
    counts = [graph.num_nodes for graph in graphs if "num_nodes" in graph or "x" in graph]
    return arrays, Ids(n_entity=max(counts, default=None))


def _vocabulary(factory: Any) -> list[Any]:
    names = ("num_entities", "real_num_relations", "entity_to_id", "relation_to_id")
    return [getattr(factory, name, None) for name in names]


def _ids_of_factory(factory: Any) -> Ids:
    # With inverse triples, `num_relations` counts the inverses too, but `mapped_triples` has none.
    counts = (factory.num_entities, factory.real_num_relations)
    if not hasattr(factory, "entity_id_to_label"):
        return Ids(*counts)
    labellings = (factory.entity_id_to_label, factory.relation_id_to_label)
    entities, relations = (partial(_labels, labels, count) for labels, count in zip(labellings, counts))
    return Ids(*counts, entities, relations)


def _labels(by_id: dict[int, str], count: int) -> pa.LargeStringArray:
    if sorted(by_id) != list(range(count)):
        raise ValueError(f"a TriplesFactory must have a label for each of its {count} ids, and no other")
    return pa.array([by_id[number] for number in range(count)], pa.large_string())


def _splits_of_data(data: Any) -> dict[str, NDArray[Any]]:
    """PyG's datasets keep their splits as `train_edge_index` and so on, or as masks of the edges, or have none."""
    _refuse_link_split(data)
    if "train_edge_index" in data:
        return {part: _edges(data, f"{name}_") for name, part in SPLITS.items() if f"{name}_edge_index" in data}
    edges = _edges(data)
    for pattern in ("{}_edge_mask", "edge_{}_mask", "{}_mask"):
        masks = {
            part: data[key].cpu().numpy() for name, part in SPLITS.items() if (key := pattern.format(name)) in data
        }
        if not masks or any(len(mask) != len(edges) for mask in masks.values()):
            continue
        if "edge" not in pattern and len(edges) == data.num_nodes:
            raise ValueError(
                "this PyG Data has as many nodes as edges, so its train_mask and the like could be of either. "
                "Rename masks of edges to train_edge_mask and so on, and delete masks of nodes"
            )
        masks = {part: mask.astype(bool) for part, mask in masks.items()}
        if any(mask.ndim > 1 for mask in masks.values()):
            raise ValueError("this PyG Data has several masks of edges for each split. Keep one column of them")
        rest = ~np.logical_or.reduce(list(masks.values()))
        return {part: edges[mask] for part, mask in {"train": rest, **masks}.items()}
    return {"train": edges}


def _refuse_link_split(data: Any) -> None:
    """`RandomLinkSplit` keeps a split's own edges, among false ones and without relations, in `<key>_index`."""
    for key in data.to_dict():
        if key.endswith("_index") and ("label" in key or key[: -len("_index")] in data):
            raise ValueError(
                f"this PyG Data is from a link split: its own edges are in {key}, and its edge_index has other "
                "splits' edges, for message passing. Pass the Data from before the split, with split=(0.8, 0.1, 0.1), "
                "or a dict with each split's true triples as an array"
            )


def _edges(data: Any, prefix: str = "") -> NDArray[Any]:
    if f"{prefix}edge_index" not in data:
        raise ValueError("a PyG Data must have an edge_index")
    heads, tails = data[f"{prefix}edge_index"].cpu().numpy()
    kinds = next((data[prefix + key] for key in ("edge_type", "edge_reltype") if prefix + key in data), None)
    return np.column_stack([heads, np.zeros_like(heads) if kinds is None else kinds.cpu().numpy().ravel(), tails])
