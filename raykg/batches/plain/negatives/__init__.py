"""The distributions that plain batches draw negatives from, and the stages that join and filter them."""
