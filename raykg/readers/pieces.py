"""Opens an input as pieces, which one process or many can then stream.

Opening only lists files and reads their tops. `KGDataset.read` and the store both start here, and both number what
they read by one rule, so that ids depend on neither file order nor chunking nor the number of machines:

1. If the input has `ids`, they are kept, with its counts, labels and type offsets. The rest is for labels.
2. The entities are the distinct heads and tails of all splits, and the relations are the distinct relations of all
   splits. Two labels are the same only if their bytes are. A label that only a node table lists is no entity.
3. A relation's id is its rank in ascending order of UTF-8 bytes, which is how Arrow sorts. Without types, so is an
   entity's.
4. With types, from `type_columns` or a `node_table`, an entity's id is its rank by its type's name and then by its
   label, both in that same order. `type_offsets` has the types that some entity has. An entity with no type, or with
   two different ones, is an error.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from raykg.readers.formats import open_path
from raykg.readers.interface import Ids, Input, Piece, Skipped
from raykg.readers.options import Options

__all__ = ["Ids", "Input", "Piece", "Skipped", "open_input"]


def open_input(
    path: Any,
    *,
    format: str | None = None,
    columns: Sequence[str | int] | None = None,
    delimiter: str | None = None,
    header: bool | int | None = None,
    encoding: str = "utf-8",
    skip_bad_rows: bool = False,
) -> Input:
    """The arguments are those of `KGDataset.read`."""
    return open_path(os.fsdecode(path), Options(format, columns, delimiter, header, encoding, skip_bad_rows))
