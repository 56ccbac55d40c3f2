"""Sharded checkpoints that load on any layout, and exports that load without this package."""
