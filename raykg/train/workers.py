"""A loader on a Ray Train worker."""

from __future__ import annotations

from raykg import checks
from raykg.loading.loader import Loader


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
