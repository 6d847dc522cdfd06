"""Scoring functions and their loss. They take entity rows, so it is all the same to them where the table lives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

import raykg

STD = 1e-3  # of the first weights


class Model(nn.Module, ABC):
    """Predicts tails. Relation r + n_relation is the inverse of r, so its tails are r's heads."""

    def __init__(self, n_relation: int, dim: int) -> None:
        super().__init__()
        self.relations = nn.Embedding(2 * n_relation, dim)
        nn.init.normal_(self.relations.weight, std=STD)

    @abstractmethod
    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        """Where the tail is expected. All three are [..., dim]."""

    @abstractmethod
    def score(self, query: Tensor, candidates: Tensor) -> Tensor:
        """[..., N, dim] and [..., K, dim] to [..., N, K]. Higher is likelier."""

    @abstractmethod
    def penalty(self, rows: Tensor) -> Tensor:
        """[..., dim] to [...]."""

    def forward(self, head: Tensor, relation_id: Tensor, tail: Tensor, negatives: Tensor) -> Tensor:
        """The loss [..., N] of N triples: the cross-entropy of each tail among the `negatives` [..., K, dim]."""
        relation = self.relations(relation_id)
        query = self.query(head, relation)
        true = self.score(query.unsqueeze(-2), tail.unsqueeze(-2)).squeeze(-1)
        scores = torch.cat([true, self.score(query, negatives)], dim=-1)
        return self.penalty(head) + self.penalty(relation) + self.penalty(tail) - scores.log_softmax(-1)[..., 0]

    def evaluate(self, table: Tensor, graph: raykg.KGDataset, split: str) -> raykg.EvaluationResult:
        """The split's filtered ranks, given the whole entity `table` [entity, dim]."""

        def score(queries: raykg.SampleList, candidates: Tensor) -> Tensor:
            return self.score(self.query(table[queries.entity], self.relations(queries.relation)), table[candidates])

        self.eval()
        return raykg.evaluate(score, graph, split, inverse=True)


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """The product of complex rows, each of which holds its real parts and then its imaginary ones."""
    (a, b), (c, d) = left.chunk(2, -1), right.chunk(2, -1)
    return torch.cat([a * c - b * d, a * d + b * c], -1)


def cubes(rows: Tensor) -> Tensor:
    """The sum of each row's cubed moduli."""
    real, imaginary = rows.square().chunk(2, -1)
    return (real + imaginary).pow(1.5).sum(-1)


class ComplEx(Model):
    """A relation multiplies the head, in complex numbers."""

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        return nn.functional.dropout(multiply(head, relation), 0.2, self.training)

    def score(self, query: Tensor, candidates: Tensor) -> Tensor:
        return query @ candidates.transpose(-1, -2)

    def penalty(self, rows: Tensor) -> Tensor:
        return 0.01 * cubes(rows)  # N3


class TransE(Model):
    """A relation moves the head, to near the tail."""

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        return head + relation

    def score(self, query: Tensor, candidates: Tensor) -> Tensor:
        return -torch.cdist(query, candidates)

    def penalty(self, rows: Tensor) -> Tensor:
        return 0.001 * rows.square().sum(-1)


MODELS: dict[str, Callable[[int, int], Model]] = {"complex": ComplEx, "transe": TransE}


def new_model(name: str, n_relation: int, dim: int, seed: int) -> Model:
    if name == "complex" and dim % 2:
        raise SystemExit(f"ComplEx splits a row into real and imaginary parts, so --dim must be even, not {dim}")
    torch.manual_seed(seed)
    return MODELS[name](n_relation, dim)
