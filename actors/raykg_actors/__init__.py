"""The Ray layer of raykg: actors that run plans on their partitions and write into a ring. Private."""
