"""A knowledge graph as arrays of global ids, one for each split."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raykg import checks
from raykg.caching import cached_property
from raykg.graph import saved
from raykg.graph.whole import SIDES, TRIPLES_AT_A_TIME, GraphMethods, TripleChunk, checked_columns, summary
from raykg.ids.arguments import CANDIDATE_COLUMNS, by_split, checked_candidates, counted_labels, input_rows, named
from raykg.ids.labels import Labels
from raykg.ids.times import TIME, time_column
from raykg.ids.vocabulary import ENTITIES, RELATIONS, Feature, IdSpace, Vocabulary, checked_types, constant
from raykg.ingest import audit
from raykg.ingest.chunks import ORIGINAL_IDS, ChunkedGraph
from raykg.ingest.extra import checked_extra
from raykg.ingest.in_memory import MemoryDriver
from raykg.ingest.pipeline import ReadOptions, check_source, extend, ingest, open_files
from raykg.ingest.splitting import AlreadySplitError
from raykg.readers.interface import Input, extra_column
from raykg.readers.memory import is_a
from raykg.readers.splits import SPLITS, checked_split_name

_SHARES = (0.7, 0.15, 0.15)


class KGDataset(GraphMethods):
    """The triples of a knowledge graph, by split. All ids are global, and all arrays read-only.

    `KGDataset.read` makes one from files or tables. The constructor takes arrays, and each of its arguments becomes
    the attribute of the same name. Give types as either `type_offsets` or `entity_types`. A column in `extra` may hold
    text or dates, which get ids; or ids already, if `extra_dict` has its values. `time` has each split's times,
    [triple], which become the column "time": numbers, dates, or ticks of a given `time_unit`. `features`,
    `missing_features` and `false_triples` are as in `read`.

    Attributes:
        n_entity: Entity ids run from 0 to below this.
        n_relation_type: Relation ids run from 0 to below this.
        triples: For each split, int32 [triple, 3]: head, relation, tail.
        original_triple_ids: For each split, int64 [triple]: each triple's row among those that were split.
            None if the input came in splits.
        entity_dict: Entity labels by id, or None. `entity_dict.ids(labels)` goes the other way.
        relation_dict: Relation labels by id, or None.
        type_offsets: Each entity type's first id, in order of id. A type ends where the next begins. None if there are
            no types, or if they are not ranges of ids, as happens when a graph grows.
        neg_heads: For some splits, int32 [1 or triple, candidate]: entities to rank the true head against. Or None.
            Rows may be given with different lengths, and -1 is padding.
        neg_tails: The same for tails.
        extra: For each split, each extra column by name, [triple].
        extra_dict: For each extra column that holds int32 ids, the values that they stand for. -1 stands for none.
        has_time: Whether the column "time" holds ticks, int64 or float64, by which rows are earlier and later.
        time_unit: If the ticks are dates, what they count from 1970-01-01 UTC: "D", "s" or "us". Otherwise None.
        entity_types: int32 [entity]: each entity's type, or None.
        type_dict: The names of the types by id, or None.
        features: Each feature by name, [entity, ...].
        false_triples: For some splits, int32 [triple, 3]: triples that are known to be false, for `classify`.
        skipped_entities: How many labels of the features and the node table are no entities.
        skipped_false_triples: How many false triples were left out, since the graph lacks one of their labels.
        skipped_rows: For each file in which `read` was allowed to skip bad rows and did, how many.
        skipped_literals: For each RDF file in which `read` left out triples with literals, how many.
        skipped_false: For each file with rows that are marked as false, and so are in no split, how many.
        skipped_unknown: For each split in which `read` left out triples for `unknown="skip"`, how many.

    Raises:
        TypeError: An argument is of the wrong kind, such as ids that are floats.
        ValueError: An id is out of range, a shape is wrong, a split is named as negatives, or a column has the name of
            one of a batch's fields.
    """

    def __init__(
        self,
        n_entity: int,
        n_relation_type: int,
        triples: Mapping[str, ArrayLike],
        original_triple_ids: Mapping[str, ArrayLike] | None = None,
        entity_dict: Iterable[str] | None = None,
        relation_dict: Iterable[str] | None = None,
        type_offsets: Mapping[str, int] | None = None,
        neg_heads: Mapping[str, ArrayLike] | None = None,
        neg_tails: Mapping[str, ArrayLike] | None = None,
        *,
        extra: Mapping[str, Mapping[str, ArrayLike]] | None = None,
        extra_dict: Mapping[str, Iterable[Any]] | None = None,
        entity_types: ArrayLike | None = None,
        type_dict: Iterable[str] | None = None,
        time: Mapping[str, ArrayLike] | None = None,
        time_unit: str | None = None,
        features: Mapping[str, Any] | None = None,
        missing_features: float | None = None,
        false_triples: Mapping[str, Any] | None = None,
    ) -> None:
        self.n_entity = checks.integer("n_entity", n_entity, 1, checks.MAX_ID)
        self.n_relation_type = checks.integer("n_relation_type", n_relation_type, 1, checks.MAX_ID)
        limits = (self.n_entity, self.n_relation_type, self.n_entity)
        self.triples = {
            checked_split_name(split): checks.ids(f"triples[{split!r}]", values, ("triple", 3), limits)
            for split, values in named("triples", triples).items()
        }
        if not self.triples:
            raise ValueError("triples must have at least one split, such as {'train': array}")
        self.original_triple_ids = self._checked_rows(original_triple_ids)
        self.entity_dict = counted_labels("entity_dict", entity_dict, "n_entity", self.n_entity)
        self.relation_dict = counted_labels("relation_dict", relation_dict, "n_relation_type", self.n_relation_type)
        self._types = checked_types(self.n_entity, type_offsets, entity_types, type_dict)
        self.type_offsets = None if self._types is None else self._types.offsets
        self.type_dict = None if self._types is None else Labels(self._types.names)
        self.neg_heads = self._checked_candidates("neg_heads", neg_heads)
        self.neg_tails = self._checked_candidates("neg_tails", neg_tails)
        self.extra, self.extra_dict = checked_extra(
            {} if extra is None else extra, {} if extra_dict is None else extra_dict, self.splits
        )
        self.has_time = time is not None
        self.time_unit: str | None = None
        if time is not None:
            self._keep_time(time, time_unit)
        elif time_unit is not None:
            raise ValueError("time_unit says what the ticks in time count, so pass that too")
        self.skipped_rows: dict[str, int] = {}
        self.skipped_literals: dict[str, int] = {}
        self.skipped_false: dict[str, int] = {}
        self.skipped_unknown: dict[str, int] = {}
        self.features: dict[str, NDArray[Any]] = {}
        self.false_triples: dict[str, NDArray[np.int32]] = {}
        self.skipped_entities = self.skipped_false_triples = 0
        if features is not None or missing_features is not None or false_triples is not None:
            self._join(features, missing_features, {} if false_triples is None else false_triples)

    @classmethod
    def read(
        cls,
        path: Any,
        *,
        format: str | None = None,
        columns: Sequence[str | int] | None = None,
        delimiter: str | None = None,
        header: bool | int | None = None,
        encoding: str = "utf-8",
        skip_bad_rows: bool = False,
        keep_literals: bool = False,
        entity_types: Any = None,
        type_columns: Sequence[str | int] | None = None,
        drop_duplicates: bool = False,
        extra: Mapping[str, str | int] | Sequence[str] | None = None,
        time: str | int | None = None,
        vocabulary: Any = None,
        relation_vocabulary: Any = None,
        part: str | None = None,
        unknown: str = "add",
        split: Sequence[float] | None = None,
        split_by: str | None = None,
        split_relations: Sequence[str | int] | None = None,
        split_at: Sequence[Any] | None = None,
        seed: int = 0,
        ragged: bool = False,
        truth_column: str | int | None = None,
        integers: str | None = None,
        id_spaces: Sequence[str] | Literal[False] | None = None,
        new_relations: bool = False,
        decimal: str | None = None,
        date_format: str | Literal[False] | None = None,
        text_columns: Sequence[str] | None = None,
        false_triples: Mapping[str, Any] | None = None,
        features: Mapping[str, Any] | None = None,
        missing_features: float | None = None,
        keep_isolated: bool = False,
    ) -> KGDataset:
        """Reads triples, keeping their order, and any ids that they bring. Labels get ids in order of UTF-8 bytes.

        Args:
            path: A file, which is the train split; a folder with files or subfolders named train, valid and test; or
                a glob. Local, or a URI that pyarrow knows. In place of a path: a list of tuples, a NumPy array, a table
                of Arrow, pandas, Polars or Ray Data, or a graph of PyKEEN or PyG; or a dict with any of these for each
                split. Or a dataset, or a folder that `save` wrote, whose ids and columns are kept.
            format: "tsv", "csv", "parquet", "arrow", "jsonl", "ntriples", "nquads", "turtle", "trig", "rdfxml", "npy",
                "openke", "dglke", "libkge", "ogb" or "wikikg90mv2". By default, it follows from the files' names.
            columns: Head, relation and tail, by name or by position counted from 0. An edge list has no relation.
            delimiter: The character between fields, or "whitespace" for runs of spaces and tabs. By default a tab for
                TSV; a comma, semicolon or tab for CSV.
            header: Whether the first row is a header, or the header's line, counted from 1, to skip a title above it.
                By default, the first row is a header if it has well-known names, or those in `columns`.
            encoding: The files' text encoding.
            skip_bad_rows: Leave out rows with missing, empty or extra fields, and count them in `skipped_rows`.
            keep_literals: Make entities of RDF literals. By default their triples are counted in `skipped_literals`.
            entity_types: Every entity's type: a node table, as a path or in memory, or a mapping from label to type.
            type_columns: The columns with the head's type and the tail's. With `entity_types`, the node table's
                columns with the label and the type.
            drop_duplicates: Keep only the first of equal triples within each split. Extra columns must be equal too.
            extra: Further columns to keep: a list of their names, or a dict such as `{"time": 3}` from a name of your
                choice to a column's name or position. Numbers stay numbers; text and dates get ids in order of value.
            time: The column with each triple's time, by name or position; of a dataset, an extra column's name. It
                becomes the column "time", as ticks. Splits, filters and neighbourhoods then keep the future out.
            vocabulary: An earlier dataset, an open store, or a folder that `save` wrote. Its labels, types and column
                values keep their ids, even if unused here, and new ones follow them.
            relation_vocabulary: The same for the relations alone, as for a graph with other entities on which to test
                an inductive model.
            part: "training" or "inference", for a folder that has both graphs, as ILPC's and InGram's do. The inference
                graph has the training graph's relations, with their ids.
            unknown: What to do about labels that the vocabulary lacks: "add" them, raise an "error", or "skip" their
                triples and count those in `skipped_unknown`.
            split: Shares for train, valid and test, to split an input that is all train. The sizes are near the
                shares, not exact. If `vocabulary` has valid or test triples, its splits last, unless by time.
            split_by: What stays in one split: all triples of a "pair" of entities, equal copies of a "triple", the
                triples of an "entity", a "head" or a "tail", or those of one "time". The default is "pair", or "time"
                if there is one. Train keeps every relation, and by pair or triple every entity, but by time the past.
            split_relations: Hold out only these relations, by label or id. Other triples between a held-out pair go to
                the split "withheld", unless `split_by` is "triple".
            split_at: In place of `split`, the first time of valid and the first time of test.
            seed: For `split`.
            ragged: Let rows of text have any number of fields after those that are read.
            truth_column: A column with 1 for a true triple and -1 or 0 for a false one, which goes to
                `false_triples`. A file without that column has only true triples.
            integers: Whether triples of integers hold "ids", which are kept, or "labels", which get new ids. Under a
                header, they are labels by default.
            id_spaces: The kinds of the heads and of the tails, such as `("user", "item")`, if they are numbered apart.
                The labels are then `user:1` and `item:1`, with those types. False says that there is just one space.
            new_relations: Let a split without a header have only relations that train lacks. By default that is
                refused, since it mostly means that the split's columns differ from train's.
            decimal: The decimal mark, "." or ",", in extra columns of text. With it, numbers may also have marks
                between their thousands.
            date_format: A `strptime` format for the dates in extra columns, such as "%d/%m/%Y", or False to keep them
                as text. Only dates that could mean two things need one.
            text_columns: The extra columns to keep as text, although they look like numbers or dates.
            false_triples: By split, triples that are known to be false, as a path or in memory. By default, they are
                those of files such as `test_negatives.txt` beside the splits. They add no entity or relation.
            features: By name, a table with a label and numbers in each row, as a path or in memory, or a dict from
                labels to vectors. If the input brings its own ids, also an array or a .npy file [entity, ...].
            missing_features: A number to fill in for an entity that a feature lacks, which is otherwise an error.
            keep_isolated: Make entities of the labels that only `features` or `entity_types` have. By default they
                are counted in `skipped_entities`.

        Raises:
            FileNotFoundError: Nothing is at `path`.
            ValueError: The content is bad or ambiguous. The message gives the file, the line and the remedy.
        """
        keywords = {name: value for name, value in locals().items() if name not in ("cls", "path")}
        options = ReadOptions.checked(saved.open_earlier, **keywords)
        return cls._of(ingest(MemoryDriver(), open_source(path, options), options))

    @classmethod
    def from_triples(
        cls,
        data: ArrayLike,
        split: Sequence[float] = _SHARES,
        seed: int = 1234,
        entity_dict: Iterable[str] | None = None,
        relation_dict: Iterable[str] | None = None,
        type_offsets: Mapping[str, int] | None = None,
        *,
        split_by: str | None = None,
        split_relations: Sequence[str | int] | None = None,
    ) -> KGDataset:
        """Splits triples of ids, as `read` does, into train, valid and test. It keeps the ids, and the order.

        Args:
            data: Integer [triple, 3]: head, relation, tail.
            split: The shares of train, valid and test, which add up to 1.
            seed: For the split.
            entity_dict: Entity labels by id. Without them, there are as many entities as the highest id needs.
            relation_dict: The same for relations.
            type_offsets: Each entity type's first id.
            split_by: As for `read`.
            split_relations: As for `read`.

        Raises:
            ValueError: An id is out of range, the shares are wrong, or a split with a share would be empty.
        """
        entities = None if entity_dict is None else Labels(entity_dict, "entity_dict")
        relations = None if relation_dict is None else Labels(relation_dict, "relation_dict")
        entity_limit, relation_limit = (checks.MAX_ID if each is None else len(each) for each in (entities, relations))
        ids = checks.ids("data", data, ("triple", 3), (entity_limit, relation_limit, entity_limit))
        n_entity = int(ids[:, ::2].max(initial=0)) + 1 if entities is None else len(entities)
        n_relation_type = int(ids[:, 1].max(initial=0)) + 1 if relations is None else len(relations)
        whole = cls(n_entity, n_relation_type, {"train": ids}, None, entities, relations, type_offsets)
        return cls.read(whole, split=split, split_by=split_by, split_relations=split_relations, seed=seed)

    @classmethod
    def from_dataframe(
        cls,
        df: Any,
        head_column: Hashable,
        relation_column: Hashable,
        tail_column: Hashable,
        entity_types: Any = None,
        split: Sequence[float] = _SHARES,
        seed: int = 1234,
        **options: Any,
    ) -> KGDataset:
        """Takes labelled triples from pandas. Labels are text, so integers become their digits and get new ids.

        Rows are read as by `read`: negated ones are left out, and a column named `split` replaces the default split.

        Args:
            df: A DataFrame, to split as `read` does; or a dict of DataFrames, which are the splits.
            head_column: A column's name, or if no column has that name, its position.
            relation_column: The same for the relation.
            tail_column: The same for the tail.
            entity_types: A mapping or Series from every entity's label to its type's name. Each type then gets a
                contiguous range of ids, recorded in `type_offsets`.
            split: The shares of train, valid and test, for a single DataFrame.
            seed: For the split.
            **options: The other options of `read`, such as `split_by`, `time` and `extra`.

        Raises:
            ValueError: A column is missing, a label is empty, or an entity has no type.
        """
        frames = dict(df) if isinstance(df, Mapping) else {"train": df}
        for frame in frames.values():
            if not is_a(frame, "pandas", "DataFrame"):
                raise TypeError(f"df must be a pandas DataFrame or a dict of them, not {type(frame).__name__}")
        labels = [label for frame in frames.values() for label in frame.columns]
        columns = [
            int(column) if isinstance(column, (int, np.integer)) and column not in labels else str(column)
            for column in (head_column, relation_column, tail_column)
        ]
        # The keys stay the splits' names, although `read` calls `dev` valid, and needs a train.
        parts = {name: SPLITS.get(checked_split_name(name).lower(), name) for name in frames}
        if "train" not in parts.values():
            parts.update(dict.fromkeys(list(parts)[:1], "train"))
        source = {name if SPLITS.get(name.lower()) == part else part: frames[name] for name, part in parts.items()}
        read = partial(
            cls.read, source, columns=columns, entity_types=entity_types, **{"integers": "labels", **options}
        )
        if isinstance(df, Mapping):
            as_read = read()
            graph = cls._chunked(as_read)
            by_name = {name: graph.splits[part] for name, part in parts.items()}
            marked = {part: rows for part, rows in graph.splits.items() if part not in parts.values()}
            names = {part: name for name, part in parts.items()}
            false_triples = {names.get(part, part): load for part, load in graph.false_triples.items()}
            dataset = cls._of(replace(graph, splits={**by_name, **marked}, false_triples=false_triples))
            dataset.skipped_entities = as_read.skipped_entities
            dataset.skipped_false_triples = as_read.skipped_false_triples
            dataset.skipped_rows, dataset.skipped_false = as_read.skipped_rows, as_read.skipped_false
            dataset.skipped_unknown = as_read.skipped_unknown
            return dataset
        is_default = np.array_equal(split, _SHARES)
        try:
            return read(split=None if is_default and options.get("split_at") is not None else split, seed=seed)
        except AlreadySplitError:
            if not is_default:
                raise
        return read()

    def extend(self, source: Any, **options: Any) -> KGDataset:
        """Returns a new dataset with these triples in their splits, and those of `source` after them. Ids last.

        With `split`, only the new rows are dealt. A copy of an old triple joins it, and a row that `split_by` keeps
        with old rows goes to the earliest split that has one. A split by time cuts all the rows afresh instead.

        Args:
            source: Whatever `read` takes.
            **options: Those of `read`, but for `vocabulary`. They must give the same columns and features as this
                dataset has. An old entity keeps its features, unless the new tables have a row for it.

        Raises:
            ValueError: The columns differ, `split_by` is "entity", train would see the future or a held-out triple,
                or as for `read`.
        """
        if "vocabulary" in options:
            raise TypeError("extend takes no vocabulary, since the dataset itself is that")
        checked = ReadOptions.checked(saved.open_earlier, vocabulary=self, **options)
        grown = self._of(extend(MemoryDriver(), self._chunked(), open_source(source, checked), checked))
        if not checked.splitting and not isinstance(source, Mapping) and "train" in grown.triples:
            n_old = self.splits.get("train", 0)
            n_old -= self.count_duplicates("train") if n_old and checked.drop_duplicates else 0
            for split in filter(self.splits.get, ("valid", "test")):
                self._check_still_held_out(split, grown, n_old)
        return grown

    def _check_still_held_out(self, split: str, grown: KGDataset, n_old: int) -> None:
        """Raises a ValueError if the rows of train after the first `n_old` would give `split` away."""
        train, advice = grown.triples["train"], "or {'train': rows} if you are done with it"
        if self.has_time:
            added = grown.extra["train"][TIME][n_old:]
            if len(added) and added.max() >= self.extra[split][TIME].min():
                raise ValueError(
                    f"the new rows would put events in train that are no earlier than those of {split}. Pass "
                    f"split= or split_at= to cut all the rows afresh, {advice}"
                )
        elif count := audit.count_given_away(train[:n_old], train[n_old:], self.triples[split]):
            raise ValueError(
                f"the new rows would give {split} away, since it has {count:,} of them, or their mirrors. Pass "
                f"split=(1, 0, 0) to keep those rows out of train, {advice}"
            )

    @cached_property
    def entity_types(self) -> NDArray[np.int32] | None:
        """int32 [entity]: each entity's type, whose name is in `type_dict`. None without types."""
        return None if self._types is None else self._types.by_entity(self.n_entity)

    @property
    def splits(self) -> dict[str, int]:
        """The number of triples in each split."""
        return {split: len(triples) for split, triples in self.triples.items()}

    @property
    def extra_dtypes(self) -> dict[str, np.dtype[Any]]:
        """The dtype of each extra column."""
        return {name: values.dtype for name, values in next(iter(self.extra.values())).items()}

    @property
    def vocabulary(self) -> Vocabulary:
        """The ids, labels, types and features, which `read` and `prepare` keep if given this as their `vocabulary`."""
        spaces = {
            ENTITIES: IdSpace.of(self.n_entity, self.entity_dict),
            RELATIONS: IdSpace.of(self.n_relation_type, self.relation_dict),
            **{extra_column(name): IdSpace.of(len(labels), labels) for name, labels in self.extra_dict.items()},
        }
        features = {name: Feature.of(array) for name, array in self.features.items()}
        return Vocabulary(spaces, constant(self._types), None, self.has_time, self.time_unit, features)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the dataset as Parquet files, whole or not at all. `KGDataset.read(folder)` gives it back.

        Args:
            folder: A new or empty folder, locally or at a URI that pyarrow knows.

        Raises:
            FileExistsError: The folder holds other files, or a saved dataset.
        """
        saved.save(self._chunked(), folder)

    def read_triples(self, split: str) -> NDArray[np.int32]:
        """Returns `triples[split]`, as a `Store` would. An unknown split is a `ValueError`."""
        return self.triples[checks.choice("split", split, self.triples)]

    def read_column(self, split: str, name: str) -> NDArray[Any]:
        """Returns `extra[split][name]`, as a `Store` would. An unknown split or name is a `ValueError`."""
        checked_columns(self, [name])
        return self.extra[checks.choice("split", split, self.triples)][name]

    def read_candidates(self, split: str, side: str) -> NDArray[np.int32] | None:
        """Returns a split's candidates for the `side` "head" or "tail", as a `Store` would, or None if it has none."""
        candidates = self.neg_heads if checks.choice("side", side, SIDES) == "head" else self.neg_tails
        return (candidates or {}).get(checks.choice("split", split, self.triples))

    def iter_triples(self, split: str, columns: Sequence[str] = ()) -> Iterator[TripleChunk]:
        """Goes through a split in chunks, as a `Store` would.

        Args:
            split: The split's name.
            columns: The names of the extra columns to include.

        Returns:
            An iterator of pairs: int32 [triple, 3], and a dict with an array [triple] for each of `columns`.
        """
        triples, names = self.read_triples(split), checked_columns(self, columns)
        runs = (slice(start, start + TRIPLES_AT_A_TIME) for start in range(0, len(triples), TRIPLES_AT_A_TIME))
        return ((triples[run], {name: self.extra[split][name][run] for name in names}) for run in runs)

    def audit(self) -> dict[str, dict[str, int]]:
        """Counts, for each split, what colours a model's scores.

        Every split has `duplicates`, the triples that repeat an earlier one in it, extra columns included. All but
        train also have `unseen_entities` and `unseen_relations`, the distinct ones that train lacks; `in_train`, the
        triples that train has too, whatever their extra columns; `mirror_in_train`, those that train has with head and
        tail swapped; and `linked_in_train`, those whose two entities train links in any way. With a time, they have
        `not_after_train`, the rows that are no later than train's last.
        """
        found = audit.audit(self.triples, self.n_entity, self.n_relation_type)
        for split, counts in found.items():
            if counts["duplicates"] and self.extra_dtypes:
                counts["duplicates"] = self.count_duplicates(split)
        times = {split: [columns[TIME]] for split, columns in self.extra.items() if self.has_time}
        for split, n_row in audit.count_not_after_train(times).items():
            found[split]["not_after_train"] = n_row
        return found

    def count_duplicates(self, split: str) -> int:
        """Counts a split's triples that repeat an earlier one, extra columns included."""
        return int(np.count_nonzero(~audit.are_first(self.read_triples(split), list(self.extra[split].values()))))

    def __repr__(self) -> str:
        return f"<KGDataset: {summary(self, self.features)}>"

    @classmethod
    def _of(cls, graph: ChunkedGraph) -> KGDataset:
        """Loads a chunked graph. `_chunked` goes the other way."""
        splits, vocabulary = {split: graph.load(split) for split in graph.splits}, graph.vocabulary

        def column(name: str) -> Any:
            return {split: rows[name] for split, rows in splits.items() if name in rows} or None

        types = vocabulary.load_types()
        extra = [name for name in graph.extra if not (name == TIME and vocabulary.has_time)]
        dataset = cls(
            *graph.counts,
            triples=column("triples"),
            entity_dict=vocabulary.spaces[ENTITIES].labels(),
            relation_dict=vocabulary.spaces[RELATIONS].labels(),
            type_offsets=types.offsets if types else None,
            entity_types=types.scattered if types else None,
            type_dict=types.names if types and types.offsets is None else None,
            extra={split: {name: rows[extra_column(name)] for name in extra} for split, rows in splits.items()},
            extra_dict=vocabulary.extra_dict(extra),
            time=column(extra_column(TIME)) if vocabulary.has_time else None,
            time_unit=vocabulary.time_unit,
            **{name: column(name) for name in (ORIGINAL_IDS, *CANDIDATE_COLUMNS)},
        )
        dataset.skipped_rows, dataset.skipped_literals = dict(graph.skipped.rows), dict(graph.skipped.literals)
        dataset.skipped_false, dataset.skipped_unknown = dict(graph.skipped.false_triples), dict(graph.skipped_unknown)
        dataset._load_joined(graph)
        return dataset

    def _chunked(self) -> ChunkedGraph:
        optional = {ORIGINAL_IDS: self.original_triple_ids, "neg_heads": self.neg_heads, "neg_tails": self.neg_tails}
        splits = {
            split: {
                "triples": triples,
                **{extra_column(name): values for name, values in self.extra[split].items()},
                **{column: arrays[split] for column, arrays in optional.items() if arrays and split in arrays},
            }
            for split, triples in self.triples.items()
        }
        false_triples = {split: constant(triples) for split, triples in self.false_triples.items()}
        return replace(ChunkedGraph.of(self.vocabulary, list(self.extra_dtypes), splits), false_triples=false_triples)

    def _join(self, features: Any, missing_features: Any, false_triples: Any) -> None:
        """Takes features and false triples as `read` would, but refuses an id that is out of range."""
        limits, sources = (self.n_entity, self.n_relation_type, self.n_entity), {}
        for split, source in by_split("false_triples", false_triples, self.splits).items():
            is_array = isinstance(source, (list, tuple, np.ndarray)) or is_a(source, "torch", "Tensor")
            if is_array and np.asarray(source[:1]).dtype.kind in "iuf":
                rows = source if len(source) else np.empty((0, 3), np.int32)
                self.false_triples[split] = checks.ids(f"false_triples[{split!r}]", rows, ("triple", 3), limits)
            else:
                sources[split] = source
        keywords = {"features": features, "missing_features": missing_features, "false_triples": sources}
        self._load_joined(ingest(MemoryDriver(), self._chunked(), ReadOptions.checked(saved.open_earlier, **keywords)))

    def _load_joined(self, graph: ChunkedGraph) -> None:
        self.features = {name: feature.load() for name, feature in graph.vocabulary.features.items()}
        self.false_triples = {split: checks.private(load()) for split, load in graph.false_triples.items()}
        self.skipped_entities, self.skipped_false_triples = graph.skipped_entities, graph.skipped_false_triples

    def _keep_time(self, given: Mapping[str, ArrayLike], unit: str | None) -> None:
        if TIME in self.extra_dtypes:
            raise ValueError("time becomes the extra column 'time', so extra cannot have one of that name too")
        given = by_split("time", given, self.splits)
        ticks, self.time_unit = time_column({split: given.get(split, ()) for split in self.splits}, unit)
        for split, size in self.splits.items():
            if ticks[split].shape != (size,):
                found = list(ticks[split].shape)
                raise ValueError(f"time[{split!r}] must have shape [{size}], a time for each triple, not {found}")
            self.extra[split][TIME] = checks.private(ticks[split])

    def _checked_rows(self, given: Mapping[str, ArrayLike] | None) -> dict[str, NDArray[np.int64]] | None:
        if given is None:
            return None
        return {
            split: input_rows(f"original_triple_ids[{split!r}]", rows, self.splits[split])
            for split, rows in by_split("original_triple_ids", given, self.splits).items()
        }

    def _checked_candidates(
        self, name: str, given: Mapping[str, ArrayLike] | None
    ) -> dict[str, NDArray[np.int32]] | None:
        if given is None:
            return None
        return {
            split: checked_candidates(f"{name}[{split!r}]", rows, self.splits[split], "triples", self.n_entity)
            for split, rows in by_split(name, given, self.splits).items()
        }


def open_source(source: Any, options: ReadOptions) -> Input | ChunkedGraph:
    """Opens whatever `read` and `prepare` take: files, tables, or a dataset that is in memory or saved."""
    given = options.given_for_files
    opened: Input | ChunkedGraph
    if isinstance(source, KGDataset):
        if given:
            raise TypeError(f"{', '.join(given)} cannot apply to a KGDataset, which has been read already")
        opened = source._chunked()  # noqa: SLF001
    elif folder := saved.SavedDataset.at(source):
        if given:
            raise ValueError(
                f"{given[0]}= does not apply to {folder.name!r}, a saved dataset that has been read already"
            )
        opened = folder.graph()
    else:
        opened = open_files(source, options)
    check_source(opened, options)
    return opened
