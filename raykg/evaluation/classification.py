"""Telling a split's true triples from its false ones, by a threshold on their scores."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from raykg import checks
from raykg.evaluation.arguments import BATCH_SIZE, EvaluationOptions
from raykg.evaluation.known import RankingQueries
from raykg.evaluation.scoring import Score, Scorer
from raykg.graph.whole import WholeGraph
from raykg.ids.labels import Labels
from raykg.kernels.kernel import Array
from raykg.ranks import Ranks
from raykg.store.store import open_graph

_BATCHES_AT_A_TIME = 16  # between two moves of the bar, each of which waits for the device


def classify(
    score: Score,
    graph: Any,
    split: str = "test",
    *,
    thresholds: str = "valid",
    batch_size: int = BATCH_SIZE,
    device: torch.device | str | int | None = None,
    progress: bool | None = None,
) -> ClassificationResult:
    """Calls each of a split's true and false triples true if its score reaches its relation's threshold.

    It works in the calling process alone, also under torch.distributed.

    Args:
        score: `score(triples)` returns a tensor [B] on any device; higher is likelier. `triples` has `head`,
            `relation` and `tail`, each int64 [B]. It runs as in `evaluate`, with its modules in eval mode.
        graph: A `KGDataset`, a `Store`, or the path of either.
        split: The triples to classify, along with `graph.false_triples[split]`.
        thresholds: The split on which each relation's threshold has the best accuracy. A relation that it lacks has
            the best threshold for all relations together.
        batch_size: The most triples in a call.
        device: As for `evaluate`.
        progress: As for `evaluate`.

    Raises:
        ValueError: Either split has no true or no false triples, or `score` returned NaN or the wrong shape.
    """
    graph = open_graph(graph)
    options = EvaluationOptions.checked(graph, {**locals(), "pairwise": True})
    names = [checks.choice("thresholds", thresholds, graph.splits), checks.choice("split", split, graph.splits)]
    triples = {name: _true_and_false(graph, name) for name in reversed(names)}
    scorer = Scorer(score, graph, options, Ranks(None, 1), is_divided=False)
    with scorer.running(split, sum(len(each) for pair in triples.values() for each in pair), asks_for_heads=False):
        scored = {
            name: _scored(scorer, *pair, _BATCHES_AT_A_TIME * options.batch_size) for name, pair in triples.items()
        }

    chosen_on = scored[thresholds]
    by_relation = np.repeat(
        _Levels.of(chosen_on, np.zeros_like(chosen_on.relation)).best_thresholds(), graph.n_relation_type
    )
    by_relation[np.bincount(chosen_on.relation).nonzero()] = _Levels.of(chosen_on, chosen_on.relation).best_thresholds()
    return ClassificationResult(scored[split], by_relation, graph.relation_dict, split)


class _Scored(NamedTuple):
    """A split's true triples and then its false ones. Each array is [triple]."""

    relation: Array
    score: Array
    is_true: Array


def _true_and_false(graph: WholeGraph, split: str) -> tuple[Array, Array]:
    true, false = graph.read_triples(split), graph.false_triples.get(split)
    if false is None or not len(false):
        raise ValueError(
            f"the split {split!r} has no false triples to tell its true ones from. They come from a file such as "
            f"{split}_negatives.txt beside the splits, from truth_column, or from false_triples={{{split!r}: ...}}"
        )
    if not len(true):
        raise ValueError(f"the split {split!r} has no true triples to tell its false ones from")
    return true, false


def _scored(scorer: Scorer, true: Array, false: Array, step: int) -> _Scored:
    triples = np.concatenate([true, false])
    split_rows = np.concatenate([np.arange(len(true)), np.arange(len(false))])
    (queries, tails), scores = RankingQueries.of_triples("tail", triples, {}, split_rows), np.empty(len(triples))
    for start in range(0, len(triples), step):
        rows = np.arange(start, min(start + step, len(triples)))
        scores[rows] = scorer.triples(queries, rows, tails[rows]).numpy()
        scorer.finish_batch(queries, rows, np.zeros(0, np.bool_))
    return _Scored(queries.relation.copy(), scores, np.arange(len(triples)) < len(true))


