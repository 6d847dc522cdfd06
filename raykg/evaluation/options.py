"""The arguments that `evaluate` and `predict` share, checked."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from raykg import checks
from raykg.graph.whole import WholeGraph
from raykg.loading.devices import checked_device

BATCH_SIZE = 256
CHUNK_SIZE = 4096

_LOADER_OPTIONS = ("num_actors", "actor_options", "pool", "buffer_size", "buffer_bytes", "timeout", "fields")


class Options:
    """As `evaluate` describes them, but `filter` is a tuple of splits, and `device` is None for the CPU.

    Attributes:
        common: Those that ranks which work together must agree on.
    """

    def __init__(
        self,
        graph: WholeGraph,
        filter: Any,
        match: Any,
        inverse: Any,
        batch_size: Any,
        chunk_size: Any,
        device: Any,
        progress: Any,
        loader_options: Mapping[str, Any],
    ) -> None:
        for name in loader_options:
            if name not in _LOADER_OPTIONS:
                raise TypeError(f"there is no argument {name!r}; the loader options are {', '.join(_LOADER_OPTIONS)}")
        splits = () if filter is None else graph.splits if isinstance(filter, str) and filter == "all" else filter
        all_fields, fields = ("entity", "relation", *graph.extra_dtypes), loader_options.get("fields")
        self.fields = checked_names("fields", all_fields if fields is None else fields, all_fields, "queries' fields")
        self.filter = checked_names("filter", splits, graph.splits, "splits")
        self.match = checked_names("match", match, graph.extra_dtypes, "extra columns")
        self.inverse = None if inverse is None else checks.flag("inverse", inverse)
        self.batch_size = checks.integer("batch_size", batch_size, 1)
        self.chunk_size = checks.integer("chunk_size", chunk_size, 1)
        self.device = checked_device(device)
        self.progress = None if progress is None else checks.flag("progress", progress)
        self.common = {name: vars(self)[name] for name in ("filter", "match", "inverse", "batch_size", "chunk_size")}


def checked_names(argument: str, given: Any, known: Collection[str], what: str) -> tuple[str, ...]:
    """One name or several, without repeats. All must be among the `known` ones, which a message calls `what`."""
    if not isinstance(given, Iterable):
        raise TypeError(f"{argument} must be a name or a list of names, not {given!r}")
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if not isinstance(name, str) or name not in known:
            found = f"the {what} are {', '.join(map(repr, known))}" if known else f"there are no {what}"
            raise ValueError(f"{argument} names {name!r}, but {found}")
    return tuple(dict.fromkeys(names))
