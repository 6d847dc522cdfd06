"""A loader's position: how it moves, and its saved form, which is small JSON that says what it is a position in."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from raykg import checks
from raykg.kernels.streams import STREAM_VERSION

FORMAT_VERSION = 1
# States from release 0.2 lack these, so they are compared only if a state has them.
_OPTIONAL = ("power", "weights", "by", "edges", "your stages' attributes")


class Position(NamedTuple):
    """A step of an epoch."""

    epoch: int = 0
    step: int = 0


_START = Position()


@dataclass
class Cursor:
    """Where a loader is."""

    position: Position = _START
    """After the last batch that was handed out. It is what gets saved."""
    next_start: Position = _START
    """Where the next iteration starts."""
    most_steps: int | None = None
    """For the next iteration."""
    lightning_lead: int = 0
    """How far Lightning's count of epochs is ahead."""
    epochs_to_catch_up: int = 0

    def claim_epoch(self) -> tuple[Position, int | None]:
        """Starts an iteration. Returns its first position, and the most steps that it may take."""
        most_steps, self.most_steps = self.most_steps, None
        self.position, self.next_start = self.next_start, Position(self.next_start.epoch + 1, 0)
        return self.position, most_steps

    def set_epoch(self, epoch: int) -> None:
        """As `Loader.set_epoch`."""
        if epoch != self.next_start.epoch:
            self.next_start = Position(epoch, 0)
        self.position, self.epochs_to_catch_up, self.most_steps = self.next_start, 0, None

    def restore(self, position: Position) -> None:
        """Makes the next iteration start at a saved position."""
        self.position, self.next_start, self.epochs_to_catch_up, self.most_steps = position, position, 2, None

    def follow_lightning(self, epoch: int, most_steps: float, n_steps: int, n_left: int) -> None:
        """Prepares the epoch that Lightning calls `epoch`, and cuts to `most_steps`. `n_left` of `n_steps` are to come.

        Lightning's count runs ahead once `max_steps` has cut an epoch short. And the first epoch of a resumed run can
        end too soon, as Lightning counts its steps without asking the loader. So the first two go by the position.
        """
        if self.epochs_to_catch_up:
            self.epochs_to_catch_up -= 1
            n_done = n_steps - n_left
            if n_done >= most_steps:
                self.position, n_done = Position(self.position.epoch + 1, 0), 0
            self.most_steps = int(min(most_steps, n_steps)) - n_done
            self.next_start, self.lightning_lead = self.position, epoch - self.position.epoch
        else:
            self.lightning_lead = self.lightning_lead if epoch else 0
            self.set_epoch(checks.integer("epoch", epoch - self.lightning_lead))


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
    # Release 0.2 had only the one rule for leaving edges out.
    saved = {**({"neighbor_exclude": "triple"} if "neighbor_exclude" in fingerprint else {}), **state["fingerprint"]}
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