class _Levels(NamedTuple):
    """The distinct scores within each group of triples, from the highest down. Each array is [level]."""

    group: Array
    """From 0, counting only the groups that have triples."""
    score: Array
    n_true: Array
    """The group's true triples with this score."""
    n_false: Array
    true_reaching: Array
    """The group's true triples with this score or a higher one."""
    false_reaching: Array

    @classmethod
    def of(cls, scored: _Scored, groups: Array) -> _Levels:
        order = np.argsort(-scored.score)
        # NumPy sorts keys of up to 16 bits by radix, in linear time.
        order = order[np.argsort(groups.astype(np.min_scalar_type(groups.max()))[order], kind="stable")]
        groups, scores = groups[order], scored.score[order]
        starts_group = np.append(True, groups[1:] != groups[:-1])
        firsts = np.flatnonzero(starts_group | np.append(True, scores[1:] != scores[:-1]))
        n_true = np.add.reduceat(scored.is_true[order], firsts, dtype=np.int64)
        n_false, is_top = np.diff(firsts, append=len(order)) - n_true, starts_group[firsts]
        group = is_top.cumsum() - 1

        def reaching(counts: Array) -> Array:
            totals = counts.cumsum()
            return np.asarray(totals - (totals - counts)[is_top][group])

        return cls(group, scores[firsts], n_true, n_false, reaching(n_true), reaching(n_false))

    def best_thresholds(self) -> Array:
        """[group]: the lowest score with the best accuracy, or infinity if it is better to call all triples false."""
        tops, gains = np.flatnonzero(np.diff(self.group, prepend=-1)), self.true_reaching - self.false_reaching
        best = np.maximum.reduceat(gains, tops)
        lowest = np.minimum.reduceat(np.where(gains == best[self.group], self.score, np.inf), tops)
        return np.where((best < 0) & (self.score[tops] < np.inf), np.inf, lowest)

    def areas(self) -> dict[str, Array]:
        """Each [group], and NaN where the group has no triples of a kind that it needs."""
        n_true, n_false = np.bincount(self.group, self.n_true), np.bincount(self.group, self.n_false)
        pairs_in_order = np.bincount(self.group, self.n_false * (self.true_reaching - self.n_true / 2))
        precisions = self.true_reaching / (self.true_reaching + self.false_reaching)
        return {
            "auroc": pairs_in_order / (n_true * n_false),
            "average_precision": np.bincount(self.group, self.n_true * precisions) / n_true,
        }


class ClassificationResult:
    """What `classify` returns.

    Attributes:
        accuracy: The share of triples that are called what they are.
        f1: The harmonic mean of the precision and the recall of true triples.
        auroc: The chance that a true triple scores above a false one, where a tie counts half. It uses no threshold.
        average_precision: The mean, over the true triples, of the precision at their scores. It uses none either.
        thresholds: float64 [relation].
        scores: float64 [triple]: those of the split's true triples and then of its false ones, in input order.
    """

    def __init__(self, scored: _Scored, thresholds: Array, relation_dict: Labels | None, title: str) -> None:
        self._scored, self._relation_dict, self._title = scored, relation_dict, title
        self.thresholds, self.scores = thresholds, scored.score
        metrics = self._metrics(np.zeros_like(scored.relation))
        self._totals = {name: values.item() for name, values in metrics.items()}
        self.accuracy: float = self._totals["accuracy"]
        self.f1: float = self._totals["f1"]
        self.auroc: float = self._totals["auroc"]
        self.average_precision: float = self._totals["average_precision"]

    def by_relation(self) -> pa.Table:
        """A row for each relation that the split's true or false triples have, in order of id.

        The columns are `relation`, as a label if the graph has them, `threshold`, `n_true`, `n_false`, `accuracy`,
        `f1`, `auroc` and `average_precision`. A metric that would divide by 0 is NaN.
        """
        relations, groups = np.unique(self._scored.relation, return_inverse=True)
        names = relations if self._relation_dict is None else self._relation_dict.to_arrow().take(relations)
        return pa.table({"relation": names, "threshold": self.thresholds[relations], **self._metrics(groups)})

    def to_dict(self) -> dict[str, float]:
        """Plain numbers for a logger, named as the columns of `by_relation`."""
        return dict(self._totals)

    def _metrics(self, groups: Array) -> dict[str, Array]:
        relation, score, is_true = self._scored
        cells = 4 * groups.astype(np.int64) + 2 * is_true + (score >= self.thresholds[relation])
        rejected, mistaken, missed, found = np.bincount(cells, minlength=4 * (groups.max() + 1)).reshape(-1, 4).T
        with np.errstate(invalid="ignore"):
            return {
                "n_true": missed + found,
                "n_false": rejected + mistaken,
                "accuracy": (rejected + found) / (rejected + mistaken + missed + found),
                "f1": 2 * found / (2 * found + mistaken + missed),
                **_Levels.of(self._scored, groups).areas(),
            }

    def __repr__(self) -> str:
        return (
            "{title}: accuracy {accuracy:.4f}, F1 {f1:.4f}, AUROC {auroc:.4f}, average precision "
            "{average_precision:.4f}, on {n_true:,} true and {n_false:,} false triples"
        ).format(title=self._title, **self._totals)
