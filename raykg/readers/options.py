"""The reading options, and checks on their values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from raykg import checks
from raykg.readers.interface import EDGE_ROLES, NODE_ROLES, ROLES, TYPE_ROLES, extra_column

WHITESPACE = "whitespace"  # The delimiter that stands for any run of spaces and tabs.

TABLE_OPTIONS = ("columns", "type_columns", "extra", "truth_column", "integers")
TEXT_OPTIONS = (*TABLE_OPTIONS, "delimiter", "header", "encoding", "ragged")


@dataclass(frozen=True)
class FileOptions:
    """The keywords of `KGDataset.read`, and the `roles` of the columns to read: a triple's, or a node table's.

    `taken_by_node_table` names the options that the node table uses, if there is one. The triples' format need
    not take those. With `reads_false`, a piece gives the rows that its truth column rejects, or without one, all.
    """

    format: str | None = None
    columns: tuple[str | int, ...] | None = None
    delimiter: str | None = None
    header: bool | int | None = None
    encoding: str = "utf-8"
    skip_bad_rows: bool = False
    ragged: bool = False
    type_columns: tuple[str | int, ...] | None = None
    keep_literals: bool = False
    extra: Mapping[str, str | int] | None = field(default=None, hash=False)
    truth_column: str | int | None = None
    integers: str | None = None
    id_spaces: tuple[str, ...] | bool | None = None
    new_relations: bool = False
    reads_false: bool = False
    roles: tuple[str, ...] = ROLES
    taken_by_node_table: tuple[str, ...] | None = None

    @classmethod
    def checked(cls, **keywords: Any) -> FileOptions:
        """The options that a user gave, in their usual form. Only the format is left for its registry to check."""
        if unknown := keywords.keys() - _CHECKS.keys():
            raise TypeError(f"{min(unknown)!r} is no option for reading. Those are {', '.join(_CHECKS)}")
        given = {name: value for name, value in keywords.items() if value is not getattr(cls, name)}
        return cls(**{name: _CHECKS[name](name, value) for name, value in given.items()})

    def __post_init__(self) -> None:
        if self.names_columns and self.header is False:
            raise ValueError("with header=False, columns must be positions counted from 0, not names")
        if self.extra_by_name and self.header is False:
            raise ValueError("with header=False, extra must give positions counted from 0, such as extra={'time': 3}")

    @property
    def names_columns(self) -> bool:
        """Whether `columns` gives any column by name, so that there must be a header."""
        return any(isinstance(column, str) for column in self.columns or ())

    @property
    def roles_of_columns(self) -> tuple[str, ...]:
        """The roles of the option `columns`, which gives just two for an edge list."""
        return EDGE_ROLES if self.roles == ROLES and len(self.columns or ()) == 2 else self.roles

    @property
    def all_roles(self) -> tuple[str, ...]:
        """The `roles`, and those of the type columns if there are any."""
        return self.roles + TYPE_ROLES if self.type_columns else self.roles

    @property
    def extra_by_name(self) -> list[str]:
        """The names that the input has for extra columns, where those are not given by position."""
        return [column for column in (self.extra or {}).values() if isinstance(column, str)]

    @property
    def further_positions(self) -> list[int]:
        """The positions given for columns other than the head, the relation and the tail."""
        further = (*(self.extra or {}).values(), *(self.type_columns or ()), self.truth_column)
        return [column for column in further if isinstance(column, int)]

    @property
    def implies_order(self) -> bool:
        """Whether the options speak of further columns in a way that says that the first three are the usual ones."""
        return self.ragged or bool(self.further_positions)

    @property
    def extra_columns(self) -> tuple[str, ...]:
        """What the batches call the extra columns."""
        return tuple(map(extra_column, self.extra or ()))

    @property
    def given_columns(self) -> str:
        """The option `columns` as the user wrote it."""
        return f"{'type_columns' if self.roles == NODE_ROLES else 'columns'}={self.columns}"

    @property
    def pass_columns(self) -> str:
        """The advice to give when the columns cannot be told apart."""
        if self.roles == NODE_ROLES:
            return "Pass type_columns=(label, type), as names or as positions counted from 0"
        return "Pass columns=(head, relation, tail), as names or as positions counted from 0; an edge list has just two"

    def refuse_all_but(self, taken: Collection[str], what: str) -> None:
        """Fails if an option was given that would be ignored in silence."""
        allowed = (*taken, *(self.taken_by_node_table or ()))
        for name in (*TEXT_OPTIONS, "keep_literals"):
            if name not in allowed and getattr(self, name) != getattr(FileOptions, name):
                raise ValueError(f"{name}={getattr(self, name)!r} does not apply to {what}")


def check_columns(name: str, columns: Any, roles: Sequence[str]) -> tuple[str | int, ...] | None:
    """`columns` must give one for each of `roles`, or for an edge list, two."""
    if columns is None:
        return None
    if isinstance(columns, (str, bytes)) or not isinstance(columns, Sequence):
        raise TypeError(f"{name} must be a list or tuple of names or positions, not {columns!r}")
    if len(columns) not in (2, len(roles)):
        raise ValueError(f"{name} must give {len(roles)} columns ({', '.join(roles)}), not {columns!r}")
    return tuple(_column(name, column) for column in columns)


def _column(name: str, column: Any) -> str | int:
    return column if isinstance(column, str) else checks.integer(f"a position in {name}", column)


def checked_extra_option(name: str, extra: Any) -> dict[str, str | int] | None:
    """For each name to keep, the input's name or position of the column."""
    if isinstance(extra, (str, bytes)) or not isinstance(extra, (Mapping, Sequence)):
        raise TypeError(f"extra must be a list of column names, or a dict such as {{'time': 3}}, not {extra!r}")
    if not all(isinstance(kept, str) for kept in extra):
        raise TypeError(f"extra must give each column a name, as in extra={{'time': 3}}, but it is {extra!r}")
    if "" in extra or len(set(extra)) < len(extra):
        raise ValueError(f"the names in extra must be different and not empty, not {list(extra)}")
    pairs = extra.items() if isinstance(extra, Mapping) else zip(extra, extra)
    return {kept: _column(name, column) for kept, column in pairs} or None


