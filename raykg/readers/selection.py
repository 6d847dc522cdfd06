"""Decides from a table's column names and the options which of its columns are read, and as what."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from raykg.caching import cached_property
from raykg.readers.interface import EDGE_ROLES, NODE_ROLES, ROLES, shorten
from raykg.readers.options import FileOptions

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
_FIRST_WORDS = {header[0].lstrip(":") for headers in _HEADER_KEYS.values() for header in headers}
_TO_WORDS = str.maketrans(":(", "\0\0", "_-?")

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


def may_have_header(fields: Iterable[str]) -> bool:
    """A quick test of many rows' fields at once. If it fails, none of the rows has a `known_header`."""
    words = "".join("\0".join(fields).lower().split()).translate(_TO_WORDS).split("\0")
    return not _FIRST_WORDS.isdisjoint(words)


def hinted_roles(names: Sequence[str]) -> dict[int, str]:
    """For each position whose name suggests a role, that role."""
    bare = (plain(name.strip("\"'#:~ ")) for name in names)
    words = [re.sub("_?(id|name|entity)$|_(label|type)$", "", name) for name in bare]
    for initials in ("hrt", "spo"):
        if sorted(words) == sorted(initials):
            return {position: ROLES[initials.index(word)] for position, word in enumerate(words)}
    return {position: role for position, word in enumerate(words) for role in ROLES if word in _HINTS[role]}


EDGE_LABEL = "edge"  # The one relation of an edge list.

# Marks are columns that say something about a row. They are read as text, and are in no batch.
SPLIT, NEGATED, TRUTH, SIGN = MARKS = ("mark:split", "mark:negated", "mark:truth", "mark:sign")
_MARK_NAMES = {SPLIT: "split", NEGATED: "negated", SIGN: "label"}


@dataclass(frozen=True)
class Selection:
    """Where a table with the columns `names` has each role, extra column and mark.

    Attributes:
        positions: Those that are columns of the table.
        fixed: Those that are the same in every row: an edge list's relation, and the values of Hive's partitions.
        by_name: Whether names, and not positions, said which columns are the head, the relation and the tail.
    """

    names: tuple[str, ...]
    positions: Mapping[str, int] = field(hash=False)
    fixed: Mapping[str, str | int | None] = field(default_factory=dict, hash=False)
    by_name: bool = True

    def __contains__(self, column: str) -> bool:
        return column in self.positions or column in self.fixed

    @cached_property
    def has_names(self) -> bool:
        """Whether the table names its columns, by a known header or any other."""
        return list(self.names) != numbered(len(self.names))

    @cached_property
    def labels(self) -> dict[str, int]:
        """The positions of the columns that every row must fill."""
        return {column: at for column, at in self.positions.items() if ":" not in column}

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The positions of the head, the relation and the tail, as the option `columns` would give them."""
        return tuple(self.positions[role] for role in ROLES if role in self.positions)


def select(
    names: Sequence[str],
    options: FileOptions,
    partition: Mapping[str, str | None] | None = None,
    trust_order: bool = False,
) -> Selection:
    """`partition` has the columns that a file's path gives. Unknown names go by position only with `trust_order`."""
    partition = {name: value for name, value in (partition or {}).items() if name not in names}
    every_name = [*names, *partition]
    by_name = None if options.columns and not options.names_columns else roles_by_name(every_name, options)
    positions = by_name or _roles_by_position(names, options, trust_order)
    positions.update(_further_columns(every_name, list(positions.values()), options))
    if options.roles == ROLES:
        unused = {plain(name): at for at, name in enumerate(every_name) if at not in positions.values()}
        positions.update({mark: unused[name] for mark, name in _MARK_NAMES.items() if name in unused})

    fixed: dict[str, str | int | None] = {}
    if options.roles == ROLES and "relation" not in positions:
        fixed["relation"] = partition.get("relation") or (0 if options.integers == "ids" else EDGE_LABEL)
    for column in [column for column, at in positions.items() if at >= len(names)]:
        fixed[column] = partition[every_name[positions.pop(column)]]
        if column in options.all_roles and not fixed[column]:
            raise ValueError(f"the {column}, which the folder's name gives, is null. Move the folder away")
    return Selection(tuple(names), positions, fixed, bool(by_name))


def roles_by_name(names: Sequence[str], options: FileOptions) -> dict[str, int] | None:
    """The positions of the columns that the options name, or else of a known header's. None unless all are there."""
    if options.columns and options.names_columns:
        positions = positions_of(options.columns, names)
        return dict(zip(options.roles_of_columns, positions)) if positions else None
    # A column that is kept as an extra one is not the relation, whatever its name.
    n_other = len(names) - len(options.extra_by_name)
    is_edge_list = options.roles == ROLES and n_other == 2 and positions_of(options.extra_by_name, names) is not None
    return (known_header(names, EDGE_ROLES) if is_edge_list else None) or known_header(names, options.roles)


def _roles_by_position(names: Sequence[str], options: FileOptions, trust_order: bool) -> dict[str, int]:
    if options.names_columns:
        raise ValueError(f"the header {shorten(list(names))} must have each of {options.given_columns} once")
    if options.columns:
        return dict(zip(options.roles_of_columns, map(int, options.columns)))
    roles = EDGE_ROLES if options.roles == ROLES and len(names) == 2 else options.roles
    is_trusted = trust_order or options.implies_order or list(names) == numbered(len(roles))
    hints = hinted_roles(names[: len(roles)])
    if len(names) < len(roles) or not is_trusted or any(roles[at] != role for at, role in hints.items()):
        raise ValueError(f"the columns {shorten(list(names))} have no known names. {options.pass_columns}")
    return {role: at for at, role in enumerate(roles)}


def _further_columns(names: Sequence[str], taken: list[int], options: FileOptions) -> dict[str, int]:
    """The positions of the type columns, the extra columns and the truth column, given those `taken` by the roles."""
    among = f"columns of {shorten(list(names))}"
    if len(set(taken)) < len(taken) or max(taken) >= len(names):
        raise ValueError(f"{options.given_columns} must pick {'three' if len(taken) == 3 else 'two'} different {among}")

    def unused(wanted: Sequence[str | int], complaint: str) -> list[int]:
        positions = positions_of(wanted, names)
        if positions is None or any(at >= len(names) or at in taken for at in positions):
            raise ValueError(f"{complaint} {among}, other than columns={tuple(taken)}")
        return positions

    types = unused(options.type_columns or (), f"type_columns={options.type_columns} must pick two more")
    if len(set(types)) < len(types):
        raise ValueError(f"type_columns={options.type_columns} must pick two more {among}")
    extra = unused(list((options.extra or {}).values()), f"extra={options.extra} must pick")
    further = dict(zip(options.all_roles[len(options.roles) :] + options.extra_columns, types + extra))
    # Often only valid and test have false triples, so a file may lack this column.
    truth = None if options.truth_column is None else positions_of([options.truth_column], names)
    if truth and truth[0] < len(names):
        (further[TRUTH],) = unused(truth, f"truth_column={options.truth_column!r} must be one of the")
    return further
