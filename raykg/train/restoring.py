"""Putting trained rows back: into a table that has grown, or from a state that must be this rank's and sharding's."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

from raykg import checks
from raykg.ids.hashing import digest
from raykg.ids.sharding import Sharding, check_in_id_order
from raykg.ranks import Ranks


def grow_rows(old: Tensor, new: Tensor, inverse: bool = False) -> None:
    """Copies a table into the top of a longer one, whose other rows stay as they are.

    Args:
        old: [id, ...]: a tensor or parameter, such as trained weights or their optimizer's state, on any device.
        new: [id, ...]: the same for the grown graph.
        inverse: Whether the tables have the relations and then their inverses. Each new relation moves all the
            inverses' ids, so the second half of `old` then goes to the top of the second half of `new`.

    Raises:
        ValueError: `new` is shorter than `old` or its rows have another shape, or with `inverse` a length is odd.
    """
    old, new = checks.instance("old", old, Tensor).detach(), checks.instance("new", new, Tensor).detach()
    if not (old.ndim and new.ndim) or old.shape[1:] != new.shape[1:] or len(old) > len(new):
        raise ValueError(
            f"new must have at least as many rows as old, of the same shape, but old is {list(old.shape)} and new is "
            f"{list(new.shape)}"
        )
    n_parts = 2 if checks.flag("inverse", inverse) else 1
    if len(old) % n_parts or len(new) % n_parts:
        raise ValueError(
            f"with inverse, a table has two rows for each relation, but old has {len(old)} and new has {len(new)}"
        )
    check_in_id_order("old", old)
    check_in_id_order("new", new)
    for source, target in zip(torch.tensor_split(old, n_parts), torch.tensor_split(new, n_parts)):
        target[: len(source)] = source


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
