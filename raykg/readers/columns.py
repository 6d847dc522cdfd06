"""Which columns of a table are the head, the relation and the tail."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raykg.readers.files import Entry
from raykg.readers.interface import ROLES

KNOWN_HEADERS = (
    ROLES,
    ("subject", "predicate", "object"),
    ("subject", "relation", "object"),
    ("source", "relation", "target"),
    ("source", "metaedge", "target"),
    ("node1", "label", "node2"),
)

# Words that hint at a role. They only ever lead to a question for the user, never to a guess.
_HINTS = (
    {"head", "subject", "subj", "source", "src", "from", "node1"},
    {"relation", "relationship", "rel", "predicate", "pred", "property", "edge", "metaedge", "type", "label"},
    {"tail", "object", "obj", "target", "dst", "destination", "to", "node2"},
)
_INITIALS = ("hrt", "spo")


@dataclass(frozen=True)
class Columns:
    """Where one file has the head, the relation and the tail."""

    positions: tuple[int, ...]
    header: tuple[str, ...] | None = None
    by_name: bool = False


def find_by_name(names: Sequence[str], wanted: Sequence[str | int] | None = None) -> tuple[int, ...] | None:
    """The positions of the wanted columns, or else of a known header's. None unless each name is there once."""
    if wanted is None:
        folded = [name.lower() for name in names]
        return next(filter(None, (find_by_name(folded, known) for known in KNOWN_HEADERS)), None)
    if any(isinstance(column, str) and names.count(column) != 1 for column in wanted):
        return None
    return tuple(names.index(column) if isinstance(column, str) else column for column in wanted)


def hinted_roles(names: Sequence[str]) -> dict[int, int]:
    """For each position whose name suggests a role, that role's place in `ROLES`."""
    words = [re.sub(r"^[#:\s]+|[\s_-]?(id|name|entity)$|[\s_-](label|type)$", "", name.lower()) for name in names]
    for initials in _INITIALS:
        if sorted(words) == sorted(initials):
            return {position: initials.index(word) for position, word in enumerate(words)}
    return {position: role for position, word in enumerate(words) for role in range(3) if word in _HINTS[role]}


def check_agreement(found: Mapping[Entry, Columns]) -> None:
    """Refuses a file whose columns were taken by position when another file's header casts doubt on that."""
    headed = {columns: file for file, columns in found.items() if columns.header}
    for file, columns in found.items():
        for other, other_file in () if columns.by_name else headed.items():
            if columns.header and columns.header != other.header:
                raise file.error(
                    f"its header would be {columns.header}, but that of {other_file.path!r} is {other.header}. "
                    "With header= set, every file needs the same header"
                )
            if columns.positions != other.positions:
                raise file.error(
                    f"it has no header, and {other_file.path!r} has the columns {other.header}, so its order is "
                    f"unclear. Add a header, or pass columns={other.positions} if the order is the same"
                )
