"""Joins features to a graph's entities by label.

A feature's rows are kept in runs, in the order of their source. Joining only finds each row's entity, so that no
process needs all the rows until `Feature.load` puts them in place: in memory, or in a store's file.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg import checks
from raykg.ids.arguments import checked_name, named
from raykg.ids.labels import MISSING
from raykg.ids.vocabulary import ENTITIES, Feature, IdSpace, Vocabulary
from raykg.ingest.chunks import ChunkedGraph, Driver, Kept
from raykg.ingest.growth import match_labels, with_labels
from raykg.ingest.reading import read_pieces
from raykg.readers.features import FeaturePiece, open_feature
from raykg.readers.interface import Input, Skipped, shorten


class FeatureOptions(NamedTuple):
    """The options `features`, `missing_features` and `keep_isolated`, once they are checked."""

    sources: Mapping[str, Sequence[FeaturePiece]] | None
    filler: float | None
    keep_isolated: bool

    @classmethod
    def checked(cls, features: Any, filler: Any, keep_isolated: Any = False, encoding: str = "utf-8") -> FeatureOptions:
        """Checks a user's arguments, and finds the files."""
        if filler is not None and (isinstance(filler, bool) or not isinstance(filler, numbers.Real)):
            raise TypeError(f"missing_features must be a number to fill in, such as 0, not {filler!r}")
        sources = None
        if features is not None:
            sources = {
                checked_name(name, "a feature"): open_feature(f"features[{name!r}]", source, encoding)
                for name, source in named("features", features).items()
            }
        number: Any = filler.item() if isinstance(filler, np.generic) else filler
        return cls(sources, number, checks.flag("keep_isolated", keep_isolated))


class _Run(NamedTuple):
    """Some rows of a feature's source, which a driver keeps."""

    source: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    values: Kept
    labels: Kept | None
    is_incomplete: Kept | None


class EntityTables(NamedTuple):
    """What has been read of the features, and the labels of a node table."""

    features: Mapping[str, Sequence[_Run]]
    node_labels: Sequence[Kept]

    @property
    def labels(self) -> list[Kept]:
        """Functions that each load some of the labels that the tables have."""
        return [*(run.labels for runs in self.features.values() for run in runs if run.labels), *self.node_labels]


def read_entity_tables(driver: Driver, source: Input | ChunkedGraph, options: FeatureOptions) -> EntityTables:
    """Reads the features, which comes before the numbering, since their labels may become entities."""
    has_own_ids, features = not isinstance(source, Input) or source.ids is not None, {}
    for name, pieces in (options.sources or {}).items():
        by_piece = driver.run(
            f"Reading the feature {name!r}", partial(_keep_runs, driver, name, options.filler), pieces
        )
        features[name] = runs = [run for its_runs in by_piece for run in its_runs]
        if not runs:
            raise ValueError(f"features[{name!r}] has no rows")
        for run in runs:
            if run.shape[1:] != runs[0].shape[1:] or (run.labels is None) != (runs[0].labels is None):
                raise ValueError(
                    f"all the rows of the feature {name!r} must be alike, but {runs[0].source!r} has some of shape "
                    f"{list(runs[0].shape[1:])}, and {run.source!r} some of shape {list(run.shape[1:])}"
                    + " that are not labelled alike"
                    * (run.shape[1:] == runs[0].shape[1:])
                )
        if runs[0].labels is None and not has_own_ids:
            raise ValueError(
                f"features[{name!r}] has no labels, and the entities get their ids only now, so its rows would go to "
                "the wrong ones. Give a table whose first column has the labels, or a dict from labels to vectors"
            )
    nodes = source.node_table if isinstance(source, Input) else None
    keep = partial(_keep_node_labels, driver)
    return EntityTables(features, read_pieces(driver, "Reading nodes", nodes, Skipped(), keep) if nodes else [])


def _keep_runs(driver: Driver, name: str, filler: float | None, piece: FeaturePiece) -> list[_Run]:
    runs = []
    for labels, values, is_missing in piece.read():
        if not len(values):
            continue
        is_incomplete = None
        if is_missing is not None and filler is None:
            is_incomplete = driver.keep(is_missing.reshape(len(values), -1).any(axis=1))
        elif is_missing is not None:
            values = values.copy()
            values[is_missing] = _checked_filler(name, filler, values.dtype)
        kept = driver.keep(values.reshape(len(values), -1))
        its_labels = None if labels is None else driver.keep(labels)
        runs.append(_Run(piece.name, values.dtype, values.shape, kept, its_labels, is_incomplete))
    return runs


