"""What `raykg inspect` says about extra columns. It reads a chunk, or a part of the labels, at a time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raykg.cli.terminal import count, shortened
from raykg.ids import dates
from raykg.ids.labels import MISSING
from raykg.readers.interface import extra_column

if TYPE_CHECKING:
    from raykg import KGDataset, Store
    from raykg.ids.vocabulary import IdSpace


def survey_columns(graph: KGDataset | Store) -> dict[str, dict[str, Any]]:
    """Returns, for each column over all splits, its dtype, number of labels, missing values and extremes, for JSON."""
    spaces = {name: graph.vocabulary.spaces.get(extra_column(name)) for name in graph.extra_dtypes}
    n_missing = dict.fromkeys(spaces, 0)
    extremes: dict[str, list[Any]] = {name: [] for name in spaces}
    for split in graph.splits if spaces else ():
        for _, columns in graph.iter_triples(split, list(spaces)):
            for name, values in columns.items():
                present = values[values != MISSING] if spaces[name] else values[~np.isnan(values)]
                n_missing[name] += len(values) - len(present)
                if len(present) and not spaces[name]:
                    extremes[name] += [present.min().item(), present.max().item()]
    ends = {name: _ends(space) if space else sorted(extremes[name]) or [None] for name, space in spaces.items()}
    return {
        name: {
            "dtype": graph.extra_dtypes[name].name,
            "labels": space.size if space else None,
            "missing": n_missing[name],
            "lowest": _for_json(ends[name][0]),
            "highest": _for_json(ends[name][-1]),
        }
        for name, space in spaces.items()
    }


def describe_column(name: str, facts: Mapping[str, Any]) -> str:
    """Words one entry of `survey_columns`."""
    kind = facts["dtype"] if facts["labels"] is None else f"{facts['dtype']} ids of {count(facts['labels'], 'value')}"
    ends = "" if facts["lowest"] is None else f", {shortened(facts['lowest'], 30)} to {shortened(facts['highest'], 30)}"
    return f"{shortened(name, 30)}: {kind}{ends}" + (f", {facts['missing']:,} missing" if facts["missing"] else "")


def _ends(space: IdSpace) -> list[Any]:
    """Returns some labels in ascending order, from the lowest to the highest. Dates go by time."""
    if space.parts[0]().type == pa.large_string():
        parsed = dates.parse(load() for load in space.parts)
        with contextlib.suppress(ValueError):  # They were kept as text, and could mean two things.
            if parsed.stray is None and parsed.is_date.any():
                order = np.lexsort(parsed.instants()[::-1])
                ids = order[parsed.is_date[order]][[0, -1]].tolist()
                return list(map(space.look_up(ids).get, ids))
    return sorted(label for load in space.parts for label in _extremes(load())) or [None]


def _extremes(labels: pa.Array) -> list[Any]:
    """`min_max` takes no durations, so this sorts."""
    return labels.take(np.asarray(pc.sort_indices(labels))[[0, -1]]).to_pylist() if len(labels) else []


def _for_json(value: Any) -> Any:
    """JSON has no dates, times or infinities, so those become text."""
    return value if value is None or (isinstance(value, (int, float)) and math.isfinite(value)) else str(value)
