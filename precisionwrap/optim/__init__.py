"""Clipping, loss scaling and updates, each written once over shards."""
