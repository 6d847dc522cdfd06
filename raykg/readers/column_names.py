"""The names that well-known headers give their columns, and words that only hint at a column's role."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from raykg.readers.interface import EDGE_ROLES, NODE_ROLES, ROLES

_ENDS = (EDGE_ROLES, ("subject", "object"), ("source", "target"), ("src", "dst"), ("from", "to"), ("node1", "node2"))
_ENDS_OR_IDS = (*_ENDS, *((f"{head}_id", f"{tail}_id") for head, tail in _ENDS))
# A bare `type` is not among them: in Gephi's files, it says whether an edge is directed.
_RELATIONS = ("relation", "predicate", "relation_type", "edge_type", "etype", "relationship", "rel", "rel_type")
RELATION_NAMES = (*_RELATIONS, "metaedge", *(f"{name}_id" for name in _RELATIONS))

# Where a table has the names of more than one header, the first counts.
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
        *((head, relation, tail) for head, tail in _ENDS_OR_IDS for relation in RELATION_NAMES),
    ),
    EDGE_ROLES: (*_ENDS_OR_IDS, (":start_id", ":end_id")),
    NODE_ROLES: (
        *itertools.product(
            ("id", "node", "node_index", "entity", "label"), ("type", "kind", "category", "node_type", "entity_type")
        ),
        (":id", ":label"),
        ("~id", "~label"),
    ),
}

_HEADER_KEYS = {
    roles: [[name.replace("_", "") for name in header] for header in headers]
    for roles, headers in KNOWN_HEADERS.items()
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
# Words in a column's name that say which end of an edge it is, or that it holds ids, but not what it numbers.
_NO_KIND = re.compile(
    "[a-z]|id|ids|idx|index|key|no|nr|num|number|code|name|token|node|vertex|entity|first|second|left|right|origin|dest|"
    f"tgt|parent|child|sender|receiver|follower|followee|citing|cited|{'|'.join(_HINTS['head'] | _HINTS['tail'])}"
)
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


def kind_named(name: str) -> str:
    """What a column's name says that it holds: `movie` for `movieId` or `target_movie`, and nothing for `source_id`."""
    words = re.findall(r"[^\W\d_]+", plain(re.sub("(?<=[a-z])(?=[A-Z])", "_", name)))
    bare = (re.sub("(?<=...)id$", "", word) for word in words)
    return "_".join(word for word in bare if not _NO_KIND.fullmatch(word))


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
    keys = [plain(name).replace("_", "") for name in names]  # so that `edgeType` is `edge_type`
    for header in _HEADER_KEYS[roles]:
        if header[0] in keys and all(keys.count(key) == 1 for key in header):
            return dict(zip(roles, map(keys.index, header)))
    return None


def hinted_roles(names: Sequence[str]) -> dict[int, str]:
    """For each position whose name suggests a role, that role."""
    bare = (plain(name.strip("\"'#:~ ")) for name in names)
    words = [re.sub("_?(id|name|entity)$|_(label|type)$", "", name) for name in bare]
    for initials in ("hrt", "spo"):
        if sorted(words) == sorted(initials):
            return {position: ROLES[initials.index(word)] for position, word in enumerate(words)}
    return {position: role for position, word in enumerate(words) for role in ROLES if word in _HINTS[role]}
