"""Plain batches: flat rows of a whole graph, in global ids. Any actor can make all of any batch."""
