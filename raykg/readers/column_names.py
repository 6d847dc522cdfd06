"""The names that well-known headers give their columns, and words that only hint at a column's role."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from raykg.readers.interface import EDGE_ROLES, NODE_ROLES, ROLES

KNOWN_HEADERS: dict[tuple[str, ...], Sequence[tuple[str, ...]]] = {
    ROLES: (
        ROLES,
        ("subject", "predicate", "object"),  # RDF and KGX
        ("subject", "relation", "object"),
        ("source", "relation", "target"),
        ("source", "metaedge", "target"),  # Hetionet
        ("node1", "label", "node2"),  # KGTK
        ("node1", "relation", "node2"),
        ("x_index", "relation", "y_index"),  # PrimeKG, whose x_id is unique only within a type
        ("head_id", "relation_id", "tail_id"),  # RecBole
        (":start_id", ":type", ":end_id"),  # Neo4j
        ("~from", "~label", "~to"),  # Gremlin
        ("s", "p", "o"),  # SPARQL
    ),
    EDGE_ROLES: (EDGE_ROLES, ("source", "target"), ("from", "to"), ("src", "dst"), (":start_id", ":end_id")),
    NODE_ROLES: (
        *itertools.product(
            ("id", "node", "node_index", "entity", "label"), ("type", "kind", "category", "node_type", "entity_type")
        ),
        (":id", ":label"),
        ("~id", "~label"),
    ),
}

# These words only ever lead to a question for the user, never to a guess.
_HINTS = {
    "head": {"head", "subject", "subj", "source", "src", "from", "start", "node1", "entity1"},
    "relation": {
        "relation",
        "relationship",
        "rel",
        "predicate",
        "pred",
        "property",
        "edge",
        "metaedge",
        "type",
        "label",
    },
    "tail": {"tail", "object", "obj", "target", "dst", "destination", "to", "end", "node2", "entity2"},
}
_NEO4J = re.compile(r"[^:]*(?P<role>:(START_ID|END_ID|ID|TYPE|LABEL))(\((?P<space>.+)\))?", re.IGNORECASE)
_DECORATION = re.compile(r"^\?(?=\w)|:(token|string|int|long|float|double|boolean|date|datetime)$")


def plain(name: str) -> str:
    """The name without what varies: its letter case, SPARQL's `?`, a type such as RecBole's `:token`, and spaces."""
    neo4j = _NEO4J.fullmatch(name)
    return neo4j["role"].lower() if neo4j else re.sub("[ -]", "_", _DECORATION.sub("", name.strip().lower()))


def are_declared(names: Sequence[str]) -> bool:
    """Whether all are written as only a header's names are: as SPARQL's variables, or with a type."""
    return all(_DECORATION.search(name) for name in names)


def id_space(name: str) -> str | None:
    """`Cook` for Neo4j's column `:START_ID(Cook)`, whose ids are unique only among cooks."""
    neo4j = _NEO4J.fullmatch(name)
    return neo4j["space"] if neo4j else None


def numbered(n_column: int) -> list[str]:
    """The names of columns that have none."""
    return [str(position) for position in range(n_column)]


def positions_of(wanted: Sequence[str | int], names: Sequence[str]) -> list[int] | None:
    """None unless each name is there once: as it is written, or failing that in its `plain` form."""
    positions = []
    for column in wanted:
        found = [column] if isinstance(column, int) else [at for at, name in enumerate(names) if name == column]
        found = found or [at for at, name in enumerate(names) if plain(name) == plain(str(column))]
        if len(found) != 1:
            return None
        positions += found
    return positions


def known_header(names: Sequence[str], roles: tuple[str, ...]) -> dict[str, int] | None:
    """The position of each role, if `names` include those of a known header."""
    plain_names = list(map(plain, names))
    for header in KNOWN_HEADERS[roles]:
        if header[0] in plain_names and all(plain_names.count(name) == 1 for name in header):
            return dict(zip(roles, map(plain_names.index, header)))
    return None


def hinted_roles(names: Sequence[str]) -> dict[int, str]:
    """For each position whose name suggests a role, that role."""
    bare = (plain(name.strip("\"'#:~ ")) for name in names)
    words = [re.sub("_?(id|name|entity)$|_(label|type)$", "", name) for name in bare]
    for initials in ("hrt", "spo"):
        if sorted(words) == sorted(initials):
            return {position: ROLES[initials.index(word)] for position, word in enumerate(words)}
    return {position: role for position, word in enumerate(words) for role in ROLES if word in _HINTS[role]}
