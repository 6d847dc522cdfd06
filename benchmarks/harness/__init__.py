"""What the benchmarks share: graphs, workloads, clocks and tables."""
