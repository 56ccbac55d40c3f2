"""The model's own loss, computed a slice of the vocabulary at a time."""
