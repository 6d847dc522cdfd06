"""Queries: triples with one end left open."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from raykg.kernels.kernel import Array

SIDES = ("tail", "head")


@dataclass(frozen=True)
class Queries:
    """Queries that all ask for the same side.

    Attributes:
        side: "tail" or "head", the end that is asked for.
        entity: [query], the global id of the end that is given.
        relation: [query], never an inverse.
        extra: The values of extra columns, each [query].
    """

    side: str
    entity: Array
    relation: Array
    extra: Mapping[str, Array]

    @classmethod
    def of_triples(cls, side: str, triples: Array, extra: Mapping[str, Array]) -> tuple[Queries, Array]:
        """The queries for one side of `triples` [triple, 3], and their answers [triple]."""
        head, relation, tail = triples.T
        given, answers = (head, tail) if side == "tail" else (tail, head)
        return cls(side, given, relation, extra), answers

    def __len__(self) -> int:
        return len(self.entity)
