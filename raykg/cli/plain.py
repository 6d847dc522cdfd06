"""From a graph and the flags of `raykg run --plain` to the arguments of a `TripleLoader`."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

import raykg
from raykg.cli import flags
from raykg.cli.sampling import SAMPLER_FLAGS, check_sampler_flags

if TYPE_CHECKING:
    from raykg import KGDataset, Store
    from raykg.plain.distributions import Distribution

_CORRUPTIONS = {"t": "tail", "h": "head", "ht": "both"}
_FOR_SHARDS = ("n_shard", "partition_mode", "sampler", "shard_bs", "batches_per_step", "local_sampling", "layout")


def _fan_outs(context: click.Context, flag: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(count) for count in text.split(",")]
    except ValueError:
        raise click.BadParameter("give a whole number for each hop, as 15,10 does.") from None


PLAIN = flags.switch(
    "--plain", help="Serve TripleLoader's flat batches, for one whole table, in place of sharded ones."
)
PLAIN_FLAGS = [
    flags.number("--batch-size", default=1024, help="With --plain: triples in a batch."),
    flags.flag(
        "--neighbors",
        metavar="N,...",
        callback=_fan_outs,
        help="With --plain: add a subgraph with this many edges for each node at each hop, or all for -1.",
    ),
]


def refuse_flags_for_shards() -> None:
    """Fails if the running command was given a flag that only sharded batches have a use for."""
    options = [each for each in click.get_current_context().command.params if isinstance(each, click.Option)]
    flags.refuse([each for each in options if each.name in _FOR_SHARDS], "to --plain, whose batches have no shards")


def triple_loader_arguments(graph: KGDataset | Store) -> dict[str, Any]:
    """Returns the keywords of `TripleLoader` that the running command's flags describe, but for a `Loader`'s."""
    check_sampler_flags(graph)
    given = SimpleNamespace(**flags.values_of(SAMPLER_FLAGS))
    return {
        **flags.values_of(PLAIN_FLAGS),
        "split": given.split,
        "negatives": _negatives(given),
        "corrupt": _CORRUPTIONS[given.corruption_scheme],
        "filter": [given.split] if given.filter else None,
        "inverse": given.add_inverse_triples,
        "subsampling_weights": given.hrt_freq_weighting,
        "seed": given.seed,
    }


def _negatives(given: SimpleNamespace) -> Distribution | None:
    if given.negative_sampler == "none":
        return None
    if given.negative_sampler == "typed":
        return raykg.negatives.SameType(given.n_negative)
    kind = raykg.negatives.Weighted if given.negative_sampler == "degree" else raykg.negatives.Uniform
    return kind(given.n_negative, shared=given.flat_negative_format)
