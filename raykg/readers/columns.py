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


def with_types(positions: tuple[int, ...], names: Sequence[str], options: Options) -> tuple[int, ...]:
    """The positions of all the roles, once it is clear that they are different ones among `names`."""
    types = _positions(names, options.type_columns or ())
    if len(set(positions)) < len(positions) or max(positions) >= len(names):
        number = "three" if options.roles == ROLES else "two"
        given = f"{options.columns_keyword}={options.columns}"
        raise ValueError(f"{given} must pick {number} different columns of {shorten(list(names))}")
    if types is None or len({*positions, *types}) < len(options.all_roles) or max(positions + types) >= len(names):
        raise ValueError(f"type_columns={options.type_columns} must pick two more columns of {shorten(list(names))}")
    return positions + types


def pick(names: Sequence[str], options: Options) -> tuple[int, ...]:
    """The positions of all the roles in a table whose columns have `names`. Their order alone is never trusted."""
    unnamed = list(names) == numbered(len(options.roles))
    if options.names_columns or not (options.columns or unnamed):
        positions = find_by_name(names, options)
    else:
        positions = by_position(options)
    if positions:
        return with_types(positions, names, options)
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


def _positions(names: Sequence[str], wanted: Sequence[str | int]) -> tuple[int, ...] | None:
    if any(isinstance(column, str) and names.count(column) != 1 for column in wanted):
        return None
    return tuple(names.index(column) if isinstance(column, str) else column for column in wanted)
