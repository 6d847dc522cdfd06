"""Feeding trainers: Ray Train's workers, and entity tables in host memory or sharded over ranks."""

from raykg.train.checkpoints import restore_position, save_position
from raykg.train.embedding import Embeddings, ShardedEmbedding
from raykg.train.growth import grow_rows
from raykg.train.host_table import HostEmbedding
from raykg.train.workers import prepare_loader

__all__ = [
    "Embeddings",
    "HostEmbedding",
    "ShardedEmbedding",
    "grow_rows",
    "prepare_loader",
    "restore_position",
    "save_position",
]
