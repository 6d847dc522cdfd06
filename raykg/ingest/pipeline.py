"""The options that `KGDataset.read` and `prepare` share, and the steps that both take, in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from raykg import checks
from raykg.ids.arguments import checked_name
from raykg.ids.columns import ColumnOptions
from raykg.ids.times import TIME
from raykg.ids.vocabulary import RELATIONS, IdSpace, Vocabulary, constant
from raykg.ingest.audit import remove_duplicates
from raykg.ingest.chunks import ChunkedGraph, Driver
from raykg.ingest.date_columns import number_dates
from raykg.ingest.false_triples import add_false_triples, settle_false_triples
from raykg.ingest.features import FeatureOptions, join_features, read_entity_tables, with_isolated_ids
from raykg.ingest.growth import appended, check_same_columns, keep_ids
from raykg.ingest.reading import read_input, read_relations
from raykg.ingest.splitting import EarlierRows, SplitOptions, check_all_train, split_timeless_false, split_train
from raykg.ingest.time_column import (
    check_time_of_dataset,
    extra_with_time,
    to_ticks,
    without_missing_times,
    without_time_ids,
)
from raykg.readers.inputs import open_false_triples, open_input
from raykg.readers.interface import PARTS, Input, Piece
from raykg.readers.options import FileOptions


@dataclass(frozen=True)
class ReadOptions:
    """The options of `KGDataset.read` and `prepare`, once they are checked. `read` documents them."""

    for_files: Mapping[str, Any]
    """Those that say how to read files and tables. The readers check them."""
    columns: ColumnOptions
    time: str | int | None
    false_triples: Any
    features: FeatureOptions
    drop_duplicates: bool
    vocabulary: Vocabulary | None
    earlier_rows: EarlierRows | None
    """Those of the graph that `vocabulary` comes from."""
    relations: IdSpace | None
    """Those of `relation_vocabulary`."""
    unknown: str
    splitting: SplitOptions | None
    seed: int

    @classmethod
    def checked(
        cls,
        open_earlier: Callable[[Any], tuple[Vocabulary, EarlierRows]],
        /,
        *,
        time: str | int | None = None,
        false_triples: Any = None,
        features: Any = None,
        missing_features: float | None = None,
        keep_isolated: bool = False,
        drop_duplicates: bool = False,
        vocabulary: Any = None,
        relation_vocabulary: Any = None,
        unknown: str = "add",
        split: Sequence[float] | None = None,
        split_by: str | None = None,
        split_relations: Sequence[str | int] | None = None,
        split_at: Sequence[Any] | None = None,
        seed: int = 0,
        **for_files: Any,
    ) -> ReadOptions:
        """Checks a user's keywords. `open_earlier` opens an earlier graph, which takes a higher layer."""
        if vocabulary is not None and relation_vocabulary is not None:
            raise ValueError("relation_vocabulary= cannot go with a vocabulary, which has its own relations. Pass one")
        has_known = vocabulary is not None or relation_vocabulary is not None or for_files.get("part") == "inference"
        if checks.choice("unknown", unknown, ("add", "error", "skip")) != "add" and not has_known:
            raise ValueError(f"unknown={unknown!r} is about labels that a vocabulary lacks, so pass vocabulary= too")
        old, earlier_rows = (None, None) if vocabulary is None else open_earlier(vocabulary)
        return cls(
            for_files=for_files,
            columns=ColumnOptions.among(for_files),
            time=time if time is None or isinstance(time, str) else checks.integer("time, if no name,", time),
            false_triples=false_triples,
            features=FeatureOptions.checked(
                features, missing_features, keep_isolated, for_files.get("encoding", "utf-8")
            ),
            drop_duplicates=checks.flag("drop_duplicates", drop_duplicates),
            vocabulary=old,
            earlier_rows=earlier_rows,
            relations=None if relation_vocabulary is None else open_earlier(relation_vocabulary)[0].spaces[RELATIONS],
            unknown=unknown,
            splitting=SplitOptions.checked(split, split_at, split_by, split_relations),
            seed=checks.integer("seed", seed),
        )

    @property
    def given_for_files(self) -> list[str]:
        """The names of those options for files that the user set, which cannot apply to a dataset."""
        given = (name for name, value in self.for_files.items() if value is not None and value is not False)
        return [name for name in given if name != "encoding"]


def open_files(source: Any, options: ReadOptions) -> Input:
    """Opens files or tables, and refuses a name that an extra column may not have."""
    keywords = {name: value for name, value in options.for_files.items() if name not in ColumnOptions._fields}
    if options.time is not None:
        keywords["extra"] = extra_with_time(keywords.get("extra"), options.time)
    tables = [piece.name for pieces in (options.features.sources or {}).values() for piece in pieces]
    opened = open_input(source, false_triples=options.false_triples, other_files=tables, **keywords)
    for name in opened.extra:
        checked_name(name)
    if options.time is None:
        return opened
    return without_missing_times(opened, bool(keywords.get("skip_bad_rows")), bool(options.columns.date_format))


