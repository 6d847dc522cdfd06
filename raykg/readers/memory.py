"""Tables, arrays and graphs in memory. Their libraries are optional, so none is imported to recognise them."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.readers.ids import IdRows, limits, select_ids
from raykg.readers.interface import Ids, Piece, blame_rows, blaming, row_runs, shorten
from raykg.readers.marks import with_unread_marks
from raykg.readers.options import FileOptions
from raykg.readers.selection import hinted_roles, numbered, roles_by_name, select
from raykg.readers.splits import SPLITS
from raykg.readers.tables import TablePiece, selected_table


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


def open_data(name: str, data: Any, options: FileOptions, ids: Ids | None = None) -> list[Piece]:
    """The pieces of one table or array, which messages call `name`. `ids` has the counts for an integer array."""
    if is_a(data, "ray.data", "Dataset"):
        return _ray_blocks(name, data, options)
    if is_a(data, "pandas", "DataFrame"):
        return _data_frame(name, data, options)
    if is_a(data, "polars", "DataFrame"):
        data = data.to_arrow()
    if isinstance(data, (pa.Table, pa.RecordBatch, pa.RecordBatchReader)):
        table = pa.table(data)
        return table_pieces(name, table.columns, table.column_names, options)
    if isinstance(data, (list, tuple)):
        return _rows(name, data, options)
    if not (isinstance(data, np.ndarray) or is_a(data, "torch", "Tensor")):
        raise TypeError(
            f"{name} must be a path, a dict, a list of tuples, a NumPy array, a table of Arrow, pandas, Polars or Ray "
            f"Data, or a graph of PyKEEN or PyG, not {type(data).__name__}"
        )
    array = np.asarray(data)
    if array.ndim != 2:
        raise ValueError(f"{name} must have a row for each triple, but its shape is {list(array.shape)}")
    if array.dtype.kind not in "iu" or options.integers == "labels":
        header = _header(name, array[0], array[1:, 1], options) if min(array.shape) > 1 else None
        return table_pieces(name, list(array[1 if header else 0 :].T), header or numbered(array.shape[1]), options)
    selection, ends = select_ids(name, array.shape[1], options), limits(ids or Ids())
    selection = with_unread_marks(selection, array.T.__getitem__)
    parts = {run: array[run.start : run.stop] for run in row_runs(len(array), array.nbytes) if run}
    return [
        IdRows(name, part.nbytes, options, selection, ends, run, partial(_columns_of, part, run.start))
        for run, part in parts.items()
    ]


@dataclass(frozen=True, eq=False)
class MemoryTable(TablePiece):
    """Some rows of a table in memory, with just the selected columns."""

    table: pa.Table

    def _columns(self) -> Iterator[Sequence[pa.ChunkedArray]]:
        yield self.table.columns

    def __getstate__(self) -> dict[str, Any]:
        """A slice would pickle with all the bytes of its table."""
        return {**vars(self), "table": self.table.take(np.arange(len(self.table)))}


@dataclass(frozen=True, eq=False)
class RayBlock(TablePiece):
    """A block in Ray's object store. Only Ray can pickle it."""

    block: Any

    def _columns(self) -> Iterator[Sequence[pa.ChunkedArray]]:
        import ray

        table = ray.get(self.block)
        if len(table):  # An empty block may have no columns at all, and one that lacks a column has nulls there.
            names = (self.selection.names[at] for at in self.selection.positions.values())
            yield [table[name] if name in table.column_names else pa.nulls(len(table)) for name in names]


def _columns_of(part: NDArray[Any], first_row: int, rows: range) -> list[NDArray[Any]]:
    return list(part[rows.start - first_row : rows.stop - first_row].T)


def _data_frame(name: str, frame: Any, options: FileOptions) -> list[Piece]:
    """An index that marks rows, as after `set_index("split")` or `concat` of a dict of splits, counts as a column."""
    if min(frame.shape) > 1 and list(map(str, frame.columns)) == numbered(frame.shape[1]):
        header = _header(name, list(frame.iloc[0]), frame.iloc[1:, 1].array, options)
        frame = frame.iloc[1:].set_axis(header, axis=1) if header else frame
    names = list(frame.index.names)
    for at, level in enumerate(getattr(frame.index, "levels", ())):
        names[at] = "split" if all(value in SPLITS for value in level) else names[at]
    marks = {name: at for at, name in enumerate(names) if name in ("split", "negated") and name not in frame.columns}
    columns = [*(column for _, column in frame.items()), *map(frame.index.get_level_values, marks.values())]
    return table_pieces(name, columns, [*map(str, frame.columns), *marks], options)


