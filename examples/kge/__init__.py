"""What the trainer examples share: inputs, models and a Ray Train launcher."""
