"""The norm of a sharded gradient, and clipping by it."""
