"""From the labels that a user gives `predict` to queries in ids."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from raykg import checks
from raykg.evaluation.options import checked_names
from raykg.evaluation.queries import Queries
from raykg.graph.labels import MISSING, Labels
from raykg.graph.whole import WholeGraph
from raykg.kernels.kernel import Array


def asked_queries(graph: WholeGraph, head: Any, relation: Any, tail: Any, extra: Mapping[str, Any] | None) -> Queries:
    """The arguments are `predict`'s. Each is one value for all the queries, or a list with a value for each."""
    if (head is None) == (tail is None):
        raise ValueError("give either head, to predict tails, or tail, to predict heads")
    if extra is not None and not isinstance(extra, Mapping):
        raise TypeError(f"extra must be a dict such as {{'time': value}}, not {type(extra).__name__}")
    side, given, entity = ("tail", "head", head) if tail is None else ("head", "tail", tail)
    columns = {
        given: _ids(given, entity, graph.entity_dict, graph.n_entity),
        "relation": _ids("relation", relation, graph.relation_dict, graph.n_relation_type),
    }
    extra = extra or {}
    for name in checked_names("extra", extra, graph.extra_dtypes, "extra columns"):
        columns[name] = _column(f"extra[{name!r}]", extra[name], graph.extra_dict.get(name), graph.extra_dtypes[name])

    lengths = {name: len(values) for name, values in columns.items() if len(values) != 1}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"lists must have one value for each query, but their lengths are {lengths}")
    columns = dict(zip(columns, np.broadcast_arrays(*columns.values())))
    return Queries(side, columns.pop(given), columns.pop("relation"), columns)


def _ids(name: str, given: Any, labels: Labels | None, count: int) -> Array:
    values = _as_list(name, given)
    if labels is None:
        if any(isinstance(value, str) for value in values):
            raise TypeError(f"this graph has no labels, so {name} must be an id or a list of ids")
        return checks.ids(name, values, ("query",), count)
    for value in values:
        if not isinstance(value, str):  # A label may consist of digits, so a number could mean two things.
            dictionary = "relation_dict" if name == "relation" else "entity_dict"
            raise TypeError(
                f"{name} must be a label or a list of labels, as str, not {value!r}; "
                f"graph.{dictionary}[ids] gives the labels of ids"
            )
    return _look_up(name, values, labels)


def _column(name: str, given: Any, labels: Labels | None, dtype: np.dtype[Any]) -> Array:
    values = _as_list(name, given)
    if labels is not None:
        ids, is_present = np.full(len(values), MISSING, np.int32), np.array([each is not None for each in values], bool)
        ids[is_present] = _look_up(name, [each for each in values if each is not None], labels)
        return ids
    numbers = np.array([np.nan if each is None and dtype.kind == "f" else each for each in values])
    if numbers.dtype.kind not in "biuf" or numbers.ndim != 1:
        raise TypeError(f"{name} must be a number or a list of numbers, not {given!r}")
    with np.errstate(invalid="ignore"):
        converted = numbers.astype(dtype)
    if dtype.kind != "f" and (converted != numbers).any():
        raise ValueError(f"{name} has the value {numbers[converted != numbers][0]}, which {dtype} cannot hold")
    return converted


def _look_up(name: str, values: list[Any], labels: Labels) -> Array:
    try:
        return labels.ids(values) if values else np.empty(0, np.int32)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _as_list(name: str, given: Any) -> list[Any]:
    """One value or several, from Python, NumPy, torch, pandas or Arrow."""
    if isinstance(given, (Set, Mapping)):
        raise TypeError(f"{name} must be one value or a list, which has an order, not a {type(given).__name__}")
    if getattr(getattr(given, "dtype", None), "kind", None) not in ("M", "m"):  # `tolist` can make numbers of times
        for method in ("to_pylist", "as_py", "tolist"):
            given = getattr(given, method)() if hasattr(given, method) else given
    return list(given) if isinstance(given, Iterable) and not isinstance(given, (str, bytes)) else [given]
