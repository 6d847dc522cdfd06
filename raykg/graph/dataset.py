"""A knowledge graph as arrays of global ids, one for each split."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raykg import checks
from raykg.graph import findings
from raykg.graph.assembly import assemble, read_types
from raykg.graph.candidates import checked_candidates
from raykg.graph.splitting import split_rows
from raykg.graph.vocabulary import Labels, encode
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
    ) -> None:
        self.n_entity = checks.integer("n_entity", n_entity, 1, checks.MAX_ID)
        self.n_relation_type = checks.integer("n_relation_type", n_relation_type, 1, checks.MAX_ID)
        limits = (self.n_entity, self.n_relation_type, self.n_entity)
        self.triples = {
            part: checks.ids(f"triples[{part!r}]", values, ("triple", 3), limits)
            for part, values in _named("triples", triples).items()
        }
        if not self.triples:
            raise ValueError("triples must have at least one split, such as {'train': array}")
        self.original_triple_ids = self._input_rows(original_triple_ids)
        self.entity_dict = _labels("entity_dict", entity_dict, "n_entity", self.n_entity)
        self.relation_dict = _labels("relation_dict", relation_dict, "n_relation_type", self.n_relation_type)
        self.type_offsets = _type_offsets(type_offsets, self.n_entity)
        self.neg_heads = self._candidates("neg_heads", neg_heads)
        self.neg_tails = self._candidates("neg_tails", neg_tails)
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

    def _n_triple(self, name: str, part: str) -> int:
        return len(self.triples[checks.choice(f"a split of {name}", part, self.triples)])

    def _input_rows(self, given: Mapping[str, ArrayLike] | None) -> dict[str, NDArray[np.int64]] | None:
        if given is None:
            return None
        checked = {}
        for part, values in _named("original_triple_ids", given).items():
            name, rows = f"original_triple_ids[{part!r}]", np.asarray(values)
            n_triple = self._n_triple("original_triple_ids", part)
            if rows.shape != (n_triple,):
                raise ValueError(f"{name} must have shape [{n_triple}], a row for each triple, not {list(rows.shape)}")
            if rows.size and rows.dtype.kind not in "iu":
                raise TypeError(f"{name} must hold integers, not {rows.dtype}")
            if rows.size and rows.min() < 0:
                raise ValueError(f"{name} holds {rows.min()}, but rows count from 0")
            checked[part] = checks.frozen(np.ascontiguousarray(rows, np.int64))
        return checked

    def _candidates(self, name: str, given: Mapping[str, ArrayLike] | None) -> dict[str, NDArray[np.int32]] | None:
        if given is None:
            return None
        return {
            part: checked_candidates(f"{name}[{part!r}]", rows, self._n_triple(name, part), "triples", self.n_entity)
            for part, rows in _named(name, given).items()
        }


def _named(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict keyed by name, not {type(value).__name__}")
    for key in value:
        checks.instance(f"the key {key!r} of {name}", key, str)
    return value


def _labels(name: str, given: Iterable[str] | None, count_name: str, count: int) -> Labels | None:
    if given is None:
        return None
    labels = Labels(given, name)
    if len(labels) != count:
        raise ValueError(f"{name} has {len(labels)} labels, but {count_name} is {count}")
    return labels


def _type_offsets(given: Mapping[str, int] | None, n_entity: int) -> dict[str, int] | None:
    if given is None:
        return None
    offsets = {
        kind: checks.integer(f"type_offsets[{kind!r}]", first, 0, n_entity)
        for kind, first in _named("type_offsets", given).items()
    }
    firsts = list(offsets.values())
    if firsts[:1] != [0] or firsts != sorted(firsts):
        raise ValueError(f"type_offsets must start at 0 and never descend, not {offsets}")
    return offsets
