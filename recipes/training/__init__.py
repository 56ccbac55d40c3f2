"""The loop, and what it steps, measures and saves."""
