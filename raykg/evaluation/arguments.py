"""The arguments that `evaluate`, `predict` and `classify` share, checked and turned from labels into ids."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from raykg import checks
from raykg.graph.shards import query_keys
from raykg.graph.whole import SIDES, WholeGraph
from raykg.ids.labels import Labels
from raykg.ids.times import TIME
from raykg.kernels.answers import sorted_distinct
from raykg.kernels.kernel import Array
from raykg.loading.devices import checked_device

BATCH_SIZE, CHUNK_SIZE = 256, 4096
KINDS_OF_CANDIDATES = ("all", "type", "given")


@dataclass(frozen=True)
class EvaluationOptions:
    """The options that `evaluate` describes. Make them with `checked`.

    `filter` is then a tuple of splits, and `device` is None for the CPU.
    """

    filter: Any = None
    match: Any = ()
    inverse: bool | None = None
    pairwise: bool = False
    fields: tuple[str, ...] | None = None
    batch_size: int = BATCH_SIZE
    chunk_size: int = CHUNK_SIZE
    world_size: int | None = None
    group: dist.ProcessGroup | None = None
    device: torch.device | None = None
    progress: bool | None = None

    @classmethod
    def checked(cls, graph: WholeGraph, arguments: Mapping[str, Any]) -> EvaluationOptions:
        """Takes the options from among a call's `arguments`. A bad one is a `TypeError` or a `ValueError`."""
        given = cls(
            **{field.name: arguments[field.name] for field in dataclasses.fields(cls) if field.name in arguments}
        )
        pairwise = checks.flag("pairwise", given.pairwise)
        if pairwise and arguments.get("own_entities") is not None:
            raise ValueError(
                "pairwise=True cannot go with own_entities, since the ranks would call score unequally often; "
                "let score take queries and candidates, or give each rank the whole table"
            )
        all_fields = (*(("head", "relation", "tail") if pairwise else ("entity", "relation")), *graph.extra_dtypes)
        splits = graph.splits if isinstance(given.filter, str) and given.filter == "all" else given.filter
        match = [TIME] * graph.has_time if given.match is None else given.match
        return dataclasses.replace(
            given,
            filter=() if splits is None else checked_names("filter", splits, graph.splits, "splits"),
            match=checked_names("match", match, graph.extra_dtypes, "extra columns"),
            inverse=None if given.inverse is None else checks.flag("inverse", given.inverse),
            pairwise=pairwise,
            fields=None if given.fields is None else checked_names("fields", given.fields, all_fields, "fields"),
            batch_size=checks.integer("batch_size", given.batch_size, 1),
            chunk_size=checks.integer("chunk_size", given.chunk_size, 1),
            world_size=None if given.world_size is None else checks.integer("world_size", given.world_size, 1),
            device=checked_device(given.device),
            progress=None if given.progress is None else checks.flag("progress", given.progress),
        )

    @property
    def common(self) -> dict[str, Any]:
        """The options that ranks which work together must agree on."""
        names = ("filter", "match", "inverse", "pairwise", "batch_size", "chunk_size")
        return {name: getattr(self, name) for name in names}


def checked_names(argument: str, given: Any, known: Collection[str], what: str) -> tuple[str, ...]:
    """One name or several, without repeats. All must be among the `known` ones, which a message calls `what`."""
    if not isinstance(given, Iterable):
        raise TypeError(f"{argument} must be a name or a list of names, not {given!r}")
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if not isinstance(name, str) or name not in known:
            found = f"the {what} are {', '.join(map(repr, known))}" if known else f"there are no {what}"
            raise ValueError(f"{argument} names {name!r}, but {found}")
    return tuple(dict.fromkeys(names))


def candidates_for(graph: WholeGraph, candidates: Any, side: str) -> tuple[str, Array | None]:
    """What the argument `candidates` means for one side.

    Returns:
        One of `KINDS_OF_CANDIDATES` and None; or "named type" or "listed", and distinct ids in ascending order.
    """
    name = "candidates"
    if isinstance(candidates, Mapping):
        checked_names(name, candidates, SIDES, "ends to predict")
        if side not in candidates:
            raise ValueError(f"candidates has nothing for {side!r}, which is an end to predict; add {side!r}: ...")
        name, candidates = f"candidates[{side!r}]", candidates[side]
    if not isinstance(candidates, str):
        kind, ids = "listed", sorted_distinct(ids_or_labels(name, candidates, graph.entity_dict, graph.n_entity))
    elif checks.choice(name, candidates, [*KINDS_OF_CANDIDATES, *(graph.type_dict or ())]) in KINDS_OF_CANDIDATES:
        if candidates == "type" and graph.type_dict is None:
            raise ValueError("candidates='type' needs a graph with entity types; read it with entity_types")
        return candidates, None
    else:
        kind, ids = "named type", graph.entities_of(candidates)
    if not len(ids):
        raise ValueError(f"{name} must have at least one entity")
    return kind, ids