def _rows(name: str, rows: Sequence[Any], options: FileOptions) -> list[Piece]:
    """Tuples or dicts. As in an array, tuples of nothing but integers are ids."""
    if not rows:
        return []
    names, columns = columns_of_rows(name, rows, options)
    are_integers = (type(field) is int or isinstance(field, np.integer) for column in columns for field in column)
    if names == numbered(len(names)) and all(are_integers):
        return open_data(name, np.array(columns).T, options)
    return table_pieces(name, columns, names, options)


def columns_of_rows(name: str, rows: Sequence[Any], options: FileOptions) -> tuple[list[str], list[list[Any]]]:
    """The names and the values of the columns of some dicts, or of tuples, the first of which may be a header."""
    if all(isinstance(row, Mapping) for row in rows):
        keys = list(dict.fromkeys(key for row in rows for key in row))
        return list(map(str, keys)), [[row.get(key) for row in rows] for key in keys]
    for number, row in enumerate(rows):
        if not isinstance(row, (tuple, list, np.ndarray)):
            raise TypeError(
                f"{name} must be a list of tuples, not of {type(row).__name__}. For many files, pass a glob"
            )
        if len(row) != len(rows[0]):
            raise blame_rows(name)(f"expected {len(rows[0])} fields, found {len(row)}", number)
    names, fields = numbered(len(rows[0])), list(getattr(rows[0], "_fields", ()))
    if header := _header(name, rows[0], (row[1] for row in itertools.islice(rows, 1, None) if len(row) > 1), options):
        names, rows = header, rows[1:]
    elif fields and roles_by_name(fields, options) and any(isinstance(field, str) for field in rows[0]):
        names = fields  # Named tuples
    return names, [[row[at] for row in rows] for at in range(len(names))]


def _header(name: str, first: Sequence[Any], later_middles: Iterable[Any], options: FileOptions) -> list[str] | None:
    """The `first` of some rows without column names, if it is a known header. What may be another one is refused."""
    if not all(isinstance(field, str) for field in first):
        return None
    names = list(map(str, first))
    if roles_by_name(names, options):
        return names
    hints = set(hinted_roles(names).values())
    if not options.columns and len(hints) >= 2 and min(map(len, names)) > 1 and names[1] not in later_middles:
        problem = f"{shorten(names)} may be a header. If so, leave it out. If it is a triple, pass columns=(0, 1, 2)"
        raise blame_rows(name)(problem, 0)
    return None


def table_pieces(
    name: str,
    columns: Sequence[Any],
    names: Sequence[str],
    options: FileOptions,
    partition: Mapping[str, str | None] | None = None,
) -> list[Piece]:
    """The pieces of a table of labels, given its columns as arrays or lists."""
    with blaming(name):
        selection = with_unread_marks(select(names, options, partition), columns.__getitem__)
        table = selected_table(selection, [columns[at] for at in selection.positions.values()])
    parts = {run.start: table[run.start : run.stop] for run in row_runs(len(table), table.nbytes) if run}
    return [MemoryTable(name, part.nbytes, options, selection, first, part) for first, part in parts.items()]


def _ray_blocks(name: str, dataset: Any, options: FileOptions) -> list[Piece]:
    import ray

    # By default, Ray Data hands out blocks in the order in which they happen to be finished.
    execution = dataset.context.execution_options
    before, execution.preserve_order = execution.preserve_order, True
    try:
        materialized = dataset.materialize()
        blocks = materialized.to_arrow_refs()
    finally:
        execution.preserve_order = before
    if not materialized.count():
        return []
    with blaming(name):
        selection = select(materialized.columns(), options)
    top: pa.Table = next(filter(len, map(ray.get, blocks)))
    columns = dict(zip(top.column_names, top.columns))
    selection = with_unread_marks(selection, lambda at: columns.get(selection.names[at], ()))
    size = (materialized.size_bytes() or 0) // len(blocks)
    return [RayBlock(f"{name}, block {n}", size, options, selection, 0, block) for n, block in enumerate(blocks, 1)]
