"""Putting the stages of a `TripleLoader` together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from raykg.batches.plan import Plan
from raykg.batches.stage import Stage
from raykg.caching import cached_property
from raykg.ids.digest import digest
from raykg.plain.distinct import Distinct
from raykg.plain.distributions import Custom, Distribution, SameType
from raykg.plain.layout import PlainLayout
from raykg.plain.negatives import ChooseSides, DrawAndFilter, Filter, FilterIndex, Negatives, checked_distributions
from raykg.plain.neighbors import Neighborhoods
from raykg.plain.rows import Rows, Split, compute, digest_of
from raykg.plain.user_stages import UserStage

_ADVICE = "Lower batch_size or the number of negatives, share the negatives, or use dtype=torch.int32"
_FEATURES_ADVICE = "That is with features for every id. Lower batch_size or the number of negatives, or group them"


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
class TripleSettings:
    """All that decides a loader's batches, except its negatives. Its plans share the arrays and indexes here."""

    layout: PlainLayout
    served: Rows
    positives: Sequence[Stage]
    corrupt: str
    log_prob: bool
    known: FilterIndex | None
    neighborhoods: Neighborhoods | None
    distinct: bool
    features: Sequence[Stage]
    user_stages: Sequence[UserStage]
    fingerprint: dict[str, Any]
    digests: DataDigests


def triple_plan(settings: TripleSettings, negatives: Any) -> Plan:
    """The plan for these settings and a loader's `negatives` argument."""
    served, given, advice = settings.served, checked_distributions(negatives), _ADVICE
    stages = [*settings.positives, *_negative_stages(settings, given)]
    layout = reduce(PlainLayout.followed_by, stages, settings.layout)
    if settings.neighborhoods:
        stages.append(settings.neighborhoods.around(layout))
        layout, advice = layout.followed_by(stages[-1]), settings.neighborhoods.advice
    elif settings.distinct or settings.features:
        stages.append(Distinct(tuple(layout.entity_fields)))
        layout = layout.followed_by(stages[-1])
        advice = _FEATURES_ADVICE if settings.features else advice
    stages += settings.features
    layout = reduce(PlainLayout.followed_by, settings.features, layout)
    for stage in settings.user_stages:
        stages.append(stage.after(layout))
        layout = layout.followed_by(stages[-1])
    fingerprint = {**settings.fingerprint, **_negative_settings(served, given)}
    is_built_in = not settings.user_stages and not any(isinstance(each, Custom) for each in given)
    return Plan(
        layout,
        stages,
        None,
        served.n_entity,
        lambda: {**fingerprint, **settings.digests.values},
        lambda: advice,
        is_built_in=is_built_in,
    )


def _negative_stages(settings: TripleSettings, given: Sequence[Distribution]) -> Iterator[Stage]:
    if given:
        yield ChooseSides.of(settings.served, settings.corrupt)
    for stage in Negatives.of(settings.served, given, settings.corrupt, settings.log_prob):
        masking = Filter(stage.name, stage.group or 1, settings.known)
        if settings.known and DrawAndFilter.suits(stage):
            yield DrawAndFilter(stage, masking)
        else:
            yield from [stage, masking] if settings.known or stage.columns_per_row else [stage]


def _negative_settings(served: Rows, given: Sequence[Distribution]) -> dict[str, Any]:
    own, is_typed = [each.settings() for each in given], any(isinstance(each, SameType) for each in given)
    return {
        "negatives": list(map(repr, given)),
        **{name: [each.get(name) for each in own] for known in own for name in known},
        "entity_types": compute(digest, served.entity_types) if is_typed else None,
    }
