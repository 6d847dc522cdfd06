"""A loader's saved position: small JSON that also says what it is a position in."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from raykg import checks
from raykg.kernels.streams import STREAM_VERSION

FORMAT_VERSION = 1
# States from release 0.2 lack these, so they are compared only if a state has them.
_OPTIONAL = ("power", "weights", "by")


class Position(NamedTuple):
    """A step of an epoch."""

    epoch: int
    step: int


def dump(position: Position, fingerprint: Mapping[str, Any], filler_first: bool = False) -> dict[str, Any]:
    """Returns the state that `Loader.state_dict` gives. It shares nothing with `fingerprint`."""
    versions = {"format_version": FORMAT_VERSION, "stream_version": STREAM_VERSION}
    order = {"filler_first": filler_first} if _sorts_unshuffled(fingerprint) else {}
    return {**versions, **position._asdict(), **order, "fingerprint": copy.deepcopy(dict(fingerprint))}


def has_filler_first(state: Mapping[str, Any]) -> bool:
    """Release 0.2 sorted filler to the front of its window. Going on in another order would skip and repeat samples."""
    return _sorts_unshuffled(state["fingerprint"]) and bool(state.get("filler_first", True))


def _sorts_unshuffled(fingerprint: Mapping[str, Any]) -> bool:
    return fingerprint.get("sampler") == "padded" and fingerprint["read_ahead"] > 1 and not fingerprint["shuffle"]


def load(state: Mapping[str, Any], fingerprint: Mapping[str, Any], epoch_length: int) -> Position:
    """Returns a state's position. It raises a ValueError if the state has another version or fingerprint."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be the dict that state_dict() returned, not {type(state).__name__}")
    for name, version in (("format_version", FORMAT_VERSION), ("stream_version", STREAM_VERSION)):
        if name in state and state[name] != version:
            raise ValueError(f"the state has {name} {state[name]!r}, and this raykg reads {version}; upgrade raykg")
    missing = [name for name in dump(Position(0, 0), {}) if name not in state]
    if missing or not isinstance(state["fingerprint"], Mapping):
        raise ValueError(f"this is no loader's state: it lacks {', '.join(missing or ['a fingerprint'])}")
    saved = state["fingerprint"]
    differences = [
        f"{name} was {saved.get(name)!r} and is {fingerprint.get(name)!r}"
        for name in {**fingerprint, **saved}
        if saved.get(name) != fingerprint.get(name) and (name in saved or name not in _OPTIONAL)
    ]
    if differences:
        raise ValueError(
            f"the state is from other data or settings: {'; '.join(differences)}. "
            "To go on with these, start an epoch with set_epoch"
        )
    epoch = checks.integer("the state's epoch", state["epoch"])
    return Position(epoch, checks.integer("the state's step", state["step"], maximum=epoch_length - 1))