def _delimiter(name: str, delimiter: str) -> str:
    checks.instance(name, delimiter, str)
    if delimiter != WHITESPACE and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '\0\r\n"'):
        allowed = "'whitespace' or one ASCII character, and no quote or line end"
        raise ValueError(f"delimiter must be {allowed}, not {delimiter!r}")
    return delimiter


def _header(name: str, header: Any) -> bool | int:
    # To pandas, 0 means that the first line is a header. Taking it for False would turn that line into a triple.
    if header is not False and header == 0:
        raise ValueError("header must be True, False or the header's line, counted from 1, not 0")
    return header if isinstance(header, bool) else checks.integer(name, header, 1)


def _id_spaces(name: str, spaces: Any) -> tuple[str, ...] | bool:
    if spaces is False:
        return False
    is_list = isinstance(spaces, Sequence) and not isinstance(spaces, str)
    if not (is_list and all(isinstance(space, str) for space in spaces)):
        raise TypeError(f"{name} must be False or two names, such as ('user', 'item'), not {spaces!r}")
    if len(spaces) != 2 or any(not space or ":" in space for space in spaces):
        raise ValueError(f"{name} must give the heads' kind and the tails', neither empty nor with ':', not {spaces!r}")
    return tuple(spaces)


def _encoding(name: str, encoding: str) -> str:
    try:
        "".encode(checks.instance(name, encoding, str))
    except LookupError:
        raise ValueError(f"encoding must name a text encoding, such as 'utf-16', not {encoding!r}") from None
    return encoding


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "format": lambda name, format: format,
    "columns": partial(check_columns, roles=ROLES),
    "type_columns": partial(check_columns, roles=TYPE_ROLES),
    "truth_column": _column,
    "extra": checked_extra_option,
    "delimiter": _delimiter,
    "header": _header,
    "id_spaces": _id_spaces,
    "encoding": _encoding,
    "integers": lambda name, value: checks.choice(name, value, ("ids", "labels")),
    **dict.fromkeys(("skip_bad_rows", "ragged", "keep_literals", "new_relations"), checks.flag),
}
