"""What the trainer examples share: inputs, models, evaluation and a Ray Train launcher."""
