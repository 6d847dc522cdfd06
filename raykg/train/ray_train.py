"""A loader under Ray Train: each worker's share of it, and its position as one small file in a checkpoint."""

from __future__ import annotations

import json
import os
import posixpath
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raykg import checks
from raykg.loading.loader import Loader

if TYPE_CHECKING:
    from ray.train import Checkpoint


def prepare_loader(loader: Loader) -> Loader:
    """This Ray Train worker's share of `loader`, on its device, straight from the actors.

    Make `loader` on the driver, so that its actors outlive a restart of the workers, and pass it in
    `train_loop_config`. With plain batches the workers take turns; otherwise their number must divide
    the number of shards.
    """
    checks.instance("loader", loader, Loader)
    try:
        import ray.train.torch
    except ImportError as error:
        raise ImportError("prepare_loader needs Ray Train; pip install 'raykg[train]'") from error
    try:
        context = ray.train.get_context()
    except RuntimeError as error:
        raise RuntimeError(
            "prepare_loader works only in a Ray Train worker's training function; "
            "elsewhere, call loader.for_rank(rank, world_size, device)"
        ) from error
    return loader.for_rank(context.get_world_rank(), context.get_world_size(), ray.train.torch.get_device())


def save_position(loader: Loader, directory: str | os.PathLike[str], name: str = "loader") -> None:
    """Writes the position after the last batch handed out into the directory that is to become a checkpoint.

    The file is the same on every rank, so one rank is enough. Loaders that share a checkpoint each need a `name`.
    """
    state = checks.instance("loader", loader, Loader).state_dict()
    Path(directory, _file_name(name)).write_text(json.dumps(state, indent=2))


def restore_position(
    loader: Loader, checkpoint: Checkpoint | str | os.PathLike[str] | None, name: str = "loader"
) -> None:
    """Makes the next iteration start where `save_position` left off, on any number of workers.

    `checkpoint` is Ray Train's, or a local directory. None, which `ray.train.get_checkpoint()` gives in a new run,
    leaves the loader as it is.
    """
    checks.instance("loader", loader, Loader)
    file_name = _file_name(name)
    if checkpoint is None:
        return
    try:
        content = _read(checkpoint, file_name)
    except FileNotFoundError:
        raise FileNotFoundError(f"{checkpoint} has no {file_name}; call save_position when making it") from None
    loader.load_state_dict(json.loads(content))


def _read(checkpoint: Any, file_name: str) -> bytes:
    # Only this file is fetched: the weights beside it may be huge, and in cloud storage.
    if hasattr(checkpoint, "filesystem"):
        with checkpoint.filesystem.open_input_stream(posixpath.join(checkpoint.path, file_name)) as stream:
            return bytes(stream.read())
    if not isinstance(checkpoint, (str, os.PathLike)):
        raise TypeError(f"checkpoint must be a Ray Train Checkpoint or a directory, not {type(checkpoint).__name__}")
    return Path(checkpoint, file_name).read_bytes()


def _file_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]+", checks.instance("name", name, str)):
        raise ValueError(f"name becomes part of a file name, so it must be letters, digits, _, . or -, not {name!r}")
    return f"raykg-{name}.json"