def check_suits_both_sides(graph: WholeGraph, triples: Array, candidates: Array) -> None:
    """Raises a `ValueError` if the candidates are those of one end of `triples`, as diseases are for "treats".

    The other end would be ranked among entities that it is trivial to beat. A sample of all entities passes, since it
    holds about the same share of the heads as of the tails.
    """
    is_listed = np.zeros(graph.n_entity, np.bool_)
    is_listed[candidates] = True
    is_asked = np.bincount(triples[:, 1], minlength=graph.n_relation_type) > 0
    is_at_end = np.zeros((2, graph.n_entity), np.bool_)  # as the tail, or the head, of any relation that is asked about
    for split in graph.splits:
        for known, _ in graph.iter_triples(split):
            heads, _, tails = known[is_asked[known[:, 1]]].T
            is_at_end[0, tails] = is_at_end[1, heads] = True

    # [end, group]: how many distinct entities there are, and are listed. The groups are each relation, and then all.
    sizes, listed = np.zeros((2, 2, graph.n_relation_type + 1))
    for end, column in enumerate((2, 0)):
        keys = sorted_distinct(query_keys(triples[:, column], triples[:, 1]))
        entities, relations = np.divmod(keys, 1 << 32)
        sizes[end, :-1] = np.bincount(relations, minlength=graph.n_relation_type)
        listed[end, :-1] = np.bincount(relations, is_listed[entities], graph.n_relation_type)
    sizes[:, -1], listed[:, -1] = is_at_end.sum(1), (is_at_end & is_listed).sum(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        shares, fair = listed / sizes, listed.sum(0) * sizes / sizes.sum(0)
        # Chernoff's bound on the chance that a sample of all entities is as one-sided as this, in any group.
        is_unlikely = np.exp(np.nansum(listed * np.log(fair / listed), 0)) * is_asked.sum() < 1e-3
    fewest, most = shares.min(0), shares.max(0)
    is_one_sided = (fewest == 0) & (most == 1) & is_unlikely
    is_one_sided[-1] = fewest[-1] < most[-1] / 10 and (most[-1] == 1 or is_unlikely[-1])
    if is_one_sided.any():
        group = int(np.flatnonzero(is_one_sided)[-1])
        labels, what = graph.relation_dict, "the split's relations"
        if group < graph.n_relation_type:
            what = f"the relation {group if labels is None else labels[group]!r} in the split"
        suited, other = ("tail", "head") if shares[0, group] > shares[1, group] else ("head", "tail")
        raise ValueError(
            f"candidates has {most[group]:.0%} of the {suited}s of {what} but {fewest[group]:.0%} of the {other}s, so "
            f"{other}s would be ranked among {suited}s, and look far better than they are. Give each side its own, as "
            f"in candidates={{'head': ..., 'tail': ...}}; or sides=[{suited!r}]; or candidates='type'"
        )


def ids_or_labels(name: str, given: Any, labels: Labels | None, count: int) -> Array:
    """int32: the ids of a collection in which text is a label, and an integer an id."""
    given = given.to_pylist() if hasattr(given, "to_pylist") else list(given) if isinstance(given, Set) else given
    is_numeric = isinstance(given, torch.Tensor) or getattr(getattr(given, "dtype", None), "kind", "") in ("i", "u")
    if is_numeric or not isinstance(given, Iterable) or not any(isinstance(each, str) for each in given):
        return checked_ids(name, given, count)
    if labels is None:
        raise TypeError(f"this graph has no labels, so {name} must be ids")
    values = np.array(list(given), object)
    is_label = np.array([isinstance(each, str) for each in values])
    values[is_label] = look_up(name, values[is_label].tolist(), labels)
    return checked_ids(name, values.tolist(), count)


def checked_ids(name: str, values: Any, count: int) -> Array:
    """int32 [id], each below `count`. A tensor may be on any device."""
    return checks.ids(name, values.numpy(force=True) if isinstance(values, torch.Tensor) else values, ("id",), count)


def look_up(name: str, values: list[Any], labels: Labels) -> Array:
    """int32: the ids of `values`. An unknown one is a `ValueError` that starts with `name`."""
    try:
        return labels.ids(values) if values else np.empty(0, np.int32)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def as_list(name: str, given: Any) -> list[Any]:
    """One value or several, from Python, NumPy, torch, pandas or Arrow."""
    if isinstance(given, (Set, Mapping)):
        raise TypeError(f"{name} must be one value or a list, which has an order, not a {type(given).__name__}")
    if getattr(getattr(given, "dtype", None), "kind", None) not in ("M", "m"):  # `tolist` can make numbers of times
        for method in ("to_pylist", "as_py", "tolist"):
            given = getattr(given, method)() if hasattr(given, method) else given
    return list(given) if isinstance(given, Iterable) and not isinstance(given, (str, bytes)) else [given]
