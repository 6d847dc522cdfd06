"""Which of several trainers a loader serves."""

from __future__ import annotations

import torch

from raykg import checks
from raykg.batches.layout import Layout
from raykg_actors.plans import Rank


class _Default(int):
    """A default value that can be told apart from the same number given by the user."""


ONLY_RANK, WHOLE_WORLD = _Default(0), _Default(1)
# Chosen once, since a loader may ask at every step.
is_distributed = torch.distributed.is_initialized if torch.distributed.is_available() else lambda: False


def checked_rank(rank: int, world_size: int, layout: Layout) -> Rank:
    """Raises a ValueError if there is no such rank, or so many ranks cannot share the layout's shards."""
    world_size = checks.integer("world_size", world_size, 1)
    checked = Rank(checks.integer("rank", rank, maximum=world_size - 1), world_size)
    layout.shards(checked)
    return checked


def distributed_rank() -> Rank:
    """This process's place in torch.distributed, or rank 0 of 1 if that is not running."""
    if is_distributed():
        return Rank(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return Rank()
