"""Putting the stages of a `TripleLoader` together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from raykg.batches.plan import Plan
from raykg.caching import cached_property
from raykg.ids.digest import digest
from raykg.plain.distributions import SameType
from raykg.plain.layout import PlainLayout, PlainStage
from raykg.plain.negatives import ChooseSides, Filter, KnownAnswers, Negatives, checked_distributions
from raykg.plain.neighbors import Neighborhoods
from raykg.plain.rows import Rows, Split, compute, digest_of


class DataDigests:
    """For each name, a hash of some splits and of some of their columns. They are worked out when first needed."""

    def __init__(self, parts: dict[str, tuple[Sequence[Split], Sequence[str]]]) -> None:
        self._parts = parts

    @cached_property
    def values(self) -> dict[str, str]:
        values = {name: digest_of(*part) for name, part in self._parts.items() if part[0]}
        self._parts = {}  # so that a copy need not carry the splits
        return values


@dataclass(frozen=True, eq=False)
class TripleRecipe:
    """All that decides a loader's batches. Copies with other negatives share its arrays and indexes."""

    layout: PlainLayout
    served: Rows
    positives: Sequence[PlainStage]
    corrupt: str
    log_prob: bool
    known: KnownAnswers | None
    neighborhoods: Neighborhoods | None
    settings: dict[str, Any]
    digests: DataDigests
    negatives: Sequence[PlainStage] = ()
    negative_settings: dict[str, Any] = field(default_factory=dict)

    def with_negatives(self, negatives: Any) -> TripleRecipe:
        given = checked_distributions(negatives)
        drawing = Negatives.of(self.served, given, self.corrupt, self.log_prob)
        stages: list[PlainStage] = [ChooseSides.of(self.served, self.corrupt)] if drawing else []
        for stage in drawing:
            stages.append(stage)
            if self.known or stage.columns_per_row:
                stages.append(Filter(stage.name, stage.ids(self.layout), self.known))
        is_typed = any(isinstance(each, SameType) for each in given)
        types = compute(digest, self.served.entity_types) if is_typed else None
        own = [each.settings() for each in given]
        settings = {name: [each.get(name) for each in own] for known in own for name in known}
        settings = {"negatives": list(map(repr, given)), **settings}
        return replace(self, negatives=stages, negative_settings={**settings, "entity_types": types})

    def batch_plan(self, layout: str, fields: tuple[str, ...] | None) -> Plan:
        stages = [*self.positives, *self.negatives]
        if self.neighborhoods:
            seeds = {each.name: each.ids(self.layout) for each in self.negatives if isinstance(each, Negatives)}
            stages.append(self.neighborhoods.around(self.layout, seeds))
        return Plan(self.layout, stages, None, self.served.n_entity, self._fingerprint, self._advice, fields)

    def _fingerprint(self) -> dict[str, Any]:
        return {**self.settings, **self.negative_settings, **self.digests.values}

    def _advice(self) -> str:
        if self.neighborhoods:
            return "That is for the largest possible subgraph. Lower neighbors, batch_size or the number of negatives"
        return "Lower batch_size or the number of negatives, share the negatives, or use dtype=torch.int32"
