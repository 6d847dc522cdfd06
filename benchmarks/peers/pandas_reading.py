"""From files to ids with pandas, as someone who knows it well would write it.

It parses with pyarrow, keeps the labels in Arrow's strings, and gives the ids that raykg does. It checks nothing.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

ROLES = ["head", "relation", "tail"]
_ARROW: dict[str, Any] = {"engine": "pyarrow", "dtype_backend": "pyarrow"}


class Graph(NamedTuple):
    triples: Any
    n_entity: int


def numbered(table: pd.DataFrame) -> Graph:
    """Ids in order of label."""
    ends, entities = pd.factorize(pd.concat([table["head"], table["tail"]], ignore_index=True), sort=True)
    relations = pd.factorize(table["relation"], sort=True)[0]
    return Graph(np.column_stack([ends[: len(table)], relations, ends[len(table) :]]), len(entities))


def read_tsv(path: Path) -> Graph:
    return numbered(pd.read_csv(path, sep="\t", names=ROLES, **_ARROW))


def read_csv(path: Path) -> Graph:
    return numbered(pd.read_csv(path, **_ARROW))


def read_files(pattern: Path) -> Graph:
    """Joining Arrow's tables is faster than joining a DataFrame for each file."""
    options = csv.ReadOptions(column_names=ROLES), csv.ParseOptions(delimiter="\t")
    tables = (csv.read_csv(path, *options) for path in sorted(pattern.parent.glob(pattern.name)))
    return numbered(pa.concat_tables(tables).to_pandas(types_mapper=pd.ArrowDtype))


def read_ntriples(path: Path) -> Graph:
    """It splits at spaces, so it is right only for a file of nothing but IRIs."""
    return numbered(pd.read_csv(path, sep=" ", names=[*ROLES, "dot"], **_ARROW))


def read_typed(path: Path) -> Graph:
    """Ids in order of type, and then of label."""
    table = pd.read_csv(path, **_ARROW)
    triples, n_entity = numbered(table)
    types = np.empty(n_entity, np.int64)
    types[triples[:, ::2].T.ravel()] = pd.factorize(pd.concat([table["x"], table["y"]], ignore_index=True), sort=True)[
        0
    ]
    triples[:, ::2] = np.argsort(np.argsort(types, kind="stable"))[triples[:, ::2]]
    return Graph(triples, n_entity)


def read_openke(folder: Path) -> Graph:
    files = {"train2id.txt": " ", "entity2id.txt": "\t", "relation2id.txt": "\t"}
    triples, entities, _ = (pd.read_csv(folder / name, sep=sep, skiprows=1, header=None) for name, sep in files.items())
    return Graph(triples.to_numpy()[:, [0, 2, 1]], len(entities))
