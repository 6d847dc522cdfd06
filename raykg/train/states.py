"""Telling whether the rows in a table's `state_dict()` were laid out for this rank and this sharding."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

from raykg.ids.digest import digest
from raykg.ids.sharding import Sharding
from raykg.ranks import Ranks

_VALUES_AT_A_TIME = 1 << 22
_REMEDY = "Have each rank save and load its own state_dict(), or save gather_table() and call load_table"


def mark(sharding: Sharding, shards: range) -> Tensor:
    """uint8 [32]: a code for the entities' places, their number, and the shards' start and stop, each as an int64.

    Any checkpoint format takes a tensor, and bytes keep their values when a whole state is cast to a float type.
    """
    code = _code_of_places(sharding, sharding.n_entity)
    return torch.tensor([code, sharding.n_entity, shards.start, shards.stop]).view(torch.uint8)


def check_mark(found: Tensor, sharding: Sharding, shards: range, grow: bool = False) -> int:
    """The number of entities in a state whose mark is that of these shards. Any other mark is a ValueError.

    With `grow`, the state may be of a sharding that this one extends.
    """
    code, n_entity, start, stop = found.to("cpu", torch.uint8, copy=True).view(torch.int64).tolist()
    if n_entity > sharding.n_entity or code != _code_of_places(sharding, n_entity):
        raise ValueError(
            f"the state was laid out by another sharding, of {n_entity:,} entities, so they would get each other's "
            "rows. Make the table with that sharding or its extend(), or save gather_table() and call load_table"
        )
    if n_entity < sharding.n_entity and not grow:
        raise ValueError(
            f"the state was laid out by another sharding, of {n_entity:,} entities, which this table's extends; "
            "call the table's own load_state_dict with grow=True"
        )
    if range(start, stop) != shards:
        raise ValueError(
            f"the state holds shards {start} to {stop - 1}, and this rank's table holds {shards.start} to "
            f"{shards.stop - 1}. {_REMEDY}"
        )
    return int(n_entity)


def _code_of_places(sharding: Sharding, n_entity: int) -> int:
    """A hash of the shards and rows of the first `n_entity` entities, which `Sharding.extend` keeps."""
    return int(digest(sharding.entity_to_shard[:n_entity], sharding.entity_to_idx[:n_entity]), 16) >> 1


def check_rows_differ(rows: Tensor, ranks: Ranks, device: torch.device) -> None:
    """Raises a ValueError on every rank if two have equal rows, which is all that a state without a mark can tell."""
    checksum = hashlib.sha256()
    for part in rows.detach().flatten().split(_VALUES_AT_A_TIME):  # type: ignore[no-untyped-call]
        checksum.update(part.cpu().contiguous().view(torch.uint8).numpy().data)
    everyone = ranks.gather_integers([int(checksum.hexdigest()[:15], 16)], device)
    for rank, theirs in enumerate(everyone):
        if theirs in everyone[:rank]:
            raise ValueError(
                f"ranks {everyone.index(theirs)} and {rank} were given equal rows, but hold different shards. {_REMEDY}"
            )
