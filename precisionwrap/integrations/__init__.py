"""A policy inside other libraries' training loops."""
