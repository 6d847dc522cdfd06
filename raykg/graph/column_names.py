"""The names that an extra column may not have, since each column becomes a field of every batch."""

from __future__ import annotations

from raykg import checks

RESERVED = frozenset(
    {
        *("head", "relation", "tail", "triple_mask", "triple_idx", "triple_weight", "corrupt_head"),
        *("negative", "negative_mask", "negative_log_prob", "negative_sort_idx"),
        *("shared_negative", "shared_negative_mask", "shared_negative_log_prob"),
        *(
            "n_id",
            "e_id",
            "edge_index",
            "edge_type",
            "num_sampled_nodes",
            "num_sampled_edges",
            "node_mask",
            "edge_mask",
        ),
        *("head_index", "tail_index", "negative_index", "shared_negative_index"),
        *("entity", "answer_index"),
        *("position", "side"),  # no fields, but attributes of a batch
    }
)


def checked_name(name: str) -> str:
    """Returns `name` if an extra column may have it, and otherwise raises a `ValueError`."""
    if not checks.instance("an extra column's name", name, str) or name.startswith("_"):
        raise ValueError(
            f"an extra column's name must not be empty or start with '_', as {name!r} does; choose another"
        )
    if name in RESERVED:
        raise ValueError(
            f"an extra column cannot be called {name!r}, since batches have a field of that name already; "
            f"choose another, such as 'my_{name}'"
        )
    return name
