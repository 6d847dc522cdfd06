"""The BESS and global layouts, in which each shard scores equally many triples from each of its partitions."""