def _keep_node_labels(driver: Driver, nodes: pa.Table) -> Kept:
    return driver.keep(nodes["label"].combine_chunks())


def _checked_filler(name: str, filler: Any, dtype: np.dtype[Any]) -> Any:
    with np.errstate(all="ignore"):
        held = np.array(filler).astype(dtype).item()
    if held != filler and not (dtype.kind == "f" and np.isinf(held) == np.isinf(filler)):
        raise ValueError(f"the feature {name!r} has dtype {dtype}, which cannot hold missing_features={filler!r}")
    return filler


def with_isolated_ids(graph: ChunkedGraph, tables: EntityTables) -> ChunkedGraph:
    """Follows `keep_isolated` for an input that brings its own ids, which only an array's further rows can add to."""
    spaces, arrays = graph.vocabulary.spaces, [runs for runs in tables.features.values() if runs[0].labels is None]
    if tables.labels or spaces[ENTITIES].parts or graph.vocabulary.load_types():
        raise ValueError(
            "keep_isolated numbers further labels with the input's, but this input brings its own ids. Add the "
            "entities to it, or leave keep_isolated out"
        )
    size = max([spaces[ENTITIES].size, *(sum(run.shape[0] for run in runs) for runs in arrays)])
    return replace(graph, vocabulary=replace(graph.vocabulary, spaces={**spaces, ENTITIES: IdSpace(size)}))


def join_features(
    driver: Driver,
    graph: ChunkedGraph,
    tables: EntityTables,
    options: FeatureOptions,
    own: Vocabulary,
    old: Vocabulary | None,
) -> ChunkedGraph:
    """Gives a graph its features, once its ids are final.

    Args:
        driver: Runs the tasks.
        graph: The graph, without features.
        tables: From `read_entity_tables`.
        options: The user's options.
        own: The input's ids as they were read, with the features that it has if it is a dataset.
        old: The vocabulary whose ids the graph has taken. Its features serve the entities that have no other row.
    """
    names = list(dict.fromkeys([*own.features, *tables.features]))
    names += [name for name in old.features if name not in names] if old and options.sources is None else []
    for name in names:
        if name in graph.extra:
            raise ValueError(f"a feature and an extra column are both called {name!r}; give one of them another name")
    entities = with_labels(graph.vocabulary.spaces[ENTITIES])
    ids_of = dict(zip(tables.labels, match_labels(driver, "feature", entities, IdSpace(0, tables.labels))))
    if ids_of:
        graph = replace(graph, skipped_entities=_check_labels(driver, entities, tables, ids_of))

    by_id = {
        name: _of_array(name, runs, own, entities.size) for name, runs in tables.features.items() if not runs[0].labels
    }
    by_id = {**{name: each for name, each in own.features.items() if name not in tables.features}, **by_id}
    if old is not None and by_id:
        lasting = partial(_lasting_ids, match_labels(driver, ENTITIES, entities, own.spaces[ENTITIES]), entities.size)
        for name, each in by_id.items():
            by_id[name] = Feature(each.dtype, each.shape, [(partial(lasting, ids), rows) for ids, rows in each.runs])

    features = {}
    for name in names:
        runs, earlier = tables.features.get(name, ()), old.features.get(name) if old else None
        feature = by_id.get(name) or (
            _of_runs(runs, [ids_of[run.labels] for run in runs if run.labels]) if runs else None
        )
        if feature is None:
            assert earlier is not None
            feature, earlier = earlier, None
        incomplete = [(ids, run.is_incomplete) for (ids, _), run in zip(feature.runs, runs) if run.is_incomplete]
        features[name] = _completed(driver, name, feature, incomplete, earlier, entities, options.filler)
    return replace(graph, vocabulary=replace(graph.vocabulary, features=features))


def _of_runs(runs: Sequence[_Run], ids: Sequence[Kept]) -> Feature:
    dtype = np.result_type(*{run.dtype for run in runs})
    shape = (sum(run.shape[0] for run in runs), *runs[0].shape[1:])
    return Feature(dtype, shape, [(its_ids, run.values) for its_ids, run in zip(ids, runs)])


def _of_array(name: str, runs: Sequence[_Run], own: Vocabulary, n_lasting: int) -> Feature:
    """An array is in order of the input's own ids. Without labels, those are a vocabulary's ids too."""
    ends = np.cumsum([run.shape[0] for run in runs]).tolist()
    entities = own.spaces[ENTITIES]
    if not (ends[-1] == entities.size or (not entities.parts and entities.size <= ends[-1] <= n_lasting)):
        can_grow = ends[-1] > entities.size and not entities.parts
        raise ValueError(
            f"features[{name!r}] has {ends[-1]:,} rows, but it must have one for each of the {entities.size:,} entities"
            + ". If the further rows are of entities without triples, pass keep_isolated=True" * can_grow
        )
    return _of_runs(runs, [partial(np.arange, end - run.shape[0], end) for run, end in zip(runs, ends)])


