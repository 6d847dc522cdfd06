"""How a batch keeps its notes, such as its position, when other code takes it apart and builds a new one.

DistributedDataParallel and Lightning rebuild a dict as `type(batch)(items)`, and pytrees from leaves and a context.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, List

import torch
from torch.utils import _pytree

from raykg.collation.fields import Fields, assemble

_NAMES_REMEMBERED = 1024

# From the id of a name to that name, which is held so that the id stays its own, and the notes of its batch.
_marked_names: OrderedDict[int, tuple[str, dict[str, Any]]] = OrderedDict()
# Compiled code that read a position would be compiled again for every step.
_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


def with_marked_names(batch: Fields) -> dict[str, Any]:
    """The batch's fields, under names by which `notes_marked_on` can find its notes a moment later.

    The names are the only objects that reach a rebuilt dict unchanged. Each is a new copy of the string, known by its
    identity. A subclass of str would be simpler, but would end up in users' dicts, checkpoints and compiled graphs.
    """
    if _is_compiling() or not vars(batch):
        return batch
    marked = {"".join((name, "")) if type(name) is str else name: batch[name] for name in batch}
    for name, original in zip(marked, batch):
        if name is not original:
            _marked_names[id(name)] = name, vars(batch)
            if len(_marked_names) > _NAMES_REMEMBERED:
                _marked_names.popitem(last=False)
    return marked


def notes_marked_on(names: Iterable[Any]) -> dict[str, Any]:
    """The notes of the batch from whose `with_marked_names` any of these names came, or no notes."""
    if _is_compiling():
        return {}
    return next((found[1] for found in map(_marked_names.get, map(id, names)) if found), {})


class _Context(List[Any]):
    """A pytree context that carries notes. It compares as a plain list, so all steps have the same structure."""

    notes: dict[str, Any]


def register_pytree(cls: type[Fields], keep_notes: bool = False) -> None:
    """Makes `cls` a node of torch's pytrees. With `keep_notes`, a rebuilt one has the notes of the original."""

    def context_of(fields: Fields) -> list[Any]:
        if not keep_notes or _is_compiling():
            return list(fields)
        context = _Context(fields)
        context.notes = vars(fields)
        return context

    def flatten(fields: Fields) -> tuple[list[Any], list[Any]]:
        return list(fields.values()), context_of(fields)

    def flatten_with_keys(fields: Fields) -> tuple[list[tuple[Any, Any]], list[Any]]:
        return [(_pytree.MappingKey(name), fields[name]) for name in fields], context_of(fields)

    def unflatten(values: Iterable[Any], context: list[Any]) -> Fields:
        # Unchecked, because a tree's leaves can be anything.
        return assemble(cls, zip(context, values), getattr(context, "notes", {}))

    if hasattr(_pytree, "MappingKey"):
        name = f"raykg.{cls.__name__}"
        _pytree.register_pytree_node(
            cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
        )
    else:
        _pytree._register_pytree_node(cls, flatten, unflatten)  # noqa: SLF001 (torch 2.0 has no public way)
