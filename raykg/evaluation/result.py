"""The ranks of a split's true answers, and the metrics that follow from them."""

from __future__ import annotations

import html
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg import checks
from raykg.ids.labels import Labels
from raykg.kernels.kernel import Array

_USUAL_HITS = (1, 3, 10)


class EvaluationResult:
    """What `evaluate` returns. `result["tail"]` and `result["head"]` are the same for one side.

    It prints as a small table, and iterating over it gives the names of its sides.

    Args:
        ranks: For each side, float64 [triple].
        relations: [triple], each triple's relation.
        relation_dict: The relations' labels, if they have any.
        title: What the printed table has in its corner, such as the split's name.
    """

    def __init__(self, ranks: Mapping[str, Array], relations: Array, relation_dict: Labels | None, title: str) -> None:
        self._ranks, self._relations, self._relation_dict, self._title = dict(ranks), relations, relation_dict, title

    def __getitem__(self, side: str) -> EvaluationResult:
        if side not in self._ranks:
            raise KeyError(f"the sides that were evaluated are {list(self._ranks)}, not {side!r}")
        return EvaluationResult({side: self._ranks[side]}, self._relations, self._relation_dict, self._title)

    def __iter__(self) -> Iterator[str]:
        return iter(self._ranks)

    @property
    def ranks(self) -> NDArray[np.float64]:
        """float64 [query], from 1, in the split's input order. Several sides follow one another."""
        return np.concatenate(list(self._ranks.values()))

    @property
    def n_queries(self) -> int:
        """The number of triples times the number of sides."""
        return len(self._relations) * len(self._ranks)

    @property
    def mrr(self) -> float:
        """The mean reciprocal rank."""
        return float(np.mean(1 / self.ranks))

    @property
    def mean_rank(self) -> float:
        """The mean of the ranks."""
        return float(np.mean(self.ranks))

    def hits(self, k: int) -> float:
        """The share of queries whose rank is at most `k`."""
        return float(np.mean(self.ranks <= checks.integer("k", k, 1)))

    def by_relation(self) -> pa.Table:
        """A row for each relation that the split has, in order of id.

        The columns are `relation`, as a label if the graph has them, `n_queries`, `mrr`, `mean_rank`, `hits_at_1`,
        `hits_at_3` and `hits_at_10`.
        """
        relations, row_of_triple = np.unique(self._relations, return_inverse=True)
        row_of_query = np.tile(row_of_triple, len(self._ranks))
        counts = np.bincount(row_of_query)
        means = {
            name: np.bincount(row_of_query, values) / counts for name, values in self._per_query(self.ranks).items()
        }
        names = relations if self._relation_dict is None else self._relation_dict.to_arrow().take(relations)
        return pa.table({"relation": names, "n_queries": counts, **means})

    def to_dict(self) -> dict[str, float]:
        """Plain numbers for a logger, named as the columns of `by_relation`, and for each side as in "tail/mrr"."""
        by_side = {f"{side}/{name}": value for side in self for name, value in self._metrics(self[side].ranks).items()}
        return {**self._metrics(self.ranks), **by_side}

    @staticmethod
    def _per_query(ranks: Array) -> dict[str, Array]:
        """The values whose means are the metrics."""
        return {"mrr": 1 / ranks, "mean_rank": ranks, **{f"hits_at_{k}": ranks <= k for k in _USUAL_HITS}}

    def _metrics(self, ranks: Array) -> dict[str, float]:
        means = {name: float(np.mean(values)) for name, values in self._per_query(ranks).items()}
        return {"n_queries": len(ranks), **means}

    def _cells(self) -> list[list[str]]:
        parts = {**{side: self[side] for side in self}, **({"both": self} if len(self._ranks) > 1 else {})}
        rows = [[self._title, "MRR", *(f"Hits@{k}" for k in _USUAL_HITS), "Mean rank", "Queries"]]
        for name, part in parts.items():
            shares = [f"{share:.4f}" for share in (part.mrr, *map(part.hits, _USUAL_HITS))]
            rows.append([name, *shares, f"{part.mean_rank:,.1f}", f"{part.n_queries:,}"])
        return rows

    def __repr__(self) -> str:
        rows = self._cells()
        first, *widths = (max(map(len, column)) for column in zip(*rows))
        return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        header, *rows = self._cells()
        return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"
