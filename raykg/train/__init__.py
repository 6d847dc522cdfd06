"""Feeding trainers: Ray Train's workers, and entity tables in host memory or sharded over ranks."""

from raykg.train.embedding import Embeddings, ShardedEmbedding
from raykg.train.host_table import HostEmbedding
from raykg.train.ray_train import prepare_loader, restore_position, save_position
from raykg.train.restoring import grow_rows

__all__ = [
    "Embeddings",
    "HostEmbedding",
    "ShardedEmbedding",
    "grow_rows",
    "prepare_loader",
    "restore_position",
    "save_position",
]