def _lasting_ids(matches: Sequence[Kept], n_entity: int, load_own_ids: Kept) -> NDArray[Any]:
    ids = np.concatenate([load() for load in matches])[load_own_ids()] if matches else load_own_ids()
    return np.where(ids < n_entity, ids, MISSING)


def _check_labels(driver: Driver, entities: IdSpace, tables: EntityTables, ids_of: Mapping[Kept, Kept]) -> int:
    """Refuses a label that has two rows in one feature. Returns the number of labels that are no entity's."""
    parts: dict[str | None, list[tuple[Kept, Kept]]] = {None: [(part, ids_of[part]) for part in tables.node_labels]}
    for name, runs in tables.features.items():
        parts[name] = [(run.labels, ids_of[run.labels]) for run in runs if run.labels]
    return driver.run_one("Checking labels", partial(_count_other_labels, entities), parts)


def _count_other_labels(entities: IdSpace, tables: Mapping[str | None, Sequence[tuple[Kept, Kept]]]) -> int:
    """`tables` has the labels and ids of each feature, and under None those of a node table."""
    every_other: list[pa.Array] = []
    for name, parts in tables.items():
        ids = [load_ids() for _, load_ids in parts]
        others = [load().filter(its_ids == MISSING) for (load, _), its_ids in zip(parts, ids) if its_ids.min() < 0]
        every_other += others
        if name is None or not parts:
            continue
        counted = pc.value_counts(pa.chunked_array(others, pa.large_string()))
        repeated = counted.field("values").filter(pc.greater(counted.field("counts"), 1))[:1].to_pylist()
        n_rows = np.bincount(np.concatenate(ids) + 1)[1:]
        for label in [*entities.look_up(np.flatnonzero(n_rows > 1)[:1].tolist()).values(), *repeated]:
            raise ValueError(f"the feature {name!r} has more than one row for {shorten(label)}; give each label one")
    return len(pa.chunked_array(every_other, pa.large_string()).unique())


def _completed(
    driver: Driver,
    name: str,
    feature: Feature,
    incomplete: Sequence[tuple[Kept, Kept]],
    earlier: Feature | None,
    entities: IdSpace,
    filler: float | None,
) -> Feature:
    """Gives the entities without a row their `earlier` one, or else the `filler`; or refuses the feature."""
    if feature.array is not None and len(feature.array) == entities.size:
        return feature
    n_earlier = earlier.shape[0] if earlier and earlier.shape[1:] == feature.shape[1:] else 0
    count = partial(_count_missing, entities.size, n_earlier, incomplete)
    needs_earlier, n_missing, first = driver.run_one(f"Checking {name!r}", count, [ids for ids, _ in feature.runs])
    dtype, runs = feature.dtype, list(feature.runs)
    if earlier and needs_earlier:
        dtype, runs = np.result_type(dtype, earlier.dtype), [*earlier.runs, *runs]
    if n_missing and filler is None:
        others = f" and {n_missing - 1:,} other {'entity' if n_missing == 2 else 'entities'}" if n_missing > 1 else ""
        raise ValueError(
            f"the feature {name!r} has no row{', or one with missing values,' * bool(incomplete)} for "
            f"{shorten(entities.look_up([first])[first])}{others}. Give every entity a row in features=, or pass a "
            "number to fill in, such as missing_features=0"
        )
    filler = _checked_filler(name, filler, dtype) if n_missing else None
    return Feature(dtype, (entities.size, *feature.shape[1:]), runs, filler)


def _count_missing(
    n_entity: int, n_earlier: int, incomplete: Sequence[tuple[Kept, Kept]], runs: Sequence[Kept]
) -> tuple[bool, int, int]:
    """Returns whether any of the first `n_earlier` entities lacks a row, how many others do, and the first of those."""
    has_row = np.zeros(n_entity + 1, bool)  # The last is for MISSING.
    for load_ids in runs:
        has_row[load_ids()] = True
    needs_earlier, has_row[:n_earlier] = not has_row[:n_earlier].all(), True
    for load_ids, load_is_incomplete in incomplete:
        has_row[load_ids()[load_is_incomplete()]] = False
    return needs_earlier, int(np.count_nonzero(~has_row[:-1])), int(has_row.argmin())
