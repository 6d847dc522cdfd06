"""Carrying trained rows over to the longer tables of a graph that has grown."""

from __future__ import annotations

import torch
from torch import Tensor

from raykg import checks
from raykg.ids.sharding import check_in_id_order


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
