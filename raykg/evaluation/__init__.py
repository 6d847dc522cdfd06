"""From a user's scoring function to answers: ranks, metrics, predicted facts and saved embeddings."""
