"""What a run makes of its weights: the exported model, the merged one, and a sample."""