def check_source(source: Input | ChunkedGraph, options: ReadOptions) -> None:
    """Refuses what can be seen to be wrong before the rows are read."""
    if isinstance(source, ChunkedGraph) and options.time is not None:
        check_time_of_dataset(source.extra, source.vocabulary.has_time, options.time)
    if options.splitting is None:
        return
    options.splitting.rule(_has_time(source, options))
    if isinstance(source, ChunkedGraph):
        check_all_train([split for split, size in source.sizes.items() if size], source.has_candidates)
    else:
        filled = (split for split, pieces in source.splits.items() if split != "train" and any(map(_has_rows, pieces)))
        check_all_train(filled, bool(source.ids and (source.ids.neg_heads or source.ids.neg_tails)))


def ingest(driver: Driver, source: Input | ChunkedGraph, options: ReadOptions) -> ChunkedGraph:
    """Applies every rule to opened files, or to a dataset, which has been read already."""
    graph = _read_and_number(driver, source, options)
    if options.splitting:
        graph = split_train(driver, graph, options.splitting, options.seed, options.earlier_rows)
    return settle_false_triples(driver, graph, options.drop_duplicates)


def _read_and_number(driver: Driver, source: Input | ChunkedGraph, options: ReadOptions) -> ChunkedGraph:
    """Applies the rules that come before splitting."""
    tables, has_time = read_entity_tables(driver, source, options.features), _has_time(source, options)
    old = without_time_ids(options.vocabulary) if has_time else options.vocabulary
    if isinstance(source, Input):
        isolated = tables.labels if options.features.keep_isolated else ()
        graph, name = read_input(driver, source, options.columns, old, isolated), source.name
        false, has_own_ids = source.false_splits, source.ids is not None
    else:
        graph, name, has_own_ids = source, None, True
        false = open_false_triples({} if options.false_triples is None else options.false_triples, FileOptions())
    if has_own_ids and options.features.keep_isolated:
        graph = with_isolated_ids(graph, tables)
    # Features and false triples wait until the ids are final. The tasks until then need not be sent any features.
    own = graph.vocabulary
    graph, old = replace(graph, vocabulary=replace(own, features={})), old and replace(old, features={})
    if has_time:
        column = TIME if isinstance(source, Input) or options.time is None else str(options.time)
        graph = to_ticks(driver, name or "the dataset", graph, column, old, options.columns.date_format or None)
    graph, old = number_dates(driver, name, graph, old, options.columns)
    if options.relations is not None:
        old = Vocabulary({RELATIONS: options.relations}, constant(None))
    elif old is None and isinstance(source, Input) and source.training:
        old = Vocabulary({RELATIONS: read_relations(driver, source.training, has_own_ids)}, constant(None))
    if old is not None:
        graph = keep_ids(driver, graph, old, options.unknown)
    graph = add_false_triples(driver, graph, false, own if has_own_ids else None, is_renumbered=old is not None)
    graph = join_features(driver, graph, tables, options.features, own, options.vocabulary)
    return remove_duplicates(driver, graph) if options.drop_duplicates else graph


def extend(driver: Driver, old: ChunkedGraph, source: Input | ChunkedGraph, options: ReadOptions) -> ChunkedGraph:
    """Adds a source to a graph in memory, which must be the `vocabulary` of the options."""
    new, splitting = _read_and_number(driver, source, options), options.splitting
    check_same_columns(old, new)
    is_by_time = splitting and splitting.rule(new.vocabulary.has_time) == "time"
    if splitting and not is_by_time:
        new = split_train(driver, new, splitting, options.seed, options.earlier_rows, keeps_earlier=True)
    if splitting and is_by_time:  # New rows in train would be later than the old test, so all the rows are cut afresh.
        check_all_train((), old.has_candidates)
        if any(len(load()) for split, load in old.false_triples.items() if split != "train"):  # These stay dealt.
            shares = splitting.shares or [old.sizes.get(name, 0) for name in PARTS]
            new = split_timeless_false(driver, new, shares, options.seed)
        old = replace(old, splits={"train": old.chunks})
    graph = appended(old, new)
    if options.drop_duplicates:
        graph = remove_duplicates(driver, graph)
    if splitting and is_by_time:
        graph = split_train(driver, graph, splitting, options.seed)
    return settle_false_triples(driver, graph, options.drop_duplicates)


def _has_time(source: Input | ChunkedGraph, options: ReadOptions) -> bool:
    return options.time is not None or (isinstance(source, ChunkedGraph) and source.vocabulary.has_time)


def _has_rows(piece: Piece) -> bool:
    """Reads a piece's first rows, since a file with just a header is not empty, but has no triples."""
    return next(piece.batches(), None) is not None
