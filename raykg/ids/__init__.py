"""What ids stand for: labels, types, the values of columns, and the sharding."""
