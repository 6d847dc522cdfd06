"""A knowledge graph as arrays of global ids, one for each split."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raykg import checks
from raykg.graph import findings
from raykg.graph.arguments import by_split, counted_labels, input_rows, named
from raykg.graph.assembly import assemble, read_types
from raykg.graph.candidates import checked_candidates
from raykg.graph.entity_types import checked_types
from raykg.graph.extra import checked_extra
from raykg.graph.labels import Labels
from raykg.graph.numbering import encode
from raykg.graph.splitting import split_rows
from raykg.graph.whole import SIDES, TRIPLES_AT_A_TIME, TripleChunk, checked_columns
from raykg.readers.frames import triple_table
from raykg.readers.interface import Skipped
from raykg.readers.pieces import open_input


class KGDataset:
    """The triples of a knowledge graph, by split. All ids are global, and all arrays read-only.

    Attributes:
        n_entity: Entity ids run from 0 to below this.
        n_relation_type: Relation ids run from 0 to below this.
        triples: For each split, int32 [triple, 3]: head, relation, tail.
        original_triple_ids: For each split, int64 [triple]: each triple's row in the input that was split at random.
            None if the input came in splits.
        entity_dict: Entity labels by id, or None.
        relation_dict: Relation labels by id, or None.
        type_offsets: Each entity type's first id, in order of id, or None. A type ends where the next begins.
        neg_heads: For some splits, int32 [1 or triple, candidate]: entities to rank the true head against. Or None.
        neg_tails: The same for tails.
        skipped_rows: For each file in which `read` was allowed to skip bad rows and did, how many.
        skipped_literals: For each N-Triples file in which `read` left out triples with literals, how many.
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
    ) -> None:
        self.n_entity = checks.integer("n_entity", n_entity, 1, checks.MAX_ID)
        self.n_relation_type = checks.integer("n_relation_type", n_relation_type, 1, checks.MAX_ID)
        limits = (self.n_entity, self.n_relation_type, self.n_entity)
        self.triples = {
            split: checks.ids(f"triples[{split!r}]", values, ("triple", 3), limits)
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
        self.skipped_rows: dict[str, int] = {}
        self.skipped_literals: dict[str, int] = {}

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
        **options: Any,
    ) -> KGDataset:
        """Reads triples, keeping their order, and any ids that they bring. Labels get ids in order of UTF-8 bytes.

        Args:
            path: A file, which is the train split; a folder with files or subfolders named train, valid and test; or
                a glob. Local, or a URI that pyarrow knows. In place of a path: a NumPy array, an Arrow table, a pandas
                DataFrame, a Ray Dataset or a PyKEEN TriplesFactory; or a dict with any of these for each split.
            format: "tsv", "csv", "parquet", "arrow", "jsonl", "ntriples", "npy", "openke", "dglke", "libkge", "ogb" or
                "wikikg90mv2". By default, it follows from the files' names.
            columns: Head, relation and tail, by name or by position counted from 0.
            delimiter: The character between fields. By default a tab for TSV; a comma, semicolon or tab for CSV.
            header: Whether the first row is a header, or the header's line, counted from 1, to skip a title above it.
                By default, the first row is a header if it has well-known names, or those in `columns`.
            encoding: The files' text encoding.
            skip_bad_rows: Leave out rows with missing, empty or extra fields, and count them in `skipped_rows`.
            keep_literals: Make entities of RDF literals. By default their triples are counted in `skipped_literals`.
            entity_types: Every entity's type: a node table, as a path or in memory, or a mapping from label to type.
            type_columns: The columns with the head's type and the tail's. With `entity_types`, the node table's
                columns with the label and the type.
            drop_duplicates: Keep only the first of equal triples within each split.
            options: Further options of the readers, which docs/inputs.md lists.

        Raises:
            FileNotFoundError: Nothing is at `path`.
            ValueError: The content is bad or ambiguous. The message gives the file, the line and the remedy.
        """
        drop_duplicates = checks.flag("drop_duplicates", drop_duplicates)
        opened = open_input(
            path,
            format=format,
            columns=columns,
            delimiter=delimiter,
            header=header,
            encoding=encoding,
            skip_bad_rows=skip_bad_rows,
            keep_literals=keep_literals,
            entity_types=entity_types,
            type_columns=type_columns,
            **options,
        )
        skipped = Skipped()
        graph = assemble(opened, skipped)
        if drop_duplicates:
            counts = (graph.n_entity, graph.n_relation_type)
            graph = graph.take({part: findings.first_rows(split, *counts) for part, split in graph.triples.items()})
        dataset = cls(**graph._asdict())
        dataset.skipped_rows, dataset.skipped_literals = dict(skipped.rows), dict(skipped.literals)
        return dataset

    @classmethod
    def from_triples(
        cls,
        data: ArrayLike,
        split: Sequence[float] = (0.7, 0.15, 0.15),
        seed: int = 1234,
        entity_dict: Iterable[str] | None = None,
        relation_dict: Iterable[str] | None = None,
        type_offsets: Mapping[str, int] | None = None,
    ) -> KGDataset:
        """Splits integer [triple, 3] at random into train, valid and test, keeping the ids and, in a split, the order.

        There are as many entities and relations as labels, or without labels, as the highest ids need.
        """
        entities = None if entity_dict is None else Labels(entity_dict, "entity_dict")
        relations = None if relation_dict is None else Labels(relation_dict, "relation_dict")
        entity_limit, relation_limit = (checks.MAX_ID if each is None else len(each) for each in (entities, relations))
        ids = checks.ids("data", data, ("triple", 3), (entity_limit, relation_limit, entity_limit))
        rows = split_rows(len(ids), split, seed)
        n_entity = int(ids[:, ::2].max()) + 1 if entities is None else len(entities)
        n_relation_type = int(ids[:, 1].max()) + 1 if relations is None else len(relations)
        triples = {part: ids[its_rows] for part, its_rows in rows.items()}
        return cls(n_entity, n_relation_type, triples, rows, entities, relations, type_offsets)

    @classmethod
    def from_dataframe(
        cls,
        df: Any,
        head_column: Hashable,
        relation_column: Hashable,
        tail_column: Hashable,
        entity_types: Any = None,
        split: Sequence[float] = (0.7, 0.15, 0.15),
        seed: int = 1234,
    ) -> KGDataset:
        """Takes labelled triples from pandas. Labels are text, so integers become their digits and get new ids.

        Args:
            df: A DataFrame, to split at random by `split` and `seed`; or a dict of DataFrames, which are the splits.
            head_column: A column's name, or if no column has that name, its position. Likewise the other two.
            entity_types: A mapping or Series from every entity's label to its type's name. Each type then gets a
                contiguous range of ids, recorded in `type_offsets`.
        """
        columns = (head_column, relation_column, tail_column)
        types = None if entity_types is None else read_types(entity_types)
        if not isinstance(df, Mapping):
            triples, entities, relations, type_offsets = encode({"all": triple_table("df", df, columns)}, types)
            return cls.from_triples(triples["all"], split, seed, entities, relations, type_offsets)
        tables = {part: triple_table(f"df[{part!r}]", frame, columns) for part, frame in df.items()}
        triples, entities, relations, type_offsets = encode(tables, types)
        return cls(len(entities), len(relations), triples, None, entities, relations, type_offsets)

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

        Every split has `duplicates`, the triples that repeat an earlier one in it. All but train also have
        `unseen_entities` and `unseen_relations`, the distinct ones that train lacks; `in_train`, the triples that
        train has too; and `mirror_in_train`, those that train has with head and tail swapped.
        """
        return findings.audit(self.triples, self.n_entity, self.n_relation_type)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{part!r}: {len(triples):,}" for part, triples in self.triples.items())
        return f"<KGDataset: {self.n_entity:,} entities, {self.n_relation_type:,} relations, triples {{{sizes}}}>"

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
