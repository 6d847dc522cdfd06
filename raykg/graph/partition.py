"""Names that have moved to `raykg.graph.shards`."""

from raykg.graph.shards import HEAD, RELATION, TAIL, Partition, block_sizes, global_ids

sizes_around = block_sizes

__all__ = ["HEAD", "RELATION", "TAIL", "Partition", "global_ids", "sizes_around"]
