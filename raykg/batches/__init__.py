"""What batches hold: plans, their layouts, and the stages that fill them. Actors run these, so none imports torch."""
