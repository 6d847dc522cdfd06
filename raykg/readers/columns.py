"""Which columns of a table are the head, the relation and the tail, and their types."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from raykg.readers.interface import NODE_ROLES, ROLES
from raykg.readers.messages import shorten
from raykg.readers.options import Options

KNOWN_HEADERS: dict[tuple[str, ...], Sequence[tuple[str, ...]]] = {
    ROLES: (
        ROLES,
        ("subject", "predicate", "object"),
        ("subject", "relation", "object"),
        ("source", "relation", "target"),
        ("source", "metaedge", "target"),
        ("node1", "label", "node2"),
        ("x_index", "relation", "y_index"),  # PrimeKG, whose x_id is unique only within a type
    ),
    NODE_ROLES: tuple(
        itertools.product(
            ("id", "node", "node_index", "entity", "label"), ("type", "kind", "category", "node_type", "entity_type")
        )
    ),
}

# Words that hint at a role. They only ever lead to a question for the user, never to a guess.
_HINTS = (
    {"head", "subject", "subj", "source", "src", "from", "start", "node1", "entity1"},
    {"relation", "relationship", "rel", "predicate", "pred", "property", "edge", "metaedge", "type", "label"},
    {"tail", "object", "obj", "target", "dst", "destination", "to", "end", "node2", "entity2"},
)
_INITIALS = ("hrt", "spo")


def find_by_name(names: Sequence[str], options: Options) -> tuple[int, ...] | None:
    """The positions of the columns that the options name, or else of a known header's. None unless all are there."""
    if options.columns and options.names_columns:
        return _positions(names, options.columns)
    folded = [name.lower().strip() for name in names]
    return next(filter(None, (_positions(folded, known) for known in KNOWN_HEADERS[options.roles])), None)


def numbered(n_column: int) -> list[str]:
    """The names of columns that have none."""
    return [str(position) for position in range(n_column)]


def by_position(options: Options) -> tuple[int, ...]:
    return tuple(map(int, options.columns or range(len(options.roles))))


def with_further_columns(positions: tuple[int, ...], names: Sequence[str], options: Options) -> tuple[int, ...]:
    """`positions`, followed by those of the type columns and the extra columns. All must be among `names`."""
    types = _positions(names, options.type_columns or ())
    if len(set(positions)) < len(positions) or max(positions) >= len(names):
        number = "three" if options.roles == ROLES else "two"
        given = f"{options.columns_keyword}={options.columns}"
        raise ValueError(f"{given} must pick {number} different columns of {shorten(list(names))}")
    if types is None or len({*positions, *types}) < len(options.all_roles) or max(positions + types) >= len(names):
        raise ValueError(f"type_columns={options.type_columns} must pick two more columns of {shorten(list(names))}")
    extra = _positions(names, list((options.extra or {}).values()))
    if extra is None or any(position >= len(names) or position in positions for position in extra):
        raise ValueError(
            f"extra={options.extra} must pick columns of {shorten(list(names))} other than the head, relation and "
            f"tail, which are columns={positions}"
        )
    return positions + types + extra


def pick(names: Sequence[str], options: Options) -> tuple[int, ...]:
    """The positions of all the columns to read in a table that has `names`. Their order alone is never trusted."""
    unnamed = list(names) == numbered(len(options.roles))
    if options.names_columns or not (options.columns or unnamed):
        positions = find_by_name(names, options)
        if not positions and not options.columns and options.implies_order and has_usual_order(names):
            positions = by_position(options)
    else:
        positions = by_position(options)
    if positions:
        return with_further_columns(positions, names, options)
    if options.columns:
        given = f"{options.columns_keyword}={options.columns}"
        raise ValueError(f"the columns {shorten(list(names))} must have each of {given} once")
    raise ValueError(f"the columns {shorten(list(names))} have no known names. {options.pass_columns}")


def hinted_roles(names: Sequence[str]) -> dict[int, int]:
    """For each position whose name suggests a role, that role's place in `ROLES`."""
    bare = (name.lower().strip("\"' ") for name in names)
    words = [re.sub(r"^[#:\s]+|[\s_-]?(id|name|entity)$|[\s_-](label|type)$", "", name) for name in bare]
    for initials in _INITIALS:
        if sorted(words) == sorted(initials):
            return {position: initials.index(word) for position, word in enumerate(words)}
    return {position: role for position, word in enumerate(words) for role in range(3) if word in _HINTS[role]}


def has_usual_order(names: Sequence[str]) -> bool:
    """Whether no name of the first three columns speaks against head, relation, tail."""
    return all(position == role for position, role in hinted_roles(names[:3]).items())


def _positions(names: Sequence[str], wanted: Sequence[str | int]) -> tuple[int, ...] | None:
    """None unless each name is there once: as it is written, or failing that in another letter case."""
    positions = []
    for column in wanted:
        found = [column] if isinstance(column, int) else [at for at, name in enumerate(names) if name == column]
        found = found or [at for at, name in enumerate(names) if name.lower() == str(column).lower()]
        if len(found) != 1:
            return None
        positions += found
    return tuple(positions)
