"""Graphs as ids: the dataset, its sharding and its partitions."""
