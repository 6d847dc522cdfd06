"""Feeding trainers: Ray Train's workers, and an embedding table sharded over torch.distributed ranks."""

from raykg.train.checkpoints import restore_position, save_position
from raykg.train.embedding import Embeddings, ShardedEmbedding
from raykg.train.workers import prepare_loader

__all__ = ["Embeddings", "ShardedEmbedding", "prepare_loader", "restore_position", "save_position"]
