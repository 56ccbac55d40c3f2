"""This rank's part of each parameter, and how values get into it."""
