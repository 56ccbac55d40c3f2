"""Sharded checkpoints that load on any backend, number of ranks and policy."""
