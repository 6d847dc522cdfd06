"""What batches hold: plans, their layouts, and the stages that fill them. Actors import these, so none imports torch."""
